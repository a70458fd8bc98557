import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.invariants import load_english

from zsvqa_hf.text.tokens import tokenize

PIECES = [
    "don't",
    "U.S.",
    "t-shirt",
    "Man's",
    "3.5km",
    "cannot",
    "é",
    "a",
    "?",
    "(",
    ")",
    '"',
    "...",
    " ",
    " ",
    "\n",
    "\xa0",
]


@pytest.mark.slow
@settings(max_examples=200)
@given(st.lists(st.lists(st.sampled_from(PIECES), max_size=8).map("".join) | st.text(max_size=8), max_size=6))
def test_tokenize_matches_spacy(texts):
    tokens = tokenize(texts, load_english().tokenizer)
    actual = [
        [tokens.vocabulary[index] for index in tokens.ids[start:end]]
        for start, end in zip(tokens.offsets, tokens.offsets[1:], strict=False)
    ]
    assert actual == [[token.text for token in load_english().tokenizer(text)] for text in texts]
