"""The charts of the dataset: question types and word frequencies."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from zsvqa_hf.dataset.prepared import Prepared
from zsvqa_hf.pages.charts import (
    PALETTE,
    TEXT_COLOR,
    Chart,
    add_legend,
    truncate_label,
)
from zsvqa_hf.report.plots import get_config_color, label_rows
from zsvqa_hf.splits import CONFIGS, PAPER_CONFIG, STANDARD, WORD_FOLD

_WORD_COLUMNS = {"question_words": "In questions", "answer_words": "In answers"}
_TOP_WORDS, _TOP_WORDS_IN_COLUMN = 50, 18
_PAPER_TYPE = "object_recognition"
_MAX_TYPES = 30
_THOUSANDS = "{x:,.0f}"


def draw_data_charts(prepared: Prepared) -> list[Chart]:
    """Draw the distribution of question types, then the two charts of word frequencies."""
    rows = prepared.read(STANDARD, "+".join(CONFIGS[STANDARD].splits), ["question_type", *_WORD_COLUMNS])
    return [_draw_type_distribution(prepared), _draw_frequent_words(rows), _draw_word_frequencies(prepared, rows)]


def _count_values(values: pa.ChunkedArray) -> Counter[str]:
    counts = pc.value_counts(values)
    return Counter(dict(sorted(zip(counts.field(0).to_pylist(), counts.field(1).to_pylist(), strict=True))))


def _draw_frequent_words(rows: pa.Table) -> Chart:
    word_counts = {title: _count_values(pc.list_flatten(rows[column])) for column, title in _WORD_COLUMNS.items()}

    def draw_panels(figure: Figure, narrow: bool) -> None:
        word_count = _TOP_WORDS_IN_COLUMN if narrow else _TOP_WORDS
        for axes, (title, counts) in zip(figure.subplots(2), word_counts.items(), strict=True):
            top = dict(counts.most_common(word_count))
            share = sum(top.values()) / max(counts.total(), 1)
            axes.bar(range(len(top)), list(top.values()), 0.75, color=PALETTE[0])
            axes.set_xticks(
                range(len(top)),
                [truncate_label(word, 14) for word in top],
                rotation=55,
                ha="right",
                rotation_mode="anchor",
                fontsize=7 if narrow else 8,
            )
            axes.set(
                title=f"{title}: {len(top)} of {len(counts):,} words are {share:.0%}",
                ylabel="occurrences",
            )
            axes.set_xlim(-0.8, word_count - 0.2)
            axes.yaxis.set_major_formatter(_THOUSANDS)

    return Chart.draw(draw_panels, (5, 3.6), f"The {_TOP_WORDS} most frequent words", reference="Figure 4")


def _draw_word_frequencies(prepared: Prepared, rows: pa.Table) -> Chart:
    """Draw the word frequencies of the type in the paper's Figure 7, or else of the largest type."""
    types = _count_values(rows["question_type"])
    name = _PAPER_TYPE if _PAPER_TYPE in types else types.most_common(1)[0][0]
    rows = rows.filter(pc.equal(rows["question_type"], name))
    words = sum((_count_values(pc.list_flatten(rows[column])) for column in _WORD_COLUMNS), Counter[str]())
    counts = np.array(sorted(words.values(), reverse=True) or [1])
    starts = np.flatnonzero(np.diff(counts, prepend=0))  # one step for each count keeps the SVG small
    steps, edges = counts[starts], np.append(starts, len(counts))
    held_out = prepared.get_config(PAPER_CONFIG).types.get(name)

    def draw_panels(figure: Figure, narrow: bool) -> None:
        axes = figure.subplots()
        axes.stairs(steps, edges, baseline=0.7, fill=True, color=PALETTE[0])
        if held_out and (rare_count := int((counts <= held_out.threshold).sum())):
            first = int((steps > held_out.threshold).sum())
            tail = axes.stairs(
                steps[first:], edges[first:], baseline=0.7, fill=True, color=get_config_color(PAPER_CONFIG)
            )
            line = axes.axhline(held_out.threshold, color=TEXT_COLOR, linestyle="--", linewidth=0.9)
            add_legend(
                figure,
                {f"{rare_count:,} rare words, of {len(counts):,}": tail, f"threshold: {held_out.threshold:,}": line},
                columns=1 if narrow else 2,
            )
        axes.set(yscale="log", ylim=(0.7, None), xlim=(0, len(counts)))
        axes.set(xlabel="word rank by frequency", ylabel="occurrences")
        axes.xaxis.set_major_formatter(_THOUSANDS)
        axes.yaxis.set_major_formatter(_THOUSANDS)
        axes.yaxis.set_minor_formatter(NullFormatter())

    return Chart.draw(draw_panels, (3.1, 2.4), f"Word frequencies in {name}", reference="Figure 7")


def _draw_type_distribution(prepared: Prepared) -> Chart:
    """Draw the distribution of question types in every split."""
    counts = {
        config: {
            split: _count_values(prepared.read(config, split, ["question_type"])[0]) for split in CONFIGS[config].splits
        }
        for config in prepared.configs
        if config not in prepared.list_family_configs(WORD_FOLD)[1:]
    }
    total = sum((split for splits in counts.values() for split in splits.values()), Counter[str]())
    names = [name for name, _ in total.most_common(_MAX_TYPES)]

    def draw_panels(figure: Figure, narrow: bool) -> None:
        # A column has room for the two splits of the paper's figure.
        shown = {name: counts[name] for name in (STANDARD, PAPER_CONFIG)} if narrow else counts
        panels = figure.subplots(1, len(shown), sharex=True, sharey=True, squeeze=False)[0]
        for axes, (config, splits) in zip(panels, shown.items(), strict=True):
            height = 0.8 / len(splits)
            for index, (split, count) in enumerate(splits.items()):
                y = np.arange(len(names)) + (index - (len(splits) - 1) / 2) * height
                shares = [100 * count[name] / max(count.total(), 1) for name in names]
                axes.barh(y, shares, height, color=get_config_color(config), alpha=(1, 0.6, 0.3)[index], label=split)
            axes.set(title=config, xlabel="share, %")
            label_rows(axes, names, bold=False)
            axes.legend(loc="lower right", fontsize=7, handlelength=1)

    note = f"The {len(names)} largest of {len(total):,} types." if len(total) > len(names) else ""
    heights = 1.1 + 0.3 * len(names), 1.1 + 0.2 * len(names)
    return Chart.draw(draw_panels, heights, "Question types in each split", note, "Figure 8")
