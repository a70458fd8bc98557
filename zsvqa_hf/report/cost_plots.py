"""The charts of the cost of an unseen word."""

import textwrap

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from zsvqa_hf.cost.display import GROUPINGS, Effects, describe_design, get_cost
from zsvqa_hf.cost.effects import COST_LOCATIONS, PRETRAINED_WARNING
from zsvqa_hf.errors import format_count
from zsvqa_hf.pages.charts import MUTED_COLOR, PALETTE, Chart, add_legend, create_figure, render_figure, truncate_label
from zsvqa_hf.pages.terminal import escape_control_characters
from zsvqa_hf.report.plots import create_panels, draw_bar, label_rows
from zsvqa_hf.report.results import Results
from zsvqa_hf.scoring.display import get_nested

_PANELS = {
    "question": ("Unseen word in the question", PALETTE[0]),
    "answer": ("Unseen word in the answer", PALETTE[1]),
    "control": ("No unseen word (control)", "#9aa2ae"),
}
_GROUP_KEYS = ("by_question_text", "by_frequency", "by_part_of_speech")
_MIN_PLOTTED_COUNT = 20  # a smaller group's interval would dominate the axis


def draw_cost_chart(results: Results) -> tuple[Chart, bytes]:
    """Return the chart, and an SVG file of it that also has a title and the dataset's warnings."""
    effects = results.effects
    locations = list(_PANELS if any(effect["control"]["count"] for effect in effects.values()) else COST_LOCATIONS)
    pretrained = {cost.model.label for cost in results.costs if PRETRAINED_WARNING in cost.model.warnings}
    designs = "; ".join(dict.fromkeys(map(describe_design, effects.values())))
    note = f"The lines are 95% intervals over images, words and trainings ({designs})."
    if pretrained:
        note += " † has a pretrained text encoder, which has encountered the words elsewhere."

    def draw_panels(figure: Figure, stacked: bool) -> None:
        panels, bounds = create_panels(figure, len(locations), stacked=stacked), [0.0, 1.0]
        for axes, location in zip(panels, locations, strict=True):
            title, color = _PANELS[location]
            costs = [get_cost(effect, location) for effect in effects.values()]
            for y, cost in enumerate(costs):
                if cost["cost"] is not None and cost["interval"] is not None:
                    draw_bar(axes, y, cost["cost"], cost["interval"], 0.62, color=color)
                    bounds += cost["interval"]
            count = format_count(max(cost["count"] for cost in costs), "observation")
            axes.set_title(title, pad=17)
            axes.annotate(count, (0, 1), (0, 5), "axes fraction", "offset points", color=MUTED_COLOR)
            axes.axvline(0, color=MUTED_COLOR, linewidth=0.8)
            axes.spines["left"].set_visible(False)
            axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
            label_rows(axes, [f"{truncate_label(name, 20)} †" if name in pretrained else name for name in effects])
        for axes in panels[-1:] if stacked else panels:
            axes.set_xlabel("cost, in points of accuracy")
        span = max(bounds) - min(bounds)
        panels[0].set_xlim(min(bounds) - 0.03 * span, max(bounds) + 0.18 * span)

    heights = 1.0 + 0.38 * len(effects), len(locations) * (0.75 + 0.2 * len(effects))
    caption = "Points of accuracy lost when training lacks a word"
    chart = Chart.draw(draw_panels, heights, caption, note, narrow_screen=True)

    warnings = [
        warning for entry in results.costs[0].entries for warning in results.prepared.list_warnings(entry.config)
    ]
    footer = textwrap.wrap(escape_control_characters(" ".join(dict.fromkeys([note, *map(str, warnings)]))), 145)
    with create_figure(9.5, heights[0] + 0.7 + 0.14 * len(footer)) as figure:
        draw_panels(figure, False)
        title = f"The cost of an unseen word, on {truncate_label(results.prepared.manifest.source.name, 50)}"
        figure.suptitle(title, x=0.012, ha="left", fontsize=13, fontweight="bold")
        figure.supxlabel("\n".join(footer), x=0.012, ha="left", fontsize=8, color=MUTED_COLOR)
        figure.set_layout_engine("constrained", w_pad=0.1, h_pad=0.1)
        return chart, render_figure(figure, "svg")


def draw_group_chart(effects: Effects) -> Chart | None:
    """Draw the cost by question text, training frequency and part of speech, with a point for each model."""
    groups = list(
        dict.fromkeys(
            (key, name)
            for key in _GROUP_KEYS
            for effect in effects.values()
            for name, costs in get_nested(effect, key).items()
            if any(cost["count"] >= _MIN_PLOTTED_COUNT for cost in costs.values())
        )
    )
    suffixes = {"by_question_text": " question", "by_frequency": " rows"}

    def draw_panels(figure: Figure, stacked: bool) -> None:
        handles, shape = {}, (2, 1) if stacked else (1, 2)
        for axes, location in zip(figure.subplots(*shape, sharey=True), COST_LOCATIONS, strict=True):
            for index, (label, effect) in enumerate(effects.items()):
                color, offset = PALETTE[index % len(PALETTE)], 0.7 * (index - (len(effects) - 1) / 2) / len(effects)
                costs = [get_nested(effect, key, name, location) for key, name in groups]
                shown = {
                    y + offset: cost for y, cost in enumerate(costs) if cost and cost["count"] >= _MIN_PLOTTED_COUNT
                }
                low, high = ([cost["interval"][end] for cost in shown.values()] for end in (0, 1))
                axes.hlines(list(shown), low, high, color=color, linewidth=1)
                (handles[label],) = axes.plot(
                    [cost["cost"] for cost in shown.values()], list(shown), "o", c=color, ms=3
                )
            for y in range(1, len(groups)):
                if groups[y][0] != groups[y - 1][0]:
                    axes.axhline(y - 0.5, color=MUTED_COLOR, linewidth=0.4)
            axes.axvline(0, color=MUTED_COLOR, linewidth=0.8)
            axes.set(title=_PANELS[location][0], xlabel="cost, in points of accuracy")
            label_rows(axes, [name + suffixes.get(key, "") for key, name in groups], bold=False)
        add_legend(figure, handles, columns=2 if stacked else 6)

    height = 0.9 + len(groups) * (0.12 + 0.05 * len(effects))
    note = (
        f"{GROUPINGS['by_question_text'][2]} Rows are the training rows with the word. The lines are 95% intervals, "
        f"and groups with fewer than {_MIN_PLOTTED_COUNT} observations are omitted."
    )
    caption = "The cost by question, training frequency and part of speech"
    return Chart.draw(draw_panels, (height + 0.3, min(1.7 * height, 8.5)), caption, note) if groups else None
