"""Rendering profiles as an HTML page."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from zsvqa_hf.errors import format_examples
from zsvqa_hf.pages.charts import PALETTE, Chart, create_figure
from zsvqa_hf.pages.page import Block, Section, write_page
from zsvqa_hf.pages.terminal import escape_control_characters
from zsvqa_hf.profiling import display
from zsvqa_hf.profiling.results import Profile

_PLOTTED_FRACTION = 0.995  # of each corpus's texts; outliers would compress the length axis


def write_profile_page(path: Path, profiles: Sequence[Profile]) -> None:
    sections: list[tuple[str, str, Sequence[Block | None]]] = [
        (
            "Overview",
            "Yu and Sun (“Dataset vs Reality”) report that real users' text has a higher STTR and a lower tree "
            "similarity than crowdworkers'.",
            [display.build_overview_table(profiles)],
        ),
        ("Lengths", "Lengths mostly show how a corpus was collected and filtered.", _plot_lengths(profiles)),
        (
            "Syntax",
            "Whether one corpus's parse trees are more similar to each other than another's.",
            [display.build_syntax_test_table(profiles)],
        ),
        ("Grammar", "The LanguageTool rules that match most often.", [display.build_error_rate_table(profiles, 12)]),
        (
            "Objects",
            "Objects that are detected in an image and named in its texts.",
            [display.build_object_frequency_table(profiles, 20), display.build_object_test_table(profiles)],
        ),
    ]
    write_page(
        path,
        title="Language profile",
        subtitle=format_examples((profile["name"] for profile in profiles), 8),
        notes=display.list_messages(profiles),
        sections=[
            Section(title, intro, list(filter(None, blocks))) for title, intro, blocks in sections if any(blocks)
        ],
    )


def _plot_lengths(profiles: Sequence[Profile]) -> list[Chart]:
    """Plot the length distributions, with at most one corpus per color in each chart."""
    distributions = {
        profile["name"]: _normalize_histogram(lengths) for profile in profiles if (lengths := profile["lengths"])
    }
    max_length = (
        max(
            (
                int(np.searchsorted(np.cumsum(distribution), _PLOTTED_FRACTION))
                for distribution in distributions.values()
            ),
            default=0,
        )
        + 1
    )
    names, charts = list(distributions), []
    for start in range(0, len(names), len(PALETTE)):
        group = names[start : start + len(PALETTE)]
        with create_figure() as figure:
            axes = figure.subplots()
            padded = [np.pad(distributions[name], (0, max_length + 1))[: max_length + 1] for name in group]
            lines = [axes.plot(100 * distribution, marker="o", markersize=3)[0] for distribution in padded]
            axes.set(xlabel="Tokens in a text", ylabel="% of texts", xlim=(0, max_length), ylim=(0, None))
            axes.locator_params("x", integer=True)
            axes.legend(lines, [escape_control_characters(name)[-60:] for name in group], loc="upper right")
            note = f"The axis covers at least {_PLOTTED_FRACTION:.1%} of each corpus's texts."
            charts.append(Chart.from_figure(figure, "Distribution of lengths", note))
    return charts


def _normalize_histogram(lengths: dict[str, int]) -> np.ndarray:
    return np.bincount(list(map(int, lengths)), list(lengths.values())) / sum(lengths.values())
