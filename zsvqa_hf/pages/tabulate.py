"""A table that renders as terminal text, HTML, Markdown, LaTeX and CSV. Every format escapes the cells' text."""

import csv
import io
import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from html import escape
from itertools import groupby

from zsvqa_hf.pages.terminal import TextColumn, escape_control_characters, format_grid, get_terminal_width, wrap

_P_VALUE = re.compile(r"<?[01]\.\d+")
_LATEX = {
    **{symbol: f"\\{symbol}" for symbol in "&%$#_{}"},
    **{symbol: f"{{{symbol}}}" for symbol in "[]*"},  # after \\ they would be read as its options
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}",
    "<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "±": r"$\pm$", "×": r"$\times$",
    "–": "--", "—": "---", "“": "``", "”": "''", "‘": "`", "’": "'", "…": r"\dots{}",
    "ß": r"\ss{}", "æ": r"\ae{}", "œ": r"\oe{}", "ø": r"\o{}", "ł": r"\l{}", "ı": r"\i{}",
}  # fmt: skip
# The accents that LaTeX's default fonts have, by their combining characters.
_LATEX_ACCENTS = dict(
    zip("\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327", "`'^~=u.\"rHvc", strict=True)
)
_LATEX_NUMBER = str.maketrans({"-": "$-$", "–": "--", "*": "$^*$"})
_LATEX_SHRINK = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"


@dataclass(frozen=True)
class Estimate:
    """A value with its interval and its standard deviation over seeds, if it has them. A difference is `signed`."""

    value: float
    low: float | None = None
    high: float | None = None
    signed: bool = False
    std: float | None = None
    starred: bool = False  # the table's notes define the asterisk

    @property
    def direction(self) -> str:
        """Either "up" or "down" for a difference whose interval excludes zero, and otherwise empty."""
        if not self.signed or self.low is None or self.high is None:
            return ""
        return "up" if round(self.low, 6) > 0 else "down" if round(self.high, 6) < 0 else ""


Cell = str | int | float | Estimate | None


@dataclass(frozen=True)
class Table:
    """A table. Text columns are left-aligned and the others right-aligned. The first column labels the rows."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    groups: Sequence[str] = ()  # an upper header, one for each column; adjacent equal names are merged
    rules: Sequence[int] = ()  # the rows that start a new section
    notes: Sequence[str] = ()
    digits: int = 2
    reference: str = ""  # its counterpart in the paper, such as "Table 4"
    narrow: bool = False  # in HTML, does not fill the page width
    label: str = ""  # for references in LaTeX

    @property
    def heading(self) -> str:
        return f"{self.title} (the paper's {self.reference})" if self.reference else self.title

    def drop_columns(self, *names: str) -> "Table":
        """Return the table without the columns whose header is one of `names`. It must have no groups."""
        indices = [index for index, name in enumerate(self.header) if name not in names]
        header, *rows = ([row[index] for index in indices] for row in [self.header, *self.rows])
        return replace(self, header=list(map(str, header)), rows=rows)

    def to_text(self, width: int | None = None, *, single_block: bool = False) -> str:
        """Format the table for the terminal. See `format_grid` for `width` and `single_block`."""
        width = width or get_terminal_width()
        groups = self.groups or [""] * len(self.header)
        columns = [
            TextColumn(groups[column_index], name, self._format_text_column(column_index), self._is_text(column_index))
            for column_index, name in enumerate(self.header)
        ]
        body = format_grid(columns, self.rules, width, single_block=single_block)
        parts = [wrap(self.heading, width), body, "\n".join(wrap(note, width) for note in self.notes)]
        return "\n\n".join(part for part in parts if part)

    def to_html(self) -> str:
        def render_cell(tag: str, column_index: int, content: str, attributes: str = "") -> str:
            css_classes = [
                "text" if self._is_text(column_index) else "number",
                *(["edge"] if column_index in edges else []),
            ]
            return f'<{tag} class="{" ".join(css_classes)}"{attributes}>{content}</{tag}>'

        def render_content(value: Cell) -> str:
            formatted, std, interval = map(escape, self._format_parts(value))
            if isinstance(value, Estimate) and value.direction:
                formatted = f'<b class="{value.direction}">{formatted}</b>'
            return (
                formatted + (std and f' <span class="std">± {std}</span>') + (interval and f"<small>{interval}</small>")
            )

        edges = {members[0] for _, members in self._list_group_spans(first=1)} if self.groups else set()
        head = [
            render_cell("th", column_index, escape(name), ' scope="col"')
            for column_index, name in enumerate(self.header)
        ]
        group_header = [
            f'<th colspan="{len(members)}">{escape(name)}</th>' for name, members in self._list_group_spans()
        ]
        figure_class = "table narrow" if self.narrow else "table"
        lines = [f'<figure class="{figure_class}">', render_caption(self.title, self.reference)]
        lines += [
            '<div class="scroll"><table><thead>',
            f'<tr class="groups">{"".join(group_header)}</tr>' if self.groups else "",
        ]
        lines.append(f"<tr>{''.join(head)}</tr></thead><tbody>")
        for row_index, (label, *values) in enumerate(self.rows):
            cells = [
                render_cell("td", column_index, render_content(value))
                for column_index, value in enumerate(values, start=1)
            ]
            start = '<tr class="rule">' if row_index in self.rules else "<tr>"
            lines.append(start + render_cell("th", 0, render_content(label), ' scope="row"') + "".join(cells) + "</tr>")
        has_color = any(isinstance(value, Estimate) and value.direction for row in self.rows for value in row)
        legend = ["Color marks a difference whose interval excludes zero."] if has_color else []
        notes = "".join(f'<p class="note">{escape(note)}</p>' for note in [*self.notes, *legend])
        return "\n".join([*lines, f"</tbody></table></div><div>{notes}</div></figure>"])

    def to_markdown(self) -> str:
        def escape_text(text: str) -> str:  # an underscore inside a word is not markup
            return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", escape_control_characters(text))

        def format_row(cells: Sequence[str]) -> str:
            return f"| {' | '.join(cells)} |"

        lines = [f"**{escape_text(self.heading)}**", ""] if self.title else []
        lines.append(format_row([escape_text(name) for name in self._flatten_header()]))
        lines.append(
            format_row(["---" if self._is_text(column_index) else "---:" for column_index in range(len(self.header))])
        )
        lines += [format_row([self._format_inline(value, escape_text) for value in row]) for row in self.rows]
        return "\n".join([*lines, *(f"\n{escape_text(note)}" for note in self.notes)]) + "\n"

    def to_latex(self) -> str:
        """Format as LaTeX. Requires the packages booktabs and graphicx. A table wider than the line is shrunk to fit.

        LaTeX numbers its tables itself, so the caption has no `reference`.
        """

        def format_parts(value: Cell) -> tuple[str, str]:
            if isinstance(value, str):
                return _escape_latex(value), ""
            formatted, std, interval = (part.translate(_LATEX_NUMBER) for part in self._format_parts(value))
            return formatted + (std and rf"{{\scriptsize$\,\pm${std}}}"), interval

        alignment = "".join("l" if self._is_text(column_index) else "r" for column_index in range(len(self.header)))
        lines = [r"\begin{table}", r"\centering", rf"\caption{{{_escape_latex(self.title.removesuffix('.'))}.}}"]
        if self.label:
            lines.append(rf"\label{{tab:{self.label}}}")
        lines += [
            r"\smallskip\small\setlength{\tabcolsep}{4pt}",
            _LATEX_SHRINK,
            rf"\begin{{tabular}}{{{alignment}}}",
            r"\toprule",
        ]
        if self.groups:
            group_header = [
                rf"\multicolumn{{{len(members)}}}{{c}}{{{_escape_latex(name)}}}"
                for name, members in self._list_group_spans()
            ]
            rules = [
                rf"\cmidrule(lr){{{members[0] + 1}-{members[-1] + 1}}}"
                for name, members in self._list_group_spans()
                if name
            ]
            lines.append(" & ".join(group_header) + r" \\" + "".join(rules))
        lines.append(" & ".join(map(_escape_latex, self.header)) + r" \\")
        for row_index, row in enumerate(self.rows):
            if row_index == 0 or row_index in self.rules:
                lines.append(r"\midrule")
            formatted, intervals = zip(*map(format_parts, row), strict=True)
            lines.append(" & ".join(formatted) + (r" \\[-2pt]" if any(intervals) else r" \\"))
            if any(intervals):
                lines.append(" & ".join(text and rf"{{\scriptsize {text}}}" for text in intervals) + r" \\")
        lines += [r"\bottomrule", r"\end{tabular}}"]
        if self.notes:
            lines.append(rf"\par\smallskip\parbox{{\linewidth}}{{\footnotesize {_escape_latex(' '.join(self.notes))}}}")
        return "\n".join([*lines, r"\end{table}"]) + "\n"

    def to_csv(self) -> str:
        """Format as CSV at full precision, with separate columns for deviations, intervals and the notes."""

        def escape_text(value: object) -> object:  # a spreadsheet would evaluate such text as a formula
            return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(tuple("=+-@")) else value

        columns: list[list[object]] = []
        for column_index, name in enumerate(self._flatten_header()):
            cells = [row[column_index] for row in self.rows]
            columns.append([name, *(cell.value if isinstance(cell, Estimate) else cell for cell in cells)])
            for field in ("std", "low", "high"):
                values = [getattr(cell, field, None) for cell in cells]
                if any(value is not None for value in values):
                    columns.append([f"{name} {field}", *values])
        if self.notes and self.rows:
            columns.append(["notes", " ".join(self.notes), *[None] * (len(self.rows) - 1)])
        output = io.StringIO()
        csv.writer(output).writerows(map(escape_text, row) for row in zip(*columns, strict=True))
        return output.getvalue()

    def _format_parts(self, cell: Cell) -> tuple[str, str, str]:
        """Format a cell's value, standard deviation and interval."""
        if isinstance(cell, Estimate):
            sign = "+" if cell.signed else ""
            number_format = f"{sign}z,.{self.digits}f"
            separator = " to " if cell.signed else "–"
            return (
                f"{cell.value:{number_format}}" + ("*" if cell.starred else ""),
                "" if cell.std is None else f"{cell.std:.{self.digits}f}",
                "" if cell.low is None else f"{cell.low:{number_format}}{separator}{cell.high:{number_format}}",
            )
        if cell is None or isinstance(cell, str):
            return "–" if cell is None else cell, "", ""
        return f"{cell:z,.{self.digits}f}" if isinstance(cell, float) else f"{cell:,}", "", ""

    def _format_inline(self, cell: Cell, escape_text: Callable[[str], str]) -> str:
        formatted, std, interval = self._format_parts(cell)
        return escape_text(formatted) + (std and f" ± {std}") + (interval and f" ({interval})")

    def _is_text(self, column_index: int) -> bool:
        return column_index == 0 or all(
            isinstance(cell := row[column_index], str) and not _P_VALUE.fullmatch(cell) for row in self.rows
        )

    def _list_group_spans(self, first: int = 0) -> list[tuple[str, list[int]]]:
        """Return each group's name and its column indices."""
        names = self.groups or [""] * len(self.header)
        return [(name, list(members)) for name, members in groupby(range(first, len(names)), names.__getitem__)]

    def _flatten_header(self) -> list[str]:
        return [
            f"{name} {self.header[column_index]}".strip()
            for name, members in self._list_group_spans()
            for column_index in members
        ]

    def _format_text_column(self, column_index: int) -> list[str]:
        """Format a column so that its values, asterisks, deviations and intervals align vertically."""
        cells = [row[column_index] for row in self.rows]
        starred = [isinstance(cell, Estimate) and cell.starred for cell in cells]
        parts = [
            (formatted + (" " if any(starred) and not star else ""), std and f" ± {std}", interval and f" ({interval})")
            for (formatted, std, interval), star in zip(map(self._format_parts, cells), starred, strict=True)
        ]
        stds, intervals = (max((len(part[part_index]) for part in parts), default=0) for part_index in (1, 2))
        return [formatted + std.ljust(stds) + interval.rjust(intervals) for formatted, std, interval in parts]


def render_caption(title: str, reference: str) -> str:
    badge = reference and f' <span class="reference">the paper’s {escape(reference)}</span>'
    return f"<figcaption>{escape(title)}{badge}</figcaption>"


def _escape_latex(text: str) -> str:
    """Escape `text`. A character missing from pdfLaTeX's fonts becomes its code point, except in Unicode engines."""

    def translate_character(character: str) -> str | None:
        if character in _LATEX or character.isascii():
            return _LATEX.get(character, character)
        parts = unicodedata.normalize("NFD", character)
        accent = parts[0].isascii() and parts[0].isalpha() and _LATEX_ACCENTS.get(parts[1:])
        return rf"\{accent}{{{parts[0]}}}" if accent else None

    pieces = []
    for is_supported, characters in groupby(
        unicodedata.normalize("NFC", escape_control_characters(text)), lambda c: translate_character(c) is not None
    ):
        run = "".join(characters)
        if is_supported:
            pieces += [translate_character(character) or "" for character in run]
        else:
            points = " ".join(f"U+{ord(character):04X}" for character in run)
            pieces.append(rf"{{\ifdefined\Umathcode{{{run}}}\else{{{points}}}\fi}}")
    return "".join(pieces)
