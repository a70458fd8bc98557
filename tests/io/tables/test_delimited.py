"""Reading CSV and TSV files."""

import csv
import gzip
import io
import random
import subprocess
import sys

import pytest

from zsvqa_hf.errors import ZsvqaError
from zsvqa_hf.io.tables import ROW_NUMBER, delimited, read_table

COLUMNS = {"id": ["id"], "question": ["question"], "answer": ["answer"]}
HEADER = "id,question,answer\n"


@pytest.fixture(params=[1, 25, 1 << 20])
def read_rows(request, tmp_path, monkeypatch):
    """A function from file content to (id, question, answer, line number) tuples, at several block sizes."""
    monkeypatch.setattr(delimited, "_BLOCK_CHARACTERS", request.param)

    def read_content(content, name="table.csv"):
        (path := tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return [tuple(row.values()) for row in read_table(path, COLUMNS).to_pylist()]

    return read_content


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (HEADER, []),
        (HEADER + "007,NA,None", [("007", "NA", "None", 2)]),
        ("\ufeffTitle;;\r\n\r\nID;Question;Answer\r\n1;a,b;c\r\n;;\r\n", [("1", "a,b", "c", 4)]),
        ("id|question|answer\r1|a|b\r\r2|c|d\r", [("1", "a", "b", 2), ("2", "c", "d", 4)]),
        (HEADER + "\n1,a\n  \n2,b,c\n3\n", [("1", "a", None, 3), ("2", "b", "c", 5), ("3", None, None, 6)]),
        (HEADER + '1,a,b,, ,""\n2,"c\nd",e,\n3,f,g\n', [("1", "a", "b", 2), ("2", "c\nd", "e", 3), ("3", "f", "g", 5)]),
        ('id, question, answer\n "1",  "a, ""b""", c\n', [("1", 'a, "b"', "c", 2)]),
        (HEADER + '1,a 12" pizza,"b"\n2,say "c",d\n', [("1", 'a 12" pizza', "b", 2), ("2", 'say "c"', "d", 3)]),
        (HEADER + "1,a,b\n" + HEADER + "id,c,d\n", [("1", "a", "b", 2), ("id", "c", "d", 4)]),
    ],
)
def test_read_table_accepts_csv_variants(read_rows, content, expected):
    assert read_rows(content) == expected
    assert read_rows(gzip.compress(content.encode()), "table.csv.gz") == expected


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (b"2,a,b,c\n", "line 5: 4 fields, where the header has 3"),
        (b'2,a,b,"c,"\n', "line 5: 4 fields"),
        (b'2,a,"b\n3,c,d\n', "line 5: unexpected end of data"),
        (b'2,a,"b\n3,c,d\n4,e,12"\n', "line 5: a quote opens here and encloses the following rows"),
        (b'2,a,"b\n3,"c",d\n', "line 5: a quote opens here, and its closing quote is not followed by ','"),
        (b'2,"a" b,c\n', "line 5: a quote opens here"),
        (b"2,caf\xe9,b\n", r"not UTF-8 text \(line 5\)"),
    ],
)
def test_read_table_reports_line_of_malformed_row(read_rows, rows, message):
    with pytest.raises(ZsvqaError, match=message):
        read_rows(HEADER.encode() + b'1,"two\r\nlines"\n\n' + rows)


@pytest.mark.parametrize("field", ["x" * 101, '"' + "x\n" * 101 + '"'])
def test_read_table_rejects_field_above_size_limit(read_rows, monkeypatch, field):
    monkeypatch.setattr(delimited, "_MAX_FIELD_SIZE", 100)
    with pytest.raises(ZsvqaError, match="line 3: field larger than the limit"):
        read_rows(f"{HEADER}1,a,b\n2,c,{field}\n")


def test_read_table_rejects_row_count_above_limit(read_rows, monkeypatch):
    monkeypatch.setattr("zsvqa_hf.io.tables.request.MAX_ROWS", 2)
    with pytest.raises(ZsvqaError, match="has over 2 rows"):
        read_rows(HEADER + "1,a,b\n" * 3)


def test_read_table_round_trips_random_tables(read_rows):
    rng = random.Random(0)
    for _ in range(40):
        buffer = io.StringIO(newline="")
        quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        writer = csv.writer(buffer, delimiter=rng.choice("\t,;|"), quoting=quoting)
        writer.writerow(COLUMNS)
        expected = []
        for row_id in map(str, range(rng.randrange(12))):
            cells = ["".join(rng.choices('ab é猫"",;|\t\r\n\\', k=rng.randrange(7))) for _ in range(rng.randrange(3))]
            if any(writer.dialect.delimiter in cell and {"\r", "\n"} & set(cell) for cell in cells):
                continue  # may be indistinguishable from rows merged by stray quotes, which are rejected
            line_number = len(buffer.getvalue().splitlines()) + 1
            writer.writerow([row_id, *cells, *[""] * rng.randrange(4)])
            question, answer = (cell.strip() or None for cell in [*cells, "", ""][:2])
            expected.append((row_id, question, answer, line_number))
        assert read_rows(buffer.getvalue()) == expected


@pytest.mark.parametrize("line_break", ["", "\n"])
def test_converter_receives_large_cells_in_small_batches(tmp_path, line_break):
    cell = ("A" * 999 + line_break) * 600
    (path := tmp_path / "table.csv").write_text("id,image\n" + f'1,"{cell}"\n' * 8, newline="")
    batch_sizes = []

    def measure_cells(cells):
        batch_sizes.append(len(cells))
        return [str(len(cell)) for cell in cells]

    table = read_table(path, {"image": ["image"]}, converters={"image": measure_cells})
    assert table["image"].to_pylist() == [str(len(cell))] * 8
    assert table[ROW_NUMBER].to_pylist() == [2 + index * (1 + cell.count("\n")) for index in range(8)]
    assert max(batch_sizes) <= 2


@pytest.mark.slow
def test_read_table_does_not_import_pandas(tmp_path):
    (path := tmp_path / "table.csv").write_text(HEADER + '1, "a\nb",c\n2,d\n\n' + HEADER)
    code = (
        "import sys; from zsvqa_hf.io.tables import read_all_columns\n"
        "assert len(read_all_columns(sys.argv[1], ['id'])) == 2 and 'pandas' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, path], check=True)
