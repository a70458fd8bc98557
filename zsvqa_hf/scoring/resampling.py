"""Significance tests: the paired randomization test, and the t-test over seeds and images."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from zsvqa_hf.metrics import OFFSET_BITS, ExampleScores, Resampled, compute_metrics, sum_weighted_by_image

TRIAL_COUNT = 10_000


def _draw_swaps() -> np.ndarray:
    """Return (offset, trial): 1 where the two models exchange their predictions on an image."""
    swaps = np.random.RandomState(0).permutation(2**OFFSET_BITS + TRIAL_COUNT).astype("f4") % 2
    return sliding_window_view(swaps, TRIAL_COUNT)


def compute_p_values(first: ExampleScores, second: ExampleScores, images: np.ndarray) -> np.ndarray:
    """Return each metric's two-sided p-value under a randomization test that swaps the models' scores by image."""
    gain = second.scores - first.scores
    values = [gain, gain / first.cell_counts[first.cells]]
    (score_sums, normalized_sums), _ = sum_weighted_by_image(values, first.types.codes, images, _draw_swaps())
    shifts = 100 * score_sums / first.counts, 100 * normalized_sums / first.answers_per_type

    def compute_swapped_metrics(examples: ExampleScores, sign: int) -> np.ndarray:
        accuracy, normalized = examples.accuracy + sign * shifts[0], examples.normalized + sign * shifts[1]
        # Rounding error at zero would inflate the geometric mean.
        return compute_metrics(accuracy * (accuracy > 1e-5), normalized * (normalized > 1e-5), examples.sizes)

    observed = np.abs(second.metrics - first.metrics)
    is_as_extreme = (
        np.abs(compute_swapped_metrics(second, -1) - compute_swapped_metrics(first, 1)) >= observed * (1 - 1e-5) - 1e-6
    )
    return (is_as_extreme.sum(0) + 1) / (TRIAL_COUNT + 1)


class Contrast(NamedTuple):
    value: np.ndarray  # (metric,)
    intervals: np.ndarray  # (metric, 2)
    p: np.ndarray  # (metric,): two-sided, against zero


def estimate_contrast(added: Sequence[Sequence[Resampled]], subtracted: Sequence[Sequence[Resampled]] = ()) -> Contrast:
    """Estimate a signed sum of means over seeds, with uncertainty over both seeds and images.

    This is the Multi-Bootstrap (Sellam et al., 2021) with the seed component in closed form. Resampling a few seeds
    underestimates their variance and ignores the uncertainty of that estimate. So the variance is the unbiased
    estimate, and the test is Student's t with Welch-Satterthwaite degrees of freedom.

    Args:
        added: The terms with a positive sign. Each term is one model's seeds.
        subtracted: The terms with a negative sign.

    Returns:
        Each metric's estimate, 95% interval and p-value.
    """
    from scipy.special import stdtr, stdtrit  # slow to import, and only tests over seeds need it

    terms = [(1, seeds) for seeds in added] + [(-1, seeds) for seeds in subtracted]
    value = np.sum([sign * np.mean([seed.observed for seed in seeds], axis=0) for sign, seeds in terms], axis=0)
    resamples = np.sum([sign * np.mean([seed.replicates for seed in seeds], axis=0) for sign, seeds in terms], axis=0)
    # If a few images all have the same score, the replicates have no variance. A minimum standard error of two images'
    # weight approximates the exact binomial interval.
    points_per_image = np.mean([seed.points_per_image for _, seeds in terms for seed in seeds], axis=0)
    image_variance = np.maximum(resamples.var(0), (2 * points_per_image) ** 2)
    satterthwaite_denominator = image_variance**2 / np.maximum(100 / points_per_image - 2, 1)

    seed_variance = np.zeros_like(value)
    multi_seed_terms = [seeds for _, seeds in terms if len(seeds) > 1]
    for seeds in multi_seed_terms:
        # A term with one seed has no variance estimate, so it is assigned the mean variance of the others.
        weight = 1 / len(seeds) + (len(terms) - len(multi_seed_terms)) / len(multi_seed_terms)
        variance = np.var([seed.observed for seed in seeds], axis=0, ddof=1)
        # The variance over seeds includes sampling variance, which `image_variance` already contains.
        sampling_variance = np.var([seed.replicates - seed.observed for seed in seeds], axis=0, ddof=1).mean(0)
        excess = np.maximum(variance - sampling_variance, 0)
        seed_variance += weight * excess
        # Attributing all the variance to the seeds gives 99% coverage when the seed effect is small, and attributing
        # only the excess gives 93% when it is large. Their mean keeps the coverage between 94% and 98%.
        estimated_variance = (variance + excess) / 2 if len(multi_seed_terms) == len(terms) else variance
        satterthwaite_denominator += (weight * estimated_variance) ** 2 / (len(seeds) - 1)

    standard_error = np.sqrt(image_variance + seed_variance)
    degrees_of_freedom = np.maximum(standard_error**4 / satterthwaite_denominator, 1)
    margin_of_error = stdtrit(degrees_of_freedom, 0.975) * standard_error
    intervals = np.stack([value - margin_of_error, value + margin_of_error], axis=-1).clip(
        -100 * len(subtracted), 100 * len(added)
    )
    return Contrast(value, intervals, 2 * stdtr(degrees_of_freedom, -np.abs(value) / standard_error))
