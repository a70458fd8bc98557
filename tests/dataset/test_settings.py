"""The settings of a dataset: stored values, the reference type, word folds and the user's word list."""

import json
import shutil

import datasets
import pytest
from support import ROOT
from support.corpora import (
    get_coco_name,
    make_rows,
    read_fingerprints,
    read_manifest,
    read_rows,
    write_csv,
    write_image,
    write_tdiuc,
)

import zsvqa_hf
from zsvqa_hf import Prepared, ZsvqaError

pytestmark = pytest.mark.slow

ROWS = make_rows(600, images=60)
FOLDS = [f"word_fold_{index}" for index in range(3)]


@pytest.fixture
def source(tmp_path):
    return write_tdiuc(tmp_path / "source", ROWS)


@pytest.fixture
def images(tmp_path):
    for image_id in range(1, 61):
        write_image(tmp_path / "coco" / get_coco_name(image_id))
    return tmp_path / "coco"


def write_words(path, *lines):
    path.write_text("\n".join(lines))
    return path


def test_omitted_settings_stay_as_stored(zsvqa, tmp_path, images):
    rows = [{"text": row.pop("question"), **row} for row in map(dict, ROWS)]
    source, output = write_csv(tmp_path / "rows.csv", rows), tmp_path / "out"
    words = write_words(tmp_path / "words.txt", "horse", "table, chair", "lamp")
    options = {"seed": 3, "thresholds": {"color": 3}, "columns": {"question": "text"}, "folds": 2}
    manifest = read_manifest(zsvqa_hf.prepare(source, output, held_out_words=words, **options))
    assert manifest["source"]["columns"].items() >= {"question": "text", "answer": "answer"}.items()
    fingerprints = read_fingerprints(output)
    words.unlink()

    assert zsvqa("prepare", source, output, "--images", images / "train2014").code == 0
    assert read_manifest(output)["has_images"] and read_fingerprints(output) == fingerprints
    write_csv(source, rows[1:])
    assert read_manifest(zsvqa_hf.prepare(source, output))["settings"] == manifest["settings"]
    assert read_manifest(zsvqa_hf.prepare(source, output, seed=0))["settings"] == manifest["settings"] | {"seed": 0}


def test_load_with_default_arguments_ignores_earlier_settings(source, tmp_path):
    expected = [row["question_id"] for row in read_rows(zsvqa_hf.prepare(source, tmp_path / "out"), "zero_shot")]
    zsvqa_hf.load(source, "zero_shot", seed=3)
    assert [i for split in zsvqa_hf.load(source, "zero_shot").values() for i in split["question_id"]] == expected


def test_reference_type_is_inferred_stored_and_overridden(zsvqa, tmp_path):
    source, output = tmp_path / "rows.jsonl", tmp_path / "out"
    source.write_text("\n".join(json.dumps(row | {"answer": [row["answer"]] * 4 + ["many"]}) for row in ROWS))
    result = zsvqa("prepare", source, output)
    assert "Reference type: votes" in result.err and read_manifest(output)["reference_type"] == "votes"

    manifest, fingerprints = read_manifest(output), read_fingerprints(output)
    del manifest["reference_type"]  # as an earlier release stored it
    (output / "manifest.json").write_text(json.dumps(manifest))
    assert Prepared.open(output).reference_type == "votes"

    assert zsvqa("prepare", source, output, "--reference-type", "alternatives").code == 0
    assert Prepared.open(zsvqa_hf.prepare(source, output)).reference_type == "alternatives"
    assert Prepared.open(zsvqa_hf.export(output, tmp_path / "export")).reference_type == "alternatives"
    assert read_fingerprints(output) == fingerprints


def test_folds_are_summarized_loaded_audited_and_exported(zsvqa, source, tmp_path):
    output = tmp_path / "out"
    result = zsvqa("prepare", source, output, "--folds", 3)
    assert result.code == 0 and "word_fold_0 to 2" in result.out and "word_fold_1" not in result.out
    assert Prepared.open(output).list_family_configs("word_fold") == FOLDS
    exported = zsvqa_hf.export(output, tmp_path / "export")
    for directory in output, exported:
        report = zsvqa_hf.audit(directory)
        assert report["holds"] and set(FOLDS) <= set(report["configs"])
        loaded = datasets.load_dataset(str(directory), "word_fold_2")
        assert loaded.num_rows == read_manifest(output)["configs"]["word_fold_2"]["rows"]
        assert any(loaded["test"]["held_out_words"]) and not any(loaded["train"]["held_out_words"])
    assert zsvqa_hf.load(output, "word_fold_2").num_rows == loaded.num_rows
    with pytest.raises(ZsvqaError, match="has no config 'word_fold_3'"):
        zsvqa_hf.load(output, "word_fold_3")


@pytest.mark.parametrize("route", ["source", "directory", "copy"])
def test_added_folds_leave_other_configs_unchanged(source, tmp_path, route):
    expected = read_fingerprints(zsvqa_hf.prepare(source, tmp_path / "expected", folds=3))
    output = zsvqa_hf.prepare(source, tmp_path / "out")
    assert Prepared.open(output).list_family_configs("word_fold") == []
    with pytest.raises(ZsvqaError, match="--folds 6"):
        Prepared.open(output).read("word_fold_0", "test")
    inputs = {"source": source, "directory": output, "copy": shutil.copytree(output, tmp_path / "copy")}[route]
    assert read_fingerprints(zsvqa_hf.prepare(inputs, output, folds=3, keep_split=True)) == expected

    modification_time = (output / "manifest.json").stat().st_mtime_ns
    zsvqa_hf.prepare(inputs, output, keep_split=True)
    with pytest.raises(ZsvqaError, match="would change word_fold_0"):
        zsvqa_hf.prepare(inputs, output, folds=2, keep_split=True)
    assert (output / "manifest.json").stat().st_mtime_ns == modification_time
    assert Prepared.open(zsvqa_hf.prepare(inputs, output, folds=2)).list_family_configs("word_fold") == FOLDS[:2]


@pytest.mark.parametrize("directory", ["format_1/prepared", "format_2/experiment/data"])
def test_folds_are_added_to_an_earlier_release(zsvqa, tmp_path, directory):
    output = shutil.copytree(ROOT / "tests/release" / directory, tmp_path / "out")
    fingerprints = read_fingerprints(output)
    zsvqa_hf.prepare(output, folds=3, keep_split=True)
    assert fingerprints.items() < read_fingerprints(output).items()
    assert Prepared.open(output).list_family_configs("word_fold") == FOLDS and zsvqa("audit", output).code == 0


def test_word_list_replaces_only_pairs_and_folds_and_reports_unused_words(zsvqa, source, tmp_path):
    output = zsvqa_hf.prepare(source, tmp_path / "out", folds=2)
    before = read_fingerprints(output)
    words = write_words(tmp_path / "words.txt", "horse", "table, chair", "lamp", "unicorn")
    with pytest.raises(ZsvqaError, match="would change paired_seen"):
        zsvqa_hf.prepare(source, output, held_out_words=words, keep_split=True)

    result = zsvqa("prepare", source, output, "--held-out-words", words)
    assert result.code == 0 and "does not occur in the data: unicorn" in result.err
    after, prepared = read_fingerprints(output), Prepared.open(output)
    assert {name for name in before if before[name] == after[name]} == {"standard", "zero_shot", "zero_shot_strict"}
    held_out = [set(prepared.held_out_words(config)) for config in FOLDS[:2]]
    assert set.union(*held_out) == {"horse", "table", "chair", "lamp"}
    assert any({"table", "chair"} <= fold_words for fold_words in held_out)

    write_words(words, "horse", "table, chair", "lamp", "unicorn", "griffin")  # no row contains the added word
    assert read_fingerprints(zsvqa_hf.prepare(source, output, held_out_words=words, keep_split=True)) == after


def test_folds_keep_equal_training_sizes_when_images_are_skipped(source, tmp_path, images):
    for image_id in range(1, 9):
        (images / get_coco_name(image_id)).unlink()
    output = zsvqa_hf.prepare(source, tmp_path / "out", folds=3, images=images, skip_bad_images=True)
    first, *others = (Prepared.open(output).read(config, "train")["question_type"].sort() for config in FOLDS)
    assert others == [first, first] and Prepared.open(output).get_config(FOLDS[0]).skipped_rows["train"]
    assert zsvqa_hf.audit(output)["holds"]
