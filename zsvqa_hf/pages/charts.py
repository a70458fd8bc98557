"""matplotlib figures in the pages' style, rendered as inline SVG."""

import io
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, Self, TypeVar

import matplotlib as mpl
from markupsafe import Markup
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

from zsvqa_hf.pages.tabulate import render_caption
from zsvqa_hf.pages.terminal import escape_control_characters

T = TypeVar("T")

# Distinguishable with color vision deficiency, and dark enough for thin lines.
PALETTE = ("#2563a8", "#d9662b", "#1b8a72", "#8a5bb5", "#c49a12", "#c2477f", "#4aa8d8", "#6b7280")
TEXT_COLOR, MUTED_COLOR, GRID_COLOR = "#1d2430", "#5d6675", "#e6e8ec"

COLUMN_WIDTH = 3.3  # in inches, of a two-column paper

_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a $ in a label is literal
    "text.usetex": False,
    "text.hinting": "no_hinting",  # the layout measures text as a PDF or SVG draws it, so that no label is clipped
    "svg.fonttype": "none",  # the browser renders the text, in any script
    "pdf.fonttype": 42,  # publishers reject Type 3 fonts
    "svg.hashsalt": "zsvqa",
    "font.family": "sans-serif",
    "font.size": 9,
    "text.color": TEXT_COLOR,
    "axes.prop_cycle": cycler(color=PALETTE),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#b9bec7",
    "axes.labelcolor": MUTED_COLOR,
    "axes.titlesize": 10,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "grid.color": GRID_COLOR,
    "xtick.color": "#b9bec7",
    "ytick.color": "#b9bec7",
    "xtick.labelcolor": MUTED_COLOR,
    "ytick.labelcolor": MUTED_COLOR,
    "legend.frameon": False,
    "lines.linewidth": 1.8,
}
_COLUMN_STYLE: dict[Any, Any] = {"font.size": 7.5, "axes.titlesize": 8}


@contextmanager
def create_figure(width: float = 10, height: float = 3.6) -> Iterator[Figure]:
    """Create an empty figure. `width` and `height` are in inches; 10 fills the page. Render it inside the block.

    Mathematical text is off, so give a logarithmic axis plain labels with `axis.set_major_formatter("{x:,.0f}")`.
    """
    with mpl.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield Figure((width, height), layout="constrained")


def truncate_label(label: str, limit: int = 28) -> str:
    """Escape control characters in `label`, and truncate it to `limit` characters."""
    text = escape_control_characters(label)
    return text if len(text) <= limit else f"{text[: limit - 1]}…"


def add_legend(figure: Figure, handles: Mapping[str, Any], columns: int = 5) -> None:
    """Add a legend above the panels, with `handles` by label."""
    labels = [truncate_label(label, 40) for label in handles]
    figure.legend(list(handles.values()), labels, loc="outside upper right", ncols=min(len(handles), columns))


def render_figure(figure: Figure, suffix: Literal["svg", "pdf"], *, transparent: bool = False) -> bytes:
    """Render `figure` deterministically. The background is white unless `transparent`, for dark pages."""
    omitted_keys = ("Date", "Format", "Type") if suffix == "svg" else ("CreationDate", "Producer")
    if layout := figure.get_layout_engine():  # with a layout engine set, `savefig` draws everything twice
        layout.execute(figure)
        figure.set_layout_engine(None)
    output = io.BytesIO()
    figure.savefig(output, format=suffix, transparent=transparent, metadata=dict.fromkeys(("Creator", *omitted_keys)))
    return output.getvalue()


def render_inline_svg(figure: Figure) -> Markup:
    svg = render_figure(figure, "svg", transparent=True).decode()
    # Inline, matplotlib's style sheet would apply to the whole page, and its groups' ids would repeat.
    return Markup(re.sub(r'(?s)<style.*?</style>|(?<=<g) id="[^"]*"', "", svg[svg.index("<svg") :]))


@dataclass(frozen=True)
class Chart:
    svg: Markup
    caption: str
    note: str = ""
    reference: str = ""  # its counterpart in the paper, such as "Figure 9"
    narrow_svg: Markup | None = None  # for narrow screens, instead of horizontal scrolling
    render_pdf: Callable[[], bytes] | None = None  # one column wide; slow, because the font is subset

    @classmethod
    def from_figure(cls, figure: Figure, caption: str, note: str = "", reference: str = "") -> Self:
        return cls(render_inline_svg(figure), caption, note, reference)

    @classmethod
    def draw(
        cls,
        draw_panels: Callable[[Figure, bool], None],
        heights: tuple[float, float],
        caption: str,
        note: str = "",
        reference: str = "",
        *,
        narrow_screen: bool = False,
    ) -> Self:
        """Draw a chart for the page and, on request, as a PDF for one column of a paper.

        Args:
            draw_panels: Draws on an empty figure. Its second argument is whether the figure is one column wide.
            heights: In inches, of the page's figure and of the column's.
            caption: The title.
            note: The text below the chart.
            reference: Its counterpart in the paper.
            narrow_screen: Show the column's figure on a narrow screen.
        """
        with create_figure(10, heights[0]) as figure:
            draw_panels(figure, False)
            svg = render_inline_svg(figure)

        def render_column(render: Callable[[Figure], T]) -> T:
            with create_figure(COLUMN_WIDTH, heights[1]) as figure, mpl.rc_context(_COLUMN_STYLE):
                draw_panels(figure, True)
                return render(figure)

        narrow_svg = render_column(render_inline_svg) if narrow_screen else None
        return cls(
            svg, caption, note, reference, narrow_svg, lambda: render_column(partial(render_figure, suffix="pdf"))
        )

    def to_html(self) -> str:
        template = Markup('<div class="{}" role="img" aria-label="{}">{}</div>')
        views = {"wide": self.svg, "phone": self.narrow_svg} if self.narrow_svg else {"scroll": self.svg}
        return Markup('<figure class="chart">{}{}{}</figure>').format(
            Markup(render_caption(self.caption, self.reference)),
            Markup().join(template.format(css_class, self.caption, svg) for css_class, svg in views.items()),
            self.note and Markup('<p class="note">{}</p>').format(self.note),
        )
