"""Excel and OpenDocument workbooks."""

import re
import zipfile
from functools import reduce
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from zsvqa_hf.errors import ZsvqaError, format_examples
from zsvqa_hf.io.progress import split_batches
from zsvqa_hf.io.tables.cell_formats import CellFormatter
from zsvqa_hf.io.tables.opening import check_compression_ratio, make_corruption_error
from zsvqa_hf.io.tables.request import MAX_HEADER_ROW, ColumnRequest

_MAX_CELLS = 50_000_000
_BATCH_ROWS = 500


def read_workbook(path: Path, request: ColumnRequest) -> pa.Table:
    """Read the requested columns from the sheet whose header matches them best."""
    sheets = _read_visible_sheets(path)
    if not sheets:
        raise ZsvqaError(f"{path} is empty. It needs a header and at least one row.")
    best_headers = {
        name: min((request.rank_header(list(map(str, row))), index) for index, row in enumerate(rows[:MAX_HEADER_ROW]))
        for name, rows in sheets.items()
    }
    best_rank = min(rank for rank, _ in best_headers.values())
    matches = [name for name, (rank, _) in best_headers.items() if rank == best_rank]
    missing_count, _ = best_rank
    if len(matches) > 1 and not missing_count:
        listing = format_examples(map(repr, matches))
        raise ZsvqaError(f"{path} has several sheets that could be meant: {listing}. Save each as a separate file.")

    rows, (_, header_index) = sheets[matches[0]], best_headers[matches[0]]
    header = list(map(str, rows[header_index]))
    request.check_header_row(header)
    indices = request.select_columns(header)
    # Concatenated tables repeat the header.
    row_indices = [index for index in range(header_index + 1, len(rows)) if rows[index] != header]
    request.check_row_count(len(row_indices))
    formatter, batches = CellFormatter(path, matches[0]), {}
    # With `all_columns`, an unrelated column such as a timestamp must not make the sheet unreadable.
    requested_indices = set(chain.from_iterable(request.match_columns(header).values()))
    for name, index in indices.items():
        strict = index in requested_indices
        cells = [formatter.format_cell(rows[row][index], row, index, strict=strict) for row in row_indices]
        batches[name] = [request.convert_cells(name, batch) for batch in split_batches(cells, _BATCH_ROWS)]
    return request.build_table(header, indices, batches, np.array(row_indices, np.int64) + 1)


def _read_visible_sheets(path: Path) -> dict[str, list[list[Any]]]:
    """Return the rows of each visible, non-empty sheet."""
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    try:
        with path.open("rb") as file:
            if zipfile.is_zipfile(file):
                _check_size(path, zipfile.ZipFile(file))
            file.seek(0)
            workbook = CalamineWorkbook.from_filelike(file)
        names = [sheet.name for sheet in workbook.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible]
        sheets = (workbook.get_sheet_by_name(name, load_merged_cells=False) for name in names)
        return {sheet.name: rows for sheet in sheets if (rows := sheet.to_python(skip_empty_area=False))}
    except (CalamineError, RuntimeError) as error:
        raise make_corruption_error(path, error) from None


def _check_size(path: Path, archive: zipfile.ZipFile) -> None:
    """Reject oversized sheets: each is loaded as a dense grid, so one distant cell could exhaust memory."""
    check_compression_ratio(path, path.stat().st_size, sum(member.file_size for member in archive.infolist()))
    for name in filter(re.compile(r"xl/worksheets/\w+\.xml").fullmatch, archive.namelist()):
        with archive.open(name) as sheet:
            last_cell = re.search(rb'<dimension ref="(?:\w+:)?([A-Z]+)(\d+)"', sheet.read(4096))
        if not last_cell:
            continue
        column_count = reduce(lambda count, letter: 26 * count + letter - ord("A") + 1, last_cell[1], 0)
        if column_count * int(last_cell[2]) > _MAX_CELLS:
            raise ZsvqaError(
                f"{path} has a sheet that reaches cell {b''.join(last_cell.groups()).decode()}, and the limit is "
                f"{_MAX_CELLS:,} cells. Delete the rows and columns beyond the data, or save the sheet as CSV."
            )
