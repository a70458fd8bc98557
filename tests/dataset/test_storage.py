import hashlib
import json
import os
import shutil
import subprocess
import sys

import datasets
import pyarrow.parquet as pq
import pytest
from support import ROOT
from support.corpora import (
    list_split_files,
    make_rows,
    read_fingerprints,
    read_manifest,
    read_rows,
    write_csv,
    write_tdiuc,
)

import zsvqa_hf
from zsvqa_hf.dataset.audit import audit
from zsvqa_hf.dataset.prepared import Prepared
from zsvqa_hf.io.files import lock_output_directory
from zsvqa_hf.text.spacy_model import load_model

pytestmark = pytest.mark.slow

# Forks a `prepare` that is killed at its nth rename, for n = 1, 7, 13, ... Each starts from the same earlier dataset.
KILL_AT_EVERY_RENAME = """
import itertools, os, shutil, signal, sys
import huggingface_hub.repocard
from zsvqa_hf.dataset import preparation
nlp = preparation.load_model()  # once, before forking
preparation.load_model = lambda name: nlp
source, earlier, directory = sys.argv[1:]
for n in itertools.count(1, 6):
    out = shutil.copytree(earlier, f"{directory}/{n}")
    if not os.fork():
        renames = itertools.count(1)
        def kill_at_nth_rename(event, _):
            if event == "os.rename" and next(renames) == n:
                os.kill(os.getpid(), signal.SIGKILL)
        sys.addaudithook(kill_at_nth_rename)
        preparation.prepare(source, out, seed=1)
        os._exit(0)
    if not os.wait()[1]:
        break
"""


@pytest.fixture
def source(tmp_path):
    return write_tdiuc(tmp_path / "source", make_rows())


def test_manifest_records_settings_versions_and_words(source, tmp_path):
    manifest = read_manifest(zsvqa_hf.prepare(source, tmp_path / "out", seed=4, thresholds={"color": 3}))
    assert manifest["format_version"] == 1
    assert manifest["settings"]["seed"] == 4 and manifest["settings"]["spacy_model"].startswith("en_core_web_sm 3.8")
    assert manifest["versions"]["zsvqa-hf"] == zsvqa_hf.__version__
    color = manifest["configs"]["zero_shot"]["types"]["color"]
    assert color["threshold"] == 3 and color["validation"] and color["test"]


def test_repeated_prepare_rewrites_only_damaged_dataset(source, tmp_path):
    out = zsvqa_hf.prepare(source, tmp_path / "out")
    rows, path = read_rows(out, "zero_shot"), list_split_files(out, "zero_shot")["test"]
    written = path.stat().st_mtime_ns
    zsvqa_hf.prepare(source, out)
    assert path.stat().st_mtime_ns == written
    path.write_bytes(path.read_bytes()[:100])
    assert read_rows(zsvqa_hf.prepare(source, out), "zero_shot") == rows


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_killed_prepare_leaves_intact_dataset_and_can_be_repeated(source, tmp_path):
    earlier = zsvqa_hf.prepare(source, tmp_path / "earlier")
    old, new = read_fingerprints(earlier), read_fingerprints(zsvqa_hf.prepare(source, tmp_path / "new", seed=1))
    subprocess.run([sys.executable, "-c", KILL_AT_EVERY_RENAME, source, earlier, tmp_path / "killed"], check=True)
    directories = list((tmp_path / "killed").iterdir())
    assert len(directories) > 5
    for out in directories:
        assert read_fingerprints(out) in (old, new) and audit(Prepared.open(out))["holds"]
        assert read_rows(out, "zero_shot") in (
            read_rows(earlier, "zero_shot"),
            read_rows(tmp_path / "new", "zero_shot"),
        )
        assert read_fingerprints(zsvqa_hf.prepare(source, out, seed=1)) == new
        assert not list(out.rglob("*partial"))


def test_prepare_rejects_unrelated_output_directory(zsvqa, source):
    (source / "README.md").write_text("mine")
    assert "is not a zsvqa dataset" in zsvqa("prepare", source, source).err
    assert (source / "README.md").read_text() == "mine"


def test_prepare_rejects_locked_output_directory(zsvqa, source, tmp_path):
    with lock_output_directory(tmp_path / "out", "dataset"):
        assert "Another process is writing" in zsvqa("prepare", source, tmp_path / "out").err


def test_newer_format_is_rejected_without_modification(zsvqa, source, tmp_path):
    out = zsvqa_hf.prepare(source, tmp_path / "out")
    (out / "manifest.json").write_text(json.dumps({"format_version": 2}))
    assert "Upgrade zsvqa-hf" in zsvqa("audit", out).err
    assert "Upgrade zsvqa-hf" in zsvqa("prepare", source, out).err
    assert read_manifest(out) == {"format_version": 2}


@pytest.mark.parametrize("text", ['{"format_version": 1, "name": "mine"}', '{"deps": ["zsvqa-hf"]}', '["zsvqa-hf"'])
def test_prepare_rejects_directory_with_foreign_manifest(zsvqa, prepared, tmp_path, text):
    (tmp_path / "manifest.json").write_text(text)
    assert "is not a zsvqa dataset" in zsvqa("prepare", prepared, tmp_path).err
    assert (tmp_path / "manifest.json").read_text() == text


def test_export_and_prepare_reject_modified_rows(zsvqa, source, tmp_path):
    out = zsvqa_hf.prepare(source, tmp_path / "out")
    rows, path = read_rows(out, "zero_shot"), list_split_files(out, "zero_shot")["train"]
    table = pq.read_table(path)
    pq.write_table(table.set_column(5, "answer", table["question"]), path)
    for command in ("export", "prepare"):
        assert "have been changed" in zsvqa(command, out, tmp_path / "copy").err
    assert read_rows(zsvqa_hf.prepare(source, out), "zero_shot") == rows


@pytest.mark.parametrize("name", ["README.md", "manifest.json"])
def test_prepare_restores_damaged_card_or_manifest(source, tmp_path, name):
    out = zsvqa_hf.prepare(source, tmp_path / "out")
    text = (out / name).read_text()
    (out / name).write_text(text[:20])
    assert (zsvqa_hf.prepare(source, out) / name).read_text() == text


def test_card_edits_are_preserved_across_splits(source, tmp_path):
    card = zsvqa_hf.prepare(source, tmp_path / "out") / "README.md"
    edited = card.read_text().replace("language:", "# ask Ann\nlicense: mit\nlanguage:").replace("# source,", "# Mine,")
    card.write_text(f"{edited}\n## Credit\n\nCollected by Ann.\n")
    for seed in (1, 2):
        text = (zsvqa_hf.prepare(source, card.parent, seed=seed) / "README.md").read_text()
        assert all(text.count(part) == 1 for part in ("# ask Ann", "license: mit", "# Mine,", "by Ann.", "Made by"))
        assert f"with seed {seed}" in text and "# source," not in text
    loaded = datasets.load_dataset(str(card.parent), "zero_shot", cache_dir=tmp_path / "hf")
    assert loaded.num_rows == read_manifest(card.parent)["configs"]["zero_shot"]["rows"]


def test_prepare_keeps_split_of_earlier_method(source, tmp_path):
    """The rows of seed 7 simulate the split of an earlier method with seed 0."""
    out = zsvqa_hf.prepare(source, tmp_path / "out", seed=7)
    manifest, split = read_manifest(out), read_fingerprints(out)
    manifest["settings"] |= {"seed": 0, "spacy_model": "en_core_web_sm 3.7.0 00000000"}
    manifest["versions"] = {"zsvqa-hf": "0.0.1", "method": "0", "spacy": "3.7.0"}
    (out / "manifest.json").write_text(json.dumps(manifest))
    assert read_fingerprints(zsvqa_hf.prepare(source, out, keep_split=True)) == split
    assert read_fingerprints(zsvqa_hf.prepare(source, out)) == split


def test_spacy_model_directory_is_identified_by_weights(source, tmp_path):
    def prepare_with(nlp):
        nlp.to_disk(tmp_path / "model")
        return zsvqa_hf.prepare(source, tmp_path / "out", spacy_model=tmp_path / "model", keep_split=True)

    nlp = load_model()
    split = read_fingerprints(out := prepare_with(nlp))
    nlp.meta["description"], nlp.config["training"]["max_steps"] = "As another spaCy writes it", 7
    assert read_fingerprints(prepare_with(nlp)) == split

    legacy_model_bytes = load_model(str(tmp_path / "model")).to_bytes(exclude=["vocab", "tokenizer", "lemmatizer"])
    manifest = read_manifest(out)
    name = manifest["settings"]["spacy_model"][:-8]
    manifest["settings"]["spacy_model"] = name + hashlib.sha256(legacy_model_bytes).hexdigest()[:8]
    (out / "manifest.json").write_text(json.dumps(manifest))
    assert read_fingerprints(prepare_with(nlp)) == split

    next(layer for layer in nlp.get_pipe("tagger").model.walk() if layer.has_param("b")).get_param("b")[0] += 1
    with pytest.raises(zsvqa_hf.ZsvqaError, match="its settings changed"):
        prepare_with(nlp)


def test_keep_split_accepts_reordered_rows_and_rejects_modified_rows(tmp_path):
    rows = make_rows()
    split = read_fingerprints(zsvqa_hf.prepare(write_csv(tmp_path / "t.csv", rows), tmp_path / "out"))
    resaved = write_csv(tmp_path / "t.csv", rows[::-1], delimiter=";")
    assert read_fingerprints(zsvqa_hf.prepare(resaved, tmp_path / "out", keep_split=True)) == split
    for change in ({"answer": "teal"}, {"split": "val"}, {"image_id": 2}, {"question_id": 7}):
        edited = write_csv(tmp_path / "t.csv", [rows[0] | change, *rows[1:]])
        with pytest.raises(zsvqa_hf.ZsvqaError, match="its source changed"):
            zsvqa_hf.prepare(edited, tmp_path / "out", keep_split=True)


def test_keep_split_rejects_prepared_source_with_different_rows(tmp_path):
    def prepare_rows(name, rows, seed=0):
        return zsvqa_hf.prepare(write_csv(tmp_path / f"{name}.csv", rows), tmp_path / name, seed=seed)

    rows = make_rows()
    split = read_fingerprints(out := prepare_rows("out", rows))
    edited = prepare_rows("edited", [rows[0] | {"answer": "teal"}, *rows[1:]])
    for other, changed in (edited, "source"), (prepare_rows("reseeded", rows, seed=1), "settings"):
        with pytest.raises(zsvqa_hf.ZsvqaError, match=f"its {changed} changed"):
            zsvqa_hf.prepare(other, out, keep_split=True)
    manifest = read_manifest(older := prepare_rows("older", rows))
    manifest["settings"]["spacy_model"] = "en_core_web_sm 3.7.0 00000000"
    (older / "manifest.json").write_text(json.dumps(manifest))
    assert read_fingerprints(zsvqa_hf.prepare(older, out, keep_split=True)) == split


@pytest.mark.parametrize("source", ["questions.csv", "prepared"])
def test_prepare_adds_paired_configs_to_format_1_directory(tmp_path, source):
    released = shutil.copytree(ROOT / "tests/release/format_1", tmp_path / "released")
    out, images = released / "prepared", released / "images.zip"
    before = read_fingerprints(out)
    with pytest.raises(zsvqa_hf.ZsvqaError, match="is older than the config paired_seen"):
        Prepared.open(out).read("paired_seen", "test")
    zsvqa_hf.prepare(released / source, out, images=images, keep_split=True)
    fresh = zsvqa_hf.prepare(released / "questions.csv", tmp_path / "fresh", images=images)
    assert before.items() < read_fingerprints(out).items() and read_fingerprints(out) == read_fingerprints(fresh)
    old, new = ((directory / "README.md").read_text().split("---\n")[2] for directory in (out, fresh))
    old = old.replace(*(read_manifest(directory)["settings"]["spacy_model"] for directory in (out, fresh)))
    assert old.replace("0.1.0", zsvqa_hf.__version__) == new
    assert Prepared.open(out).held_out_words("zero_shot") == Prepared.open(fresh).held_out_words("zero_shot")
    assert audit(out)["holds"]


def test_separate_split_files_match_single_table(zsvqa, tmp_path):
    rows = make_rows()
    full_fingerprints = read_fingerprints(zsvqa_hf.prepare(write_csv(tmp_path / "all.csv", rows), tmp_path / "single"))
    train, val = ([{**row, "split": ""} for row in rows if row["split"] == split] for split in ("train", "val"))
    a, b, c = (write_csv(tmp_path / f"{n}.csv", part) for n, part in enumerate((train[:50], train[50:], val)))
    for number, args in enumerate([("--train", a, b, "--validation", c), ("--validation", c, "--train", a, b)]):
        assert zsvqa("prepare", *args, "--output", tmp_path / f"last{number}").code == 0
        assert zsvqa("prepare", "--output", tmp_path / f"first{number}", *args).code == 0
        assert (
            read_fingerprints(tmp_path / f"last{number}")
            == read_fingerprints(tmp_path / f"first{number}")
            == full_fingerprints
        )
    assert "No output directory is given" in zsvqa("prepare", "--train", a, "--validation", c).err
    assert "replace the source" in zsvqa("prepare", a, tmp_path / "out", "--train", b).err


def test_method_1_split_is_kept_when_new_header_is_recognized(tmp_path):
    rows = [{"id": 9000 - n, **row} for n, row in enumerate(make_rows())]
    numbered = [{**row, "question_id": n} for n, row in enumerate(rows)]
    out = zsvqa_hf.prepare(write_csv(tmp_path / "t.csv", numbered), tmp_path / "out")
    manifest, split = read_manifest(out), read_fingerprints(out)
    manifest["versions"]["method"] = "1"
    (out / "manifest.json").write_text(json.dumps(manifest))
    without_ids = [{name: value for name, value in row.items() if name != "question_id"} for row in rows]
    assert read_fingerprints(zsvqa_hf.prepare(write_csv(tmp_path / "t.csv", without_ids), out)) == split
