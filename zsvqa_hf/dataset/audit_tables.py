"""An audit as tables."""

import re
from collections.abc import Callable

from zsvqa_hf.dataset.audit import UNREADABLE_IMAGES, Audit, SplitStatistics
from zsvqa_hf.dataset.manifest import is_fold
from zsvqa_hf.pages.tabulate import Cell, Table
from zsvqa_hf.pages.terminal import wrap
from zsvqa_hf.splits import PAPER_CONFIG, STANDARD


def build_rare_words_table(audit: Audit) -> Table:
    """Build the paper's Table 2."""
    configs = {name: config["rare_words"] for name, config in audit["configs"].items() if config["rare_words"]}
    rows: list[list[Cell]] = [
        [
            name,
            words["threshold"],
            words["with_function_words"],
            *(config[name]["held_out"] for config in configs.values()),
        ]
        for name, words in configs[PAPER_CONFIG].items()
    ]
    header = ["type", "threshold", "rare words", *(f"held out in {name}" for name in configs)]
    return Table("Table 2. Rare words", header, rows, notes=["Function words are rare, but never held out."])


def build_splits_table(audit: Audit) -> Table:
    """Build the paper's Table 3. The first word fold represents all folds."""
    other_folds = list(filter(is_fold, audit["configs"]))[1:]
    columns = [
        (name, split, statistics)
        for name, config in audit["configs"].items()
        if name not in other_folds
        for split, statistics in config["splits"].items()
    ]
    types = sorted({name for _, _, statistics in columns for name in statistics["types"]})

    def build_row(label: str, cell: Callable[[SplitStatistics], Cell]) -> list[Cell]:
        return [label, *(cell(statistics) for _, _, statistics in columns)]

    def build_percentage_row(label: str, count: Callable[[SplitStatistics], int]) -> list[Cell]:
        return build_row(f"{label}, %", lambda counts: 100 * count(counts) / max(counts["questions"], 1))

    def build_type_row(name: str) -> list[Cell]:
        return build_percentage_row(name, lambda counts: counts["types"].get(name, 0))

    rows = [
        build_row("questions", lambda counts: counts["questions"]),
        build_row("images", lambda counts: counts["images"]),
        *map(build_type_row, types),
        build_percentage_row(
            "with an unseen word",
            lambda counts: counts["unseen_in_question"] + counts["unseen_in_answer"] + counts["unseen_in_both"],
        ),
        build_percentage_row("in the question alone", lambda counts: counts["unseen_in_question"]),
        build_percentage_row("in the answer alone", lambda counts: counts["unseen_in_answer"]),
        build_percentage_row("in both", lambda counts: counts["unseen_in_both"]),
        build_row("best closed accuracy", lambda counts: counts["best_closed_accuracy"]),
        build_row("best closed A-MPT", lambda counts: counts["best_closed_arithmetic_mpt"]),
    ]
    return Table(
        "Table 3. The splits",
        ["", *(split for _, split, _ in columns)],
        rows,
        groups=["", *(name for name, _, _ in columns)],
        rules=[2, 2 + len(types), 6 + len(types)],
        notes=[
            f"In {STANDARD}, an unseen word is one that {PAPER_CONFIG} holds out. "
            "Best closed: the upper bound for a model that predicts only training answers.",
            *(["The other word folds have the same split sizes as word_fold_0."] if other_folds else []),
        ],
    )


def build_dropped_table(audit: Audit) -> Table:
    configs = {name: config["dropped"] for name, config in audit["configs"].items() if config["dropped"]}
    reasons = dict.fromkeys(reason for counts in configs.values() for reason in counts)
    rows: list[list[Cell]] = [[reason, *(counts.get(reason) for counts in configs.values())] for reason in reasons]
    return Table("Rows dropped", ["reason", *configs], rows)


def build_summary_table(audit: Audit) -> Table:
    rows: list[list[Cell]] = []
    folds = [name for name in (*audit["configs"], *audit["unavailable"]) if is_fold(name)]
    for name, config in audit["configs"].items():
        if name in folds[1:]:  # all folds have the same split sizes
            continue
        reported = list(config["splits"].values())[-1]
        sizes = [
            config["splits"][s]["questions"] if s in config["splits"] else None for s in ("train", "validation", "test")
        ]
        statistics = [len(reported["types"]), config["seen_under_another_type"], reported["best_closed_accuracy"]]
        rows.append([f"{name} to {len(folds) - 1}" if name in folds else name, *sizes, *statistics])
    notes = [
        "Seen: held-out rows whose words all occur in training under another type. "
        "Best closed: the accuracy that training answers allow. It and `types` refer to the reported split.",
        *(f"There is no {name}. {reason}" for name, reason in audit["unavailable"].items()),
        *audit["notes"],
    ]
    notes = [note for note in notes if not any(re.search(rf"\b{name}\b", note) for name in folds[1:])]
    header = ["config", "train", "validation", "test", "types", "seen, %", "best closed, %"]
    return Table("", header, rows, notes=notes, digits=1)


def format_invariants(audit: Audit, *, only_failed: bool = False) -> str:
    lines = []
    for name, config in audit["configs"].items():
        for invariant in config["invariants"]:
            if not invariant["holds"]:
                lines.append(wrap(f"BROKEN {name}: " + "{statement}: {violations:,} ({examples})".format(**invariant)))
            elif not only_failed:
                lines.append(f"ok {name}: {invariant['statement']}")
    invariants = [invariant for config in audit["configs"].values() for invariant in config["invariants"]]
    failed = {invariant["statement"] for invariant in invariants if not invariant["holds"]}
    if not failed:
        lines.append(f"All {len(invariants)} invariants hold.")
    if UNREADABLE_IMAGES in failed:
        lines.append("Images have moved or are damaged. Attach them again: zsvqa prepare DIRECTORY --images DIR")
    if failed - {UNREADABLE_IMAGES}:
        lines.append("This directory keeps its rows. Prepare its source anew: zsvqa prepare SOURCE NEW_DIRECTORY")
    return "\n".join(lines)
