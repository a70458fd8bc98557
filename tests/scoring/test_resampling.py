"""The intervals and the paired test, against reference implementations and simulations."""

import numpy as np
import pytest
from scipy import stats

from zsvqa_hf.metrics import LABELS
from zsvqa_hf.scoring import compare, score


def simulate_columns(seed, images=400, answers=300):
    """Simulate images of varying difficulty, and a long tail of rare answers with low accuracy."""
    rng = np.random.default_rng(seed)
    image = np.repeat(np.arange(images), rng.poisson(3, images) + 1)
    question_type = rng.choice(3, len(image), p=[0.6, 0.3, 0.1])
    frequency = 1 / np.arange(1, answers + 1)
    answer = rng.choice(answers, len(image), p=frequency / frequency.sum())
    correct = rng.random(len(image)) < rng.beta(2, 2, images)[image] / (1 + answer / 10)
    return np.where(correct, answer, -1), answer, question_type, image + seed * images


@pytest.mark.slow
def test_intervals_match_reference_cluster_bootstrap():
    predictions, references, types, images = simulate_columns(0)
    rng, resamples = np.random.default_rng(1), []
    for _ in range(4000):
        weights = np.bincount(rng.integers(400, size=400), minlength=400)[images]
        correct = 100 * weights * (predictions == references)
        per_type = np.bincount(types, correct) / np.bincount(types, weights)
        resamples.append([correct.sum() / weights.sum(), per_type.mean(), stats.hmean(per_type), per_type[2]])
    intervals = score(predictions, references, types, images)["intervals"]
    actual = [*map(intervals.get, ("accuracy", "arithmetic_mpt", "harmonic_mpt")), intervals["per_type"][2]["accuracy"]]
    for (low, high), expected in zip(actual, np.percentile(resamples, [2.5, 97.5], axis=0).T, strict=True):
        assert [low, high] == pytest.approx(expected, abs=0.08 * (high - low))


@pytest.mark.parametrize("answers", [10, 300, 5000])
@pytest.mark.slow
def test_intervals_have_nominal_coverage_and_width(answers):
    results = [score(*simulate_columns(seed, answers=answers)) for seed in range(200)]
    for key in LABELS:
        values = np.array([result[key] for result in results])
        low, high = np.transpose([result["intervals"][key] for result in results])
        assert np.mean((low <= values.mean()) & (values.mean() <= high)) >= 0.89, key
        tolerance = (
            0.4 if key.endswith(("geometric_mpt", "harmonic_mpt")) else 0.25
        )  # these extend up to the unbiased mean
        assert np.mean(high - low) == pytest.approx(3.92 * values.std(), rel=tolerance), key


def test_repeated_questions_do_not_narrow_intervals():
    columns = simulate_columns(0)
    repeated = score(*(np.repeat(column, 9) for column in columns))
    assert repeated["intervals"]["harmonic_mpt"] == pytest.approx(score(*columns)["intervals"]["harmonic_mpt"])


def test_per_type_interval_is_independent_of_other_types():
    predictions, references, _, images = simulate_columns(0)
    types = np.arange(len(images)) % 40
    joint = score(predictions, references, types, images)["intervals"]["per_type"]
    for question_type in (0, 17, 39):
        separate = score(*(column[types == question_type] for column in (predictions, references, types, images)))
        for key, interval in separate["intervals"]["per_type"][question_type].items():
            assert joint[question_type][key] == pytest.approx(interval, abs=1e-3)


def test_single_image_gives_near_full_interval():
    low, high = score(["a", "x"] * 20, ["a", "b"] * 20, ["t"] * 40, ["cat.jpg"] * 40)["intervals"]["accuracy"]
    assert low < 2 and high > 98


@pytest.mark.parametrize("size", [1, 5, 26, 400])
def test_constant_scores_give_exact_binomial_interval(size):
    result = score([1] * size + [0] * size, [1] * 2 * size, ["right"] * size + ["wrong"] * size, range(2 * size))
    for name, correct in (("right", size), ("wrong", 0)):
        exact = 100 * np.array(stats.binomtest(correct, size).proportion_ci())
        for interval in result["intervals"]["per_type"][name].values():
            assert interval == pytest.approx(exact, abs=0.2)
    assert all(low < high for low, high in map(result["intervals"].get, LABELS))


@pytest.mark.parametrize("size", [3, 10, 26])
@pytest.mark.parametrize("per_image", [1, 3])
@pytest.mark.slow
def test_intervals_have_nominal_coverage_on_small_types(size, per_image):
    rng, true_accuracy = np.random.default_rng(size), np.array([0.03, 0.1, 0.5, 0.9, 0.97, 0.995])
    types, images = np.repeat(range(6), size * per_image), np.repeat(range(6 * size), per_image)
    expected = 100 * np.array(
        [
            *true_accuracy,
            true_accuracy.mean(),
            true_accuracy.mean(),
            stats.gmean(true_accuracy),
            stats.hmean(true_accuracy),
        ]
    )
    covered = []
    for trial in range(150):
        correct = (rng.random(6 * size)[images] < true_accuracy[types]).astype(int)
        intervals = score(correct, np.ones_like(correct), types, images + 1000 * trial)["intervals"]
        type_intervals = [metrics["accuracy"] for metrics in intervals["per_type"].values()]
        low, high = np.transpose([*type_intervals, *map(intervals.get, list(LABELS)[:4])])
        covered.append((low <= expected) & (expected <= high))
    assert np.mean(covered, axis=0).min() >= 0.92


def test_result_without_image_ids_has_no_intervals():
    result = score(["a"], ["a"], ["t"])
    assert "intervals" not in result
    assert "bootstrap" not in result["signature"]


@pytest.mark.parametrize(("only_first", "only_second"), [(0, 0), (0, 4), (5, 15), (30, 22), (0, 40)])
def test_paired_test_equals_sign_test_with_one_question_per_image(only_first, only_second):
    first = [1] * only_first + [0] * only_second + [1, 0] * 50
    second = [0] * only_first + [1] * only_second + [1, 0] * 50
    n = len(first)
    comparison = compare(first, second, [1] * n, ["t"] * n, range(n))
    exact = stats.binomtest(only_first, only_first + only_second).pvalue if only_second else 1
    # Within four standard errors of 10,000 trials.
    assert [comparison["p_values"][key] for key in LABELS] == pytest.approx(
        [exact] * 7, abs=0.04 * (exact * (1 - exact)) ** 0.5 + 2e-4
    )
    assert comparison["difference"]["accuracy"] == pytest.approx(100 * (only_second - only_first) / n)


def test_gain_on_single_image_is_not_significant():
    first, second = [0] * 40 + [1] * 60, [1] * 100
    assert compare(first, second, second, ["t"] * 100, [0] * 40 + list(range(1, 61)))["p_values"]["accuracy"] == 1


def test_paired_test_detects_gain_within_overlapping_intervals():
    first, references, types, images = simulate_columns(0)
    second = np.where(np.arange(len(first)) % 50 == 0, references, first)
    comparison = compare(first, second, references, types, images)
    assert comparison["first"]["intervals"]["accuracy"][1] > comparison["second"]["accuracy"]
    assert comparison["intervals"]["accuracy"][0] > 0
    assert comparison["p_values"]["accuracy"] < 0.001
    assert comparison["p_values"]["normalized_harmonic_mpt"] < 0.01
