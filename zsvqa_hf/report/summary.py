"""The results as text for the terminal: one compact table, or the full tables."""

from collections.abc import Sequence

from zsvqa_hf.cost.display import build_cost_table, build_difference_table, get_cost
from zsvqa_hf.cost.effects import COST_LOCATIONS, COST_WARNING_CODES, SIGNIFICANCE_LEVEL
from zsvqa_hf.errors import format_count
from zsvqa_hf.pages.tabulate import Cell, Estimate, Table
from zsvqa_hf.pages.terminal import get_terminal_width, wrap
from zsvqa_hf.report import paper
from zsvqa_hf.report.accuracy_tables import build_terminal_accuracy_table
from zsvqa_hf.report.cells import format_seed_count, select_warnings
from zsvqa_hf.report.results import Results
from zsvqa_hf.result_warnings import ResultWarning, merge_warnings
from zsvqa_hf.scoring.display import get_nested

_MAX_WIDTH = 80
# These describe how a config was built, not a defect of the results, so only the page lists them.
_PAGE_ONLY_CODES = ("shared_images", "few_rows_retained", "few_types_retained")


def format_compact_summary(results: Results, warnings: Sequence[ResultWarning]) -> str:
    """Format one table with a row per model, then its legend and `warnings`, in at most 80 columns."""
    width = min(get_terminal_width(), _MAX_WIDTH)
    table = _build_compact_table(results).to_text(width, single_block=True)
    by_model = {
        label: select_warnings(effect["warnings"], *COST_WARNING_CODES) for label, effect in results.effects.items()
    }
    warnings = [*warnings, *merge_warnings(by_model)]
    messages = [wrap(str(warning), width) for warning in warnings if warning.code not in _PAGE_ONLY_CODES]
    return "\n\n".join(filter(None, [table, "\n".join(messages)]))


def format_full_summary(results: Results) -> str:
    """Format the cost table, the accuracy per question type and all warnings."""
    tables = [*paper.build_accuracy_tables(results, intervals=False).values(), build_terminal_accuracy_table(results)]
    if results.costs:
        tests = [build_difference_table(results.differences, measure) for measure in ("unseen", "cost")]
        tables[:0] = [build_cost_table(results.effects, COST_WARNING_CODES), *filter(None, tests)]
    messages = "\n".join(wrap(str(warning)) for warning in results.warnings)
    return "\n\n".join(filter(None, [*(table.to_text() for table in tables), messages]))


def _build_compact_table(results: Results) -> Table:
    _, metrics = results.comparable_metric
    columns: dict[tuple[str, str], dict[str, Cell]] = {}  # by group and header, then by model
    for entry, (result, key) in zip(results.accuracy_entries, metrics, strict=True):
        columns.setdefault(("A-MPT", entry.column_label), {})[entry.label] = float(get_nested(result, key))
    for model in results.costs:
        for location in COST_LOCATIONS:
            cost = get_cost(model.effect, location)
            starred = cost["p"] is not None and cost["p"] < SIGNIFICANCE_LEVEL
            estimate = None if cost["cost"] is None else Estimate(cost["cost"], starred=starred)
            for name, cell in {"seen": cost["seen"], "unseen": cost["unseen"], "cost": estimate}.items():
                columns.setdefault((location, name), {})[model.label] = cell
    sampled = {entry.label for entry in results.entries if entry.references.sample}
    rows: list[list[Cell]] = [
        [f"{label} (sample)" if label in sampled else label, *(cells.get(label) for cells in columns.values())]
        for label in results.labels
    ]
    groups, header = zip(("", "model"), *columns, strict=True)
    return Table("", header, rows, groups, notes=[_format_legend(results)], digits=1)


def _format_legend(results: Results) -> str:
    accuracy = "soft accuracy" if results.entries[0].references.has_multiple else "accuracy"
    types = format_count(len(results.shared_types), "shared type") if results.shared_types_label else "question types"
    sentences = [f"A-MPT: {accuracy} in percent, averaged over {types}."]
    if results.costs:
        sentences.append(
            "Seen, unseen: accuracy after training with and without a word of the question or answer. Cost: their "
            f"difference. * p < {SIGNIFICANCE_LEVEL}."
        )
    if any(len(entry.seeds) > 1 for entry in results.entries):
        sentences.append(f"Means over {format_seed_count(results.entries)}.")
    return " ".join(sentences)
