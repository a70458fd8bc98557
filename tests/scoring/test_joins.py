"""Column detection and join verification for prediction files."""

import json

import pytest

from zsvqa_hf import ZsvqaError, score

ROWS = [
    {
        "question_id": index,
        "image_id": 100 + index,
        "image": f"photo_{index}.jpg",
        "question": f"What is object number {index}?",
        "question_type": f"type {index % 3}",
        "answer": f"thing{index}",
    }
    for index in range(30)
]


@pytest.fixture
def save(tmp_path):
    def write(name, records):
        (tmp_path / name).write_text(json.dumps(records))
        return tmp_path / name

    return write


def select(rows, *names):
    return [{name: row[name] for name in names} for row in rows]


@pytest.mark.parametrize(
    ("header", "name"),
    [(name, name) for name in ("question", "image_id", "image", "question_type")]
    + [("prompt", "question"), ("gt_answer", "answer")],
)
def test_join_is_verified_with_each_shared_column(save, header, name):
    def score_with_offset(offset):
        records = [
            {"id": (row["question_id"] + offset) % 30, header: row[name], "prediction": row["answer"]} for row in ROWS
        ]
        return score(save("p.json", records), gt_ann=save("gt.json", ROWS))

    result = score_with_offset(0)
    assert (result["accuracy"], result["warnings"]) == (100, [])
    with pytest.raises(ZsvqaError, match=rf"'{header}' disagrees with .* in 30 of 30 checked rows"):
        score_with_offset(1)


def test_join_accepts_other_spellings_and_taxonomies(save):
    records = [
        row
        | {"question": f"<image>\n{row['question'].upper()}\nReply briefly.", "image": f"val/{row['image']}"}
        | {"question_type": "open", "prompt": "Reply briefly.", "image_id": str(row["image_id"])}
        for row in ROWS
    ]
    result = score(save("p.json", records), gt_ann=save("gt.json", ROWS), answer_column="answer")
    assert (result["accuracy"], result["warnings"]) == (100, [])


def test_single_conflicting_row_gives_warning(save):
    result = score(save("p.json", [ROWS[0] | {"question": "Who?"}, *ROWS[1:]]), gt_ann=save("gt.json", ROWS))
    assert [warning["code"] for warning in result["warnings"]] == ["join_conflicts"]


def test_inferred_columns_are_logged(zsvqa, save):
    path = save("p.json", [{"id": row["question_id"], "response": row["answer"]} for row in ROWS])
    outcome = zsvqa("score", "--gt_ann", save("gt.json", ROWS), "--pred_ann", path)
    assert f"Columns of {path}: question_id=id, prediction=response." in outcome.err


def test_disagreeing_prediction_columns_are_ambiguous(save):
    records = [{"id": row["question_id"], "prediction": "a", "response": row["answer"]} for row in ROWS]
    with pytest.raises(ZsvqaError, match=r"'prediction'.*'response'.*answer_column="):
        score(save("p.json", records), gt_ann=save("gt.json", ROWS))


def test_file_with_two_answer_columns_is_not_scored_against_itself(save):
    rows = [row | {"gt_answer": row["answer"] if row["question_id"] else "other"} for row in ROWS]
    path = save("both.json", rows)
    with pytest.raises(ZsvqaError, match="gt_answer"):
        score(path, gt_ann=path)
    assert score(path, gt_ann=path, columns={"answer": "gt_answer"})["accuracy"] == pytest.approx(100 * 29 / 30)


def test_submission_without_question_ids_is_joined_by_image(save):
    rows = [{"image": row["image"], "question": "What?", "answers": [{"answer": row["answer"]}] * 10} for row in ROWS]
    submission, references = select(ROWS[::-1], "image", "answer"), save("val.json", rows)
    result = score(save("p.json", submission), gt_ann=references)
    assert (result["accuracy"], "intervals" in result) == (100, True)
    with pytest.raises(ZsvqaError, match=r"1 unknown question id: other\.jpg"):
        score(save("p.json", [*submission, {"image": "other.jpg", "answer": "a"}]), gt_ann=references)
    with pytest.raises(ZsvqaError, match="'image' does not identify one question"):
        score(save("p.json", submission), gt_ann=save("val.json", [*rows, rows[0] | {"question": "Where?"}]))


def test_sample_log_is_joined_by_doc_id(save):
    log = [{"doc_id": index, "target": "B", "filtered_resps": [letter]} for index, letter in enumerate("BBAB")]
    assert score(path := save("samples.json", log), gt_ann=path)["accuracy"] == 75


def test_predictions_beside_summary_are_read(save):
    document = {"acc": 50.0, "count": 2, "outputs": {"0": "thing0", "1": "other"}}
    assert score(save("result.json", document), gt_ann=save("gt.json", ROWS[:2]))["accuracy"] == 50


def test_list_of_question_types_can_be_ignored(save):
    references = save("gt.json", [row | {"question_type": ["form", "handwritten"]} for row in ROWS])
    predictions = save("p.json", select(ROWS, "question_id", "answer"))
    with pytest.raises(ZsvqaError, match="columns="):
        score(predictions, gt_ann=references)
    assert score(predictions, gt_ann=references, columns={"question_type": ""})["accuracy"] == 100


@pytest.mark.parametrize("first_answer", [-1, None, "unparsed"])
def test_option_indices_are_rejected(save, first_answer):
    references = [row | {"answer": "ABCD"[row["question_id"] % 4]} for row in ROWS]
    records = [{"question_id": index, "answer": index % 4 if index else first_answer} for index in range(30)]
    with pytest.raises(ZsvqaError, match="class ids or option indices"):
        score(save("p.json", records), gt_ann=save("gt.json", references))


def test_image_ids_as_question_ids_are_diagnosed(save):
    records = [{"question_id": row["image_id"], "text": row["answer"]} for row in ROWS]
    with pytest.raises(ZsvqaError, match="Every unknown id is an image id"):
        score(save("p.json", records), gt_ann=save("gt.json", ROWS))


@pytest.mark.parametrize("option", ["pred_ann", "gt_ann", "answerkey"])
def test_missing_file_raises_zsvqa_error(save, tmp_path, option):
    paths = {"pred_ann": save("p.json", ROWS), "gt_ann": save("gt.json", ROWS)}
    with pytest.raises(ZsvqaError, match=r"missing\.json"):
        score(**paths | {option: tmp_path / "missing.json"})
