"""The tests over several seeds, on data with known expected values."""

# ruff: noqa: F811

from dataclasses import replace

import numpy as np
import pytest
from support.known_cost import synthetic_data, write_answers  # noqa: F401

import zsvqa_hf
from zsvqa_hf.io.columns import Column, ListColumn
from zsvqa_hf.metrics import ScoringSpec, bootstrap_groups
from zsvqa_hf.scoring import Sample
from zsvqa_hf.scoring.arrays import build_references
from zsvqa_hf.scoring.breakdown import HeldOut
from zsvqa_hf.scoring.comparisons import compare_models
from zsvqa_hf.scoring.resampling import estimate_contrast
from zsvqa_hf.scoring.results import AlignedPredictions
from zsvqa_hf.splits.config import HeldOutWord

ROW_COUNT = 900
LOCATIONS = np.arange(ROW_COUNT) % 3
WORD_INFO = {"word": HeldOutWord("noun", False)}
IMAGE_IDS = np.arange(ROW_COUNT) // 6


class Simulation:
    """Images vary in difficulty for all models, and a seed shifts all success probabilities of its model."""

    def __init__(self, trial):
        self.rng = np.random.default_rng(trial)
        self.probability = self.rng.uniform(0.3, 0.7, ROW_COUNT)[IMAGE_IDS]
        held_out = HeldOut(
            LOCATIONS, ListColumn(Column.from_values(["word"] * 600), (LOCATIONS < 2).astype(int)), WORD_INFO, ""
        )
        references = build_references(np.ones(ROW_COUNT, int), np.zeros(ROW_COUNT, int), IMAGE_IDS + ROW_COUNT * trial)
        self.references = replace(references, held_out=held_out)

    def draw_seeds(self, count, noise=0.0, loss=(0, 0, 0)):
        probabilities = self.probability - np.array(loss)[LOCATIONS] + self.rng.normal(0, noise, (count, 1))
        answers = (self.rng.random(probabilities.shape) < probabilities).astype(int)
        return [AlignedPredictions(Column.from_values(seed), self.references, ScoringSpec("exact")) for seed in answers]


@pytest.mark.parametrize(("first", "second"), [(3, 3), (2, 2), (1, 3)])
@pytest.mark.parametrize("noise", [0.02, 0.08])
@pytest.mark.slow
def test_contrast_false_positive_rate_with_seed_noise(first, second, noise):
    def resample_seeds(simulation, count):
        return [
            bootstrap_groups(seed_value.example_scores, seed_value.require_images(), [np.arange(ROW_COUNT)])
            for seed_value in simulation.draw_seeds(count, noise)
        ]

    p = [
        estimate_contrast([resample_seeds(sim, first)], [resample_seeds(sim, second)]).p[0]
        for sim in map(Simulation, range(400))
    ]
    assert 0.005 < np.mean(np.less(p, 0.05)) <= 0.07


def test_outlier_seed_is_significant_only_without_other_seeds():
    simulation = Simulation(0)
    first = simulation.draw_seeds(3)
    second = [seed for loss in (-0.12, 0.05, 0) for seed in simulation.draw_seeds(1, loss=[loss] * 3)]
    assert compare_models(first[:1], second[:1])["p_values"]["accuracy"] < 0.001
    comparison = compare_models(first, second)
    assert comparison["p_values"]["accuracy"] > 0.3
    accuracies = [seed.build_result()["accuracy"] for seed in second]
    assert comparison["second"]["accuracy"] == pytest.approx(np.mean(accuracies))
    assert comparison["second"]["std"]["accuracy"] == pytest.approx(np.std(accuracies, ddof=1))
    groups = comparison["second"]["breakdown"]["place"].values()
    assert np.mean([group["accuracy"] for group in groups]) == pytest.approx(np.mean(accuracies))
    assert compare_models(first, simulation.draw_seeds(3, 0.01, [-0.12] * 3))["p_values"]["harmonic_mpt"] < 0.01


def test_compare_accepts_seeds_as_lists_or_matrix():
    first, second = np.random.default_rng(0).integers(2, size=(2, 3, 50))
    expected = [1] * 50, ["t"] * 50, range(50)
    comparison = zsvqa_hf.compare(first, second, *expected)
    assert comparison == zsvqa_hf.compare(first.tolist(), second.tolist(), *expected)
    assert comparison["difference"]["accuracy"] == pytest.approx(100 * (second.mean() - first.mean()))
    assert "single seed" in zsvqa_hf.compare(first, second[0], *expected)["notes"][0]


@pytest.mark.slow
def test_compare_command_accepts_multiple_seeds(synthetic_data, write_answers, zsvqa):
    first = [
        write_answers(f"a{seed}.csv", lambda row, seed_value=seed: row["question_id"] % (3 + seed_value) == 0)
        for seed in range(3)
    ]
    second = [write_answers(f"b{seed}.csv") for seed in range(3)]
    flags = ["--data", synthetic_data.root, "--config", "paired_unseen"]
    out = zsvqa("compare", "--first", *first, "--second", *second, *flags).out
    assert "100.0 ± 0.0" in next(line for line in out.splitlines() if line.startswith("Simple accuracy"))
    assert "--first A1 A2 A3" in zsvqa("compare", *first, *flags).err


@pytest.mark.slow
def test_sample_breakdown_uses_simple_accuracy_weights(synthetic_data, write_answers):
    path = write_answers("unseen.csv", lambda row: row["question_type"] == "a")
    result = zsvqa_hf.score(path, data=synthetic_data, per_type=50, seed=3)
    rows = synthetic_data.read("paired_unseen", "test")
    assert result["count"] == len(Sample(50, 3).rows(rows["question_id"], rows["question_type"])) == 100
    groups = result["breakdown"]["place"].values()
    assert sum(group["count"] * group["accuracy"] for group in groups) / 100 == pytest.approx(result["accuracy"])
