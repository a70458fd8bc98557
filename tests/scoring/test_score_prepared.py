"""Scoring against a prepared split: full, pooled or sampled."""

import json
import os
import shutil
from collections import Counter, defaultdict
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import run_cli_process

import zsvqa_hf
from zsvqa_hf import ZsvqaError
from zsvqa_hf.dataset.prepared import Prepared
from zsvqa_hf.scoring import Sample, score_split
from zsvqa_hf.scoring.display import format_result
from zsvqa_hf.scoring.predictions import Predictions, write_predictions


@pytest.fixture
def data(prepared):
    return Prepared.open(prepared)


@pytest.fixture
def run(zsvqa, prepared):
    def score(path, *flags):
        outcome = zsvqa("score", "--data", prepared, "--pred_ann", path, "--json", *flags)
        return outcome.err if outcome.code else json.loads(outcome.out)

    return score


def predict_answer(row):
    """Answer correctly only for the color type."""
    return row["answer"] if row["question_type"] == "color" else "wrong"


def write_without_metadata(path, data, config, split):
    rows = data.read(config, split).to_pylist()
    path.write_text(json.dumps([{"question_id": row["question_id"], "answer": predict_answer(row)} for row in rows]))
    return path


def write_with_metadata(path, data, sample=None, split="test", predict_answer=predict_answer, **options):
    rows = data.read("zero_shot", split)
    rows = (rows.take(sample.rows(rows["question_id"], rows["question_type"])) if sample else rows).to_pylist()
    ids, answers = [row["question_id"] for row in rows], list(map(predict_answer, rows))
    write_predictions(
        path, ids, answers, prepared=data, config="zero_shot", split=split, model="m", sample=sample, **options
    )
    return path


def compute_color_share(data, config, *splits):
    types = [name for split in splits for name in data.read(config, split)["question_type"].to_pylist()]
    return 100 * types.count("color") / len(types)


@pytest.mark.parametrize(
    ("config", "split"), [("standard", "validation"), ("zero_shot", "validation"), ("zero_shot_strict", "test")]
)
def test_result_names_explicit_or_inferred_split(run, data, tmp_path, config, split):
    path = write_without_metadata(tmp_path / "p.json", data, config, split)
    result = run(path, "--config", config, "--split", split)
    assert result["accuracy"] == pytest.approx(compute_color_share(data, config, split))
    assert result["split"] == f"{config}/{split}@{data.get_config(config).fingerprint}"
    assert result["notes"][0] == data.notes(config)[0]
    assert run(path) == run(path, "--config", config) == result

    rows = data.read(config, split).to_pylist()[::-1]
    assert (
        score_split(data, config, split, [row["question_id"] for row in rows], list(map(predict_answer, rows)))
        == result
    )


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("unseen-words/model_seen.json", "paired_seen"),
        ("paired_seen/Unseen-0.json", "paired_unseen"),
        ("unseen-words/p.json", None),
        ("paired_unseen/p.json", None),
        ("x/foreseen.json", None),
        ("x/seen_vs_unseen.json", None),
    ],
)
def test_only_file_name_selects_among_configs_with_equal_rows(run, data, tmp_path, name, config):
    (path := tmp_path / name).parent.mkdir()
    result = run(write_without_metadata(path, data, "paired_seen", "test"))
    assert result["split"].startswith(f"{config}/test") if config else "with --config" in result


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("m-word_fold_1.json", "word_fold_1"),
        ("word-fold-10_unseen.json", "word_fold_10"),
        ("word_fold_12.json", None),
        ("zero_shot_strict.json", "zero_shot_strict"),
    ],
)
def test_config_name_matches_whole_words(tmp_path, name, config):
    (tmp_path / name).write_text('[{"question_id": 1, "answer": "a"}]')
    configs = ["zero_shot", "zero_shot_strict", "paired_unseen", "word_fold_1", "word_fold_10"]
    assert Predictions.read([tmp_path / name]).find_named_config(configs) == config


def test_join_with_prepared_split_is_verified(run, data, tmp_path):
    rows = data.read("zero_shot", "test", ["question_id", "question", "answer"]).to_pylist()
    (path := tmp_path / "p.json").write_text(json.dumps(rows))
    assert run(path, "--config", "zero_shot")["accuracy"] == 100
    assert "Omit --reference-type" in run(path, "--reference-type", "votes")
    path.write_text(json.dumps([row | {"question": "Which other question?"} for row in rows]))
    assert "'question' disagrees" in run(path, "--config", "zero_shot")


def test_validation_and_test_are_pooled(run, data, tmp_path):
    without_metadata = [
        write_without_metadata(tmp_path / f"{split}.json", data, "zero_shot", split) for split in ("validation", "test")
    ]
    recorded = [write_with_metadata(tmp_path / f"{split}.jsonl", data, split=split) for split in ("test", "validation")]
    result = run(
        without_metadata[0], "--pred_ann", without_metadata[1], "--config", "zero_shot", "--split", "validation+test"
    )
    assert result["accuracy"] == pytest.approx(compute_color_share(data, "zero_shot", "validation", "test"))
    assert (
        run(without_metadata[0], "--pred_ann", without_metadata[1])
        == run(recorded[0], "--pred_ann", recorded[1])
        == result
    )


def test_score_rejects_wrong_split(run, data, tmp_path):
    path = write_without_metadata(tmp_path / "p.json", data, "zero_shot", "validation")
    assert "does not match" in run(path, "--config", "zero_shot", "--split", "test")
    assert "Choose from train, validation, test" in run(path, "--config", "zero_shot", "--split", "dev")
    assert "Choose from standard" in run(path, "--config", "zeroshot")
    path.write_text('[{"question_id": 1, "answer": "a"}]')
    assert "identify no split" in run(path)


def test_sample_is_weighted_by_full_split_sizes(run, data, tmp_path):
    result = run(
        write_with_metadata(tmp_path / "p.json", data, Sample(2, seed=5)), "--config", "zero_shot", "--split", "test"
    )
    assert max(metrics["count"] for metrics in result["per_type"].values()) == 2
    assert result["accuracy"] == pytest.approx(compute_color_share(data, "zero_shot", "test"))
    assert "|sample:2-per-type,seed-5|" in result["signature"]
    assert any("Scored on a sample" in note for note in result["notes"])


def test_score_rejects_sample_without_valid_metadata(run, data, tmp_path):
    path = write_with_metadata(tmp_path / "p.json", data, Sample(2))
    assert "missing question ids" in run(shutil.copy(path, tmp_path / "copy.json"), "--config", "zero_shot")
    path.write_text(json.dumps(json.loads(path.read_text())[1:]))
    assert "missing question ids" in run(path, "--config", "zero_shot")


def test_metadata_supplies_matching_and_notes(run, data, tmp_path):
    path = tmp_path / "p.json"
    write_with_metadata(
        path, data, predict_answer=lambda row: f"It is {row['answer']}.", matching="lenient", notes=["Prompted."]
    )
    assert (run(path)["accuracy"], run(path)["notes"][-1]) == (100, "Prompted.")
    assert run(path, "--matching", "default")["accuracy"] == 0


@pytest.mark.parametrize(
    ("change", "message"), [({"fingerprint": "0"}, "another zero_shot split"), ({"zsvqa_predictions": 2}, "Upgrade")]
)
def test_score_rejects_metadata_of_other_split_or_newer_format(run, data, tmp_path, change, message):
    path, record = write_with_metadata(tmp_path / "p.json", data), tmp_path / "p.json.about.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | change))
    assert message in run(path)


def test_write_predictions_does_not_overwrite_foreign_file(data, tmp_path):
    path = write_with_metadata(tmp_path / "p.json", data)
    write_with_metadata(path, data, Sample(1))
    assert len(json.loads(path.read_text())) <= 12
    path.write_text("[]")
    with pytest.raises(ZsvqaError, match="did not write it"):
        write_with_metadata(path, data)
    assert path.read_text() == "[]"


def test_compare_uses_smallest_sample(zsvqa, prepared, data, tmp_path):
    full_split = write_without_metadata(tmp_path / "whole.json", data, "zero_shot", "test")
    sampled = write_with_metadata(tmp_path / "sampled.json", data, Sample(2))
    comparison = json.loads(zsvqa("compare", full_split, sampled, "--data", prepared, "--json").out)
    assert comparison["first"] == comparison["second"]
    assert comparison["p_values"]["accuracy"] == 1

    other_seed = write_with_metadata(tmp_path / "other.json", data, Sample(2, seed=1))
    assert "different seeds" in zsvqa("compare", sampled, other_seed, "--data", prepared).err
    standard = write_without_metadata(tmp_path / "standard.json", data, "standard", "validation")
    assert "same questions" in zsvqa("compare", full_split, standard, "--data", prepared).err


@given(st.lists(st.sampled_from("xyz"), min_size=1), st.integers(1, 5), st.integers(), st.randoms())
def test_sample_is_order_independent_and_nested(types, size, seed, random):
    rows = list(enumerate(types))

    def select_sample(per_type):
        return {rows[row] for row in Sample(per_type, seed).rows(*zip(*rows, strict=True))}

    sample = select_sample(size)
    assert Counter(category for _, category in sample) == {
        category: min(size, count) for category, count in Counter(types).items()
    }
    random.shuffle(rows)
    assert sample == select_sample(size) <= select_sample(size + 1)


def test_external_sample_matches_recorded_sample(run, data, tmp_path):
    recorded = write_with_metadata(tmp_path / "p.json", data, Sample(2, seed=5))
    external, full_split = (
        shutil.copy(recorded, tmp_path / "c.json"),
        write_without_metadata(tmp_path / "w.json", data, "zero_shot", "test"),
    )
    assert run(external, "--per-type", 2, "--seed", 5) == run(full_split, "--per-type", 2, "--seed", 5) == run(recorded)
    assert "missing question ids" in run(external, "--per-type", 2, "--config", "zero_shot")


def test_pooling_rejects_different_models_in_any_order(run, data, tmp_path):
    test = write_with_metadata(tmp_path / "test.json", data, details={"prompt": "a", "rows": "test"}, cut_off=2)
    for name, settings in enumerate(
        [{"matching": "lenient", "details": {"prompt": "a"}}, {"details": {"prompt": "b"}}]
    ):
        other = write_with_metadata(tmp_path / f"{name}.json", data, split="validation", **settings)
        assert "not one model's" in run(test, "--pred_ann", other)
        assert run(test, "--pred_ann", other) == run(other, "--pred_ann", test)
    same = write_with_metadata(tmp_path / "same.json", data, split="validation", details={"prompt": "a"}, cut_off=1)
    assert run(test, "--pred_ann", same) == run(same, "--pred_ann", test)
    assert any(note.startswith("3 of ") and "cut off" in note for note in run(test, "--pred_ann", same)["notes"])


@pytest.mark.parametrize("config", ["zero_shot", "zero_shot_strict", "paired_unseen", "paired_seen"])
def test_breakdown_matches_reference_implementation(data, config):
    rows, word_info = data.read(config, "test").to_pylist(), data.held_out_words(config)
    trained = {
        word for row in data.read(config, "train").to_pylist() for word in row["question_words"] + row["answer_words"]
    }
    most_frequent = Counter(word for row in rows for word in row["held_out_words"]).most_common(1)[0]
    scores = defaultdict(list)
    for row in rows:
        words = set(row["held_out_words"])
        row["is_correct"] = most_frequent[0] not in words and row["question_id"] % 4 > 0
        groups = {("place", "answer" if words & set(row["answer_words"]) else "question" if words else "control")}
        groups |= {("part_of_speech", word_info[word].part_of_speech) for word in words}
        seen = "seen_in_training" if config == "paired_seen" else "seen_under_another_type"
        for group in groups | ({("novelty", "new" if words - trained else seen)} if words else set()):
            scores[group].append(100 * row["is_correct"])

    answers = [row["answer"] if row["is_correct"] else "" for row in rows]
    result = score_split(data, config, "test", [row["question_id"] for row in rows], answers)
    *sections, (_, words) = result["breakdown"].items()
    actual = {(category, name): group for category, groups in sections for name, group in groups.items()}
    assert set(actual) == set(scores)
    for name, group in actual.items():
        assert (group["count"], group["accuracy"]) == pytest.approx((len(scores[name]), fmean(scores[name])))
        assert group["interval"][0] <= group["accuracy"] <= group["interval"][1]
    assert [(word["word"], word["count"]) for word in words[:1]] == ([most_frequent] if most_frequent[1] >= 5 else [])
    text = format_result(result)
    assert "in the question" in text
    assert f"Split: {result['split']}" in text


def test_sample_rows_accepts_datasets_columns(run, prepared, tmp_path):
    rows = zsvqa_hf.load(prepared, "zero_shot")["test"]
    sample = rows.select(Sample(2).rows(rows["question_id"], rows["question_type"]))
    sample.select_columns(["question_id", "answer"]).to_json(tmp_path / "p.jsonl")
    result = run(tmp_path / "p.jsonl", "--per-type", 2)
    assert (result["accuracy"], result["count"]) == (pytest.approx(100), len(sample))


@pytest.mark.slow
def test_breakdown_imports_no_heavy_module(prepared, data, tmp_path):
    flags = [
        "--data",
        prepared,
        "--pred_ann",
        write_without_metadata(tmp_path / "unseen.json", data, "paired_unseen", "test"),
    ]
    process = run_cli_process("score", *flags, env={**os.environ, "PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.split("|")[-1].strip() for line in process.stderr.splitlines()}
    assert "truly new" in process.stdout
    assert not imported & {"torch", "spacy", "datasets", "pandas", "scipy", "matplotlib"}
