"""The keys of a result, and predictions that are aligned with their references."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NotRequired, TypedDict, cast

import numpy as np

from zsvqa_hf.errors import ZsvqaError
from zsvqa_hf.io.columns import Column
from zsvqa_hf.io.ids import locate_ids
from zsvqa_hf.metrics import Evaluation, ExampleScores, Resampled, ScoringSpec, bootstrap_groups
from zsvqa_hf.result_warnings import ResultWarning, WarningRecord
from zsvqa_hf.scoring.breakdown import Breakdown, HeldOut, compute_breakdown
from zsvqa_hf.scoring.references import References


class TypeResult(TypedDict):
    accuracy: float
    normalized_accuracy: float
    count: int


class Result(TypedDict):
    """The output of `zsvqa score --json`. The metrics are in percent."""

    accuracy: float
    arithmetic_mpt: float
    geometric_mpt: float
    harmonic_mpt: float
    normalized_arithmetic_mpt: float
    normalized_geometric_mpt: float
    normalized_harmonic_mpt: float
    per_type: dict[Any, TypeResult]
    count: int
    intervals: NotRequired[dict[str, Any]]  # [low, high] under each key above; needs image ids
    seeds: NotRequired[int]  # the seed count, if the result is a mean over seeds
    std: NotRequired[dict[str, Any]]  # over those seeds, under each metric's key
    breakdown: NotRequired[Breakdown]  # on a split with held-out words
    split: NotRequired[str]  # CONFIG/SPLIT@FINGERPRINT
    signature: str
    notes: list[str]  # the messages of `warnings`
    warnings: list[WarningRecord]


@dataclass(frozen=True)
class AlignedPredictions:
    """One model's predictions, in the order of `references`. A missing prediction is None."""

    predictions: Column
    references: References
    spec: ScoringSpec
    model_warnings: Sequence[ResultWarning] = ()

    @cached_property
    def evaluation(self) -> Evaluation:
        return Evaluation(self.predictions, self.references.to_arrays(), self.spec)

    @property
    def matching(self) -> str:
        return self.spec.matching

    @property
    def example_scores(self) -> ExampleScores:
        return self.evaluation.example_scores

    @property
    def resampled(self) -> Resampled:
        self.require_images()
        return self.evaluation.resampled

    @cached_property
    def resampled_groups(self) -> Resampled:
        """The accuracy on each group of the breakdown."""
        return bootstrap_groups(self.example_scores, self.require_images(), list(self.held_out.groups.values()))

    @property
    def held_out(self) -> HeldOut:
        if self.references.held_out is None:
            raise ZsvqaError(f"{self.references.name} has no held-out words. Use the paired configs' test split.")
        return self.references.held_out

    def require_images(self) -> np.ndarray:
        """Return each question's image id, or raise `ZsvqaError` if there are none."""
        if self.references.images is None:
            raise ZsvqaError(f"{self.references.name} has no image ids, and the test resamples images. Add them.")
        return self.references.images

    def select_questions(self, references: References) -> "AlignedPredictions":
        """Restrict the predictions to `references`, a subset of their questions."""
        rows = locate_ids(references.question_ids, self.references.question_ids)
        spec = replace(self.spec, sample=references.sample)
        return replace(self, predictions=self.predictions.take(rows), references=references, spec=spec)

    def name_metrics(self, metrics: np.ndarray) -> dict[str, Any]:
        """Convert an array of metrics to the nested keys of a result."""
        return self.example_scores.name_metrics(metrics)

    def build_result(self) -> Result:
        """Compute the metrics, with the breakdown and the split's name where the references have them."""
        fields: dict[str, Any] = {}
        if self.references.held_out:
            fields["breakdown"] = compute_breakdown(self.held_out, [self.example_scores], [self.resampled_groups])
        if self.references.split:
            fields["split"] = self.references.split
        return cast(Result, self.evaluation.build_result([*self.references.warnings, *self.model_warnings], **fields))

    def compute_gap(self, other: "AlignedPredictions") -> tuple[dict[str, Any], dict[str, Any]]:
        """Return `other` minus `self`, and the intervals of that difference. The question types must be equal."""
        gap = other.resampled - self.resampled
        return self.name_metrics(gap.observed), self.name_metrics(gap.compute_intervals())

    def list_warnings(self) -> list[ResultWarning]:
        """List the warnings about the references and the predictions."""
        return [*self.references.warnings, *self.model_warnings, *self.evaluation.iter_warnings()]
