"""The charts of results: accuracy and learning curves."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from zsvqa_hf.metrics import LABELS
from zsvqa_hf.pages.charts import (
    PALETTE,
    TEXT_COLOR,
    Chart,
    add_legend,
    truncate_label,
)
from zsvqa_hf.report.records import group_by
from zsvqa_hf.report.results import Results
from zsvqa_hf.scoring.display import get_nested
from zsvqa_hf.splits import CONFIGS, WORD_FOLD

_MEANS = {"arithmetic_mpt": "-", "geometric_mpt": "--", "harmonic_mpt": ":"}


def get_config_color(config: str) -> str:
    return PALETTE[list(CONFIGS).index(config) if config in list(CONFIGS) else len(CONFIGS)]


def create_panels(figure: Figure, count: int, *, stacked: bool) -> list[Axes]:
    return list(figure.subplots(*((count, 1) if stacked else (1, count)), sharex=True, sharey=True))


def label_rows(axes: Axes, names: Sequence[str], *, bold: bool = True) -> None:
    """Make `axes` a panel of horizontal bars, with a row for each name from the top down."""
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.set_yticks(
        range(len(names)), map(truncate_label, names), color=TEXT_COLOR, fontweight="bold" if bold else "normal"
    )
    axes.tick_params(axis="y", length=0)
    axes.grid(axis="y", visible=False)
    axes.grid(axis="x")


def draw_bar(axes: Axes, y: float, value: float, interval: Sequence[float], height: float, **style: Any) -> Any:
    """Draw a horizontal bar, its interval and its value label."""
    axes.plot(interval, [y, y], color=TEXT_COLOR, linewidth=1)
    axes.annotate(f"{value:z.1f}", (max(interval[1], 0), y), (4, 0), textcoords="offset points", va="center")
    return axes.barh(y, value, height, **style)


def draw_overview_chart(results: Results) -> Chart:
    """Draw each model's main metrics, with one bar per split."""
    entries, panels = results.accuracy_entries, results.overview
    labels, split_labels = (
        list(group_by(entries, key)) for key in (lambda entry: entry.label, lambda entry: entry.split_label)
    )
    height, bars_height = 0.8 / len(split_labels), len(labels) * (0.1 + 0.18 * len(split_labels))

    def draw_panels(figure: Figure, stacked: bool) -> None:
        grid, handles, max_value = create_panels(figure, len(panels), stacked=stacked), {}, 1.0
        for axes, (name, values) in zip(grid, panels.items(), strict=True):
            for entry, (result, key) in zip(entries, values, strict=True):
                y = (
                    labels.index(entry.label)
                    + (split_labels.index(entry.split_label) - (len(split_labels) - 1) / 2) * height
                )
                alpha = 1 if entry.split == results.prepared.get_reported_split(entry.config) else 0.5
                interval, style = result["intervals"][key], {"color": get_config_color(entry.config), "alpha": alpha}
                handles[entry.split_label] = draw_bar(
                    axes, y, get_nested(result, key), interval, height * 0.88, **style
                )
                max_value = max(max_value, interval[1])
            axes.set_title(f"{name}, %")
            label_rows(axes, labels)
        grid[0].set_xlim(0, max_value * 1.15)
        add_legend(figure, handles, columns=2 if stacked else 5)

    note = "The lines are 95% intervals. MPT is the mean accuracy per question type."
    if results.shared_types_label:
        note += " The splits differ in their types, so only the last panel compares the same ones."
    heights = 0.9 + bars_height, 0.5 + len(panels) * (0.4 + 0.8 * bars_height)
    return Chart.draw(draw_panels, heights, "Accuracy on each split", note, narrow_screen=True)


def draw_type_chart(results: Results) -> Chart:
    """Draw one model's accuracy per type in ascending order, with the three means. The paper uses lstm_vgg."""
    models = group_by(results.accuracy_entries, lambda entry: entry.label)
    entries = models.get("lstm_vgg") or next(iter(models.values()))
    max_type_count = max(len(entry.types) for entry in entries)

    def draw_panels(figure: Figure, stacked: bool) -> None:
        grid = figure.subplots(*((len(entries), 1) if stacked else (1, len(entries))), sharey=True, squeeze=False)
        for axes, entry in zip(grid.flat, entries, strict=True):
            per_type, intervals = entry.result["per_type"], entry.result["intervals"]["per_type"]
            names = sorted(per_type, key=lambda name: per_type[name]["accuracy"])
            color, x = get_config_color(entry.config), np.arange(len(names))
            axes.vlines(x, *np.transpose([intervals[name]["accuracy"] for name in names]), color=color, alpha=0.3, lw=5)
            axes.plot(x, [per_type[name]["accuracy"] for name in names], "o-", color=color, markersize=4, clip_on=False)
            for key, style in _MEANS.items():
                axes.axhline(get_nested(entry.result, key), color=TEXT_COLOR, linestyle=style, linewidth=0.9)
            axes.set(title=entry.split_label, ylim=(0, 100), xticks=[])
            if max_type_count <= (20 if stacked else 70 / len(entries)):
                axes.set_xticks(
                    x,
                    map(truncate_label, names),
                    rotation=50,
                    ha="right",
                    rotation_mode="anchor",
                    fontsize=7 if stacked else 8,
                )
        figure.axes[0].set_ylabel("accuracy, %")
        handles = {LABELS[key]: Line2D([], [], color=TEXT_COLOR, ls=style, lw=0.9) for key, style in _MEANS.items()}
        add_legend(figure, handles, columns=2 if stacked else 3)

    caption = f"Accuracy of {entries[0].label} per question type, in ascending order"
    return Chart.draw(draw_panels, (4.2, 0.5 + 2.3 * len(entries)), caption, "Bands are 95% intervals.", "Figure 9")


def draw_learning_curves(results: Results) -> Chart | None:
    configs = group_by(
        (entry for entry in results.entries if entry.runs),
        lambda entry: WORD_FOLD if entry.family == WORD_FOLD else entry.config,
    )

    def draw_panels(figure: Figure, stacked: bool) -> None:
        shape, handles = (len(configs), 2) if stacked else (2, len(configs)), {}
        grid = figure.subplots(*shape, sharey="col" if stacked else "row", squeeze=False)
        for column, (config, entries) in zip(grid if stacked else grid.T, configs.items(), strict=True):
            for entry in entries:
                color = PALETTE[results.labels.index(entry.label) % len(PALETTE)]
                for record in (run.record for run in entry.runs):
                    epochs = [point.epoch for point in record.curve]
                    is_best_epoch = [epoch == record.best_epoch for epoch in epochs]
                    for axes, field in zip(column, ("loss", "arithmetic_mpt"), strict=True):
                        values = [getattr(point, field) for point in record.curve]
                        (handles[entry.label],) = axes.plot(
                            epochs, values, "o-", c=color, lw=1.2, ms=4, markevery=is_best_epoch
                        )
            column[0].set_title(config)
            column[1].set_xlabel("epoch")
            for axes, name in zip(column, ("training loss", "MPT during training, %"), strict=True):
                axes.xaxis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1))
                axes.set_ylabel(name)
        add_legend(figure, handles, columns=2 if stacked else 5)

    note = (
        "There is a line for each seed and word fold, and a dot marks the selected epoch. The MPT is on the validation "
        "split or, where results are reported on that split, on 5% of the training images."
    )
    return Chart.draw(draw_panels, (5.2, 0.5 + 1.7 * len(configs)), "Learning curves", note) if configs else None
