"""Equations 1 to 9, through `zsvqa_hf.score`."""

from collections import defaultdict
from statistics import fmean, geometric_mean, harmonic_mean

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st

import zsvqa_hf
from zsvqa_hf import ZsvqaError

ROWS = st.lists(st.tuples(st.sampled_from("abcd"), st.sampled_from("abc"), st.sampled_from("xyz")), min_size=1)


def compute_reference_metrics(rows):
    by_answer = defaultdict(lambda: defaultdict(list))
    for prediction, reference, question_type in rows:
        by_answer[question_type][reference].append(prediction == reference)
    metrics = {"accuracy": 100 * fmean(prediction == reference for prediction, reference, _ in rows)}
    unnormalized = [
        100 * fmean(is_correct for scores in answers.values() for is_correct in scores)
        for answers in by_answer.values()
    ]
    normalized = [100 * fmean(map(fmean, answers.values())) for answers in by_answer.values()]
    for prefix, values in (("", unnormalized), ("normalized_", normalized)):
        for name, mean in (("arithmetic", fmean), ("geometric", geometric_mean), ("harmonic", harmonic_mean)):
            metrics[f"{prefix}{name}_mpt"] = mean([value if mean is fmean else value + 1e-10 for value in values])
    return metrics


@given(ROWS)
def test_metrics_match_reference_implementation(rows):
    result, expected = zsvqa_hf.score(*zip(*rows, strict=True)), compute_reference_metrics(rows)
    assert {key: result[key] for key in expected} == pytest.approx(expected)
    assert sum(metrics["count"] for metrics in result["per_type"].values()) == result["count"] == len(rows)


@given(ROWS, st.randoms())
def test_result_is_independent_of_row_order(rows, random):
    rows = [(*row, number // 2) for number, row in enumerate(rows)]
    before = zsvqa_hf.score(*zip(*rows, strict=True))
    random.shuffle(rows)
    after = zsvqa_hf.score(*zip(*rows, strict=True))
    assert after["signature"] == before["signature"]
    for key in compute_reference_metrics([row[:3] for row in rows]):
        assert [after[key], *after["intervals"][key]] == pytest.approx(
            [before[key], *before["intervals"][key]], abs=0.1
        )


def test_zero_accuracy_type_makes_harmonic_mean_zero():
    result = zsvqa_hf.score(["a", "x"], ["a", "b"], ["one", "other"])
    assert (result["arithmetic_mpt"], result["harmonic_mpt"]) == pytest.approx((50, 2e-10))
    assert result["arithmetic_mpt"] == 50
    assert result["geometric_mpt"] == pytest.approx(1e-4)


@pytest.mark.parametrize(
    ("scores", "notes"),
    [
        ({"color": "10" * 10, "colro": "1"}, ["colro (1 question). Over the other types it is 50.00"]),
        ({"color": "10" * 10, "count": "0" * 20}, ["Accuracy is zero in count,"]),
        ({"color": "10" * 10, "count": "10"}, []),  # small, but it changes no mean
        ({"color": "110", "count": "100"}, []),
        ({"color": "0" * 20, "count": "0"}, []),
    ],
)
def test_score_warns_about_types_that_dominate_a_mean(scores, notes):
    predictions, types = list("".join(scores.values())), [name for name in scores for _ in scores[name]]
    actual = zsvqa_hf.score(predictions, ["1"] * len(types), types)["notes"]
    assert len(actual) == len(notes)
    assert all(map(str.__contains__, actual, notes))


def test_answer_key_merges_unlisted_references():
    columns = ["red"] * 4, ["red", "mauve", "teal", "puce"], ["color"] * 4
    assert zsvqa_hf.score(*columns)["normalized_arithmetic_mpt"] == pytest.approx(25)
    result_with_key = zsvqa_hf.score(*columns, answer_key={"red": 0})
    assert result_with_key["normalized_arithmetic_mpt"] == pytest.approx(50)
    assert "3 of 4 questions" in result_with_key["notes"][0]


@pytest.mark.parametrize(
    ("prediction", "reference", "matching", "is_correct"),
    [
        ("Red.", "red", "default", True),
        ("Red.", "red", "exact", False),
        ("crimson", "red", "exact", True),  # the key gives both one class
        ("mauve", "mauve", "default", False),
        ("red", "Red", "default", False),  # TDIUC's scorer accepts this file, and scores it as wrong
        ("It is red.", "Red", "lenient", True),
        ("us", "US", "default", False),  # distinct entries remain distinct
    ],
)
def test_matching_with_answer_key(prediction, reference, matching, is_correct):
    key = {"red": 0, "crimson": 0, "us": 1, "US": 2}
    assert (
        zsvqa_hf.score([prediction], [reference], ["t"], matching=matching, answer_key=key)["accuracy"]
        == 100 * is_correct
    )


@pytest.mark.parametrize("values", [[[5, 7, -1], [5, 7, 7], [0, 1, 1]], [list("abc"), list("abb"), list("xyy")]])
@pytest.mark.parametrize(
    "container",
    [
        tuple,
        iter,
        np.array,
        pd.Series,
        pa.array,
        lambda items: Dataset.from_dict({"x": items[::-1]}).select([2, 1, 0])["x"],
        lambda items: list(np.array(items)),
        lambda items: pa.chunked_array([items[:1], items[1:]]),
        lambda items: pa.array([items[0], *items]).dictionary_encode()[1:],
    ],
)
def test_result_is_independent_of_container(values, container):
    images = [10, 10, 11]
    assert zsvqa_hf.score(*map(container, [*values, images])) == zsvqa_hf.score(*values, images)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([], [], []), "nothing to score"),
        ((["a"], ["a", "b"], ["t", "t"]), "predictions has 1 items and references has 2"),
        ((["a"], ["a"], ["t", "t"]), "question_types has 2 items"),
        ((["a"], ["a"], ["t"], [1, 2]), "image_ids has 2 items"),
        ((["a"], ["a"], ["t"], [None]), "An id is None"),
        ((["a", None], ["a", "b"], ["t", "t"]), r"predictions\[1\] is None"),
        ((pa.array(["a", None]), ["a", "b"], ["t", "t"]), r"predictions\[1\] is None"),
        ((["a", 2], ["a", "b"], ["t", "t"]), r"predictions\[1\] is 2"),
        (([0.3], [1], ["t"]), r"predictions\[0\] is 0.3"),
        (([1], ["one"], ["t"]), "text and the other class ids"),
        ((np.zeros((2, 5), int), [1, 2], [0, 0]), "not lists"),
        (("ab", ["a", "b"], ["t", "t"]), "not a str"),
        ((["a"], ["a"], None), "question_types is missing"),
        ((["a"] * 2001, ["a"] * 2001, range(2001), range(2001)), "2,001 question types"),
    ],
)
def test_score_rejects_invalid_columns(arguments, message):
    with pytest.raises(ZsvqaError, match=message):
        zsvqa_hf.score(*arguments)
