"""The table that every command uses, in each of its five forms."""

import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from zsvqa_hf.pages.tabulate import Estimate, Table

TABLE = Table(
    "Scores",
    ["type", "n", "score", "gap"],
    [["yes_no", 1200, Estimate(50.0, 47.125, 53.0), Estimate(-2.0, -3.0, 1.0, signed=True)], ["all", 3, 7.5, None]],
    groups=["", "", "model", "model"],
    rules=[1],
    notes=["Synthetic."],
)
SPECIAL_STRINGS = [
    "<script>x</script>",
    "a | b\nc",
    "=1+1",
    "[link](x) *y* _z_",
    r"50% $5 & #1 \input{x} ~^",
    "\x1b[2J",
    "[1]",
]
SPECIAL_TABLE = Table(
    SPECIAL_STRINGS[4],
    ["name", SPECIAL_STRINGS[0]],
    [[text, -1.0] for text in SPECIAL_STRINGS],
    notes=[SPECIAL_STRINGS[4]],
)


def test_to_text_aligns_columns():
    assert TABLE.to_text(80).splitlines() == [
        "Scores",
        "",
        "                                  model",
        "type        n                score                     gap",
        "──────────────────────────────────────────────────────────",
        "yes_no  1,200  50.00 (47.12–53.00)  -2.00 (-3.00 to +1.00)",
        "──────────────────────────────────────────────────────────",
        "all         3   7.50                    –",
        "",
        "Synthetic.",
    ]


@given(st.integers(1, 14), st.integers(1, 4), st.integers(1, 90), st.integers(60, 120))
def test_to_text_fits_width_and_keeps_every_value(columns, group_size, label_length, width):
    header, groups = (
        ["", *(f"c{index}" for index in range(columns))],
        ["", *(f"g{index // group_size}" for index in range(columns))],
    )
    row = ["x" * label_length, *(Estimate(100.0 + index, 1.0, 2.0) for index in range(columns))]
    text = Table("", header, [row], groups).to_text(width)
    assert max(map(len, text.splitlines())) <= width
    assert [text.count(f"{100 + index}.00") for index in range(columns)] == [1] * columns


@pytest.mark.parametrize(
    ("encoding", "row"), [("cp1252", "\\u732b  1.00 ± 0.50  –"), ("ascii", "\\u732b  1.00 +/- 0.50  -")]
)
def test_to_text_respects_stdout_encoding(monkeypatch, encoding, row):
    monkeypatch.setattr("sys.stdout", io.TextIOWrapper(io.BytesIO(), encoding))
    text = Table("“猫”", ["", "a", "b"], [["猫", Estimate(1.0, std=0.5), None]]).to_text(80)
    assert text.encode(encoding).decode(encoding).splitlines()[-2:] == ["-" * len(row), row]


def test_standard_deviation_appears_in_every_format():
    table = Table("Cost", ["model", "cost"], [["m", Estimate(5.0, std=1.25, starred=True)]], reference="Table 4")
    assert "5.00* ± 1.25" in table.to_text(80) and r"5.00\* ± 1.25" in table.to_markdown()
    assert "± 1.25" in table.to_html() and r"\pm$1.25" in table.to_latex()
    assert table.to_csv().splitlines() == ["model,cost,cost std", "m,5.0,1.25"]
    assert "Table 4" in table.to_html() and "Table 4" not in table.to_latex()  # LaTeX numbers tables itself


def test_to_markdown_flattens_group_headers():
    assert TABLE.to_markdown().splitlines()[2:6] == [
        "| type | n | model score | model gap |",
        "| --- | ---: | ---: | ---: |",
        "| yes_no | 1,200 | 50.00 (47.12–53.00) | -2.00 (-3.00 to +1.00) |",
        "| all | 3 | 7.50 | – |",
    ]


def test_to_csv_keeps_full_precision_and_notes():
    first, second = csv.DictReader(io.StringIO(TABLE.to_csv()))
    assert (first["n"], first["model score low"], first["model gap"], first["notes"]) == (
        "1200",
        "47.125",
        "-2.0",
        "Synthetic.",
    )
    assert (second["model score"], second["model score high"], second["model gap"]) == ("7.5", "", "")


def test_special_characters_are_escaped():
    assert "\x1b" not in SPECIAL_TABLE.to_text(80)
    assert "<script>" not in SPECIAL_TABLE.to_html()
    assert r"| a \| b c | -1.00 |" in SPECIAL_TABLE.to_markdown()
    assert r"| \[link\](x) \*y\* \_z\_ |" in SPECIAL_TABLE.to_markdown()
    assert r"50\% \$5 \& \#1 \textbackslash{}input\{x\}" in SPECIAL_TABLE.to_latex()
    assert "'=1+1,-1.0" in SPECIAL_TABLE.to_csv()


@pytest.mark.slow
def test_latex_compiles_in_any_script(pdflatex):
    names = ["颜色", "цвет", "لون", "🙂", "é ü ç ñ š ß", "e\u0301", "ą þ « ệ", "“a” – b’s ±", "\x00\u200b"]
    multilingual = Table(names[0], ["name", names[1]], [[name, 1] for name in names], ["", names[0]], notes=names)
    pdflatex(TABLE.to_latex() + SPECIAL_TABLE.to_latex() + multilingual.to_latex())
    assert "U+989C U+8272" in multilingual.to_latex() and r"\'{e} \"{u} \c{c}" in multilingual.to_latex()
