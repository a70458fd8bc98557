"""`prepare` on each type of source: equal rows give equal splits, and invalid input gives one error."""

import gzip
import json
import random
import re

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import get_shared_path
from support.corpora import make_rows, read_fingerprints, read_manifest, read_rows, write_csv, write_tdiuc, write_zip

import zsvqa_hf

ROWS = make_rows()
QUESTIONS = "Questions/OpenEnded_mscoco_val2014_questions.json"
ANNOTATIONS = "Annotations/mscoco_val2014_annotations.json"


@pytest.fixture(scope="module")
def expected_fingerprints(tmp_path_factory):
    directory = tmp_path_factory.mktemp("reference")
    return read_fingerprints(zsvqa_hf.prepare(write_tdiuc(directory / "source", ROWS), directory / "out"))


def write_file(path, text):
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def write_spreadsheet_csv(directory):
    lines = [";".join(f"{v}.0" if k == "image_id" else f" {v}" for k, v in row.items()) + ";" for row in ROWS]
    lines[3] = lines[3].replace("color;", "Color;").replace("counting;", "COUNTING;")
    header = "Question ID;Image ID;Question;Question Type;ANSWER;Split;"
    return write_file(directory / "rows.csv", "\r\n".join(["\ufeffMy questions;;;", "", header, *lines, ";;;;;;", ""]))


def write_parquet(directory):
    pq.write_table(pa.Table.from_pylist(ROWS), directory / "rows.parquet")
    return directory / "rows.parquet"


def write_zip_directory(directory):
    source = write_tdiuc(directory / "unpacked", ROWS)
    (directory / "zips").mkdir()
    for part in ("Questions", "Annotations"):
        write_zip(directory / "zips" / f"{part}.zip", source / part)
    return directory / "zips"


FORMS = {
    "zip": lambda directory: write_zip(directory / "TDIUC.zip", write_tdiuc(directory / "source", ROWS), "TDIUC/"),
    "nested directory": lambda directory: write_tdiuc(directory / "parent" / "TDIUC", ROWS).parent,
    "directory of zips": write_zip_directory,
    "csv": lambda directory: write_csv(directory / "rows.csv", ROWS),
    "tsv": lambda directory: write_csv(directory / "rows.tsv", ROWS, delimiter="\t"),
    "spreadsheet": write_spreadsheet_csv,
    "json": lambda directory: write_file(directory / "rows.json", json.dumps(ROWS, indent=1)),
    "jsonl.gz": lambda directory: write_file(
        directory / "rows.jsonl.gz", gzip.compress("\n\n".join(map(json.dumps, ROWS)).encode())
    ),
    "parquet": write_parquet,
    "Dataset": lambda _: datasets.Dataset.from_list(ROWS).class_encode_column("answer").shuffle(seed=0),
    "DataFrame": lambda _: pa.Table.from_pylist(ROWS).to_pandas(),
    "DatasetDict of one part": lambda _: datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)),
    "DatasetDict": lambda _: datasets.DatasetDict(
        {
            name: datasets.Dataset.from_list([row for row in ROWS if row["split"] == split]).remove_columns("split")
            for name, split in (("train", "train"), ("test", "val"))
        }
    ),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.slow
def test_every_source_format_gives_the_same_fingerprints(tmp_path, expected_fingerprints, form):
    assert read_fingerprints(zsvqa_hf.prepare(FORMS[form](tmp_path), tmp_path / "out")) == expected_fingerprints


@pytest.mark.slow
def test_single_vqa_file_pair_is_split_by_image(tmp_path):
    pair = sorted(write_tdiuc(tmp_path / "source", ROWS).glob("*/*train*"))
    directory = zsvqa_hf.prepare({"train": pair}, tmp_path / "out")
    assert read_manifest(directory)["configs"]["standard"]["rows"] == {"train": 140, "validation": 60}


@pytest.fixture
def split_files(tmp_path):
    """One CSV file per split, without a split column."""
    rows_by_split = {"train": [], "val": []}
    for row in ROWS:
        rows_by_split[row["split"]].append({key: value for key, value in row.items() if key != "split"})
    return [write_csv(tmp_path / f"{split}.csv", rows) for split, rows in rows_by_split.items()]


@pytest.mark.slow
def test_train_and_validation_files_are_prepared_into_output(zsvqa, tmp_path, split_files, expected_fingerprints):
    train, validation = split_files
    assert zsvqa("prepare", "--train", train, "--validation", validation, "--output", tmp_path / "out").code == 0
    assert read_fingerprints(tmp_path / "out") == expected_fingerprints


@pytest.mark.parametrize("has_output", [True, False])
def test_mistyped_last_validation_file_is_an_error_and_creates_no_directory(zsvqa, tmp_path, split_files, has_output):
    train, validation = split_files
    mistyped = tmp_path / "vall.csv"
    output_arguments = ["--output", tmp_path / "out"] if has_output else []
    outcome = zsvqa("prepare", "--train", train, "--validation", validation, mistyped, *output_arguments)
    assert outcome.code != 0
    assert (f"{mistyped} does not exist" if has_output else "--output") in outcome.err
    assert set(tmp_path.iterdir()) == {train, validation}


@pytest.mark.slow
def test_column_mapping_overrides_detected_headers(zsvqa, tmp_path, expected_fingerprints):
    rows = [{{"answer": "Label", "question_type": "answer"}.get(k, k): v for k, v in row.items()} for row in ROWS]
    columns = ["--column", "answer=label", "--column", "question_type=answer"]
    assert zsvqa("prepare", write_csv(tmp_path / "rows.csv", rows), tmp_path / "out", *columns).code == 0
    assert read_fingerprints(tmp_path / "out") == expected_fingerprints


@pytest.mark.slow
def test_minimal_table_needs_no_ids_types_or_split_and_keeps_answers_as_text(tmp_path):
    answers = ["None", "NA", "007", "null", "1.50", "TRUE"]
    rows = [
        {"image": f"images/{row['image_id']}.png", "question": row["question"], "answer": answers[n % 6]}
        for n, row in enumerate(ROWS)
    ]
    first = zsvqa_hf.prepare(write_csv(tmp_path / "a.csv", rows), tmp_path / "a")
    random.Random(0).shuffle(rows)
    assert read_fingerprints(
        zsvqa_hf.prepare(write_csv(tmp_path / "b.csv", rows), tmp_path / "b")
    ) == read_fingerprints(first)
    stored = read_rows(first)
    assert {row["answer"] for row in stored} == set(answers)
    assert {row["question_type"] for row in stored} == {"all"}
    assert stored[0]["image_id"].endswith(".png") and "/" not in stored[0]["image_id"]
    assert read_manifest(first)["configs"]["standard"]["rows"] == {"train": 210, "validation": 90}


@pytest.mark.slow
def test_vqa_uses_majority_answer_and_answer_type(tmp_path):
    def make_annotation(row):
        votes = ["purple"] * 2 + ["aqua"] * 4 + [row["answer"]] * 4
        return {
            "question_type": " ".join(row["question"].lower().split()[:2]),
            "answer_type": {"color": "other", "counting": "number"}[row["question_type"]],
            "multiple_choice_answer": row["answer"],
            "answers": [{"answer": vote} for vote in votes],
        }

    source = write_tdiuc(tmp_path / "source", ROWS, prefix="v2_", annotate=make_annotation)
    stored = {row["question_id"]: row for row in read_rows(zsvqa_hf.prepare(source, tmp_path / "out"))}
    assert all(stored[row["question_id"]]["answer"] == row["answer"] for row in ROWS)
    assert {row["question_type"] for row in stored.values()} == {"other", "number"}


@pytest.mark.slow
def test_ok_vqa_uses_its_question_type_names(tmp_path):
    def make_annotation(row):
        type_code = {"color": "one", "counting": "two"}[row["question_type"]]
        return {"question_type": type_code, "answer_type": "other", "answers": [{"answer": a} for a in "xyy"]}

    source = write_tdiuc(
        tmp_path / "s", ROWS, annotate=make_annotation, question_types={"one": "Vehicles", "two": "Brands"}
    )
    stored = read_rows(zsvqa_hf.prepare(source, tmp_path / "out"))
    assert {(row["question_type"], row["answer"]) for row in stored} == {("Vehicles", "y"), ("Brands", "y")}


@pytest.mark.slow
def test_real_tdiuc_records_are_read(tmp_path):
    raw = [json.loads(line) for line in get_shared_path("data/tdiuc/raw_annotations.jsonl").read_text().splitlines()]
    by_id = {record["question_id"]: record for record in raw}
    rows = [*ROWS, *({**ROWS[0], "question_id": r["question_id"], "image_id": r["image_id"]} for r in raw)]
    source = write_tdiuc(tmp_path / "source", rows, annotate=lambda row: by_id.get(row["question_id"], {}))
    stored = [row for row in read_rows(zsvqa_hf.prepare(source, tmp_path / "out")) if row["question_id"] in by_id]
    assert [(r["question_type"], r["answer"]) for r in stored] == [
        ("object_presence", "no"),
        ("absurd", "doesnotapply"),
    ]


@pytest.mark.slow
def test_question_id_collision_renumbers_the_training_row(tmp_path):
    rows = [dict(row) for row in ROWS]
    train, val = (next(row for row in rows if row["split"] == split) for split in ("train", "val"))
    train["question_id"] = val["question_id"]
    directory = zsvqa_hf.prepare(write_tdiuc(tmp_path / "source", rows), tmp_path / "out")
    images = {row["question_id"]: row["image_id"] for row in read_rows(directory)}
    assert len(images) == len(rows)
    assert (images[val["question_id"]], images[10_000 + val["question_id"]]) == (val["image_id"], train["image_id"])
    assert read_manifest(directory)["source"]["renumbered_questions"] == 1


def make_record_editor(name, change):
    def apply(source):
        document = json.loads((source / name).read_text())
        change(next(iter(document.values())))
        (source / name).write_text(json.dumps(document))

    return apply


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda source: (source / QUESTIONS).unlink(), f"lacks {QUESTIONS}"),
        (
            lambda source: (source / QUESTIONS).write_text('{"questions": [{'),
            "questions.json: Input data was truncated",
        ),
        (lambda source: (source / QUESTIONS).write_text('{"a":' * 100_000), "questions.json: "),
        (
            make_record_editor(ANNOTATIONS, list.pop),
            r"annotations.json has no annotation for 1 of the question ids \(1002\)",
        ),
        (
            make_record_editor(QUESTIONS, lambda records: records.pop(0)),
            r"questions.json has no question for 1 .*\(1002\)",
        ),
        (
            make_record_editor(QUESTIONS, lambda records: records.append(records[0])),
            r"question_id is repeated in 1 row \(1002\)",
        ),
        (
            make_record_editor(QUESTIONS, lambda records: records[0].update(image_id=9)),
            r"differ on image_id .*question 1002",
        ),
        (
            make_record_editor(QUESTIONS, lambda records: records[0].update(question=" ")),
            r"question is empty .*question 1002",
        ),
        (make_record_editor(QUESTIONS, lambda records: records[0].update(question="a" * 10_001)), "over 10,000 bytes"),
        (make_record_editor(ANNOTATIONS, lambda records: records[4].update(answers=3)), r"annotations\[4\].answers"),
        (make_record_editor(QUESTIONS, list.clear), "contains no records"),
        (lambda source: write_tdiuc(source, ROWS, prefix="v2_"), "more than one dataset"),
        (lambda source: write_tdiuc(source, ROWS[:3]), "too small to split"),
    ],
)
@pytest.mark.slow
def test_invalid_vqa_source_reports_one_error_and_creates_no_output(zsvqa, tmp_path, corrupt, message):
    corrupt(write_tdiuc(tmp_path / "source", ROWS))
    outcome = zsvqa("prepare", tmp_path / "source", tmp_path / "out")
    assert outcome.code == 1 and outcome.err.count("Error") == 1
    assert re.search(message, outcome.err)
    assert not (tmp_path / "out").exists()


HEADER = "question_id,image_id,question,answer\n"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "", "is empty"),
        ("t.csv", HEADER, "has 0 questions"),
        ("t.csv", "image_id,question,reply\n1,Why?,x\n", "no column 'answer'.*'reply'"),
        ("t.csv", "question,answer\nWhy?,x\n", "names no images"),
        ("t.csv", "image_id,question,answer,Answer\n1,Why?,x,y\n", "two columns named 'answer'"),
        ("t.csv", HEADER + "1,1,Why?,x\n\n2,1,,y\n", r"question is empty in 1 row \(row 4\)"),
        ("t.csv", HEADER + "1,1,Red, or blue?,x\n", "line 2: 5 fields"),
        ("t.csv", HEADER + '1,1,Why?,"x\n2,1,How?,y\n', "line 2: unexpected end"),
        ("t.csv", HEADER + "7,1,Why?,x\n7,2,How?,y\n", r"repeated in 1 row \(row 3\)"),
        ("t.csv", HEADER + "1.00265E+07,1,Why?,x\n", "was rounded"),
        ("t.csv", (HEADER + "1,1,Café?,x\n").encode("cp1252"), "not UTF-8"),
        ("t.csv", "image_id,question,answer,split\n1,Why?,x,later\n", "split is unknown"),
        ("t.csv", "image_id,image,question,answer\n1,a.png,Why?,x\n1,b.png,How?,y\n", "different images"),
        ("t.jsonl", '{"image_id": 1, "question": "Why?", "answer": "x"}\n{"image', "line 2"),
        (
            "t.jsonl",
            '{"image_id": 1, "question": ["Why?", "How?"], "answer": "x"}',
            "row 1: 'question' contains several",
        ),
        ("t.csv", HEADER + '1,1,Why?,"stop\n2,1,How?,y\n3,1,Size?,12"\n', "line 2: a quote opens here"),
        ("t.csv", HEADER + "1,7,Why?,x\n2,0007,How?,y\n", "with and without leading zeros"),
        ("t.csv", "image,question,answer\n" + "A" * 2000 + ",Why?,x\n", "image is not a path"),
        ("t.parquet", "not parquet", "is damaged"),
        ("t.xlsx", "PK", "is damaged"),
        ("t.zip", "PK", "not a complete zip"),
    ],
)
def test_invalid_table_error_names_the_file(tmp_path, name, content, message):
    with pytest.raises(zsvqa_hf.ZsvqaError, match=f"{name}.*{message}"):
        zsvqa_hf.prepare(write_file(tmp_path / name, content), tmp_path / "out")


def test_invalid_in_memory_datasets_are_rejected(tmp_path):
    rows = datasets.Dataset.from_list(ROWS[:2])
    with pytest.raises(zsvqa_hf.ZsvqaError, match=r"question_type is empty in 2 rows \(row 1 of test"):
        zsvqa_hf.load(datasets.DatasetDict(train=rows, test=rows.remove_columns("question_type")))
    with pytest.raises(zsvqa_hf.ZsvqaError, match="IterableDataset cannot be read"):
        zsvqa_hf.load(rows.to_iterable_dataset())


def test_missing_source_and_missing_spacy_model_are_reported(zsvqa, tmp_path, demo_source):
    assert "does not exist" in zsvqa("prepare", tmp_path / "nothing", tmp_path / "out").err
    assert (
        "spaCy has no model 'xx_none'"
        in zsvqa("prepare", demo_source, tmp_path / "out", "--spacy-model", "xx_none").err
    )
