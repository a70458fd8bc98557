from support.corpora import make_rows, write_csv, write_tdiuc
from support.invariants import get_held_out_words, read_type_words

import zsvqa_hf
from zsvqa_hf.dataset.prepared import Prepared


def test_function_words_are_not_held_out(tmp_path):
    rows = make_rows()
    questions = ["What color is the cat beneath the table?", "What color must the dog be?", "What color is its okapi?"]
    for row, question in zip([row for row in rows if row["question_type"] == "color"], questions, strict=False):
        row["question"] = question
    color = read_type_words(zsvqa_hf.prepare(write_tdiuc(tmp_path / "source", rows), tmp_path / "out"))["color"]
    assert {"beneath", "must", "its"} <= set(color["function_words"])
    assert "okapi" in get_held_out_words(color)


def test_function_word_that_occurs_only_as_answer_is_not_held_out(tmp_path):
    rows, answers = make_rows(), ["above", "behind", "hers", "either"]
    for row, answer in zip(rows, answers, strict=False):
        row["answer"] = answer
    types = read_type_words(zsvqa_hf.prepare(write_tdiuc(tmp_path / "source", rows), tmp_path / "out"))
    assert set(answers) <= {word for record in types.values() for word in record["function_words"]}


def test_held_out_words_record_part_of_speech(tmp_path):
    rows = make_rows()
    questions = ["Is the giraffe sleeping now?", "Where is the enormous ostrich?", "Are there seventeen dogs?"]
    for row, question in zip(rows, questions, strict=False):
        row["question"] = question
    directory = zsvqa_hf.prepare(write_csv(tmp_path / "t.csv", rows), tmp_path / "out")
    words = Prepared.open(directory).held_out_words("zero_shot")
    parts = [words[word].part_of_speech for word in ("sleeping", "enormous", "ostrich", "seventeen")]
    assert parts == ["verb", "adjective", "noun", "number"]
