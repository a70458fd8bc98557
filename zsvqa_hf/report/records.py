"""The units of a report: one scored seed, a model's seeds on one split, and a model's conditions in a split family."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from zsvqa_hf.cost.effects import Effect, ModelConditions, measure_effect
from zsvqa_hf.result_warnings import ResultWarning, merge_warnings
from zsvqa_hf.runs import Run
from zsvqa_hf.scoring.comparisons import average_seeds
from zsvqa_hf.scoring.references import References
from zsvqa_hf.scoring.results import AlignedPredictions, Result
from zsvqa_hf.splits import CONFIGS, COST_FAMILIES, get_family

Item = TypeVar("Item")


@dataclass(frozen=True)
class Seed:
    """One run or predictions file, aligned with its references."""

    label: str
    config: str
    split: str
    number: int | None  # a run's seed, or the seed in a file's path
    path: Path
    predictions: AlignedPredictions
    run: Run | None
    has_pretrained_text_encoder: bool

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The run's options except the seed and the config. For display only."""
        settings = self.run.record.spec.model_settings if self.run else {}
        return {name: value for name, value in settings.items() if name != "kind"}

    @property
    def model_fingerprint(self) -> str | None:
        """Equal for the seeds and conditions of one model. None for a predictions file."""
        return self.run.record.model_fingerprint if self.run else None

    def has_conflict(self, other: "Seed") -> bool:
        """Return whether `other` would be grouped into the same entry although the two cannot be averaged."""
        same_entry = (self.label, self.config, self.split) == (other.label, other.config, other.split)
        same_sample = self.predictions.references.sample == other.predictions.references.sample
        same_model = self.model_fingerprint == other.model_fingerprint
        return same_entry and (self.number == other.number or not (same_model and same_sample))


@dataclass(frozen=True)
class Entry:
    """The seeds of one model on one split. Entries with the same label are the same model."""

    label: str
    config: str
    split: str
    seeds: list[Seed]

    @cached_property
    def result(self) -> Result:
        return average_seeds(self.predictions)

    @cached_property
    def warnings(self) -> list[ResultWarning]:
        """The warnings about the references and the predictions."""
        return merge_warnings(
            {
                seed.path.name if seed.number is None else f"seed {seed.number}": seed.predictions.list_warnings()
                for seed in self.seeds
            }
        )

    @property
    def built_in_model(self) -> str | None:
        """The model's registry name, if the seeds are runs of a built-in model."""
        return self.runs[0].model if self.runs and self.runs[0].record.spec.model_type is None else None

    @property
    def predictions(self) -> list[AlignedPredictions]:
        return [seed.predictions for seed in self.seeds]

    @property
    def runs(self) -> list[Run]:
        return [seed.run for seed in self.seeds if seed.run]

    @property
    def references(self) -> References:
        return self.seeds[0].predictions.references

    @property
    def split_label(self) -> str:
        return f"{self.config} {self.split}"

    @property
    def column_label(self) -> str:
        """A short form of `split_label`, for a narrow column."""
        config = CONFIGS[self.config]
        return config.label if self.split == config.splits[-1] else f"{config.label} {self.split}"

    @property
    def types(self) -> list[str]:
        return self.references.types.values

    @property
    def heading(self) -> str:
        return f"{self.label} (sample)" if self.references.sample else self.label

    @property
    def family(self) -> str | None:
        return get_family(self.config)

    @property
    def is_condition(self) -> bool:
        """Whether the config is one of those that measure the cost."""
        return self.family in COST_FAMILIES

    def select_questions(self, references: References) -> list[AlignedPredictions]:
        """Return each seed's predictions for `references`, a subset of the entry's questions."""
        if len(references.question_ids) == len(self.references.question_ids):
            return self.predictions
        return [predictions.select_questions(references) for predictions in self.predictions]

    def select_types(self, types: Collection[str]) -> list[AlignedPredictions]:
        """Return each seed's predictions for the questions of `types`."""
        return self.select_questions(self.references.select_types(types))


@dataclass(frozen=True)
class ModelCost:
    """One model in every condition of a split family."""

    entries: list[Entry]  # by condition
    model: ModelConditions  # on the questions that all conditions answered

    @cached_property
    def effect(self) -> Effect:
        return measure_effect(self.model)

    @property
    def label(self) -> str:
        """The model's label, without the sample mark of `model.label`."""
        return self.entries[0].label


def group_by(items: Iterable[Item], key: Callable[[Item], Any]) -> dict[Any, list[Item]]:
    """Group `items` by `key`, in order of first occurrence."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def list_question_types(entries: Iterable[Entry]) -> list[str]:
    """Return the sorted union of the entries' question types."""
    return sorted({name for entry in entries for name in entry.types})
