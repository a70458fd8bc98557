"""`effect` on the word folds."""

import json
import zlib

import numpy as np
import pyarrow.parquet as pq
import pytest
from support import corpora

import zsvqa_hf
from zsvqa_hf.scoring.predictions import write_predictions

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    directory = tmp_path_factory.mktemp("folds")
    rows = corpora.make_rows(3000)
    for index, row in enumerate(rows):
        if index % 3 == 0:  # a question that occurs once
            row["question"] += f" #{index}"
        if index % 10 == 0:  # an infrequent answer
            row["answer"] = f"item{index % 310}"
    source = corpora.write_csv(directory / "rows.csv", rows)
    return zsvqa_hf.Prepared.open(zsvqa_hf.prepare(source, directory / "data", folds=6))


def is_correct(row, config, *, seen=80, unseen=40):
    return zlib.crc32(f"{row['question_id']} {config}".encode()) % 100 < (unseen if row["held_out_words"] else seen)


@pytest.fixture
def write_model(data, tmp_path):
    def write(pattern, split="test", **accuracies):
        paths = []
        for config in data.list_family_configs("word_fold"):
            records = [
                {
                    "question_id": row["question_id"],
                    "answer": row["answer"] if is_correct(row, config, **accuracies) else "?",
                }
                for row in data.read(config, split).to_pylist()
            ]
            paths.append(tmp_path / pattern.format(config=config, index=len(paths)))
            paths[-1].parent.mkdir(exist_ok=True)
            paths[-1].write_text(json.dumps(records))
        return paths

    return write


@pytest.mark.parametrize("split", ["test", "validation"])
def test_costs_equal_a_direct_computation(data, write_model, split):
    configs = data.list_family_configs("word_fold")
    rows = {config: data.read(config, split).to_pylist() for config in configs}
    training = {config: set(data.read(config, "train")["question"].to_pylist()) for config in configs}
    expected = {}
    for config in configs:
        for index, (row, location) in enumerate(zip(rows[config], data.word_places(config, split), strict=True)):
            seen = [name for name in configs if not rows[name][index]["held_out_words"]]
            if location != "control" and seen:
                scores = np.mean([is_correct(rows[name][index], name) for name in seen]), is_correct(row, config)
                text = "memorized" if any(row["question"] in training[name] for name in seen) else "new"
                for key in ((location,), ("by_question_text", text, location)):
                    expected.setdefault(key, []).append(scores)

    effect = zsvqa_hf.effect(data, runs=write_model("m_{config}.json", split), split=split)
    assert len(expected) > 3 and effect["control"]["count"] == 0
    for key, scores in expected.items():
        cost = effect[key[0]] if len(key) == 1 else effect[key[0]][key[1]][key[2]]
        seen, unseen = 100 * np.mean(scores, axis=0)
        actual = [cost[name] for name in ("count", "seen", "unseen", "cost")]
        assert actual == pytest.approx([len(scores), seen, unseen, seen - unseen])
    assert effect["question"]["interval"][0] < 40 < effect["question"]["interval"][1]
    for key in ("per_type", "by_frequency", "by_part_of_speech"):
        assert sum(costs["question"]["count"] for costs in effect[key].values()) == effect["question"]["count"]


def test_models_are_ranked_by_unseen_accuracy_and_not_by_cost(data, write_model, zsvqa):
    files = [
        *write_model("strong/{config}.json"),
        *write_model("constant_{config}.json", seen=0, unseen=0),
        *write_model("memorizing_{config}.json", unseen=0),
    ]
    result = zsvqa_hf.effect(data, runs=files)
    tests = {
        (item["first"], item["second"], item["measure"]): item
        for item in result["comparisons"]
        if item["location"] == "question"
    }
    assert result["models"]["constant"]["question"]["cost"] == 0
    assert result["comparisons"][0]["measure"] == "unseen"
    assert tests["strong", "constant", "unseen"]["better"] == "strong"
    assert (
        tests["strong", "constant", "cost"]["difference"] < -30
        and tests["strong", "constant", "cost"]["better"] is None
    )
    assert tests["constant", "memorizing", "unseen"]["p"] is tests["constant", "memorizing", "cost"]["p"] is None
    assert json.loads(zsvqa("effect", "--data", data.root, "--runs", *files, "--json").out) == result
    assert "Holm's correction" in zsvqa("effect", "--data", data.root, "--runs", *files).out


def test_per_example_file_reproduces_the_unseen_accuracy(data, write_model, tmp_path):
    effect = zsvqa_hf.effect(data, runs=write_model("{config}.json"), per_example=tmp_path / "rows.parquet")
    rows = pq.read_table(tmp_path / "rows.parquet").to_pylist()
    scores = [row["score"] for row in rows if (row["role"], row["word_location"]) == ("unseen", "question")]
    assert (len(scores), 100 * np.mean(scores)) == pytest.approx(
        (effect["question"]["count"], effect["question"]["unseen"])
    )


def test_inputs_are_declared_or_rejected(data, write_model):
    named, unnamed = write_model("m_{config}.json"), write_model("{index}.json")
    declared = [f"word_fold_{index}={path}" for index, path in enumerate(unnamed)]
    assert zsvqa_hf.effect(data, runs=declared) == zsvqa_hf.effect(data, runs=named)
    seeds = zsvqa_hf.effect(data, runs=write_model("seed0/m_{config}.json") + write_model("seed1/m_{config}.json"))
    assert set(seeds["seeds"].values()) == {2}
    for runs, message in [
        (unnamed, "contains no config"),
        (named[1:], "no run or file for word_fold_0"),
        (named + write_model("other/m_{config}.json"), "the same seed of m"),
        ([], "either `runs=`"),
    ]:
        with pytest.raises(zsvqa_hf.ZsvqaError, match=message):
            zsvqa_hf.effect(data, runs=runs)


def test_recorded_vlm_gets_the_pretraining_warning(data, tmp_path):
    for config in data.list_family_configs("word_fold"):
        rows = data.read(config, "test", ["question_id", "answer"])
        record = {"config": config, "split": "test", "model": "vlm", "matching": "lenient"}
        write_predictions(tmp_path / f"{config}.json", *rows, prepared=data, **record)
    effect = zsvqa_hf.effect(data, runs=sorted(tmp_path.glob("*.json")))
    assert "pretrained_text_encoder" in [warning["code"] for warning in effect["warnings"]]
    with pytest.raises(zsvqa_hf.ZsvqaError, match="made on word_fold_0, not word_fold_1"):
        zsvqa_hf.effect(data, runs=f"word_fold_1={tmp_path / 'word_fold_0.json'}")
