"""Read columns as strings from CSV, TSV, workbooks, JSON, JSON Lines, Parquet, Arrow or an in-memory table."""

from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from zsvqa_hf.io.tables.columnar import read_arrow_file, read_in_memory, read_parquet
from zsvqa_hf.io.tables.delimited import read_csv
from zsvqa_hf.io.tables.nested import iter_list_chunks, read_json_table
from zsvqa_hf.io.tables.opening import (
    MAX_FILE_BYTES,
    check_compression_ratio,
    get_table_suffix,
    map_utf8,
    open_text,
    read_head,
    read_utf8,
    translate_read_errors,
)
from zsvqa_hf.io.tables.request import (
    MAX_ROWS,
    RENAME_HINT,
    ROW_NUMBER,
    ColumnRequest,
    Converter,
    Headers,
    format_ignore_hint,
    get_source_header,
    normalize_header,
)
from zsvqa_hf.io.tables.workbook import read_workbook

__all__ = [
    "MAX_FILE_BYTES",
    "MAX_ROWS",
    "READERS",
    "ROW_NUMBER",
    "Headers",
    "check_compression_ratio",
    "describe_table",
    "format_ignore_hint",
    "get_source_header",
    "get_table_suffix",
    "iter_list_chunks",
    "map_utf8",
    "normalize_header",
    "open_text",
    "read_all_columns",
    "read_head",
    "read_table",
    "read_utf8",
    "translate_read_errors",
]

# A file with any other suffix is read as CSV.
READERS: dict[str, Callable[[Path, ColumnRequest], pa.Table]] = {
    **dict.fromkeys((".csv", ".tsv", ".tab"), read_csv),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), read_json_table),
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), read_workbook),
    ".parquet": read_parquet,
    ".arrow": read_arrow_file,
}


def read_table(
    source: Any,
    columns: Mapping[str, Headers],
    *,
    optional: Collection[str] = (),
    lists: Collection[str] = (),
    converters: Mapping[str, Converter] | None = None,
    unneeded: Callable[[Mapping[str, str]], Collection[str]] = lambda _: (),
    hint: str = RENAME_HINT,
    ignorable: Collection[str] = (),
) -> pa.Table:
    """Read selected columns of a table as strings.

    Args:
        source: A file path, a `datasets.Dataset`, a DataFrame, an Arrow table or a list of dicts.
        columns: The accepted headers for each canonical column name.
        optional: The columns that may be missing.
        lists: The columns that may contain several values per row.
        converters: Functions from a column's cells to strings. They run on batches, so that large cells are never
            all in memory.
        unneeded: Receives the matched header of each column, and returns the columns to skip.
        hint: The last sentence of the error for a missing column.
        ignorable: The columns whose errors tell the user how to ignore them.

    Returns:
        The columns and `ROW_NUMBER`, without empty rows. Values are trimmed strings, or null where empty; `None`,
        `NA` and `007` remain strings.

    Raises:
        ZsvqaError: If `source` is unreadable or too large, or a column is missing or ambiguous.
    """
    request = ColumnRequest(
        describe_table(source), columns, optional, lists, converters or {}, unneeded, hint, ignorable=ignorable
    )
    return _dispatch_reader(source, request)


def read_all_columns(source: Any, expected: Sequence[str] = (), *, id_header: str = "") -> pa.Table:
    """Read every column of a table, named by its header or dotted path.

    Args:
        source: As in `read_table`.
        expected: Headers that distinguish the header row from title rows above it.
        id_header: A column that may be returned as int64, which avoids converting it to strings and back.

    Returns:
        A table as from `read_table`. Columns with several values per row are list columns.

    Raises:
        ZsvqaError: If `source` is unreadable or too large, or repeats a header.
    """
    columns = {name: [name] for name in expected}
    return _dispatch_reader(
        source, ColumnRequest(describe_table(source), columns, optional=columns, all_columns=True, id_header=id_header)
    )


def describe_table(source: Any) -> str:
    """Return the table's name for error messages."""
    return str(source) if isinstance(source, str | Path) else "the dataset"


def _dispatch_reader(source: Any, request: ColumnRequest) -> pa.Table:
    with translate_read_errors(request.origin):
        if isinstance(source, str | Path):
            return READERS.get(get_table_suffix(Path(source)), read_csv)(Path(source), request)
        return read_in_memory(source, request)
