"""Displayed workbook text, the Parquet expansion limit and unreadable files."""

import datetime
import zipfile

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from zsvqa_hf import ZsvqaError
from zsvqa_hf.io.tables import read_table

COLUMNS = {"answer": ["answer"]}


def read_cell(directory, value, number_format):
    workbook = openpyxl.Workbook()
    workbook.active["B2"], workbook.active["B3"] = "answer", value
    workbook.active["B3"].number_format = number_format
    workbook.save(directory / "t.xlsx")
    return read_table(directory / "t.xlsx", COLUMNS)["answer"][0].as_py()


@pytest.mark.parametrize(
    ("value", "number_format", "expected"),
    [
        (datetime.time(10, 30), "h:mm", "10:30"),
        (datetime.date(2024, 1, 2), "yyyy-mm-dd", "2024-01-02"),
        (datetime.datetime(2024, 1, 2, 3, 4, 5), "YYYY-MM-DD HH:MM:SS", "2024-01-02 03:04:05"),
        (0.5, "0%", "50%"),
        (0.125, "0%", "13%"),
        (5, '"$"#,##0_);("$"#,##0)', "$5"),
        (1.5, "0.00", "1.50"),
        (2.5, "0", "3"),
        (7, "000", "007"),
        (1.25, "General", "1.25"),
    ],
)
def test_workbook_cells_are_read_as_displayed(tmp_path, value, number_format, expected):
    assert read_cell(tmp_path, value, number_format) == expected


@pytest.mark.parametrize(("value", "number_format"), [(0.5, "# ?/?"), (datetime.date(2024, 1, 2), "mm-dd-yy")])
def test_undeterminable_cell_text_error_names_the_cell(tmp_path, value, number_format):
    with pytest.raises(ZsvqaError, match="cell B3"):
        read_cell(tmp_path, value, number_format)


def test_ods_cells_are_read_as_displayed(tmp_path):
    namespaces = " ".join(
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"' for name in ("office", "table", "text")
    )
    rows = "".join(
        f'<table:table-row table:number-rows-repeated="{count}"><table:table-cell table:number-columns-repeated="2"/>'
        f"<table:table-cell office:value-type={attributes}><text:p>{text}</text:p></table:table-cell></table:table-row>"
        for count, attributes, text in [
            (1, '"string"', "answer"),
            (2, '"currency" office:value="5"', "$5"),
            (1, '"percentage" office:value="0.5"', "50%"),
        ]
    )
    with zipfile.ZipFile(tmp_path / "t.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr(
            "content.xml",
            f'<office:document-content {namespaces}><office:body><office:spreadsheet><table:table table:name="A">'
            f"{rows}</table:table></office:spreadsheet></office:body></office:document-content>",
        )
    assert read_table(tmp_path / "t.ods", COLUMNS)["answer"].to_pylist() == ["$5", "$5", "50%"]


@pytest.mark.parametrize("nested", [False, True])
def test_parquet_above_expansion_limit_is_rejected(tmp_path, nested):
    column = pa.DictionaryArray.from_arrays([0] + [1] * 10_000, ["short", "x" * 10**6])
    column = pa.ListArray.from_arrays([0, 0, len(column)], column) if nested else column
    pq.write_table(pa.table({"answer": column}), tmp_path / "t.parquet", compression="zstd", store_schema=False)
    with pytest.raises(ZsvqaError, match="unpacks to over"):
        read_table(tmp_path / "t.parquet", COLUMNS, lists=["answer"])


def test_parquet_with_one_long_value_is_read(tmp_path):
    pq.write_table(pa.table({"answer": ["x" * 10**6] + ["short"] * 10_000}), tmp_path / "t.parquet")
    assert len(read_table(tmp_path / "t.parquet", COLUMNS)) == 10_001


@pytest.mark.parametrize("suffix", ["csv", "json", "jsonl.gz", "xlsx", "parquet", "arrow"])
def test_missing_file_raises_zsvqa_error(tmp_path, suffix):
    with pytest.raises(ZsvqaError, match=r"cannot be read \(No such file"):
        read_table(tmp_path / f"missing.{suffix}", COLUMNS)
