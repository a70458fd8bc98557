"""Logic shared by all table formats: match the requested columns to headers, and convert their cells to strings."""

import re
from array import array
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from zsvqa_hf.errors import ZsvqaError, format_examples
from zsvqa_hf.io.arrow import (
    build_list_array,
    concatenate_strings,
    flatten_lists,
    from_numpy,
    is_list,
    take,
    to_numpy,
    to_string_array,
)

ROW_NUMBER = "<row>"  # the column of line numbers, or of record numbers where the format has no lines
RENAME_HINT = "Rename the intended column."
MAX_ROWS = 25_000_000
MAX_HEADER_ROW = 50  # title rows may precede the header

# The accepted headers of a column, by descending priority. Headers in one tuple have equal priority, so a table may
# have only one of them. Case, spaces and punctuation are ignored. A dot selects a nested field: `types.structural`.
Headers = Sequence[str | tuple[str, ...]]
Converter = Callable[[list[Any]], list[str | None]]


def normalize_header(header: str) -> str:
    """Case-fold `header` and remove its spaces and punctuation."""
    return re.sub(r"[\W_]", "", header.casefold())


def get_source_header(table: pa.Table, name: str) -> str:
    """Return the source header of column `name` in a result of `read_table`."""
    return table.field(name).metadata[b"header"].decode()


def format_ignore_hint(name: str) -> str:
    """Return the sentence, with a leading space, that tells how to ignore the detected column `name`."""
    return f" To ignore the column, give `columns=` an empty header, as in {name}= with nothing after it."


@dataclass(frozen=True)
class ColumnRequest:
    """The columns to read from one table. `read_table` documents the fields."""

    origin: str
    columns: Mapping[str, Headers]
    optional: Collection[str] = ()
    lists: Collection[str] = ()
    converters: Mapping[str, Converter] = field(default_factory=dict)
    unneeded: Callable[[Mapping[str, str]], Collection[str]] = lambda _: ()
    hint: str = RENAME_HINT
    all_columns: bool = False  # read every column, named by its source header
    id_header: str = ""
    ignorable: Collection[str] = ()

    def match_columns(self, header: Sequence[str]) -> dict[str, list[int]]:
        """Return, for each requested column in `header`, the indices of its highest-priority matches."""
        normalized, matches = list(map(normalize_header, header)), {}
        for name, choices in self.columns.items():
            for choice in choices:
                names = set(map(normalize_header, [choice] if isinstance(choice, str) else choice))
                if indices := [index for index, key in enumerate(normalized) if key and key in names]:
                    # `question_id` and `id` take precedence over `question.id` and `_id`.
                    matches[name] = [index for index in indices if not re.search(r"^_|\.", header[index])] or indices
                    break
        return matches

    def rank_header(self, header: Sequence[str]) -> tuple[int, int]:
        """Return a sort key, lowest for the best header: (missing required columns, -matched columns)."""
        matches = self.match_columns(header)
        return sum(name not in matches and name not in self.optional for name in self.columns), -len(matches)

    def check_header_row(self, row: Sequence[str]) -> None:
        """Raise `ZsvqaError` if the best candidate for the header lacks required columns and contains data."""
        has_data = any(cell.strip().endswith("?") or cell.strip().isdecimal() for cell in row)
        if has_data and self.rank_header(row)[0] and not self.match_columns(row):
            raise ZsvqaError(
                f"{self.origin}: the header row is missing. The first row contains data "
                f"({format_examples(repr(cell[:40]) for cell in row)}). Add a row of column names above it."
            )

    def _get_ignore_hint(self, name: str) -> str:
        return format_ignore_hint(name) if name in self.ignorable else ""

    def select_columns(self, header: Sequence[str]) -> dict[str, int]:
        """Return the index in `header` of each column to read; raise if one is missing or ambiguous."""
        if self.all_columns:
            parents = {name.rpartition(".")[0] for name in header}
            matches = {
                name: [index for index, other in enumerate(header) if other == name] for name in header if name.strip()
            }
            matches = {name: indices for name, indices in matches.items() if name not in parents and name != ROW_NUMBER}
        else:
            matches = self.match_columns(header)
            unneeded = self.unneeded({name: header[indices[0]] for name, indices in matches.items()})
            matches = {name: indices for name, indices in matches.items() if name not in unneeded}
            for name in self.columns:
                if name not in matches and name not in self.optional and name not in unneeded:
                    raise self._make_missing_column_error(name, header)
        for name, (first, *others) in matches.items():
            if others and normalize_header(header[first]) == normalize_header(header[others[0]]):
                raise ZsvqaError(f"{self.origin} has two columns named {header[first]!r}. Rename or remove one.")
            if others:
                raise ZsvqaError(
                    f"{self.origin}: the {name} could be in {header[first]!r} or in {header[others[0]]!r}. "
                    f"Say which with `columns=`, as in {name}={header[first]}."
                )
        return {name: indices[0] for name, indices in matches.items()}

    def _make_missing_column_error(self, name: str, header: Sequence[str]) -> ZsvqaError:
        names = [choice for choice in self.columns[name] if isinstance(choice, str)]
        accepted = " or ".join(map(repr, [choice for choice in names if "." not in choice][:3] or names[-1:] or [name]))
        top_level_first = sorted(header, key=lambda path: path.count("."))
        available = format_examples((repr(path[:40]) for path in top_level_first), 20) or "none"
        return ZsvqaError(f"{self.origin} has no column {accepted}. Its columns are: {available}. {self.hint}")

    def convert_cells(self, name: str, cells: list[Any]) -> pa.Array:
        """Convert Python values to a string array, or to a list array if any cell is a list."""
        if name in self.converters:
            cells = self.converters[name](cells)
        with suppress(TypeError):
            return to_string_array(cells)
        if (cell_types := set(map(type, cells))) == {int}:
            with suppress(OverflowError):
                numbers = from_numpy(np.frombuffer(array("q", cells), np.int64))
                return numbers if name == self.id_header else numbers.cast(pa.string())
        if cell_types.isdisjoint((list, tuple, np.ndarray)):
            return to_string_array([self._format_cell(name, cell) for cell in cells])
        lists = [list(_iter_items(cell)) for cell in cells]
        items = [self._format_cell(name, item) for item in chain.from_iterable(lists)]
        return build_list_array(np.fromiter(map(len, lists), np.int32), to_string_array(items))

    def _format_cell(self, name: str, cell: Any) -> str:
        if isinstance(cell, str):
            return cell
        if isinstance(cell, dict):
            if cell and not self.all_columns:
                raise ZsvqaError(
                    f"{self.origin}: the {name} is a record of {format_examples(cell)}. Name one of these after a dot."
                    + self._get_ignore_hint(name)
                )
            return msgspec.json.encode(cell, enc_hook=str).decode() if cell else ""
        if cell is None or cell != cell:
            return ""
        # pandas and spreadsheets store integers as floats.
        return str(cell).lower() if isinstance(cell, bool) else str(cell).removesuffix(".0")

    def build_table(
        self,
        header: Sequence[str],
        indices: Mapping[str, int],
        batches: Mapping[str, list[pa.Array]],
        row_numbers: np.ndarray,
    ) -> pa.Table:
        """Concatenate the batches into a table, with strings trimmed, empty strings null and empty rows removed."""
        fields, columns, has_value = [], [], np.zeros(len(row_numbers), bool)
        for name, index in indices.items():
            if {batch.type for batch in batches[name]} == {pa.int64()}:
                column = pa.chunked_array(batches[name])
            else:
                column = concatenate_strings(list(map(_trim_strings, batches[name])))
            if is_list(column.type):
                lengths, items = flatten_lists(column)
                if lengths.max(initial=0) <= 1:
                    column = take(concatenate_strings([pa.nulls(1, pa.string()), items]), lengths.cumsum() * lengths)
                elif not (self.all_columns or name in self.lists):
                    location = f"{self.origin}, row {row_numbers[np.argmax(lengths > 1)]}"
                    hint = f"Give one text or number.{self._get_ignore_hint(name)}"
                    raise ZsvqaError(f"{location}: {header[index]!r} contains several values. {hint}")
            has_value |= to_numpy(column.is_valid())
            fields.append(pa.field(name, column.type, metadata={"header": header[index]}))
            columns.append(column)
        table = pa.Table.from_arrays(
            [*columns, from_numpy(row_numbers)], schema=pa.schema([*fields, pa.field(ROW_NUMBER, pa.int64())])
        )
        return table if has_value.all() else take(table, has_value)

    def check_row_count(self, row_count: int) -> None:
        if row_count > MAX_ROWS:
            raise ZsvqaError(f"{self.origin} has over {MAX_ROWS:,} rows, which is the limit. Pass a subset.")


def _iter_items(cell: Any) -> Iterator[Any]:
    if isinstance(cell, list | tuple | np.ndarray):
        for item in cell:
            if _is_content_parts(item):
                yield "\n".join(str(part["text"]) for part in item if part.get("text") is not None)
            else:
                yield from _iter_items(item)
    elif cell is not None:
        yield cell


def _is_content_parts(value: Any) -> bool:
    """Return whether `value` is the content of one chat message, as a list of typed parts."""
    return (
        isinstance(value, list | np.ndarray)
        and len(value) > 0
        and all(isinstance(part, dict) and "type" in part for part in value)
    )


def _trim_strings(strings: pa.Array) -> pa.Array:
    if is_list(strings.type):
        lengths, items = flatten_lists(strings)
        return build_list_array(lengths, _trim_strings(items))
    strings = pc.utf8_trim_whitespace(strings.cast(pa.string()))
    has_value = to_numpy(pc.binary_length(strings)) > 0
    return (
        strings if has_value.all() else pc.if_else(from_numpy(has_value), strings, pa.nulls(len(strings), pa.string()))
    )
