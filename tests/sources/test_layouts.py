"""The layouts of published datasets and of common export tools, and the rows expected from each."""

import base64
import io
import json
import random
from pathlib import Path

import datasets
import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support.corpora import make_rows, write_csv, write_tdiuc

from zsvqa_hf import ZsvqaError
from zsvqa_hf.io.tables import ROW_NUMBER, read_all_columns
from zsvqa_hf.sources import open_source, read_references

ROWS = make_rows(60)
VOTES = ["men's", "car", "car", 'a "b"']


@pytest.fixture
def write_file(tmp_path):
    def write(name, content):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
        return tmp_path / name

    return write


def read_columns(source, *columns, **options):
    """Return `columns` of the rows read for `prepare`, after asserting that `score` reads the same references."""
    rows = open_source(source, **options).read().rows
    references = read_references(source, **options).rows
    common = [name for name in references.column_names if name != "image_name"]
    assert {"question_id", "answer", "question_type"} <= set(common)
    assert references.select(common).sort_by("question_id").equals(rows.select(common).sort_by("question_id"))
    return [tuple(row.values()) for row in rows.select(columns).to_pylist()]


def encode_png(gray_level):
    Image.new("L", (8, 8), gray_level).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


REFERENCES = {
    "list": {"answers": VOTES},
    "list as the answer": {"answer": VOTES},
    "records": {"answers": [{"answer": vote, "answer_confidence": "yes"} for vote in VOTES]},
    "stems": {"answers": [{"answer": vote[:2], "raw_answer": vote} for vote in VOTES]},
    "lists in a record": {"answers": {"answer": VOTES, "answer_id": [1, 2, 3, 4]}},
    "blanks": {"answers": [*VOTES, " ", None]},
    "Python repr": {"direct_answers": str(VOTES)},
    "NumPy repr": {"answers": str(np.array(VOTES, object))},
    "JSON string": {"answer": json.dumps(VOTES)},
    "NumPy repr of records": {"answers": str(np.array([{"answer": vote} for vote in VOTES]))},
    "with multiple_choice_answer": {"multiple_choice_answer": "Car", "answers": VOTES},
}


@pytest.mark.parametrize("form", REFERENCES)
def test_references_are_parsed_from_every_representation(write_file, tmp_path, form):
    records = [{"image": "a.png", "question": "What?", **REFERENCES[form]}]
    pd.DataFrame(records).to_parquet(tmp_path / "t.parquet")
    for source in (write_file("t.json", records), tmp_path / "t.parquet", records, pd.DataFrame(records)):
        assert read_columns(source, "answer", "answers") == [("car", VOTES)]


def test_bracketed_answers_stay_text_and_single_references_omit_answers_column(write_file):
    answers = ["[1, 2]", "[blank]", "['one']", "[a] or [b]"]
    source = [
        {"question_id": index, "image_id": index, "question": "What?", "answer": answer}
        for index, answer in enumerate(answers)
    ]
    assert read_columns(source, "answer") == [("[1, 2]",), ("[blank]",), ("one",), ("[a] or [b]",)]
    assert "answers" not in open_source(source).read().rows.column_names


@given(st.lists(st.tuples(st.lists(st.sampled_from("abcé"), min_size=1), st.integers(0, 9)), min_size=1))
@pytest.mark.slow
def test_majority_ties_are_broken_by_multiple_choice_answer_then_alphabetically(questions):
    records = [
        {"question_id": index, "answers": votes, "multiple_choice_answer": votes[preferred_index % len(votes)]}
        for index, (votes, preferred_index) in enumerate(questions)
    ]
    assert read_references(records).rows["answer"].to_pylist() == [
        min(
            record["answers"],
            key=lambda answer: (-record["answers"].count(answer), answer != record["multiple_choice_answer"], answer),
        )
        for record in records
    ]


def test_vqa_json_and_hub_layouts_give_the_same_rows(tmp_path):
    def make_annotation(row):
        return {
            "question_type": " ".join(row["question"].lower().split()[:2]),
            "answer_type": {"color": "other", "counting": "number"}[row["question_type"]],
            "multiple_choice_answer": row["answer"],
            "answers": [{"answer": vote} for vote in ("aqua", row["answer"])],
        }

    directory = write_tdiuc(tmp_path, ROWS, prefix="v2_", annotate=make_annotation)
    columns = ("question_id", "question_type", "answer", "answers", "in_training")
    expected = read_columns(directory, *columns)
    assert {row[1] for row in expected} == {"other", "number"}
    assert [row[2] for row in expected] == [row["answer"] for row in ROWS]
    assert read_columns(datasets.Dataset.from_list([row | make_annotation(row) for row in ROWS]), *columns) == expected
    pairs = {split: sorted(directory.glob(f"*/*{split[:3]}*")) for split in ("train", "validation")}
    assert read_columns(pairs, *columns) == expected
    single_file_rows = read_references(directory / "Annotations/v2_mscoco_val2014_annotations.json").rows.select(
        columns[:4]
    )
    assert single_file_rows.equals(read_references(directory, split="validation").rows.select(columns[:4]))


def test_ok_vqa_uses_raw_answer(tmp_path):
    source = write_tdiuc(
        tmp_path, ROWS, annotate=lambda _: {"answers": [{"answer": "race", "raw_answer": "racing"}] * 2}
    )
    assert read_columns(source, "answer", "answers") == [("racing", ["racing"] * 2)] * len(ROWS)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.slow
def test_chunked_decoding_returns_every_record(write_file, nested):
    """A long list is split into chunks at apparent record boundaries, which may be inside a nested record."""
    extra = {"parts": [{"question_id": 0}] * 20} if nested else {"note": "x" * 400}
    records = [{"question_id": index, "answers": [{"answer": f"a{index % 7}"}], **extra} for index in range(4000)]
    records[-1]["question_type"] = "late"
    assert read_all_columns(write_file("list.json", records))["question_type"].to_pylist() == [None] * 3999 + ["late"]
    records = [record | {"question_type": "one"} for record in records]
    rows = read_references(write_file("a.json", {"annotations": records, "question_types": {"one": "Brands"}})).rows
    assert rows.to_pylist() == [
        {"question_id": index, "question_type": "Brands", "answer": f"a{index % 7}"} for index in range(4000)
    ]


def make_conversation(*turns):
    return [{"from": ("human", "gpt")[index % 2], "value": turn} for index, turn in enumerate(turns)]


QUESTION_AND_ANSWER = {"question": "Why?", "answer": "yes"}
GQA = {
    "imageId": "n1",
    **QUESTION_AND_ANSWER,
    "fullAnswer": "Yes.",
    "types": {"semantic": "obj", "structural": "verify"},
}
SLAKE = {
    "img_id": 1,
    "img_name": "x/s.jpg",
    **QUESTION_AND_ANSWER,
    "answer_type": "CLOSED",
    "content_type": "Organ",
    "qid": 7,
}
PUBLISHED = {
    "GQA": ({"05": GQA}, ("05", "n1", "verify")),
    "TextVQA": (
        {"dataset_type": "val", "data": [{"question_id": 7, "image_id": "0a", "question": "Why?", "answers": ["yes"]}]},
        (7, "0a", "all"),
    ),
    "POPE": ('{"question_id": 7, "image": "a.jpg", "text": "Why?", "label": "yes"}\n', (7, "a.jpg", "all")),
    "A-OKVQA": (
        [{"split": "val", "image_id": 4, "question_id": "2jb", "question": "Why?", "direct_answers": ["yes"]}],
        ("2jb", 4, "all"),
    ),
    "SLAKE": ([SLAKE], (7, 1, "Organ")),
    "VQA-RAD": (
        [{"qid": "7", "image_name": "s.jpg", **QUESTION_AND_ANSWER, "question_type": "PRES"}],
        (7, "s.jpg", "PRES"),
    ),
    "LLaVA": (
        [{"id": 7, "image": "a.jpg", "conversations": make_conversation("<image>\nWhy?", "yes")}],
        (7, "a.jpg", "all"),
    ),
    "NaN": ([{"question_id": 7, "image_id": 1.0, **QUESTION_AND_ANSWER, "type": float("nan")}], (7, 1, "all")),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_records_need_no_options(write_file, name):
    content, expected = PUBLISHED[name]
    assert read_columns(
        write_file("t.json", content), "question_id", "image_id", "question_type", *QUESTION_AND_ANSWER
    ) == [(*expected, "Why?", "yes")]


def test_vizwiz_and_path_vqa_are_read_without_ids(write_file, tmp_path):
    vizwiz = {"image": "v.jpg", "question": "Why?", "answers": [{"answer": "x"}] * 10, "answer_type": "other"}
    write_file("vizwiz/test.json", [{"image": "t.jpg", "question": "How?"}])
    directory = write_file("vizwiz/val.json", [vizwiz]).parent
    assert read_columns(directory, "image_id", "question_type", "answers") == [("v.jpg", "other", ["x"] * 10)]
    (tmp_path / "path/data").mkdir(parents=True)
    for split, gray_level in (("train", 0), ("test", 9)):
        frame = pd.DataFrame([{"image": {"bytes": encode_png(gray_level), "path": None}, **QUESTION_AND_ANSWER}] * 2)
        frame.to_parquet(tmp_path / f"path/data/{split}-00000-of-00001.parquet")
    rows = read_columns(tmp_path / "path", "question_id", "image_id", "in_training")
    assert [len(set(column)) for column in zip(*rows, strict=True)] == [4, 2, 2]


def test_column_mapping_accepts_nested_paths(write_file):
    columns = {"question_type": "types.semantic", "answer": "fullAnswer"}
    assert read_columns(write_file("t.json", {"1": GQA}), *columns, columns=columns) == [("obj", "Yes.")]


@pytest.mark.parametrize("orient", ["records", "columns", "index", "split", "table"])
def test_every_pandas_json_orientation_gives_the_same_digest(tmp_path, orient):
    pd.DataFrame(ROWS).to_json(tmp_path / "t.json", orient=orient)
    assert open_source(tmp_path / "t.json").digest == open_source(ROWS).digest


def test_duplicate_json_keys_keep_all_records(write_file):
    assert read_all_columns(write_file("p.json", '{"1": "a", "1": "b"}')).drop_columns(ROW_NUMBER).to_pydict() == {
        "question_id": ["1", "1"],
        "answer": ["a", "b"],
    }


def test_conversations_give_a_row_for_each_question(write_file):
    first = "<image>\nWhich side?\nAnswer the question using a single word or phrase."
    records = [
        {"id": 1, "image": "a.jpg", "conversations": make_conversation(first, "Left", "Who?", "Nobody", "And?")},
        {"id": 2, "conversations": make_conversation("Tell a joke.", "No.")},
    ]
    assert read_columns(write_file("t.json", records), "question", "answer") == [
        ("Which side?", "Left"),
        ("Who?", "Nobody"),
    ]
    assert read_references(records).notes == [
        "Excluded 1 row (row 2): no image.",
        "Excluded 1 row (row 1): empty answer.",
    ]


def test_images_are_resolved_from_base64_and_row_index_references(tmp_path):
    encoded = [base64.b64encode(encode_png(gray_level)).decode() for gray_level in (0, 9)]
    images = [encoded[0], f"data:image/png;base64,{encoded[1]}", "11", str(encoded[:1])]
    rows = [
        {"index": 10 + index, "image": image, **QUESTION_AND_ANSWER, "category": "ocr"}
        for index, image in enumerate(images)
    ]
    image_rows = sorted(read_columns(write_csv(tmp_path / "t.tsv", rows, delimiter="\t"), "question_id", "image_name"))
    assert [(index, Path(name).read_bytes()) for index, name in image_rows] == list(
        enumerate(map(encode_png, (0, 9, 9, 0)), 10)
    )


def test_dataframe_with_pil_images_and_mixed_answer_types_is_read():
    frame = pd.DataFrame({"image": [Image.new("L", (8, 8), 5)] * 2, "question": ["A?", "B?"], "answer": [2, "two"]})
    rows = read_columns(frame, "answer", "image_name")
    assert [(answer, Image.open(name).getpixel((0, 0))) for answer, name in rows] == [("2", 5), ("two", 5)]


def test_workbook_is_read_from_the_only_matching_sheet(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["About these questions"])
    sheet = workbook.create_sheet("Data")
    for row in (["My questions"], [], list(ROWS[0]), *(list(row.values()) for row in ROWS)):
        sheet.append(row)
    workbook.save(tmp_path / "t.xlsx")
    assert open_source(tmp_path / "t.xlsx").digest == open_source(ROWS).digest
    workbook.copy_worksheet(sheet)
    workbook.save(tmp_path / "t.xlsx")
    with pytest.raises(ZsvqaError, match="several sheets that could be meant: 'Data', 'Data Copy'"):
        read_references(tmp_path / "t.xlsx")


@pytest.mark.parametrize(
    ("record", "names"),
    [
        ({"text": "Why?", "prompt": "Say why.", "answer": "x"}, "'text' or in 'prompt'"),
        ({"question": "Why?", "label": "x", "target": "y"}, "'target' or in 'label'"),
        ({"question": "Why?", "answer": "B", "answers": ["cat", "dog"]}, "'answer' or in 'answers'"),
        ({"question": "Why?", "answers": ["x"], "direct_answers": ["y"]}, "'answers' or in 'direct_answers'"),
        ({"question": "Why?", "label": 3}, "'label' contains only numbers"),
    ],
)
def test_ambiguous_column_error_names_the_candidates(record, names):
    with pytest.raises(ZsvqaError, match=f"{names}.*`columns=`"):
        open_source([{"image_id": 1, **record}]).read()


@pytest.mark.parametrize("blank", [{}, {"answers": None}, {"answers": ["", ""]}, {"answers": "[]"}])
def test_unlabelled_rows_are_excluded_and_reported(write_file, blank):
    def make_records(*ids, **fields):
        return [{"question_id": index, "image_id": index, "question": "Why?", **fields} for index in ids]

    write_file("d/train.json", make_records(1, answers=["a", "b"]) + make_records(2, **blank))
    write_file("d/val.json", make_records(3, answers=["c"]))
    directory = write_file("d/test.json", make_records(4, 5, **blank)).parent
    assert read_columns(directory, "question_id", "answers", "in_training") == [
        (1, ["a", "b"], True),
        (3, ["c"], False),
    ]
    references = read_references(directory)
    assert sorted(references.unlabelled_ids) == ["2", "4", "5"]
    assert references.notes == [
        "Excluded the split 'test' (2 rows): no answers.",
        "Excluded 1 row (row 2 of train.json): empty answer.",
    ]
    with pytest.raises(ZsvqaError, match=r"test\.json has no (answers|column 'answer')"):
        read_references(directory / "test.json")


def test_separate_files_may_reuse_ids_and_image_names(write_file):
    for split in ("a", "b"):
        write_file(f"{split}/1.png", split)
    files = [write_file(f"{split}/q.csv", "question_id,image,question,answer\n1,1.png,Why?,x\n") for split in "ab"]
    assert read_columns({"train": files[:1], "validation": files[1:]}, "question_id", "image_id", "in_training") == [
        (1, "b/1.png", False),
        (11, "a/1.png", True),
    ]


@given(st.randoms(use_true_random=False))
@pytest.mark.slow
def test_content_ids_are_stable_when_other_rows_change(rng: random.Random):
    def get_questions_by_id(rows):
        return {
            index: (image, question)
            for index, image, question in read_columns(rows, "question_id", "image_id", "question")
        }

    rows = [{key: row[key] for key in ("image_id", "question", "answer")} for row in make_rows(30, images=3)]
    before = get_questions_by_id(rows)
    assert len(before) == len(rows) and max(before) < 10**15
    edited = [row | {"answer": rng.choice(["Yes", "yes", "zebra"])} for row in rng.sample(rows, 20)]
    after = get_questions_by_id([*edited, {"image_id": 0, "question": "A new one?", "answer": "a"}])
    assert len(after.items() & before.items()) == 20


def test_digest_matches_format_1_and_depends_on_column_mapping(tmp_path):
    path = write_csv(tmp_path / "t.csv", ROWS)
    assert open_source(path).digest == "2a867149ac3c254f"
    assert open_source(write_tdiuc(tmp_path / "s", ROWS)).digest == "8986aa5815bc76b0"
    minimal_rows = [
        {"image": f"{row['image_id']}.png", "question": row["question"], "answer": row["answer"]} for row in ROWS
    ]
    assert open_source(write_csv(path, minimal_rows)).digest == "aeada943375eb9f2"
    assert open_source(path, {"answer": "question"} | {"question": "answer"}).digest != "aeada943375eb9f2"
