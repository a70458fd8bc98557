"""All entries of a report, and what is derived across them: costs, comparable metrics and warnings."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from zsvqa_hf.cost.effects import PRETRAINED_WARNING, Difference, Effect, ModelConditions, compare_effects
from zsvqa_hf.dataset.prepared import Prepared
from zsvqa_hf.errors import format_count
from zsvqa_hf.metrics import LABELS
from zsvqa_hf.report.records import Entry, ModelCost, group_by, list_question_types
from zsvqa_hf.result_warnings import ResultWarning, merge_warnings
from zsvqa_hf.scoring.comparisons import Seeds, average_seeds
from zsvqa_hf.scoring.results import Result
from zsvqa_hf.splits import COST_FAMILIES, STANDARD, WORD_FOLD

MetricValues = list[tuple[Result, str]]  # for each accuracy entry, a result and the metric's key in it

_PAPER_ENCODERS = {"lstm_vgg": "vgg19", "bow_resnet": "resnet18", "img": "resnet18"}


@dataclass(frozen=True)
class Results:
    """The scored models of one report."""

    prepared: Prepared
    entries: list[Entry]  # sorted by config and split, then by the models' input order

    @property
    def labels(self) -> list[str]:
        return list(dict.fromkeys(entry.label for entry in self.entries))

    @property
    def accuracy_entries(self) -> list[Entry]:
        """The entries of the accuracy tables. Without others, those of the pair or of the first word fold."""
        if entries := [entry for entry in self.entries if not entry.is_condition]:
            return entries
        return self.skip_later_folds(self.entries)

    def skip_later_folds(self, entries: Sequence[Entry]) -> list[Entry]:
        """Keep one word fold's entries, since the accuracy on all rows differs little between folds."""
        folds = [entry.config for entry in entries if entry.family == WORD_FOLD]
        return [entry for entry in entries if entry.family != WORD_FOLD or entry.config == folds[0]]

    @property
    def shared_types(self) -> list[str]:
        """The question types of every accuracy entry. Means of two splits are comparable only over these."""
        entries = self.accuracy_entries
        return [name for name in list_question_types(entries) if all(name in entry.types for entry in entries)]

    @property
    def shared_types_label(self) -> str | None:
        """The name of the mean over `shared_types`, if some split has additional types."""
        shared_count, total_count = len(self.shared_types), len(list_question_types(self.accuracy_entries))
        return f"MPT of {format_count(shared_count, 'shared type')}" if 0 < shared_count < total_count else None

    @cached_property
    def overview(self) -> dict[str, MetricValues]:
        """The main metrics, by display name."""
        entries = self.accuracy_entries
        metrics = {LABELS[key]: [(entry.result, key) for entry in entries] for key in ("accuracy", "arithmetic_mpt")}
        if label := self.shared_types_label:
            types = self.shared_types
            metrics[label] = [(average_seeds(entry.select_types(types)), "arithmetic_mpt") for entry in entries]
        return metrics

    @property
    def comparable_metric(self) -> tuple[str, MetricValues]:
        """The item of `overview` that is comparable between splits: the arithmetic MPT over `shared_types`."""
        name = self.shared_types_label or LABELS["arithmetic_mpt"]
        return name, self.overview[name]

    @cached_property
    def costs(self) -> list[ModelCost]:
        """Each model in the first split family of which it has all conditions."""
        families = list(filter(None, map(self.prepared.list_family_configs, COST_FAMILIES)))
        costs = []
        for label in self.labels:
            entries = {entry.config: entry for entry in self.entries if (entry.label, entry.split) == (label, "test")}
            complete = ([entries[name] for name in family] for family in families if set(family) <= entries.keys())
            costs.append(next(filter(None, map(self._build_model_cost, complete)), None))
        return list(filter(None, costs))

    @property
    def effects(self) -> dict[str, Effect]:
        return {cost.model.label: cost.effect for cost in self.costs}

    @property
    def cost_entries(self) -> list[Entry]:
        return [entry for cost in self.costs for entry in cost.entries]

    @cached_property
    def differences(self) -> list[Difference]:
        return compare_effects([cost.model for cost in self.costs])

    @cached_property
    def warnings(self) -> list[ResultWarning]:
        """The warnings about the dataset, the predictions and the methods, each once."""
        warnings = self.list_warnings(self.entries)
        complete = {cost.label for cost in self.costs}
        if incomplete := [entry.label for entry in self.entries if entry.is_condition and entry.label not in complete]:
            message = (
                f"There is no cost for {', '.join(dict.fromkeys(incomplete))}: it needs every word fold or both paired "
                "configs, on the same test questions, some of which have a held-out word."
            )
            warnings.append(ResultWarning("missing_condition", message))
        return warnings

    def list_warnings(self, entries: Sequence[Entry]) -> list[ResultWarning]:
        """List the warnings that concern `entries`. Without entries, those about the whole dataset."""
        configs = dict.fromkeys(entry.config for entry in entries) or [STANDARD]
        dataset_warnings = [warning for config in configs for warning in self.prepared.list_warnings(config)]
        entry_warnings: dict[str, list[ResultWarning]] = {}
        for entry in entries:
            subject = f"{entry.label} on {entry.family if entry.family == WORD_FOLD else entry.config}"
            entry_warnings.setdefault(subject, []).extend(
                item for item in entry.warnings if item not in dataset_warnings
            )
        return list(dict.fromkeys([*dataset_warnings, *merge_warnings(entry_warnings), *_check_methods(entries)]))

    def _build_model_cost(self, entries: list[Entry]) -> ModelCost | None:
        smallest = min((entry.references for entry in entries), key=lambda references: len(references.question_ids))
        conditions: dict[str, Seeds] = {}
        for entry in entries:
            if not smallest.is_subset(entry.references):
                return None
            conditions[entry.config] = entry.select_questions(entry.references.apply_sample(smallest.sample))
        if not any((words := seeds[0].references.held_out) and len(words.words.items) for seeds in conditions.values()):
            return None
        label = f"{entries[0].label} (sample)" if smallest.sample else entries[0].label
        warnings = [PRETRAINED_WARNING] if entries[0].seeds[0].has_pretrained_text_encoder else []
        return ModelCost(entries, ModelConditions(label, self.prepared, conditions, warnings))


def _check_methods(entries: Sequence[Entry]) -> Iterator[ResultWarning]:
    for entry in entries:
        expected = _PAPER_ENCODERS.get(entry.built_in_model or "")
        if expected and expected not in (encoder := Path(entry.seeds[0].settings["image_encoder"]).name):
            message = f"{entry.label} used the image encoder {encoder}, not the paper's {expected}."
            yield ResultWarning("substitute_encoder", message)
    conditions = group_by((entry for entry in entries if entry.is_condition), lambda entry: (entry.label, entry.family))
    for (label, _), group in conditions.items():
        if len({entry.seeds[0].model_fingerprint for entry in group}) > 1:
            message = f"The conditions of {label} differ in their settings, which confounds its cost."
            yield ResultWarning("mismatched_conditions", message)
