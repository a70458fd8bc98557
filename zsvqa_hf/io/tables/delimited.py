"""CSV and TSV files, parsed by `pyarrow.csv` in blocks of complete records.

pyarrow's streaming reader needs a fixed block size above the longest record and buffers many blocks ahead, which is
too much memory for base64 images. It also accepts malformed quoting silently. So the blocks are cut and checked here.
"""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from zsvqa_hf.errors import ZsvqaError
from zsvqa_hf.io.arrow import combine_chunks, take, to_numpy, to_string_array
from zsvqa_hf.io.tables.opening import open_text
from zsvqa_hf.io.tables.request import MAX_HEADER_ROW, ColumnRequest

_DELIMITERS = "\t,;|"
_BLOCK_CHARACTERS = 1 << 20
_MAX_HEADER_CHARACTERS = 100_000  # below the field size limit of `csv`
_MAX_FIELD_SIZE = 50_000_000  # a field may be a base64 image
_LINE_BREAK = r"\r\n|\r|\n"
_QUOTED = r'"[^"]*+(?:""[^"]*+)*"'
_FIELD_TOO_LARGE = f"field larger than the limit of {_MAX_FIELD_SIZE:,} bytes"


def read_csv(path: Path, request: ColumnRequest) -> pa.Table:
    """Read the requested columns of a delimited text file. The row numbers are line numbers."""
    header_line, header, delimiter = _find_header(path, request)
    request.check_header_row(header)
    indices = request.select_columns(header)
    batches: dict[str, list[pa.Array]] = {name: [] for name in indices}
    line_numbers = [np.empty(0, np.int64)]
    row_count = 0
    with open_text(path) as file:
        for _ in range(header_line):
            file.readline()
        for block, block_lines in _BlockReader(file, path, delimiter, len(header), header_line + 1):
            if (is_header := _find_repeated_headers(block, header)).any():
                block, block_lines = take(block, ~is_header), block_lines[~is_header]
            request.check_row_count(row_count := row_count + len(block))
            line_numbers.append(block_lines)
            for name, index in indices.items():
                column = combine_chunks(block.column(index))
                if name in request.converters:
                    column = request.convert_cells(name, pc.ascii_ltrim(column, " ").to_pylist())
                batches[name].append(column)
    return request.build_table(header, indices, batches, np.concatenate(line_numbers))


def _find_header(path: Path, request: ColumnRequest) -> tuple[int, list[str], str]:
    """Return the line number, fields and delimiter of the line that best matches the requested columns."""
    with open_text(path) as file:
        lines = [line[:_MAX_HEADER_CHARACTERS] for line in islice(file, MAX_HEADER_ROW)]
    candidates = [
        (line_number, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []), delimiter)
        for line_number, line in enumerate(lines, 1)
        for delimiter in _DELIMITERS
        if line.strip()
    ]
    if not candidates:
        raise ZsvqaError(f"{path} is empty. It needs a header and at least one row.")
    return min(candidates, key=lambda item: (request.rank_header(item[1]), item[0], -len(item[1])))


def _find_repeated_headers(block: pa.Table, header: list[str]) -> np.ndarray:
    """Return a mask of the rows that equal `header`, as concatenated files contain."""
    mask = np.ones(len(block), bool)
    for column, name in zip(block.columns, pc.ascii_ltrim(to_string_array(header), " "), strict=True):
        mask &= to_numpy(pc.equal(pc.ascii_ltrim(column, " "), name))
        if not mask.any():
            break
    return mask


def _count_line_breaks(text: str) -> int:
    count = text.count("\n")
    return count + text.count("\r") - text.count("\r\n") if "\r" in text else count


@dataclass
class _BlockReader:
    """Iterates over the rest of `file` as tables of strings, each with the first line number of each of its rows."""

    file: TextIO
    path: Path
    delimiter: str
    column_count: int
    line_number: int  # of the next block's first line

    def __iter__(self) -> Iterator[tuple[pa.Table, np.ndarray]]:
        while text := self.file.read(_BLOCK_CHARACTERS) + self.file.readline():
            has_quotes = '"' in text
            if has_quotes:
                text = self._normalize_quotes(text)
            block, excess_row = self._parse_ragged(text)
            line_counts = np.ones(len(block), np.int64)
            if has_quotes and _count_line_breaks(text.removesuffix("\n").removesuffix("\r")) >= len(block):
                for column in block.columns:
                    line_counts += to_numpy(pc.count_substring_regex(column, _LINE_BREAK))
            line_numbers = self.line_number + np.cumsum(line_counts) - line_counts
            self._check_multiline_rows(block, line_numbers, line_counts > 1)
            if excess_row:
                reason = f"{excess_row.actual_columns} fields, where the header has {self.column_count}"
                raise self._make_error(line_numbers[excess_row.number - 1], reason)
            if block.nbytes > _MAX_FIELD_SIZE:
                sizes = np.max([to_numpy(pc.binary_length(column)) for column in block.columns], axis=0)
                if sizes.max() > _MAX_FIELD_SIZE:
                    raise self._make_error(line_numbers[sizes.argmax()], _FIELD_TOO_LARGE)
            self.line_number += int(line_counts.sum())
            yield block, line_numbers

    def _normalize_quotes(self, text: str) -> str:
        """Validate the quoting, remove spaces before opening quotes, and extend `text` to the end of its record."""
        separators = re.escape(self.delimiter) + r"\r\n"
        # Fast path: every quote belongs to a well-formed quoted field, or is a literal inside an unquoted one.
        valid_quote = rf'(?<![^{separators}]){_QUOTED}(?![^{separators}])|(?<=[^{separators} ])"'
        if re.fullmatch(rf'[^"]*+(?:(?:{valid_quote})[^"]*+)*', text):
            return text
        # Groups: a separator, then a well-formed quoted field or else all the remaining text.
        quoted_field = re.compile(rf'([{separators}]) *+(?:({_QUOTED})(?![^{separators}])|(".*))', re.DOTALL)
        parts: list[str] = []
        while True:
            pieces = quoted_field.split("\n" + text)
            remainder = pieces.pop(-2) if len(pieces) > 1 else None
            parts.append("".join(filter(None, pieces))[1:])
            if not remainder:
                return "".join(parts)
            try:
                text = self._read_to_closing_quote(remainder)
            except csv.Error as error:
                raise self._make_error(self.line_number + _count_line_breaks("".join(parts)), str(error)) from None

    def _read_to_closing_quote(self, text: str) -> str:
        """Append lines to `text`, which starts with an opening quote, up to the line of the closing quote."""
        if '"' in text[1:].replace('""', ""):
            raise csv.Error(f"a quote opens here, and its closing quote is not followed by {self.delimiter!r}")
        lines, size = [text], len(text)
        for line in self.file:
            lines.append(line)
            if '"' in line.replace('""', ""):
                return "".join(lines)
            if (size := size + len(line)) > _MAX_FIELD_SIZE:
                raise csv.Error(_FIELD_TOO_LARGE)
        raise csv.Error("unexpected end of data in a quoted field")

    def _parse_ragged(self, text: str) -> tuple[pa.Table, Any]:
        """Parse `text`, padding short rows and dropping empty trailing fields.

        Also return pyarrow's `InvalidRow` for the first row with excess values, or None. Such rows are left empty.
        """
        resized_rows: dict[int, str] = {}
        excess_rows = []

        def resize_row(row: Any) -> str:
            excess_count = row.actual_columns - self.column_count
            if excess_count < 0:
                resized = row.text + self.delimiter * -excess_count
            else:
                resized, *excess_fields = row.text.rsplit(self.delimiter, excess_count)
                if any(field.strip() not in ("", '""') for field in excess_fields):
                    excess_rows.append(row)
                    resized = ""
            resized_rows[row.number - 1] = resized + "\n"
            return "skip"

        block = self._parse(text, resize_row)
        if resized_rows:
            is_resized = np.zeros(len(block) + len(resized_rows), bool)
            is_resized[list(resized_rows)] = True
            block = pa.concat_tables([block, self._parse("".join(resized_rows.values()))])
            block = take(block, np.argsort(np.argsort(is_resized, kind="stable")))  # restore the file's order
        return block, excess_rows[0] if excess_rows else None

    def _parse(self, text: str, invalid_row_handler: Any = None) -> pa.Table:
        data = text.encode()
        names = [str(index) for index in range(self.column_count)]
        return pyarrow.csv.read_csv(
            pa.BufferReader(data),
            # `InvalidRow.number` is known only without threads.
            pyarrow.csv.ReadOptions(column_names=names, block_size=min(len(data), 2**31 - 1), use_threads=False),
            pyarrow.csv.ParseOptions(
                delimiter=self.delimiter,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=invalid_row_handler,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
        )

    def _check_multiline_rows(self, block: pa.Table, line_numbers: np.ndarray, is_multiline: np.ndarray) -> None:
        """Reject a record in which every line has the field count of a row: two stray quotes merged those rows."""
        # With two columns, ordinary prose with one comma a line would match.
        if not is_multiline.any() or (self.column_count <= 2 and self.delimiter != "\t"):
            return
        records = zip(*(column.to_pylist() for column in take(block, is_multiline).columns), strict=True)
        for line_number, record in zip(line_numbers[is_multiline], records, strict=True):
            lines = re.split(_LINE_BREAK, self.delimiter.join(record))
            if all(line.count(self.delimiter) == self.column_count - 1 for line in lines):
                raise self._make_error(line_number, "a quote opens here and encloses the following rows")

    def _make_error(self, line_number: int, reason: str) -> ZsvqaError:
        hint = f'Quote each value that contains {self.delimiter!r} or a quote, and write quotes inside it as "".'
        return ZsvqaError(f"{self.path}, line {line_number}: {reason}. {hint}")
