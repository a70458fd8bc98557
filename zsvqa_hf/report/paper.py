"""The results published in "Zero-Shot Visual Question Answering based on DataSet Redistribution".

They were measured on full TDIUC, so the comparison tables are built only for results on full TDIUC.
"""

from collections.abc import Sequence
from itertools import zip_longest

from zsvqa_hf.dataset.audit import Audit
from zsvqa_hf.pages.tabulate import Cell, Table
from zsvqa_hf.report.cells import MetricPath, build_metric_cell, build_metric_rows, format_scale_note
from zsvqa_hf.report.records import Entry
from zsvqa_hf.report.results import Results
from zsvqa_hf.scoring.comparisons import average_seeds
from zsvqa_hf.scoring.predictions import Predictions
from zsvqa_hf.scoring.references import POOLED, References
from zsvqa_hf.scoring.results import Result
from zsvqa_hf.splits import STANDARD, ZERO_SHOT
from zsvqa_hf.splits.thresholds import PAPER_THRESHOLDS

CITATION = "Zekrallah, Hassanin and Mahmoud, “Zero-Shot Visual Question Answering based on DataSet Redistribution”"


# For each type: the rare words at `PAPER_THRESHOLDS`, and those of them that are not function words.
TABLE_2 = {
    "scene_recognition": (451, 397),
    "sport_recognition": (522, 437),
    "color": (6008, 5365),
    "attribute": (2642, 2335),
    "activity_recognition": (627, 505),
    "positional_reasoning": (3149, 2629),
    "object_recognition": (1477, 1387),
    "absurd": (1137, 790),
    "utility_affordance": (543, 282),
    "object_presence": (180, 50),
    "counting": (4099, 3800),
    "sentiment_understanding": (477, 336),
}

TABLE_3_COLUMNS = [
    (STANDARD, "train"), (STANDARD, "validation"), (ZERO_SHOT, "train"), (ZERO_SHOT, "validation"), (ZERO_SHOT, "test"),
]  # fmt: skip
TABLE_3_COUNTS = {
    "questions": (1_115_299, 538_868, 403_787, 80_155, 92_898),
    "images": (113_830, 53_607, 82_743, 51_105, 56_352),
    "with a held-out word": (182_571, 84_835, None, 80_155, 92_898),
    "in the question only": (176_727, 176_727, None, 77_825, 90_124),
    "in the answer only": (3_461, 1_548, None, 1_807, 2_075),
    "in both": (2_383, 1_083, None, 523, 699),
}
TABLE_3_SHARES = {
    "scene_recognition": (4.01, 4.09, 0.83, 0.72, 0.92),
    "sport_recognition": (1.94, 1.86, 0.82, 0.83, 0.81),
    "color": (11.93, 11.60, 18.13, 18.68, 17.65),
    "attribute": (1.75, 1.71, 3.23, 3.06, 3.37),
    "activity_recognition": (0.52, 0.50, 0.37, 0.38, 0.36),
    "positional_reasoning": (2.33, 2.28, 2.82, 2.63, 2.98),
    "object_recognition": (5.64, 5.70, 2.31, 2.10, 2.49),
    "absurd": (22.08, 22.35, 40.39, 38.67, 41.87),
    "utility_affordance": (0.03, 0.03, 0.06, 0.06, 0.08),
    "object_presence": (39.61, 39.96, 23.06, 24.98, 21.40),
    "counting": (10.03, 9.82, 7.87, 7.78, 7.96),
    "sentiment_understanding": (0.13, 0.12, 0.11, 0.10, 0.12),
}
TABLE_3_MISPRINT = "The paper's 176,727 for standard validation repeats the training cell; its other rows give 82,204."

TABLE_4_COLUMNS = [
    (config, model) for config in (STANDARD, ZERO_SHOT) for model in ("lstm_vgg", "bow", "img", "bow_resnet")
]
TABLE_4 = {
    "scene_recognition": (89.53, 52.07, 0.24, 49.57, 19.25, 23.22, 0.00, 22.87),
    "sport_recognition": (86.47, 24.31, 0.00, 22.66, 48.41, 8.46, 0.00, 8.60),
    "color": (53.96, 40.91, 0.00, 39.06, 26.77, 20.70, 0.00, 20.20),
    "attribute": (50.71, 41.12, 0.00, 33.18, 29.12, 23.20, 0.00, 22.68),
    "activity_recognition": (44.71, 10.70, 0.00, 9.81, 22.62, 10.14, 0.00, 9.36),
    "positional_reasoning": (31.05, 18.10, 0.00, 14.94, 11.31, 7.16, 0.00, 7.18),
    "object_recognition": (76.93, 24.29, 0.00, 21.90, 28.30, 9.54, 0.00, 9.34),
    "absurd": (76.97, 91.95, 99.26, 94.59, 96.34, 96.68, 99.89, 97.22),
    "utility_affordance": (29.24, 13.45, 0.00, 7.60, 11.02, 8.47, 0.00, 9.32),
    "object_presence": (90.51, 68.98, 0.37, 68.85, 74.67, 69.27, 0.01, 67.20),
    "counting": (49.19, 45.10, 0.00, 44.31, 42.96, 43.06, 0.00, 42.71),
    "sentiment_understanding": (64.04, 53.15, 0.47, 49.53, 28.12, 28.12, 0.00, 27.08),
    "accuracy": (75.98, 62.48, 22.34, 62.24, 66.95, 63.67, 40.34, 63.27),
    "arithmetic_mpt": (61.94, 40.34, 8.36, 38.00, 36.57, 29.00, 8.32, 28.65),
    "geometric_mpt": (58.01, 33.57, 0.00, 29.89, 29.87, 20.15, 0.00, 19.95),
    "harmonic_mpt": (53.87, 27.29, 0.00, 22.47, 24.71, 15.05, 0.00, 15.01),
    "normalized_arithmetic_mpt": (42.29, 26.03, 8.35, 25.58, 29.02, 21.26, 8.32, 20.17),
    "normalized_geometric_mpt": (36.53, 18.93, 0.00, 17.40, 21.84, 14.11, 0.00, 12.72),
    "normalized_harmonic_mpt": (17.82, 15.47, 0.00, 13.05, 17.82, 11.50, 0.00, 10.27),
}
TABLE_4_MISPRINT = "The paper's standard lstm_vgg harmonic N-MPT, 17.82, repeats its zero-shot cell: likely a misprint."


# The paper's zero-shot simple accuracies are consistent with validation and test pooled.
_SPLITS = {STANDARD: "validation", ZERO_SHOT: POOLED}
_NOTES = {
    STANDARD: TABLE_4_MISPRINT,
    ZERO_SHOT: (
        "Validation and test are pooled, as the paper's figures imply; validation also selected the epoch. The paper's "
        "split was not published, so this one follows its method but has different rows."
    ),
}


def build_accuracy_tables(results: Results, *, intervals: bool = True) -> dict[str, Table]:
    """Compare runs of the paper's models with its Table 4, in one table per config."""
    if not results.prepared.manifest.source.full_tdiuc:
        return {}
    tables = {config: _build_accuracy_table(results, config, intervals) for config in _SPLITS}
    return {config: table for config, table in tables.items() if table}


def _build_accuracy_table(results: Results, config: str, intervals: bool) -> Table | None:
    entries = [
        entry
        for entry in results.entries
        if entry.config == config and (config, entry.built_in_model) in TABLE_4_COLUMNS
    ]
    if not entries:
        return None
    split = _SPLITS[config]
    references = References.from_split(results.prepared, config, split)

    def rescore_entry(entry: Entry) -> Result:
        seeds = [Predictions.read([run.root], split=split) for run in entry.runs]
        return average_seeds([seed.align(references, matching=entry.predictions[0].matching) for seed in seeds])

    measured = [entry.result if entry.split == split else rescore_entry(entry) for entry in entries]

    def build_cells(path: MetricPath) -> list[Cell]:
        published = TABLE_4.get(path[1] if len(path) > 1 else path[0])
        row: list[Cell] = []
        for result, entry in zip(measured, entries, strict=True):
            row.append(build_metric_cell(result, path, intervals=intervals))
            row.append(published[TABLE_4_COLUMNS.index((config, entry.runs[0].model))] if published else None)
        return row

    types = references.types.values
    return Table(
        f"Accuracy compared with the paper, on {config} {split}",
        ["", *["ours", "paper"] * len(entries)],
        build_metric_rows(types, build_cells),
        groups=["", *(entry.label for entry in entries for _ in range(2))],
        rules=[len(types)],
        notes=[format_scale_note(entries, intervals=intervals), _NOTES[config]],
        reference="Table 4",
    )


def build_rare_words_table(audit_report: Audit) -> Table:
    rows: list[list[Cell]] = [
        [
            name,
            *_interleave(
                (words["threshold"], words["with_function_words"], words["held_out"]),
                (PAPER_THRESHOLDS[name], *TABLE_2[name]),
            ),
        ]
        for name, words in audit_report["configs"][ZERO_SHOT]["rare_words"].items()
    ]
    groups = ["", *(name for name in ("threshold", "rare words", "held out") for _ in range(2))]
    return Table(
        "Rare words compared with the paper", ["type", *["ours", "paper"] * 3], rows, groups, reference="Table 2"
    )


def build_splits_table(audit_report: Audit) -> Table:
    splits = [audit_report["configs"][config]["splits"][split] for config, split in TABLE_3_COLUMNS]
    unseen = [(split["unseen_in_question"], split["unseen_in_answer"], split["unseen_in_both"]) for split in splits]
    counts = [
        (split["questions"], split["images"], sum(unseen_counts), *unseen_counts)
        for split, unseen_counts in zip(splits, unseen, strict=True)
    ]
    rows: list[list[Cell]] = [
        [label, *_interleave(measured, published)]
        for (label, published), measured in zip(TABLE_3_COUNTS.items(), zip(*counts, strict=True), strict=True)
    ]
    for name, published_shares in sorted(TABLE_3_SHARES.items()):
        shares = [100 * split["types"].get(name, 0) / split["questions"] for split in splits]
        rows.append([f"{name}, %", *_interleave(shares, published_shares)])
    return Table(
        "Splits compared with the paper",
        ["", *["ours", "paper"] * len(splits)],
        rows,
        groups=["", *(" ".join(column) for column in TABLE_3_COLUMNS for _ in range(2))],
        rules=[len(TABLE_3_COUNTS)],
        notes=[TABLE_3_MISPRINT],
        reference="Table 3",
    )


def _interleave(measured: Sequence[Cell], published: Sequence[Cell] | None) -> list[Cell]:
    return [cell for pair in zip_longest(measured, published or ()) for cell in pair]
