"""Several references: VQA's soft accuracy, for each kind of input."""

import json
from collections import Counter, defaultdict
from statistics import fmean

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st
from support import corpora

import zsvqa_hf
from zsvqa_hf.text.matching import normalize_vqa

ANSWER = st.sampled_from(["a cat", "Cat", "dog", "two", "2"])
ROWS = st.lists(st.tuples(ANSWER, st.lists(ANSWER, min_size=2, max_size=10), st.sampled_from("xy")), min_size=1)


def compute_reference_score(prediction, references):
    if len(references) < 4:
        return prediction in references
    return fmean(min(1, (references.count(prediction) - (omitted == prediction)) / 3) for omitted in references)


@given(ROWS)
def test_soft_metrics_match_reference_implementation(rows):
    scores = defaultdict(lambda: defaultdict(list))
    for prediction, references, question_type in rows:
        references = sorted(map(normalize_vqa, references))
        scores[question_type][Counter(references).most_common(1)[0][0]].append(
            100 * compute_reference_score(normalize_vqa(prediction), references)
        )
    result = zsvqa_hf.score(*zip(*rows, strict=True), reference_type="votes")
    assert "|references:votes|accuracy:soft|matching:vqa|" in result["signature"]
    for question_type, classes in scores.items():
        accuracy = fmean(score for class_scores in classes.values() for score in class_scores)
        assert result["per_type"][question_type]["accuracy"] == pytest.approx(accuracy)
        assert result["per_type"][question_type]["normalized_accuracy"] == pytest.approx(
            fmean(map(fmean, classes.values()))
        )


@pytest.mark.parametrize(("matches", "accuracy"), [(0, 0), (1, 30), (2, 60), (3, 90), (4, 100), (10, 100)])
def test_soft_accuracy_with_ten_references(matches, accuracy):
    references = [["yes"] * matches + ["no"] * (10 - matches)]
    assert zsvqa_hf.score(["Yes"], references, ["t"])["accuracy"] == pytest.approx(accuracy)


@pytest.mark.parametrize(
    ("answer", "normalized"),
    [
        ("The Two  dogs.", "2 dogs"),
        ("none", "0"),
        ("eleven", "eleven"),
        ("t-shirt", "t shirt"),
        ("t-shirt - red", "tshirt red"),
        ("1,000-2,000", "10002000"),
        ("red,white", "red white"),
        ("3.5 p.m.", "3.5 pm"),
        ("10:30", "10:30"),
        ("dont", "don't"),
        ("couldnt've", "couldn't've"),
        ("im", "im"),
        ("men’s\troom", "men's room"),
    ],
)
def test_vqa_normalization_matches_official_script(answer, normalized):
    assert normalize_vqa(answer) == normalized


def test_empty_prediction_does_not_match_article_only_reference():
    assert zsvqa_hf.score(["", "A"], [["a"] * 10] * 2, ["t"] * 2)["accuracy"] == 50


@pytest.mark.parametrize("lists", [[["a", "b"], ["c", "c"], ["d", "e"]], [[1, 2], [3, 3], [4, 5]]])
@pytest.mark.parametrize(
    "container",
    [
        np.array,
        pd.Series,
        pa.array,
        lambda rows: pa.chunked_array([rows[:1], rows[1:]]),
        lambda rows: pa.array([rows[0], *rows])[1:],
        lambda rows: Dataset.from_dict({"x": rows})["x"],
        lambda rows: pd.Series(list(map(np.array, rows))),
    ],
)
def test_result_is_independent_of_list_container(lists, container):
    predictions = [lists[0][1], lists[1][0], lists[0][0]]
    result = zsvqa_hf.score(predictions, container(lists), ["t"] * 3)
    assert result == zsvqa_hf.score(predictions, lists, ["t"] * 3)
    assert result["accuracy"] == pytest.approx(200 / 3)


@pytest.mark.parametrize(
    ("predictions", "references", "accuracy"),
    [
        (["Oak Hill"] * 2, [["Oak Hill", "Mill", "the mill"], ["Oak Hill", "Mill", "the mill", "Mill Ltd"]], 100),
        (["4", "-0.5", "O-", "7.0", "Chile"], ["-4", "0.5", "O+", "7", ["Peru", "Lima"]], 20),
        (["4", "-0.5", "O-", "7.0", "Chile"], ["-4", "0.5", "O+", "7", ["Peru", "Peru"]], 20),
    ],
)
def test_alternatives_use_default_matching_and_any_match(tmp_path, predictions, references, accuracy):
    paths = {}
    for option, answers in (("pred_ann", predictions), ("gt_ann", references)):
        paths[option] = tmp_path / f"{option}.json"
        paths[option].write_text(json.dumps([{"question_id": i, "answer": item} for i, item in enumerate(answers)]))
    columns = predictions, references, ["t"] * len(references)
    for result in (zsvqa_hf.score(*columns), zsvqa_hf.score(**paths)):
        assert result["accuracy"] == pytest.approx(accuracy)
        assert "|references:alternatives|matching:default|" in result["signature"]
    for result in (zsvqa_hf.score(*columns, reference_type="votes"), zsvqa_hf.score(**paths, reference_type="votes")):
        assert result["accuracy"] != pytest.approx(accuracy)
        assert "|references:votes|accuracy:soft|matching:vqa|" in result["signature"]


def test_single_item_lists_equal_single_references():
    assert zsvqa_hf.score(["none"], [["zero"]], ["t"]) == zsvqa_hf.score(["none"], ["zero"], ["t"])


@pytest.mark.parametrize(
    ("references", "options", "message"),
    [
        ([["a", "b"], []], {}, r"references\[1\] is empty"),
        (pa.array([["a", "b"], None]), {}, r"references\[1\] is empty"),
        ([["a", "b"], ["c", None]], {}, r"references\[1\] is None"),
        ([["a", "b"], ["c"]], {"answer_key": {"a": 0}}, "one reference per question"),
    ],
)
def test_score_rejects_invalid_references(references, options, message):
    with pytest.raises(zsvqa_hf.ZsvqaError, match=message):
        zsvqa_hf.score(["a", "a"], references, ["t", "t"], **options)


def test_intervals_and_paired_test_support_soft_scores():
    rng, covered = np.random.default_rng(0), []
    for trial in range(100):
        references = np.arange(10) < rng.integers(5, size=(60, 1))
        columns = references.astype(int), np.arange(60) % 3, np.arange(60) + 60 * trial
        low, high = zsvqa_hf.score([1] * 60, *columns)["intervals"]["arithmetic_mpt"]
        covered.append(low <= (0 + 30 + 60 + 90 + 100) / 5 <= high)
    assert np.mean(covered) >= 0.92
    comparison = zsvqa_hf.compare([1] * 60, [0] * 60, *columns)
    assert comparison["second"]["accuracy"] == 100
    assert comparison["p_values"]["accuracy"] < 0.001


@pytest.mark.slow
def test_result_is_independent_of_input_route(tmp_path):
    rng = np.random.default_rng(0)
    rows = [
        {key: row[key] for key in ("question_id", "image_id", "question", "question_type")}
        | {"answers": rng.choice(corpora.ANSWERS[row["question_type"]], 6).tolist()}
        for row in corpora.make_rows(900)
    ]

    def save(name, records):
        (tmp_path / name).write_text(json.dumps(records))
        return tmp_path / name

    prepared = zsvqa_hf.Prepared.open(zsvqa_hf.prepare(save("all.json", rows), tmp_path / "prepared"))
    tested = set(prepared.read("paired_seen", "test")["question_id"].to_pylist())
    rows = [row for row in rows if row["question_id"] in tested][::-1]
    seen = save("seen.json", [{"question_id": row["question_id"], "answer": row["answers"][0]} for row in rows])
    columns = ([row[key] for row in rows] for key in ("answers", "question_type", "image_id"))
    in_memory = zsvqa_hf.score([row["answers"][0] for row in rows], *columns)
    assert 50 < in_memory["accuracy"] < 100

    for sample, others in (({}, [in_memory]), ({"per_type": 20, "seed": 1}, [])):
        from_prepared = zsvqa_hf.score(seen, data=prepared, **sample)
        for other in [zsvqa_hf.score(seen, gt_ann=save("truth.json", rows), **sample), *others]:
            assert other["signature"] == from_prepared["signature"]
            assert other["normalized_harmonic_mpt"] == pytest.approx(from_prepared["normalized_harmonic_mpt"])

    unseen = save("unseen.json", [{"question_id": row["question_id"], "answer": "?"} for row in rows])
    effect = zsvqa_hf.effect(prepared, seen, unseen)
    lost = sum(
        effect[location]["count"] * (effect[location]["cost"] or 0) for location in ("question", "answer", "control")
    )
    assert lost / len(rows) == pytest.approx(in_memory["accuracy"])
