"""A model's cost of unseen words by group, and the tests between models."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from typing import NotRequired, TypedDict

import numpy as np

from zsvqa_hf.cost.estimator import ModelScores, Term, adjust_holm, estimate_mean
from zsvqa_hf.cost.observations import Groups, Observations
from zsvqa_hf.dataset.prepared import Prepared
from zsvqa_hf.result_warnings import ResultWarning, WarningRecord, merge_warnings, serialize_warnings
from zsvqa_hf.scoring.breakdown import WORD_LOCATIONS, WordCost, rank_word_costs
from zsvqa_hf.scoring.comparisons import Seeds, get_signature, require_same_questions
from zsvqa_hf.scoring.references import References
from zsvqa_hf.splits import PAIRED, WORD_FOLD

COST_LOCATIONS = WORD_LOCATIONS[:2]
SIGNIFICANCE_LEVEL = 0.05
TEST = "two-sided t-test on the variance over images, words and trainings"
PRETRAINED_WARNING = ResultWarning(
    "pretrained_text_encoder",
    "The text encoder is pretrained, so it has encountered the held-out words elsewhere. The cost is that of their "
    "absence from the VQA training rows only.",
)
COST_WARNING_CODES = ("single_seed", "nonzero_control", PRETRAINED_WARNING.code)  # the others concern every result
_MAX_CONTROL_COST = 2  # in points; a smaller control cost gets no warning, even if it is significant
_COEFFICIENTS = {"unseen": (0, 1), "cost": (1, -1)}  # of seen and unseen accuracy, in each compared measure


class NetCost(TypedDict):
    cost: float
    interval: list[float]
    p: float


class Cost(TypedDict):
    """Simple accuracy after seen and after unseen training, in percent. Without rows, all but `count` are None."""

    count: int  # of observations; with folds, a row counts once for each fold that holds out one of its words
    seen: float | None
    unseen: float | None
    cost: float | None  # seen minus unseen
    interval: list[float] | None
    p: float | None
    std: NotRequired[float]  # of the cost over seeds, paired in the order given, if all conditions have equally many
    net: NotRequired[NetCost]  # a pair's cost minus that of its control


CostsByGroup = dict[str, dict[str, Cost]]  # by group, then by the word's location


class Effect(TypedDict):
    """The output of `zsvqa effect --json` for one model."""

    question: Cost  # of a held-out word in the question only
    answer: Cost  # of one in the answer
    control: Cost  # of the rows with neither; empty with folds, in which each model is the others' control
    per_type: CostsByGroup
    by_question_text: CostsByGroup  # "memorized" if the seen training rows contain the question, else "new"
    by_frequency: CostsByGroup  # by the word's number of training rows
    by_part_of_speech: CostsByGroup
    words: list[WordCost]  # `accuracy` is after unseen training, and `baseline` after seen
    design: str  # "word_fold" or "paired"
    seeds: dict[str, int]  # by condition: seen and unseen, or the folds' indices
    test: str
    split: str | None  # CONFIG/SPLIT@FINGERPRINT, of the last condition
    signature: str
    notes: list[str]
    warnings: list[WarningRecord]


class Difference(TypedDict):
    """A test of two models. `p` and `better` are None if both score zero on unseen words."""

    first: str
    second: str
    measure: str  # "unseen" (accuracy) or "cost"
    location: str
    first_value: float
    second_value: float
    difference: float  # second minus first
    interval: list[float]  # not corrected
    p: float | None  # with Holm's correction over all listed differences
    better: str | None  # the model with the significantly higher unseen accuracy; always None for a cost


class EffectComparison(TypedDict):
    """The output of `zsvqa effect --json` for several models."""

    models: dict[str, Effect]
    comparisons: list[Difference]  # the unseen accuracies first


@dataclass(frozen=True)
class ModelConditions:
    """One model's predictions in every condition of a split family, on the same questions."""

    label: str
    prepared: Prepared
    conditions: dict[str, Seeds]  # by config, in the family's order
    warnings: Sequence[ResultWarning] = ()

    @cached_property
    def observations(self) -> Observations:
        require_same_questions([seed for seeds in self.conditions.values() for seed in seeds])
        return Observations.from_conditions(self.prepared, {name: seeds[0] for name, seeds in self.conditions.items()})

    @cached_property
    def scores(self) -> ModelScores:
        arrays = [100 * np.array([seed.example_scores.scores for seed in seeds]) for seeds in self.conditions.values()]
        return ModelScores(self.observations.design, arrays)

    @cached_property
    def seed_costs(self) -> list[np.ndarray]:
        """Each seed's cost per observation. Empty unless all conditions have equally many seeds, and several."""
        seed_count, *other_counts = {len(seeds) for seeds in self.conditions.values()}
        if other_counts or seed_count == 1:
            return []
        design, conditions = self.scores.design, self.scores.conditions
        seeds = (ModelScores(design, [scores[[index]] for scores in conditions]) for index in range(seed_count))
        return [seed.seen - seed.unseen for seed in seeds]

    @property
    def references(self) -> References:
        return next(iter(self.conditions.values()))[0].references

    def select_questions(self, references: References) -> "ModelConditions":
        """Restrict the predictions to the questions of `references`, a subset of theirs."""
        if len(references.question_ids) == len(self.references.question_ids):
            return self
        conditions: dict[str, Seeds] = {
            config: [seed.select_questions(seeds[0].references.apply_sample(references.sample)) for seed in seeds]
            for config, seeds in self.conditions.items()
        }
        return replace(self, conditions=conditions)


def measure_effect(model: ModelConditions) -> Effect:
    """Measure the accuracy that a model loses on held-out words.

    Args:
        model: The predictions of every condition.

    Returns:
        The cost by word location, and within each by question type, question text, frequency and part of speech.

    Raises:
        ZsvqaError: The predictions are for different questions, or no question has a held-out word.
    """
    observations, scores = model.observations, model.scores
    locations, words = observations.group_by_location(), observations.words

    def estimate_groups(groups: Groups, names: Sequence[str] = COST_LOCATIONS) -> CostsByGroup:
        return {
            group: {name: _estimate_cost(model, mask & locations[name]) for name in names}
            for group, mask in groups.items()
        }

    costs = {name: _estimate_cost(model, mask, with_net=name != "control") for name, mask in locations.items()}
    return {
        "question": costs["question"],
        "answer": costs["answer"],
        "control": costs["control"],
        "per_type": estimate_groups(observations.group_by_type(), WORD_LOCATIONS),
        "by_question_text": estimate_groups(observations.group_by_question_text()),
        "by_frequency": estimate_groups(observations.group_by_frequency()),
        "by_part_of_speech": estimate_groups(observations.group_by_part_of_speech()),
        "words": rank_word_costs(words.items, scores.unseen[words.rows] / 100, scores.seen[words.rows] / 100),
        "design": PAIRED if scores.design.is_pair else WORD_FOLD,
        "seeds": {config.rpartition("_")[2]: len(seeds) for config, seeds in model.conditions.items()},
        "test": TEST,
        "split": observations.references.split,
        "signature": get_signature([seed for seeds in model.conditions.values() for seed in seeds]),
        **serialize_warnings(_iter_warnings(model, costs["control"])),
    }


def compare_effects(models: Sequence[ModelConditions]) -> list[Difference]:
    """Test every two models of one split family, on the questions that both answered.

    Args:
        models: The models. Two that differ in their configs or in the seed of their samples are not compared.

    Returns:
        The differences in accuracy on unseen words, then those in cost.
    """
    differences = [item for first, second in combinations(models, 2) for item in _iter_differences(first, second)]
    tested = [item for item in differences if item["p"] is not None]
    for item, p in zip(tested, adjust_holm([item["p"] or 0 for item in tested]), strict=True):
        item["p"] = p
        if item["measure"] == "unseen" and p < SIGNIFICANCE_LEVEL:
            item["better"] = item["second"] if item["difference"] > 0 else item["first"]
    return sorted(differences, key=lambda item: (item["measure"] == "cost", COST_LOCATIONS.index(item["location"])))


def _iter_differences(first: ModelConditions, second: ModelConditions) -> Iterator[Difference]:
    smaller, larger = sorted((first.references, second.references), key=lambda rows: len(rows.question_ids))
    if first.conditions.keys() != second.conditions.keys() or not smaller.is_subset(larger):
        return
    first, second = first.select_questions(smaller), second.select_questions(smaller)
    for location in COST_LOCATIONS:
        if not len(group := np.flatnonzero(first.observations.group_by_location()[location])):
            continue
        has_verdict = first.scores.unseen[group].any() or second.scores.unseen[group].any()
        for measure, (seen, unseen) in _COEFFICIENTS.items():
            estimate = estimate_mean([Term(first.scores, -seen, -unseen), Term(second.scores, seen, unseen)], group)
            values = (seen * model.scores.seen + unseen * model.scores.unseen for model in (first, second))
            first_value, second_value = (_average(first, model_values, group) for model_values in values)
            yield {
                "first": first.label,
                "second": second.label,
                "measure": measure,
                "location": location,
                "first_value": first_value,
                "second_value": second_value,
                "difference": estimate.value,
                "interval": estimate.interval,
                "p": estimate.p if has_verdict else None,
                "better": None,
            }


def _estimate_cost(model: ModelConditions, mask: np.ndarray, *, with_net: bool = False) -> Cost:
    if not len(group := np.flatnonzero(mask)):
        return {"count": 0, "seen": None, "unseen": None, "cost": None, "interval": None, "p": None}
    terms = [Term(model.scores, *_COEFFICIENTS["cost"])]
    value, interval, p = estimate_mean(terms, group)
    seen, unseen = (_average(model, values, group) for values in (model.scores.seen, model.scores.unseen))
    cost: Cost = {"count": len(group), "seen": seen, "unseen": unseen, "cost": value, "interval": interval, "p": p}
    if model.seed_costs:
        cost["std"] = float(np.std([_average(model, values, group) for values in model.seed_costs], ddof=1))
    if with_net and len(model.scores.design.control):
        value, interval, p = estimate_mean(terms, group, net_of_control=True)
        cost["net"] = {"cost": value, "interval": interval, "p": p}
    return cost


def _average(model: ModelConditions, values: np.ndarray, group: np.ndarray) -> float:
    return float(np.average(values[group], weights=model.scores.design.weight[group]))


def _iter_warnings(model: ModelConditions, control: Cost) -> Iterator[ResultWarning]:
    yield from merge_warnings(
        {
            f"{config} ({number} of {len(seeds)})" if len(seeds) > 1 else config: seed.list_warnings()
            for config, seeds in model.conditions.items()
            for number, seed in enumerate(seeds, start=1)
        }
    )
    yield from model.warnings
    if model.scores.design.is_pair and all(len(seeds) == 1 for seeds in model.conditions.values()):
        message = (
            "With one seed, training noise is estimated from the control rows alone. Use more seeds, or the folds."
        )
        yield ResultWarning("single_seed", message)
    if abs(control["cost"] or 0) > _MAX_CONTROL_COST and (control["p"] or 0) < SIGNIFICANCE_LEVEL:
        message = (
            f"The control is far from zero: {control['cost']:+.2f} points on rows without a held-out word. The other "
            "costs may be biased by as much. Use the net cost, or the word folds, in which this bias cancels."
        )
        yield ResultWarning("nonzero_control", message)
