"""Formats results and comparisons as tables."""

from collections.abc import Mapping, Sequence
from typing import Any

from zsvqa_hf.metrics import LABELS, PER_TYPE_METRICS
from zsvqa_hf.pages.tabulate import Cell, Estimate, Table
from zsvqa_hf.pages.terminal import escape_control_characters, wrap
from zsvqa_hf.scoring.breakdown import MIN_WORD_ROWS, WordCost
from zsvqa_hf.scoring.comparisons import Comparison
from zsvqa_hf.scoring.results import Result

INTERVALS_NOTE = "In percent, with 95% bootstrap intervals, resampled by image."

# The groups of a breakdown, as descriptions of a row's held-out word.
GROUP_LABELS = {
    "question": "in the question",
    "answer": "in the answer",
    "control": "none (control)",
    "new": "truly new",
    "seen_under_another_type": "seen under another type",
    "seen_in_training": "seen in training",
}


def get_nested(metrics: Mapping[str, Any] | None, *path: Any) -> Any:
    """Return the item at `path`, such as ("per_type", "color", "accuracy"), or None."""
    for key in path:
        metrics = None if metrics is None else metrics.get(key)
    return metrics


def get_estimate(
    metrics: Mapping[str, Any], intervals: dict[str, Any] | None, *path: Any, signed: bool = False
) -> Cell:
    if (value := get_nested(metrics, *path)) is None:
        return None
    low, high = get_nested(intervals, *path) or (None, None)
    return Estimate(value, low, high, signed)


def format_p_value(p: float) -> str:
    return "<0.0001" if p < 0.00005 else f"{p:.4f}"


def format_result(result: Result) -> str:
    """Format a result and its breakdown for the terminal."""

    def get_cell(*path: Any) -> Cell:
        return get_estimate(result, result.get("intervals"), *path)

    rows: list[list[Cell]] = [
        [str(name), metrics["count"], *(get_cell("per_type", name, key) for key in PER_TYPE_METRICS)]
        for name, metrics in result["per_type"].items()
    ]
    rows.append([LABELS["accuracy"], result["count"], get_cell("accuracy"), ""])
    for mean in ("arithmetic_mpt", "geometric_mpt", "harmonic_mpt"):
        rows.append([LABELS[mean], "", get_cell(mean), get_cell(f"normalized_{mean}")])
    notes = [INTERVALS_NOTE if "intervals" in result else "In percent.", *result["notes"]]
    header = ["question type", "count", "accuracy", "normalized"]
    table = Table("", header, rows, rules=[len(result["per_type"])], notes=notes)
    return format_tables([table, *_build_breakdown_tables(result)], [result])


def _build_breakdown_tables(result: Result) -> list[Table]:
    """Build the tables of accuracy by word category and by word. There are none without held-out words."""
    if not (breakdown := result.get("breakdown")):
        return []
    rows: list[list[Cell]] = []
    rules = []
    for groups in (breakdown["place"], breakdown["novelty"], breakdown["part_of_speech"]):
        rules.append(len(rows))
        for name, group in groups.items():
            low, high = group["interval"]
            rows.append([GROUP_LABELS.get(name, name), group["count"], Estimate(group["accuracy"], low, high)])
    table = Table("Simple accuracy by category of held-out word", ["word", "count", "accuracy"], rows, rules=rules[1:])
    note = "The baseline is the accuracy on the other questions of the same types."
    return [table, *build_word_tables(breakdown["words"], ["baseline", "accuracy"], [note])]


def format_comparison(comparison: Comparison, first_names: Sequence[str], second_names: Sequence[str]) -> str:
    """Format a paired test for the terminal."""
    first, second = comparison["first"], comparison["second"]

    def format_mean(result: Result, path: Sequence[Any]) -> Cell:
        return Estimate(get_nested(result, *path), std=get_nested(result, "std", *path))

    paths = [(str(name), ("per_type", name, "accuracy")) for name in first["per_type"]]
    rows: list[list[Cell]] = [
        [
            label,
            format_mean(first, path),
            format_mean(second, path),
            get_estimate(comparison["difference"], comparison["intervals"], *path, signed=True),
            format_p_value(get_nested(comparison["p_values"], *path)),
        ]
        for label, path in [*paths, *((label, (key,)) for key, label in LABELS.items())]
    ]
    over_seeds = "In percent, as mean ± standard deviation over seeds, and with 95% intervals."
    scale, digits = (over_seeds, 1) if "std" in first or "std" in second else (INTERVALS_NOTE, 2)
    notes = [f"{scale} p: {comparison['test']}, not corrected for the number of rows.", *comparison["notes"]]
    notes += [note for note in first["notes"] if note in second["notes"]]
    notes += [f"A: {note}" for note in first["notes"] if note not in second["notes"]]
    notes += [f"B: {note}" for note in second["notes"] if note not in first["notes"]]
    table = Table("", ["", "A", "B", "B - A", "p"], rows, rules=[len(paths)], notes=notes, digits=digits)
    names = [wrap(f"A: {', '.join(first_names)}"), wrap(f"B: {', '.join(second_names)}")]
    return "\n".join([*names, "", format_tables([table], [first, second])])


def build_word_tables(words: Sequence[WordCost], names: Sequence[str], notes: Sequence[str]) -> list[Table]:
    rows: list[list[Cell]] = [
        [word["word"], word["count"], word["baseline"], word["accuracy"], word["cost"]] for word in words
    ]
    title = f"The words with the highest cost, among those with at least {MIN_WORD_ROWS} questions"
    return [Table(title, ["word", "count", *names, "cost"], rows, notes=notes)] if rows else []


def format_tables(tables: Sequence[Table], results: Sequence[Mapping[str, Any]]) -> str:
    """Format `tables`, followed by the split and the signature of `results`."""
    lines = [
        f"{key.title()}: {escape_control_characters(result[key])}"
        for key in ("split", "signature")
        for result in results
        if result.get(key)
    ]
    return "\n\n".join([*(table.to_text() for table in tables), "\n".join(dict.fromkeys(lines))])
