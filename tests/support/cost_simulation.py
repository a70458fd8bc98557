"""Simulated experiments with a known cost, shared by the tests and benchmarks/calibration.py."""

from typing import NamedTuple

import numpy as np

from zsvqa_hf.cost.estimator import NO_WORD, Design, ModelScores, Term, estimate_mean

ROW_COUNT, IMAGE_COUNT, WORD_COUNT = 2400, 800, 300
TRUE_COST = 10  # in points


class Scenario(NamedTuple):
    zipf_exponent: float  # at 1, the three most frequent words are in 29% of the rows with a word
    effect_std: float  # between words
    run_std: float  # of a run's accuracy on all rows
    unseen_std: float  # of a run's accuracy on its held-out words alone


SCENARIOS = {
    "equal words": Scenario(0, 0, 0, 0),
    "unequal effects": Scenario(0.5, 0.15, 0, 0),
    "frequent words": Scenario(1, 0.15, 0, 0),
    "noisy training": Scenario(0.5, 0.05, 0.02, 0.01),
    "all together": Scenario(1, 0.15, 0.02, 0.01),
}


class Calibration(NamedTuple):
    coverage: float
    net_coverage: float | None
    accuracy_false_positives: float
    cost_false_positives: float


def draw_design(rng, scenario, fold_count):
    """Return the design, and each row's word. `fold_count=None` is a pair that holds out a third of the words."""
    frequencies = np.arange(1.0, WORD_COUNT + 1) ** -scenario.zipf_exponent
    words = rng.choice(WORD_COUNT, ROW_COUNT, p=frequencies / frequencies.sum())
    if fold_count:
        conditions = rng.random((WORD_COUNT // fold_count, fold_count)).argsort().ravel()[words]
        is_seen = np.arange(fold_count)[:, None] != conditions
    else:
        words = np.where(rng.random(WORD_COUNT)[words] < 1 / 3, words, NO_WORD)
        conditions, is_seen = np.ones(ROW_COUNT, int), np.array([[True], [False]]).repeat(ROW_COUNT, 1)
    images = rng.integers(IMAGE_COUNT, size=ROW_COUNT)
    return Design(np.arange(ROW_COUNT), conditions, is_seen, words, images, np.ones(ROW_COUNT))


def draw_model(rng, scenario, design, seed_count, difficulty, cost=TRUE_COST):
    """Draw a model with word and image effects of its own. Its expected cost is `cost` points."""
    effects = cost / 100 + np.sqrt(3) * rng.uniform(-1, 1, WORD_COUNT)[design.word] * scenario.effect_std
    effects += rng.uniform(-0.05, 0.05, IMAGE_COUNT)[design.image]
    conditions = []
    for index in range(len(design.is_seen)):
        is_unseen = (design.condition == index) & (design.word != NO_WORD)
        shifts, unseen_shifts = (rng.normal(0, std, (seed_count, 1)) for std in scenario[2:])
        probabilities = 0.55 + shifts - is_unseen * (effects + unseen_shifts)
        # Runs agree on most rows, as real ones do.
        thresholds = np.where(rng.random(probabilities.shape) < 0.7, difficulty, rng.random(probabilities.shape))
        conditions.append(100.0 * (thresholds < probabilities))
    return ModelScores(design, conditions)


def measure_calibration(scenario, fold_count, seed_count, trial_count):
    rng, outcomes = np.random.default_rng(0), []
    for _ in range(trial_count):
        design, difficulty = draw_design(rng, scenario, fold_count), rng.random(ROW_COUNT)
        first, second = (draw_model(rng, scenario, design, seed_count, difficulty) for _ in range(2))
        group, cost = np.flatnonzero(design.word != NO_WORD), Term(first, 1, -1)
        intervals = [estimate_mean([cost], group, net_of_control=net).interval for net in (False, not fold_count)]
        comparisons = [Term(first, 0, -1), Term(second, 0, 1)], [cost, Term(second, -1, 1)]
        outcomes.append(
            [low <= TRUE_COST <= high for low, high in intervals]
            + [estimate_mean(terms, group).p < 0.05 for terms in comparisons]
        )
    result = Calibration(*np.mean(outcomes, axis=0).tolist())
    return result._replace(net_coverage=None) if fold_count else result
