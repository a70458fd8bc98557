"""The cells, rows and notes that several tables share."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from zsvqa_hf.errors import format_count
from zsvqa_hf.metrics import LABELS
from zsvqa_hf.pages.tabulate import Cell, Estimate
from zsvqa_hf.report.records import Entry
from zsvqa_hf.result_warnings import ResultWarning, WarningRecord
from zsvqa_hf.scoring.display import get_estimate, get_nested
from zsvqa_hf.scoring.results import Result

MetricPath = tuple[str, ...]  # the nested keys of a metric in a result


def select_warnings(records: Sequence[WarningRecord], *codes: str) -> list[ResultWarning]:
    """Return the warnings of a serialized result that have one of `codes`."""
    return [ResultWarning(record["code"], record["message"]) for record in records if record["code"] in codes]


def format_seed_count(entries: Sequence[Entry]) -> str:
    """Format the entries' seed counts, as in "3 seeds" or "1 to 3 seeds"."""
    counts = {len(entry.seeds) for entry in entries}
    return f"{min(counts)} to {max(counts)} seeds" if len(counts) > 1 else format_count(max(counts), "seed")


def format_scale_note(entries: Sequence[Entry], *, intervals: bool = True) -> str:
    """Describe the unit, the aggregation over seeds and the intervals of a table's values."""
    unit = "VQA's soft accuracy, in percent" if entries[0].references.has_multiple else "In percent"
    if all(len(entry.seeds) == 1 for entry in entries):
        return f"{unit}, with 95% bootstrap intervals, resampled by image." if intervals else f"{unit}."
    note = f"{unit}: mean ± standard deviation over {format_seed_count(entries)}"
    return f"{note}, with 95% intervals over seeds and images." if intervals else f"{note}."


def build_metric_cell(result: Result, path: MetricPath, *, intervals: bool = True) -> Cell:
    cell = get_estimate(result, result.get("intervals") if intervals else None, *path)
    return replace(cell, std=get_nested(result, "std", *path)) if isinstance(cell, Estimate) else cell


def build_metric_rows(types: Sequence[str], build_cells: Callable[[MetricPath], list[Cell]]) -> list[list[Cell]]:
    """Build the rows of the paper's Table 4: each type's accuracy, then simple accuracy and the six means."""
    paths: list[tuple[str, MetricPath]] = [(name, ("per_type", name, "accuracy")) for name in types]
    return [
        [label, *build_cells(path)] for label, path in [*paths, *((label, (key,)) for key, label in LABELS.items())]
    ]
