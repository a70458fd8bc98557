"""The tables of costs, for the terminal and the report. Each function takes the effects by model label."""

from collections.abc import Mapping, Sequence
from typing import cast

from zsvqa_hf.cost.effects import COST_LOCATIONS, TEST, Cost, Difference, Effect, EffectComparison
from zsvqa_hf.pages.tabulate import Cell, Estimate, Table
from zsvqa_hf.result_warnings import ResultWarning, merge_warnings
from zsvqa_hf.scoring.breakdown import WORD_LOCATIONS
from zsvqa_hf.scoring.display import build_word_tables, format_p_value, format_tables, get_nested
from zsvqa_hf.splits import PAIRED

Effects = Mapping[str, Effect]

# For each key of an effect's groups: the table's title, the column's header, and a note.
GROUPINGS = {
    "by_question_text": (
        "The cost on memorized and on new questions",
        "question",
        "A question is memorized if its text occurs in the seen training rows.",
    ),
    "by_frequency": ("The cost by the word's training frequency", "training rows", ""),
    "by_part_of_speech": ("The cost by the word's part of speech", "part of speech", ""),
    "per_type": ("The cost by question type", "type", ""),
}
_COST_HEADER = ["count", "seen", "unseen", "cost", "p"]


def get_cost(effect: Effect, *path: str) -> Cost:
    """Return the cost at `path`, such as ("answer",) or ("per_type", "color", "answer")."""
    return cast(Cost, get_nested(effect, *path))


def describe_design(effect: Effect) -> str:
    counts = sorted(set(effect["seeds"].values()))
    seeds = f"{' or '.join(map(str, counts))} seed{'s' if counts[-1] > 1 else ''}"
    return (
        f"the paired configs, {seeds}" if effect["design"] == PAIRED else f"{len(effect['seeds'])} word folds, {seeds}"
    )


def build_cost_table(effects: Effects, warning_codes: Sequence[str] | None = None, *, compact: bool = False) -> Table:
    """Build a row for each model and word location.

    Args:
        effects: The effects by model label.
        warning_codes: The warnings that the notes include. Default: all.
        compact: Omit the counts and p-values, so that the table fits one column of a paper.
    """
    has_net = any("net" in effect[location] for effect in effects.values() for location in ("question", "answer"))
    rows: list[list[Cell]] = []
    rules = []
    for label, effect in effects.items():
        rules.append(len(rows))
        for location in WORD_LOCATIONS if effect["design"] == PAIRED else COST_LOCATIONS:
            cost = get_cost(effect, location)
            net = _build_estimate(cost["net"]["cost"], cost["net"]["interval"]) if "net" in cost else None
            rows.append([label, location, *_build_cells(cost), *([net] if has_net else [])])
    designs = "; ".join(dict.fromkeys(map(describe_design, effects.values())))
    method = f"Simple accuracy in percent ({designs}). The cost is seen minus unseen, with its 95% interval."
    if has_net:
        method += " The control rows have no held-out word, and the net cost subtracts theirs."
    warnings = merge_warnings(
        {label: [ResultWarning(**warning) for warning in effect["warnings"]] for label, effect in effects.items()}
    )
    notes = [method if compact else f"{method} p: {TEST}."]
    notes += [str(warning) for warning in warnings if warning_codes is None or warning.code in warning_codes]
    header = ["model", "word in", *_COST_HEADER, *(["net cost"] if has_net else [])]
    table = Table("The cost of an unseen word", header, rows, rules=rules[1:], notes=notes, digits=1)
    return table.drop_columns("count", "p") if compact else table


def build_group_table(effects: Effects, key: str) -> Table | None:
    """Build the costs for one of `GROUPINGS`. Return None if it has no groups."""
    title, header, note = GROUPINGS[key]
    rows: list[list[Cell]] = []
    rules = []
    for label, effect in effects.items():
        rules.append(len(rows))
        for location in WORD_LOCATIONS:
            for group, costs in get_nested(effect, key).items():
                if location in costs and costs[location]["count"]:
                    rows.append([label, location, group, *_build_cells(costs[location])])
    notes = [f"{note} The p-values are not corrected for the number of rows.".strip()]
    table = Table(title, ["model", "word in", header, *_COST_HEADER], rows, rules=rules[1:], notes=notes, digits=1)
    return table if rows else None


def build_difference_table(differences: Sequence[Difference], measure: str) -> Table | None:
    """Build the tests of `measure`, "unseen" or "cost". Return None if there are none."""
    rows: list[list[Cell]] = [
        [
            item["first"],
            item["second"],
            item["location"],
            item["first_value"],
            item["second_value"],
            None if item["p"] is None else _build_estimate(item["difference"], item["interval"]),
            None if item["p"] is None else format_p_value(item["p"]),
            *([item["better"] or ""] if measure == "unseen" else []),
        ]
        for item in differences
        if item["measure"] == measure
    ]
    tested_count = sum(item["p"] is not None for item in differences)
    notes = [
        f"In percent, with uncorrected 95% intervals. p has Holm's correction over the {tested_count} tests of "
        "accuracy and cost. There is no test where both models score zero on unseen words."
    ]
    header = ["A", "B", "word in", "of A", "of B", "B - A", "p"]
    if measure == "unseen":
        title, header = "Accuracy on unseen words, between models", [*header, "better"]
    else:
        title = "The difference in cost between models"
        notes.append("A lower cost does not imply a better model: one that ignores the words has none.")
    return Table(title, header, rows, notes=notes, digits=1) if rows else None


def format_effect(result: Effect | EffectComparison) -> str:
    """Format the result of `effect` for the terminal."""
    if "models" in result:
        comparison = cast(EffectComparison, result)
        effects = comparison["models"]
        tests = [build_difference_table(comparison["comparisons"], measure) for measure in ("unseen", "cost")]
        tables = [build_cost_table(effects), *tests, *(build_group_table(effects, key) for key in GROUPINGS)]
        return format_tables(list(filter(None, tables)), list(effects.values()))
    effects = {"": result}
    tables = [build_cost_table(effects), *(build_group_table(effects, key) for key in GROUPINGS)]
    word_tables = build_word_tables(result["words"], ["seen", "unseen"], [])
    return format_tables([*(table.drop_columns("model") for table in tables if table), *word_tables], [result])


def _build_estimate(value: float, interval: Sequence[float]) -> Estimate:
    return Estimate(value, interval[0], interval[1], signed=True)


def _build_cells(cost: Cost) -> list[Cell]:
    if cost["cost"] is None or cost["interval"] is None or cost["p"] is None:
        return [0, None, None, None, None]
    estimate = _build_estimate(cost["cost"], cost["interval"])
    return [cost["count"], cost["seen"], cost["unseen"], estimate, format_p_value(cost["p"])]
