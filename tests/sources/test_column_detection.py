"""Detected columns are recorded, verified and can be ignored."""

import json
import logging
import unicodedata

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from zsvqa_hf import ZsvqaError
from zsvqa_hf.io.tables import read_all_columns
from zsvqa_hf.sources import open_source, read_references
from zsvqa_hf.sources.answers import infer_reference_type


def make_records(*overrides):
    return [
        {"question_id": index, "image": f"{index}.png", "question": "Why?", "answer": "yes"} | fields
        for index, fields in enumerate(overrides)
    ]


@pytest.mark.parametrize(
    ("references", "expected"),
    [
        ([["a"], ["b"]], "single"),
        ([["a", "a", "b"]] * 4 + [["a", "b", "c"]], "votes"),
        ([["a"]] * 20 + [["a"] * 10] * 10, "votes"),
        ([["a", "A", "b"]] * 4 + [["a", "a"]], "alternatives"),
        ([["a"]] * 4 + [["a", "a"]], "alternatives"),
    ],
)
def test_reference_type_is_decided_for_the_whole_dataset(references, expected):
    records = make_records(*({"answer": answers} for answers in references))
    assert infer_reference_type(pa.array(references)) == read_references(records).reference_type == expected
    assert read_references(records, reference_type="votes").reference_type == "votes"


@pytest.mark.parametrize("header", [None, ""])
def test_column_mapping_is_logged_and_a_column_can_be_ignored(caplog, header):
    records = make_records({"category": "a"}, {"category": "b"})
    with caplog.at_level(logging.INFO, "zsvqa_hf"):
        assert open_source(records).read().column_mapping["question_type"] == "category"
    assert "question_type=category, image=image. Reference type: single." in caplog.text
    records = make_records({"question_type": ["a"]}, {"question_type": ["a", "b"]})
    with pytest.raises(ZsvqaError, match=r"`columns=`.* question_type= "):
        read_references(records)
    assert read_references(records, {"question_type": header}).rows["question_type"].to_pylist() == ["all"] * 2


@pytest.mark.parametrize("header", ["gt_answer", "label", "target"])
def test_candidate_reference_columns_must_agree(header):
    assert len(read_references(make_records({header: "Yes"}, {header: None})).rows) == 2
    records = make_records({header: "yes"}, {header: "yes"}, {header: "no"})
    with pytest.raises(ZsvqaError, match=rf"'answer' or in '{header}'.*row 3.*`columns=`"):
        read_references(records)
    assert read_references(records, {"answer": header}).rows["answer"].to_pylist() == ["yes", "yes", "no"]


def test_references_keep_join_columns(tmp_path):
    (path := tmp_path / "t.json").write_text(json.dumps(make_records({"image_id": 4})))
    assert read_references(path).rows.select(["question", "image_name"]).to_pylist() == [
        {"question": "Why?", "image_name": "0.png"}
    ]
    assert read_references([{"image": "a.jpg", "answer": "x"}]).rows["image_name"].to_pylist() == ["a.jpg"]
    assert read_references([{"doc_id": 3, "target": "B"}]).rows["question_id"].to_pylist() == [3]


def test_content_parts_are_read_and_multi_image_rows_are_excluded(tmp_path):
    messages = [
        {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Why?"}]},
        {"role": "assistant", "content": [{"type": "text", "text": "yes"}]},
    ]
    records = [{"images": images, "messages": messages} for images in (["a.png"], ["b.png", "c.png"])]
    (tmp_path / "t.json").write_text(json.dumps(records))
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "t.parquet")
    for source in (records, tmp_path / "t.json", tmp_path / "t.parquet"):
        corpus = open_source(source).read()
        assert corpus.rows.select(["question", "answer"]).to_pylist() == [{"question": "Why?", "answer": "yes"}]
        assert corpus.notes == ["Excluded 1 row (row 2): several images."]


def test_missing_header_row_is_reported(tmp_path):
    (path := tmp_path / "t.txt").write_text("scan0|object|What is it?|apple\nscan1|object|Why?|blue\n")
    with pytest.raises(ZsvqaError, match="header row is missing"):
        open_source(path).read()


def test_keyed_records_are_found_beside_a_summary(tmp_path):
    (path := tmp_path / "t.json").write_text('{"acc": 50.0, "outputs": {"4": "B", "9": "A"}}')
    assert read_all_columns(path, ["question_id", "answer"])["answer"].to_pylist() == ["B", "A"]
    path.write_text('{"acc": 50.0, "other": {"4": "B"}}')
    with pytest.raises(ZsvqaError, match="objects 'other'"):
        read_all_columns(path, ["question_id", "answer"])


@pytest.mark.parametrize("column", ["image", "image_id"])
@pytest.mark.parametrize("alias", ["img7", "img7.JPG", "data/images/img7.jpg", "images/IMG7.jpeg"])
def test_names_that_may_be_one_image_are_rejected(column, alias):
    def read_rows(name):
        return open_source([{column: n, "question": "Why?", "answer": "x"} for n in ("images/img7.jpg", name)]).read()

    with pytest.raises(ZsvqaError, match="may be the same image"):
        read_rows(alias)
    assert len(read_rows("other/img7.jpg").rows["image_id"].unique()) == 2


def test_image_ids_that_restart_in_each_split_can_be_ignored():
    records = make_records(*({"image_id": 1, "image": f"{split}/1.png", "split": split} for split in ("train", "val")))
    with pytest.raises(ZsvqaError, match=r"different images.* image_id= "):
        open_source(records).read()
    assert open_source(records, {"image_id": ""}).read().rows["image_id"].to_pylist() == ["train/1.png", "val/1.png"]


def test_unicode_forms_of_a_question_type_are_merged():
    records = make_records(*({"question_type": unicodedata.normalize(form, "café")} for form in ("NFC", "NFD")))
    assert read_references(records).rows["question_type"].to_pylist() == ["café"] * 2
