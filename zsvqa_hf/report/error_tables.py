"""The tables of the error analysis: accuracy by word category, and the words with the most errors."""

from collections.abc import Mapping, Sequence
from typing import Any

from zsvqa_hf.cost.display import Effects
from zsvqa_hf.pages.tabulate import Cell, Estimate, Table
from zsvqa_hf.report.cells import (
    format_scale_note,
)
from zsvqa_hf.report.records import Entry
from zsvqa_hf.scoring.breakdown import MIN_WORD_ROWS, Group
from zsvqa_hf.scoring.display import GROUP_LABELS, get_nested


def build_breakdown_table(entries: Sequence[Entry]) -> Table | None:
    """Build the accuracy of one split's entries by category of held-out word."""
    if not (entries := [entry for entry in entries if "breakdown" in entry.result]):
        return None

    def build_cell(group: Group | None) -> Cell:
        if group is None:
            return None
        low, high = group["interval"]
        return Estimate(group["accuracy"], low, high, std=group.get("std"))

    rows: list[list[Cell]] = []
    rules = []
    for category in ("place", "novelty", "part_of_speech"):
        rules.append(len(rows))
        groups = [get_nested(entry.result, "breakdown", category) for entry in entries]
        for name in dict.fromkeys(name for by_name in groups for name in by_name):
            count = max(by_name[name]["count"] for by_name in groups if name in by_name)
            rows.append([GROUP_LABELS.get(name, name), count, *(build_cell(by_name.get(name)) for by_name in groups)])
    return Table(
        f"Accuracy by category of held-out word, on {entries[0].split_label}",
        ["held-out word", "questions", *(entry.heading for entry in entries)],
        rows,
        rules=rules[1:],
        notes=[f"{format_scale_note(entries)} A question with words of two parts of speech counts under both."],
        digits=1,
    )


def build_costly_words_table(effects: Effects) -> Table | None:
    words = {label: effect["words"] for label, effect in effects.items()}
    return _build_words_table("The words with the highest total cost", words, ["seen", "unseen", "cost"], "")


def build_weak_words_table(entries: Sequence[Entry]) -> Table | None:
    """List the words with the most errors on a split where no per-word cost exists."""
    words = {entry.heading: get_nested(entry.result, "breakdown", "words") or [] for entry in entries}
    title = f"The words with the most errors above their types' baseline, on {entries[0].split_label}"
    note = " The baseline is the accuracy on the other questions of the same types."
    return _build_words_table(title, words, ["baseline", "accuracy", "shortfall"], note)


def _build_words_table(title: str, words: Mapping[str, Sequence[Any]], names: list[str], note: str) -> Table | None:
    rows: list[list[Cell]] = []
    rules = []
    for model, word_records in words.items():
        rules.append(len(rows))
        rows += [
            [model, *(word[key] for key in ("word", "count", "baseline", "accuracy", "cost"))] for word in word_records
        ]
    notes = [
        f"In percent, for words with at least {MIN_WORD_ROWS} questions.{note} They have the largest losses, "
        "so selection bias inflates those losses."
    ]
    header = ["model", "word", "questions", *names]
    return (
        Table(title, header, rows, rules=[index for index in rules if index], notes=notes, digits=1, narrow=True)
        if rows
        else None
    )
