import pytest

from zsvqa_hf.dataset.prepared import Prepared

pytestmark = pytest.mark.slow


def test_word_locations_and_records_match_rows(prepared):
    dataset = Prepared.open(prepared)
    for config in dataset.configs[1:]:
        rows = dataset.read(config, "validation+test").to_pylist()
        assert dataset.word_places(config, "validation+test").tolist() == [
            "answer"
            if set(row["held_out_words"]) & set(row["answer_words"])
            else "question"
            if row["held_out_words"]
            else "control"
            for row in rows
        ]
        trained = {
            word
            for row in dataset.read(config, "train").to_pylist()
            for word in row["question_words"] + row["answer_words"]
        }
        words = dataset.held_out_words(config)
        assert {word for row in rows for word in row["held_out_words"]} <= set(words)
        assert all(record.in_training == (word in trained) for word, record in words.items())
    assert set(dataset.word_places("standard", "validation")) == {"control"}
