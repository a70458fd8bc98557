"""`zsvqa score` and `zsvqa compare` with TDIUC's files."""

import gzip
import io
import json
import subprocess
import sys

import openpyxl
import pytest

# question id, image id, type, reference, prediction
ROWS = [
    (1, 10, "color", "red", "red"),
    (2, 10, "color", "red", "red"),
    (3, 11, "color", "blue", "red"),
    (4, 11, "counting", "two", "2"),
    (5, 12, "counting", "None", "None"),
    (6, 13, "counting", "one", "a, b"),
]
PREDICTIONS = [{"question_id": row[0], "answer": row[4]} for row in reversed(ROWS)]
CSV = 'question_id,answer\n1,red\n2,red\n3,red\n4,2\n5,None\n6,"a, b"\n'


def to_json_lines(records):
    return "\n".join(map(json.dumps, records))


def build_annotations(rows=ROWS):
    records = [
        {"question_id": question, "image_id": image, "question_type": question_type, "answers": [{"answer": answer}]}
        for question, image, question_type, answer, _ in rows
    ]
    return {"info": {}, "annotations": records}


@pytest.fixture
def save(tmp_path):
    def write(name, content):
        content = content if isinstance(content, str | bytes) else json.dumps(content)
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


@pytest.fixture
def run(zsvqa, save):
    def score(*flags, predictions=("p.json", PREDICTIONS), references=None):
        references = references or ("gt.json", build_annotations())
        return zsvqa("score", "--gt_ann", save(*references), "--pred_ann", save(*predictions), *flags)

    return score


def test_score_reports_metrics_intervals_and_signature(run):
    result = json.loads(run("--json").out)
    assert result["accuracy"] == pytest.approx(400 / 6)
    assert result["per_type"]["color"] == pytest.approx({"accuracy": 200 / 3, "normalized_accuracy": 50, "count": 3})
    assert result["intervals"]["accuracy"][0] < result["accuracy"] < result["intervals"]["accuracy"][1]
    assert "|matching:default|bootstrap:1000-by-image|version:" in result["signature"]
    assert result["notes"] == []


def test_table_fits_80_columns(run):
    *table, signature = run().out.splitlines()
    assert max(map(len, table)) <= 80
    assert next(line for line in table if line.startswith("color")).split()[:3] == ["color", "3", "66.67"]
    assert signature.startswith("Signature: split:")


def test_signature_depends_on_references_and_matching(run):
    def get_signature(*flags, rows=ROWS):
        return json.loads(run("--json", *flags, references=("gt.json", build_annotations(rows))).out)["signature"]

    assert get_signature(rows=ROWS[::-1]) == get_signature()
    others = {get_signature("--matching", "exact"), get_signature(rows=[(1, 10, "color", "tan", ""), *ROWS[1:]])}
    assert len(others - {get_signature()}) == 2


@pytest.mark.parametrize(
    "predictions",
    [
        ("p.json", [{**row, "question_id": str(row["question_id"])} for row in PREDICTIONS]),
        ("p.json", [{**row, "question_id": float(row["question_id"]), "score": 1} for row in PREDICTIONS]),
        ("p.json", [{**row, "answer": 2} if row["answer"] == "2" else row for row in PREDICTIONS]),
        ("p.json", "\ufeff" + json.dumps(PREDICTIONS, indent=2)),
        ("p.json", "\n".join(map(json.dumps, PREDICTIONS))),
        ("p.JSONL", "\r\n\r\n".join(map(json.dumps, PREDICTIONS))),
        ("p.jsonl", "\n".join(json.dumps({"id": row[0], "prediction": row[4]}) for row in ROWS)),
        ("p.json", {row[0]: row[4] for row in ROWS}),
        ("p.json", {row[0]: {"question": "What?", "response": row[4]} for row in ROWS}),
        (
            "samples.jsonl",
            to_json_lines(
                {
                    "doc_id": 0,
                    "doc": {"question_id": r[0], "answer": r[3]},
                    "resps": [["..."]],
                    "filtered_resps": [r[4]],
                }
                for r in ROWS
            ),
        ),
        (
            "samples.jsonl",
            to_json_lines(
                {"doc_id": 0, "target": r[3], "filtered_resps": r[4], "acc": {"question_id": r[0]}} for r in ROWS
            ),
        ),
        ("p.csv", CSV),
        ("p.csv.gz", gzip.compress(CSV.encode(), mtime=0)),
        ("p.csv", "\ufeffMy model\r\n\r\nQuestion ID;Answer\r\n" + "".join(f"{r[0]}.0;{r[4]}\r\n;\r\n" for r in ROWS)),
        ("p.tsv", "answer\tquestion_id\n" + "".join(f"{row[4]}\t{row[0]}\n" for row in ROWS)),
    ],
)
def test_result_is_independent_of_prediction_format(run, predictions):
    assert run("--json", predictions=predictions).out == run("--json").out


def test_score_accepts_csv_references_and_string_ids(run):
    table = "question_id,image_id,question_type,answer\n" + "".join(",".join(map(str, r[:4])) + "\n" for r in ROWS)
    assert run("--json", references=("gt.csv", table)).out == run("--json").out

    ids = ["007", "7", "q1", "q2", "q3", "q4"]
    rows = [(name, f"{row[1]}.jpg", *row[2:]) for name, row in zip(ids, ROWS, strict=True)]
    predictions = [{"question_id": 7 if row[0] == "7" else row[0], "answer": row[4]} for row in reversed(rows)]
    result = run("--json", references=("gt.json", build_annotations(rows)), predictions=("p.json", predictions))
    assert json.loads(result.out)["accuracy"] == pytest.approx(400 / 6)


def test_references_without_image_ids_give_warning(run):
    document = build_annotations()
    for record in document["annotations"]:
        del record["image_id"]
    result = json.loads(run("--json", references=("gt.json", document)).out)
    assert result["accuracy"] == pytest.approx(400 / 6)
    assert "intervals" not in result
    assert "no intervals" in result["notes"][0]


def test_prediction_for_unlabelled_question_is_accepted(run):
    result = json.loads(
        run("--json", references=("gt.json", build_annotations([*ROWS[:5], (6, 13, "counting", "", "")]))).out
    )
    assert (result["count"], result["accuracy"]) == (5, pytest.approx(80))


def test_null_answer_does_not_affect_other_answers(run):
    padded = [{"question_id": row[0], "answer": f" {row[3]}\n"} for row in ROWS]
    for last, accuracy in ((padded[-1], 100), ({"question_id": 6, "answer": None}, 500 / 6)):
        outcome = run("--json", "--matching", "exact", predictions=("p.json", [*padded[:-1], last]))
        assert json.loads(outcome.out)["accuracy"] == pytest.approx(accuracy)


def test_id_column_selects_question_ids(run, tmp_path):
    workbook = openpyxl.Workbook()
    for row in [["My model"], ["index", "question", "prediction"], *([row[0], "What?", row[4]] for row in ROWS)]:
        workbook.active.append(row)
    workbook.save(stream := io.BytesIO())
    assert "--id-column" in run(predictions=("p.xlsx", stream.getvalue())).err
    assert run("--id-column", "index", predictions=("p.xlsx", stream.getvalue())).out == run().out


def test_ignore_extra_skips_other_questions(run):
    superset = ("p.json", [*PREDICTIONS, *[{"question_id": 99, "answer": "red"}] * 2])
    assert "--ignore-extra" in run(predictions=superset).err
    result = json.loads(run("--json", "--ignore-extra", predictions=superset).out)
    assert result == json.loads(run("--json").out) | {key: result[key] for key in ("notes", "warnings")}
    assert "2 of 8 predictions are for other questions" in result["notes"][0]
    assert "1 repeated" in run("--ignore-extra", predictions=("p.json", [*PREDICTIONS, PREDICTIONS[0]])).err
    assert "1 missing" in run("--ignore-extra", predictions=("p.json", superset[1][1:])).err
    assert "unknown" in run("--ignore-extra", "--missing-as-wrong", predictions=("p.json", superset[1][-1:])).err


@pytest.mark.parametrize("name", ["llava_7b", "model", "Vorhersage"])
@pytest.mark.parametrize("reference_column", ["answer", "text"])
def test_copied_references_are_detected_by_content(run, name, reference_column):
    both = (
        "p.jsonl",
        to_json_lines({"question_id": row[0], reference_column: row[3].upper(), name: row[4]} for row in ROWS),
    )
    assert f"the model's under {name!r}" in run(predictions=both).err
    assert run("--answer-column", name, predictions=both).out == run().out


@pytest.mark.parametrize(
    ("extra_columns", "is_rejected"),
    [
        ({"guess": "I cannot tell."}, True),
        ({"guess": None}, True),
        ({"result": {"generated": ["something"]}}, True),
        ({}, False),
        ({"asked": "Which one?", "picture": "a.jpg", "model_id": "llava", "p": 0.93, "ms": 12, "ok": True}, False),
    ],
)
def test_perfect_file_is_rejected_only_with_another_candidate_column(run, extra_columns, is_rejected):
    perfect = [
        {"question_id": row[0], "answer": row[3], "kind": row[2], "label": row[3], **extra_columns} for row in ROWS
    ]
    outcome = run("--json", predictions=("p.json", perfect))
    assert "--answer-column" in outcome.err if is_rejected else json.loads(outcome.out)["accuracy"] == 100


def test_missing_repeated_and_unknown_ids_are_reported_together(run):
    predictions = [{"question_id": number, "answer": "red"} for number in (1, 1, 2, 2, 3, 98, 99)]
    for flags in ([], ["--missing-as-wrong"]):
        outcome = run(*flags, predictions=("p.json", predictions))
        assert (outcome.code, outcome.out) == (1, "")
        assert "2 repeated question ids: 1, 2" in outcome.err
        assert "2 unknown question ids: 98, 99" in outcome.err
        assert ("3 missing question ids: 4, 5, 6" in outcome.err) == (not flags)


def test_missing_predictions_require_missing_as_wrong(run):
    assert "--missing-as-wrong" in run(predictions=("p.json", PREDICTIONS[:-1])).err
    result = json.loads(run("--json", "--missing-as-wrong", predictions=("p.json", PREDICTIONS[:-1])).out)
    assert (result["accuracy"], result["count"]) == (pytest.approx(50), 6)
    assert "missing-as-wrong:1" in result["signature"]
    assert result["notes"] == ["1 of 6 questions have no prediction and count as wrong."]


@pytest.mark.parametrize(
    "predictions",
    [("p.csv", CSV.replace("1,red", "1,")), ("p.json", [*PREDICTIONS[:-1], {"question_id": 1, "answer": None}])],
)
def test_empty_prediction_is_wrong_with_warning(run, predictions):
    result = json.loads(run("--json", predictions=predictions).out)
    assert (result["accuracy"], result["notes"]) == (pytest.approx(50), ["1 of 6 predictions are empty."])


@pytest.mark.parametrize("name", ["prediction", "text", "Model Answer"])
def test_file_with_references_and_predictions_requires_answer_column(run, name):
    both = ("p.json", [{"question_id": row[0], "answer": row[3], name: row[4]} for row in ROWS])
    assert "--answer-column" in run(predictions=both).err
    assert run("--answer-column", name, predictions=both).out == run().out


@pytest.mark.parametrize(
    "key", ['red,0\nblue,1\ntwo,2\n"a, b",3\n', "\ufeffKey\r\nanswer;id\r\nred;0\r\n;\r\nblue; 1\r\ntwo;2\r\na, b;3"]
)
def test_answer_key_file_is_applied(run, save, key):
    result = json.loads(run("--json", "--answerkey", save("key.csv", key)).out)
    assert result["per_type"]["counting"] == pytest.approx({"accuracy": 100 / 3, "normalized_accuracy": 50, "count": 3})
    assert "|answerkey:" in result["signature"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"predictions": ("p.json", json.dumps(PREDICTIONS)[:-9])}, "p.json: Input data was truncated"),
        ({"predictions": ("p.json", [])}, "p.json contains no records"),
        ({"predictions": ("p.json", "[" * 100_000)}, "p.json"),
        (
            {"predictions": ("p.json", [{"question_id": 1, "answer": ["a", "b"]}])},
            "row 1: 'answer' contains several values",
        ),
        ({"predictions": ("p.json", [{"question_id": row[0], "answer": row[0]} for row in ROWS])}, "class ids"),
        ({"predictions": ("p.csv", CSV + ",red\n")}, "no question_id in 1 of its rows: 8"),
        ({"predictions": ("p.csv", "question_id,guess\n1,red\n")}, "no column 'answer'"),
        ({"predictions": ("p.csv", CSV.encode("utf-16"))}, "not UTF-8"),
        ({"references": ("gt.json", {"questions": []})}, "gt.json"),
        ({"references": ("gt.json", build_annotations([]))}, "contains no records"),
        ({"references": ("gt.json", build_annotations(ROWS + ROWS[:1]))}, "question_id is repeated in 1 row"),
    ],
)
def test_invalid_file_gives_error(run, files, message):
    outcome = run(**files)
    assert outcome.code == 1
    assert message in outcome.err


def test_invalid_flags_give_error(run, save, zsvqa):
    assert "key.csv, line 2: 'blue' is not an entry" in run("--answerkey", save("key.csv", "red,0\nblue\n")).err
    assert "line 1: 'red,n/a' is not an entry" in run("--answerkey", save("key.csv", "red,n/a\nblue,1\n")).err
    assert "not an answer key" in run("--answerkey", save("key.csv", "red\nblue\n")).err
    assert "nowhere.csv: No such file" in run("--answerkey", "nowhere.csv").err
    assert "either --gt_ann or --data" in zsvqa("score", "--pred_ann", "p.json").err
    assert "'test'" in run("--split", "test").err


def test_compare_command_reports_difference(zsvqa, save):
    perfect = [{"question_id": row[0], "answer": row[3]} for row in ROWS]
    arguments = [
        "compare",
        save("a.csv", CSV),
        save("b.json", perfect),
        "--gt_ann",
        save("gt.json", build_annotations()),
    ]
    comparison = json.loads(zsvqa(*arguments, "--json").out)
    assert comparison["difference"]["accuracy"] == pytest.approx(200 / 6)
    assert comparison["p_values"]["accuracy"] == pytest.approx(0.5, abs=0.02)  # two images differ
    line = next(line for line in zsvqa(*arguments).out.splitlines() if line.startswith("Simple accuracy"))
    assert line.split()[2:5] == ["66.67", "100.00", "+33.33"]


@pytest.mark.slow
def test_score_command_imports_no_heavy_module(save):
    flags = ["score", "--gt_ann", save("gt.json", build_annotations()), "--pred_ann", save("p.json", PREDICTIONS)]
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "zsvqa_hf", *flags], capture_output=True, check=True
    )
    imported = {line.split("|")[-1].strip() for line in process.stderr.decode().splitlines()}
    assert "numpy" in imported
    assert not imported & {"torch", "spacy", "datasets", "pandas", "scipy", "matplotlib"}
