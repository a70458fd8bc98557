"""`effect` on the paired configs."""

# ruff: noqa: F811

import json
import shutil

import pytest
from support.known_cost import synthetic_data, write_answers  # noqa: F401

import zsvqa_hf
from zsvqa_hf.scoring.predictions import write_predictions

pytestmark = pytest.mark.slow


def test_effect_detects_synthetic_cost_after_training(synthetic_data, tmp_path, zsvqa):
    seen, unseen = (tmp_path / config for config in ("paired_seen", "paired_unseen"))
    for run in (seen, unseen):
        flags = ["--config", run.name, "--model", "bow", "--epochs", 15, "--learning-rate", 0.05]
        assert zsvqa("train", "--data", synthetic_data.root, "--output", run, *flags).code == 0
    effect = zsvqa_hf.effect(synthetic_data, seen, unseen)
    assert effect["question"]["interval"][0] > 50
    assert effect["control"]["interval"][0] <= 0 <= effect["control"]["interval"][1]
    assert effect["answer"] == {"count": 0} | dict.fromkeys(["seen", "unseen", "cost", "interval", "p"])
    assert effect["words"][0]["word"] in synthetic_data.held_out_words("paired_unseen")

    command = ["effect", "--data", synthetic_data.root]
    assert json.loads(zsvqa(*command, "--seen", seen, "--unseen", unseen, "--json").out) == effect
    assert f"{effect['question']['cost']:+.1f}" in zsvqa(*command, "--seen", seen, "--unseen", unseen).out
    assert "made on paired_unseen, not paired_seen" in zsvqa(*command, "--seen", unseen, "--unseen", seen).err
    copy = shutil.copytree(seen, tmp_path / "copy")
    assert "are the same seed" in zsvqa(*command, "--seen", seen, copy, "--unseen", unseen).err
    record = json.loads((copy / "run.json").read_text())
    record["settings"] |= {"seed": 1, "epochs": 16}
    (copy / "run.json").write_text(json.dumps(record))
    assert "seed and config: epochs." in zsvqa(*command, "--seen", seen, copy, "--unseen", unseen).err
    shutil.rmtree(copy)
    zsvqa_hf.train(synthetic_data, "standard", "bow", tmp_path / "standard", epochs=1)
    assert zsvqa_hf.effect(synthetic_data, runs=tmp_path) == effect
    assert zsvqa_hf.compare(unseen, seen, data=synthetic_data)["difference"]["accuracy"] > 10


def test_effect_of_external_files_reports_cost_by_type(synthetic_data, write_answers):
    seen = [write_answers(f"a{seed}.csv") for seed in range(2)]
    unseen = [
        write_answers(f"b{seed}.csv", lambda row: row["held_out_words"] and row["question_type"] == "a")
        for seed in range(2)
    ]
    effect = zsvqa_hf.effect(synthetic_data, seen, unseen)
    a, b = (effect["per_type"][name]["question"] for name in "ab")
    assert (a["cost"], b["cost"], b["p"], effect["control"]["cost"]) == pytest.approx((100, 0, 1, 0))
    assert b["interval"][0] < 0 < b["interval"][1]
    assert effect["question"]["cost"] == pytest.approx(100 * a["count"] / (a["count"] + b["count"]))
    assert effect["seeds"] == {"seen": 2, "unseen": 2}
    assert "nonzero_control" not in [warning["code"] for warning in effect["warnings"]]
    assert zsvqa_hf.effect(synthetic_data, seen, unseen, per_type=40)["per_type"]["a"]["question"]["count"] < 40


def test_effect_warns_about_nonzero_control(synthetic_data, write_answers):
    effect = zsvqa_hf.effect(
        synthetic_data, write_answers("a.csv"), write_answers("b.csv", lambda row: row["question_id"] % 5 == 0)
    )
    assert "control is far from zero" in effect["notes"][-1]
    net = effect["question"]["net"]
    assert net["cost"] == pytest.approx(effect["question"]["cost"] - effect["control"]["cost"])
    assert net["interval"][0] < 0 < net["interval"][1]


def test_effect_rejects_inconsistent_conditions(synthetic_data, write_answers, tmp_path):
    def write_with_metadata(name, config, **metadata):
        rows = synthetic_data.read(config, "test", ["question_id", "answer"])
        write_predictions(
            tmp_path / name, *rows, prepared=synthetic_data, config=config, split="test", model="m", **metadata
        )
        return tmp_path / name

    a, b = write_answers("a.csv"), write_answers("b.csv")
    for seen, unseen, message in [
        (a, a, "both contain"),
        ([a, a], b, "the same seed"),
        ([], b, "no predictions"),
        (write_answers("m-unseen.csv"), write_answers("m-seen.csv"), "swapped"),
        ([a, write_answers("m-unseen-1.csv")], [b, write_answers("m-seen-1.csv")], "swapped"),
        (write_answers("blip-seen.csv"), write_answers("vilt-unseen.csv"), "different models: blip, vilt"),
        (a, write_with_metadata("1.json", "paired_seen"), "made on paired_seen, not paired_unseen"),
        (a, write_with_metadata("2.json", "paired_unseen", trained_on="zero_shot"), "made on zero_shot"),
    ]:
        with pytest.raises(zsvqa_hf.ZsvqaError, match=message):
            zsvqa_hf.effect(synthetic_data, seen, unseen)
    assert zsvqa_hf.effect(synthetic_data, a, write_with_metadata("3.json", "paired_seen", trained_on="paired_unseen"))
