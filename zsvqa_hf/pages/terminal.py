"""Text and tables for a terminal."""

import io
import math
import shutil
import sys
import textwrap
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from rich import box
from rich.cells import cell_len, chop_cells, set_cell_size
from rich.console import Console
from rich.table import Table
from rich.text import Text

_GUTTER = 2
_MIN_LABEL_WIDTH = 12
_RULES = "    \n    \n ── \n    \n ── \n    \n    \n    \n"  # rich's box: lines under the header and between sections
_ASCII_FALLBACKS = {"─": "-", "–": "-", "±": "+/-", "×": "x", "“": '"', "”": '"', "’": "'", "…": "..."}


class TextColumn(NamedTuple):
    group: str  # an upper header that adjacent columns share
    header: str
    cells: Sequence[str]
    is_text: bool


def escape_control_characters(text: str) -> str:
    """Return `text` on one line with control characters escaped, so that a terminal does not interpret them."""
    return "".join(c if c.isprintable() else " " if c.isspace() else ascii(c)[1:-1] for c in text)


def _escape_for_stdout(text: str) -> str:
    """Escape control characters and those that stdout cannot encode. A pipe on Windows uses cp1252."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return "".join(
        c if c.encode(encoding, "ignore") else _ASCII_FALLBACKS.get(c, ascii(c)[1:-1])
        for c in escape_control_characters(text)
    )


def get_terminal_width() -> int:
    return max(shutil.get_terminal_size().columns, 40)


def wrap(text: str, width: int | None = None) -> str:
    """Wrap a paragraph to `width`, by default the terminal's. Long words, such as signatures, are not broken."""
    return textwrap.fill(
        _escape_for_stdout(text), width or get_terminal_width(), break_long_words=False, break_on_hyphens=False
    )


def format_grid(columns: Sequence[TextColumn], rules: Sequence[int], width: int, *, single_block: bool = False) -> str:
    """Format `columns` within `width`. Excess columns continue in another block, which repeats the first column.

    With `single_block`, the first column is wrapped instead, as long as it keeps a minimum width.
    """
    max_column_width = max(24, width // 2 - 2)  # longer text is wrapped

    def measure_width(column: TextColumn) -> int:
        # A group's name spans its columns, which always stay together in a single block.
        span = sum(other.group == column.group for other in columns) if single_block else 1
        group_width = math.ceil(max(map(cell_len, [" ", *column.group.split()])) / span)
        return min(max_column_width, max(group_width, *map(cell_len, [" ", *column.cells, *column.header.split()])))

    def is_within_width(block: list[TextColumn]) -> bool:
        return sum(measure_width(column) + _GUTTER for column in block) - _GUTTER <= width

    first, *others = (
        TextColumn(
            _escape_for_stdout(c.group), _escape_for_stdout(c.header), [*map(_escape_for_stdout, c.cells)], c.is_text
        )
        for c in columns
    )
    if single_block:
        widths = list(map(measure_width, others))
        remaining_width = width - sum(widths) - _GUTTER * len(widths)
        if remaining_width >= _MIN_LABEL_WIDTH:
            return _render_block([first, *others], [min(measure_width(first), remaining_width), *widths], rules, width)
    blocks = [[first]]
    for group, group_columns in groupby(others, lambda column: column.group):
        members = list(group_columns)
        for unit in [members] if group and is_within_width([first, *members]) else [[column] for column in members]:
            if len(blocks[-1]) > 1 and not is_within_width(blocks[-1] + unit):
                blocks.append([first])
            blocks[-1] += unit
    return "\n\n".join(_render_block(block, list(map(measure_width, block)), rules, width) for block in blocks)


def _render_block(columns: list[TextColumn], column_widths: list[int], rules: Sequence[int], width: int) -> str:
    console = Console(
        file=io.StringIO(), width=max(width, sum(column_widths) + _GUTTER * len(column_widths)), color_system=None
    )
    lines = box.Box(_RULES.replace("─", _escape_for_stdout("─")))
    table = Table(box=lines, safe_box=False, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
    for column, column_width in zip(columns, column_widths, strict=True):
        header = Text(column.header)
        table.add_column(header, justify="left" if column.is_text else "right", width=column_width, overflow="fold")
    for row_number, cells in enumerate(zip(*(column.cells for column in columns), strict=True), start=1):
        # rich would trim the spaces that align a value with the intervals of other rows.
        texts = [Text(cell.rjust(column_width), justify="left") if not column.is_text else Text(cell)
                 for cell, column, column_width in zip(cells, columns, column_widths, strict=True)]  # fmt: skip
        table.add_row(*texts, end_section=row_number in rules)
    with console.capture() as captured:
        console.print(table)
    return "\n".join(
        line.rstrip() for line in [*_format_group_header(columns, column_widths), *captured.get().splitlines()]
    )


def _format_group_header(columns: list[TextColumn], column_widths: list[int]) -> list[str]:
    """Center each group's name over its columns. rich has no cells that span columns."""
    spans = []
    for group, members in groupby(zip(columns, column_widths, strict=True), lambda member: member[0].group):
        width = sum(column_width + _GUTTER for _, column_width in members) - _GUTTER
        lines = [chunk for line in textwrap.wrap(group, width) for chunk in chop_cells(line, width)]
        spans.append((width, [set_cell_size(" " * ((width - cell_len(line)) // 2) + line, width) for line in lines]))
    height = max(len(lines) for _, lines in spans)
    padded = ([" " * width] * (height - len(lines)) + lines for width, lines in spans)
    return [(" " * _GUTTER).join(row) for row in zip(*padded, strict=True)]
