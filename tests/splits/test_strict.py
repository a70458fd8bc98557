import pytest
from support.corpora import make_rows, write_tdiuc
from support.invariants import get_held_out_words, read_type_words

import zsvqa_hf


def test_plural_of_frequent_word_is_not_held_out(tmp_path):
    rows = make_rows(600)
    next(row for row in rows if row["question_type"] == "color")["question"] = "What color are the cats?"
    directory = zsvqa_hf.prepare(write_tdiuc(tmp_path / "source", rows), tmp_path / "out")
    assert "cats" in get_held_out_words(read_type_words(directory)["color"])
    assert "cats" not in get_held_out_words(read_type_words(directory, "zero_shot_strict")["color"])


@pytest.mark.parametrize(
    ("common", "rare"), [("llama(s)", "llama"), ("cafe\u0301", "café"), ("okapi", "okapi\u200b"), ("dice", "die")]
)
def test_spelling_variant_of_frequent_word_is_not_held_out(tmp_path, common, rare):
    rows = make_rows(600)
    for number, row in enumerate(rows[:100]):
        row["question"] = f"Where is the {common if number else rare} now?"
    directory = zsvqa_hf.prepare(write_tdiuc(tmp_path / "source", rows), tmp_path / "out")
    assert rare in get_held_out_words(read_type_words(directory)[rows[0]["question_type"]])
    assert rare not in get_held_out_words(read_type_words(directory, "zero_shot_strict")[rows[0]["question_type"]])
