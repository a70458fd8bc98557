"""The tables of accuracy: per split, per question type, and the gap between splits."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from zsvqa_hf.errors import format_count
from zsvqa_hf.pages.tabulate import Cell, Table
from zsvqa_hf.report.cells import (
    build_metric_cell,
    build_metric_rows,
    format_scale_note,
    select_warnings,
)
from zsvqa_hf.report.records import Entry, group_by, list_question_types
from zsvqa_hf.report.results import Results
from zsvqa_hf.result_warnings import merge_warnings
from zsvqa_hf.scoring.display import get_estimate
from zsvqa_hf.scoring.resampling import estimate_contrast
from zsvqa_hf.scoring.results import AlignedPredictions
from zsvqa_hf.splits import CONFIGS, WORD_FOLD

_VARIANT_METRICS = ("accuracy", "arithmetic_mpt")
_MPT_NOTE = "MPT is the mean per type. N-MPT first averages over each type's distinct answers."


def build_overview_table(results: Results) -> Table:
    """Build a row per model, with the mean that is comparable between splits."""
    name, values = results.comparable_metric
    entries = results.accuracy_entries
    cells = {
        (entry.heading, entry.column_label): build_metric_cell(result, (key,), intervals=False)
        for entry, (result, key) in zip(entries, values, strict=True)
    }
    models, columns = (list(dict.fromkeys(names)) for names in zip(*cells, strict=True))
    rows: list[list[Cell]] = [[model, *(cells.get((model, column)) for column in columns)] for model in models]
    notes = [f"{format_scale_note(entries, intervals=False)} MPT is the mean accuracy per question type."]
    return Table(f"{name} on each split", ["model", *columns], rows, notes=notes, digits=1, narrow=True)


def build_variants_table(results: Results) -> Table | None:
    """Build a row per trained model and config, with the validation accuracy on which to choose between variants."""
    rows: list[list[Cell]] = []
    groups = group_by(
        (entry for entry in results.entries if entry.runs),
        lambda entry: (entry.family if entry.family == WORD_FOLD else entry.config, entry.label),
    )
    for (config, label), entries in groups.items():
        runs = [run for entry in entries for run in entry.runs]
        epochs = [point for run in runs for point in run.record.curve if point.epoch == run.record.best_epoch]
        reported = [
            seed.example_scores.name_metrics(seed.example_scores.metrics)
            for entry in entries
            for seed in entry.predictions
        ]
        rows.append(
            [
                label,
                config,
                *(fmean(getattr(point, key) for point in epochs) if epochs else None for key in _VARIANT_METRICS),
                *(fmean(metrics[key] for metrics in reported) for key in _VARIANT_METRICS),
            ]
        )
    note = (
        "In percent, as means over seeds and word folds. Choose between variants by the validation columns. For a "
        "config that is reported on its validation split, they are measured on 5% of the training images."
    )
    header, upper = ["model", "config", *["accuracy", "A-MPT"] * 2], ["", "", *["validation"] * 2, *["reported"] * 2]
    return Table("The variants' accuracy", header, rows, upper, notes=[note], digits=1, narrow=True) if rows else None


def _format_mean_warnings(entries: Sequence[Entry]) -> list[str]:
    warnings = {
        f"{entry.label} on {entry.config}": select_warnings(
            entry.result["warnings"], "small_types", "zero_accuracy_types"
        )
        for entry in entries
    }
    return list(map(str, merge_warnings(warnings)))


def build_accuracy_table(entries: Sequence[Entry]) -> Table:
    types = list_question_types(entries)
    rows = build_metric_rows(types, lambda path: [build_metric_cell(entry.result, path) for entry in entries])
    rows.append(["Questions", *(entry.result["count"] for entry in entries)])
    notes = [f"{format_scale_note(entries)} {_MPT_NOTE}"]
    if any(len(entry.types) < len(types) for entry in entries):
        notes.append("A dash marks a type that the split lacks. Each column's means cover only that split's types.")
    return Table(
        "Accuracy for each question type",
        ["", *(entry.heading for entry in entries)],
        rows,
        groups=["", *(entry.split_label for entry in entries)],
        rules=[len(types), len(rows) - 1],
        notes=[*notes, *_format_mean_warnings(entries)],
        reference="" if all(entry.is_condition for entry in entries) else "Table 4",
    )


def build_terminal_accuracy_table(results: Results) -> Table:
    """Build the accuracy table without intervals, with the columns grouped by model."""
    order = sorted(
        range(len(results.accuracy_entries)),
        key=lambda index: results.labels.index(results.accuracy_entries[index].label),
    )
    entries = [results.accuracy_entries[index] for index in order]
    types = list_question_types(entries)
    rows = build_metric_rows(
        types, lambda path: [build_metric_cell(entry.result, path, intervals=False) for entry in entries]
    )
    split_labels = ", ".join(dict.fromkeys(entry.split_label for entry in results.accuracy_entries))
    notes = [f"Scored on {split_labels}. {format_scale_note(entries, intervals=False)} {_MPT_NOTE}"]
    if label := results.shared_types_label:
        shared = [build_metric_cell(result, (key,), intervals=False) for result, key in results.overview[label]]
        rows.append([label, *(shared[index] for index in order)])
        notes.append("A dash marks a type that the split lacks, so only the last row's means are over the same types.")
    return Table(
        "Accuracy for each question type",
        ["", *(entry.column_label for entry in entries)],
        rows,
        groups=["", *(entry.heading for entry in entries)],
        rules=[len(types)],
        notes=[*notes, *_format_mean_warnings(entries)],
        digits=1,
    )


def build_gap_table(results: Results) -> Table | None:
    """Compare each zero-shot entry with the same model's entry on the config without held-out words."""
    types, entries = results.shared_types, results.accuracy_entries
    standard = {entry.label: entry for entry in entries if CONFIGS[entry.config].holds_out == "nothing"}
    others = [entry for entry in entries if entry.label in standard and entry is not standard[entry.label]]
    if not types or not others:
        return None

    def compute_gap(
        before: list[AlignedPredictions], after: list[AlignedPredictions]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        if len(before) == len(after) == 1:
            return before[0].compute_gap(after[0])
        contrast = estimate_contrast(*([[seed.resampled for seed in seeds]] for seeds in (after, before)))
        return before[0].name_metrics(contrast.value), before[0].name_metrics(contrast.intervals)

    gaps = [compute_gap(standard[entry.label].select_types(types), entry.select_types(types)) for entry in others]
    rows = build_metric_rows(
        types, lambda path: [get_estimate(value, intervals, *path, signed=True) for value, intervals in gaps]
    )
    scope = f", over {format_count(len(types), 'shared type')}" if results.shared_types_label else ""
    note = (
        "Zero-shot minus standard, in points, with 95% intervals. This is not the cost of unseen words: the splits "
        "also differ in their test questions, their training set size and their type distribution."
    )
    header, groups = ["", *(entry.heading for entry in others)], ["", *(entry.split_label for entry in others)]
    return Table(f"The gap from standard to zero-shot{scope}", header, rows, groups, rules=[len(types)], notes=[note])
