from collections import Counter

import pytest
import spacy
from hypothesis import given
from hypothesis import strategies as st
from support import get_shared_path

from zsvqa_hf import profile

TOKENIZER = spacy.blank("en").tokenizer
pieces = st.sampled_from(["The", "the", "dog's", "can't", "U.S.", "(a)", ":)", "?", "É", " ", " ", " ", "\t", "\xa0"])
texts = st.lists(pieces, min_size=1, max_size=8).map("".join).map(str.strip).filter(bool)


@given(st.lists(texts, min_size=1, max_size=8), st.integers(1, 12))
def test_word_statistics_equal_spacy_loop(corpus, chunk_size):
    docs = [[token.lower_ for token in TOKENIZER(text)] for text in corpus]
    tokens = [token for doc in docs for token in doc]
    ratios = [
        100 * len(set(tokens[end - chunk_size : end])) / chunk_size
        for end in range(chunk_size, len(tokens) + 1, chunk_size)
    ]
    (result,) = profile(corpus, measures="words", chunk_size=chunk_size)
    assert (result["texts"], result["tokens"], result["types"]) == (len(docs), len(tokens), len(set(tokens)))
    assert result["mean_length"] == pytest.approx(len(tokens) / len(docs))
    assert result["lengths"] == Counter(str(len(doc)) for doc in docs)
    assert result["sttr"] == (pytest.approx(sum(ratios) / len(ratios)) if ratios else None)


def test_sttr_is_skipped_below_one_chunk():
    (result,) = profile(["What is it?"], measures="words")
    assert result["sttr"] is None
    assert "shorter than one chunk of 100,000" in result["left_out"]["sttr"]


@pytest.mark.slow
def test_sttr_of_public_corpora_matches_recorded_values():
    names = ("squad2", "natural_questions", "coco_captions", "conceptual_captions")
    results = profile([get_shared_path(f"data/text/{name}.txt.gz") for name in names], measures="words")
    assert [result["texts"] for result in results] == [11_993, 17_133, 25_014, 15_833]
    assert [result["sttr"] for result in results] == pytest.approx([8.366, 10.623, 4.204, 8.875], abs=0.001)


@pytest.mark.parametrize(
    ("other", "aspects"),
    [
        (["Who sang it?", 'Who said "no?"'], []),
        (["who sang it?", "is it red?"], ["case"]),
        (["WHO SANG IT?", "IS IT RED?"], ["case"]),
        (["Who sang it", "Is it red?"], ["final punctuation"]),
        (["who sang it", "is it red"], ["case", "final punctuation"]),
    ],
)
def test_case_and_punctuation_differences_are_noted(other, aspects):
    first, second = profile({"first": ["What is it?", "A dog."], "second": other}, measures="words")
    assert [note.partition(":")[0] for note in first["notes"]] == [
        f"The corpora differ in {aspect}" for aspect in aspects
    ]
    assert first["notes"] == second["notes"]
