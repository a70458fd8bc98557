import csv
import json

import pyarrow.parquet as pq
import pytest

from zsvqa_hf import Prepared, ZsvqaError, score

COLUMNS = ["=1+1", "red"], [["red"] * 10, ["red"] * 2 + ["blue"] * 8], ["a", "b"]


def test_parquet_rows_match_prepared_split(zsvqa, prepared, tmp_path):
    dataset = Prepared.open(prepared)
    rows = dataset.read("paired_unseen", "test").to_pylist()
    records = [{"question_id": row["question_id"], "answer": row["answer"]} for row in rows[1:]]
    (path := tmp_path / "unseen.json").write_text(json.dumps(records))
    output = tmp_path / "rows.parquet"
    assert not zsvqa(
        "score", "--data", prepared, "--pred_ann", path, "--missing-as-wrong", "--per-example", output
    ).code
    table = pq.read_table(output).to_pydict()
    for name in ("question_id", "question_type", "held_out_words", "image_id"):
        assert table[name] == [row[name] for row in rows]
    assert table["prediction"] == [None, *(record["answer"] for record in records)]
    assert table["score"] == [0] + [1] * len(records)
    assert table["word_location"] == dataset.word_places("paired_unseen", "test").tolist()


def test_csv_has_soft_scores_and_escapes_formulas(tmp_path):
    score(*COLUMNS, per_example=tmp_path / "rows.csv")
    rows = list(csv.DictReader((tmp_path / "rows.csv").read_text().splitlines()))
    assert [(row["prediction"], float(row["score"])) for row in rows] == [("'=1+1", 0), ("red", pytest.approx(0.6))]
    assert json.loads(rows[1]["references"]) == COLUMNS[1][1]


@pytest.mark.parametrize("name", ["rows.csv", "rows.parquet"])
def test_only_per_example_files_are_overwritten(tmp_path, name):
    for _ in range(2):
        score(*COLUMNS, per_example=tmp_path / name)
    (tmp_path / name).write_text("question_id,answer\n")
    with pytest.raises(ZsvqaError, match="did not write it"):
        score(*COLUMNS, per_example=tmp_path / name)
    assert (tmp_path / name).read_text() == "question_id,answer\n"


def test_unknown_suffix_is_rejected(tmp_path):
    with pytest.raises(ZsvqaError, match="names no format"):
        score(*COLUMNS, per_example=tmp_path / "rows.txt")
