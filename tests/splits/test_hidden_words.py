"""Words that training contains in another form: inside a compound, or as digits."""

import random

import pytest
from support import corpora

import zsvqa_hf
from zsvqa_hf.splits import words

pytestmark = pytest.mark.slow

NOUNS = [first + second for first in corpora.NOUNS[:3] for second in corpora.NOUNS[10:]]


def write_rows(path, answers):
    rows = [
        {"image_id": index, "question": "What is on the table?", "answer": answer}
        for index, answer in enumerate(answers)
    ]
    return corpora.write_csv(path, rows)


@pytest.fixture(params=["toy_{}", "toy|{}", "{}.toy_2"])
def compounds(request, tmp_path):
    answers = [*NOUNS * 8, *map(request.param.format, NOUNS[:6] * 30), *["cup", "bowl"] * 600]
    random.Random(0).shuffle(answers)
    return write_rows(tmp_path / "rows.csv", answers)


def test_no_training_answer_contains_a_held_out_word(compounds, tmp_path):
    data = zsvqa_hf.Prepared.open(zsvqa_hf.prepare(compounds, tmp_path / "data"))
    held_out = data.held_out_words("zero_shot")
    training = data.read("zero_shot", "train")["answer"].unique().to_pylist()
    assert set(held_out) & set(NOUNS[:6])
    assert not [answer for answer in training for word in held_out if word in answer]
    assert zsvqa_hf.audit(data)["holds"]


def test_audit_finds_a_word_that_the_splitter_missed(compounds, tmp_path, monkeypatch):
    monkeypatch.setattr(words, "_find_compound_parts", lambda *_: [])
    invariants = zsvqa_hf.audit(zsvqa_hf.prepare(compounds, tmp_path / "data"))["configs"]["zero_shot"]["invariants"]
    assert "No training row has a held-out word of its type" in [
        item["statement"] for item in invariants if not item["holds"]
    ]


def test_digits_are_no_unseen_answer_if_their_word_is_trained_on(tmp_path):
    answers = [*NOUNS * 8, *["5"] * 8, *["five", "cup"] * 600]
    random.Random(0).shuffle(answers)
    data = zsvqa_hf.Prepared.open(zsvqa_hf.prepare(write_rows(tmp_path / "rows.csv", answers), tmp_path / "data"))
    rows = data.read("zero_shot", "validation+test", ["answer"])["answer"].to_pylist()
    locations = set(zip(rows, data.word_places("zero_shot", "validation+test"), strict=True))
    assert {answer for answer, location in locations if location != "answer"} == {"5"}
