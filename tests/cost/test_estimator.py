"""The estimator's calibration on a few trials. benchmarks/calibration.py runs every scenario with more."""

import numpy as np
import pytest
from support.cost_simulation import SCENARIOS, measure_calibration

from zsvqa_hf.cost.estimator import adjust_holm


@pytest.mark.slow
@pytest.mark.parametrize(("fold_count", "seed_count"), [(6, 1), (None, 3)])
def test_intervals_cover_the_true_cost(fold_count, seed_count):
    result = measure_calibration(SCENARIOS["all together"], fold_count, seed_count, trial_count=400)
    assert 0.92 <= result.coverage <= 0.99
    assert max(result.accuracy_false_positives, result.cost_false_positives) <= 0.08


def test_holm_adjustment_is_stepwise_and_monotonic():
    assert adjust_holm([0.01, 0.04, 0.03, 0.005]) == pytest.approx([0.03, 0.06, 0.06, 0.02])
    p_values = np.random.default_rng(0).random(20) ** 4
    adjusted = np.array(adjust_holm(p_values))
    assert (p_values <= adjusted).all() and (adjusted <= np.minimum(20 * p_values, 1)).all()
    assert (np.diff(adjusted[p_values.argsort()]) >= 0).all()
