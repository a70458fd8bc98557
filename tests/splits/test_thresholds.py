import pytest
from support.corpora import make_rows, write_tdiuc
from support.invariants import extract_words, get_held_out_words, read_type_words

import zsvqa_hf


def test_automatic_thresholds_make_16_percent_of_rows_rare(tmp_path):
    rows = make_rows(4000)
    types = read_type_words(zsvqa_hf.prepare(write_tdiuc(tmp_path / "source", rows), tmp_path / "out"))
    for question_type, record in types.items():
        rare = [
            bool(get_held_out_words(record) & set(extract_words(row["question"])))
            for row in rows
            if row["question_type"] == question_type
        ]
        assert sum(rare) / len(rare) == pytest.approx(0.16, abs=0.015)


@pytest.mark.parametrize(
    ("name", "text"), [("t.json", '{"color": 4}'), ("t.csv", "\ufeffMine\nQuestion Type;Threshold\n\nColor;4\n")]
)
def test_thresholds_are_read_from_file(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    source = write_tdiuc(tmp_path / "source", make_rows())
    types = read_type_words(zsvqa_hf.prepare(source, tmp_path / "out", thresholds=tmp_path / name))
    automatic = read_type_words(zsvqa_hf.prepare(source, tmp_path / "auto"))
    assert types["color"]["threshold"] == 4 != automatic["color"]["threshold"]
    assert types["counting"]["threshold"] == automatic["counting"]["threshold"]


@pytest.mark.parametrize(
    ("thresholds", "message"),
    [({"shape": 3}, "no type shape"), ({"color": 0}, "is not a valid threshold"), ("nowhere.json", "does not exist")],
)
def test_invalid_thresholds_are_rejected(tmp_path, thresholds, message):
    with pytest.raises(zsvqa_hf.ZsvqaError, match=message):
        zsvqa_hf.prepare(write_tdiuc(tmp_path / "source", make_rows()), tmp_path / "out", thresholds=thresholds)
