"""Comparisons of models, each given as its seeds on the same questions."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict, cast

import numpy as np

from zsvqa_hf.errors import ZsvqaError
from zsvqa_hf.metrics import RESAMPLE_COUNT, iter_mean_warnings
from zsvqa_hf.result_warnings import ResultWarning, WarningRecord, merge_warnings, serialize_warnings
from zsvqa_hf.scoring.breakdown import compute_breakdown
from zsvqa_hf.scoring.resampling import TRIAL_COUNT, compute_p_values, estimate_contrast
from zsvqa_hf.scoring.results import AlignedPredictions, Result

Seeds = Sequence[AlignedPredictions]

_TEST_OVER_SEEDS = f"two-sided t-test on the variance over seeds and {RESAMPLE_COUNT:,} resamples of images"


class Comparison(TypedDict):
    """The output of `zsvqa compare --json`. The three dictionaries have a result's metrics as their keys."""

    first: Result
    second: Result
    difference: dict[str, Any]
    intervals: dict[str, Any]
    p_values: dict[str, Any]
    test: str
    notes: list[str]  # on the test; each result has its own
    warnings: list[WarningRecord]


def average_seeds(seeds: Seeds) -> Result:
    """Average one model's results over its seeds.

    Args:
        seeds: The model's predictions, one item per seed.

    Returns:
        The mean, the standard deviation over seeds, and intervals over both seeds and images.

    Raises:
        ZsvqaError: The seeds answered different questions.
    """
    first = seeds[0]
    if len(seeds) == 1:
        return first.build_result()
    require_same_questions(seeds)
    mean = estimate_contrast([[seed.resampled for seed in seeds]])
    warnings = _merge_seed_warnings(
        {f"Seed {number} of {len(seeds)}": seed for number, seed in enumerate(seeds, start=1)}
    )
    warnings += iter_mean_warnings(
        np.mean([seed.example_scores.accuracy for seed in seeds], axis=0), first.example_scores
    )
    result = first.example_scores.name_metrics_with_counts(mean.value) | {
        "intervals": first.name_metrics(mean.intervals),
        "seeds": len(seeds),
        "std": first.name_metrics(np.std([seed.example_scores.metrics for seed in seeds], axis=0, ddof=1)),
    }
    if held_out := first.references.held_out:
        result["breakdown"] = compute_breakdown(
            held_out, [seed.example_scores for seed in seeds], [seed.resampled_groups for seed in seeds]
        )
    if first.references.split:
        result["split"] = first.references.split
    return cast(Result, {**result, "signature": get_signature(seeds), **serialize_warnings(warnings)})


def compare_models(first: Seeds, second: Seeds) -> Comparison:
    """Test `second` minus `first`: by paired randomization with one seed each, else over seeds and images."""
    require_same_questions([*first, *second])
    name_metrics = first[0].name_metrics
    if len(first) == len(second) == 1:
        difference, intervals = first[0].compute_gap(second[0])
        p = name_metrics(compute_p_values(first[0].example_scores, second[0].example_scores, first[0].require_images()))
        test = f"two-sided paired randomisation test, {TRIAL_COUNT:,} trials, swapping by image"
    else:
        difference, intervals, p = map(
            name_metrics, estimate_contrast(*([[seed.resampled for seed in seeds]] for seeds in (second, first)))
        )
        test = _TEST_OVER_SEEDS
    return {
        "first": average_seeds(first),
        "second": average_seeds(second),
        "difference": difference,
        "intervals": intervals,
        "p_values": p,
        "test": test,
        **serialize_warnings(_list_seed_warnings(first, second)),
    }


def require_same_questions(seeds: Seeds) -> None:
    """Raise `ZsvqaError` unless all `seeds` answer the same questions."""
    if not all(np.array_equal(seed.references.question_ids, seeds[0].references.question_ids) for seed in seeds):
        names = " and ".join(dict.fromkeys(seed.references.name for seed in seeds))
        raise ZsvqaError(f"The predictions are for {names}. A paired test needs answers to the same questions.")


def get_signature(seeds: Seeds) -> str:
    """Return the seeds' common signature. They differ at most in the count of missing predictions."""
    return max(seeds, key=lambda seed: seed.evaluation.missing_count).evaluation.signature


def _merge_seed_warnings(seeds: Mapping[str, AlignedPredictions]) -> list[ResultWarning]:
    return merge_warnings({name: seed.list_warnings() for name, seed in seeds.items()})


def _list_seed_warnings(first: Seeds, second: Seeds) -> list[ResultWarning]:
    if len(first) == len(second) == 1:
        message = "With one seed, the test covers the choice of test images, but not training noise."
    elif 1 in (len(first), len(second)):
        message = "One model has a single seed, so its variance over seeds is assumed to equal the other's."
    else:
        return []
    return [ResultWarning("single_seed", message)]
