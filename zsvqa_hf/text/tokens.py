"""Batch tokenization with spaCy.

spaCy splits a text at spaces and tokenizes each piece independently, so each distinct piece is tokenized only once.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

# Whitespace other than single inner spaces produces tokens, so a text that contains it is passed to spaCy unsplit.
_IRREGULAR_WHITESPACE = (
    r"^ |  |[\t-\r\x1c-\x1f\x{85}\x{a0}\x{1680}\x{2000}-\x{200a}\x{2028}\x{2029}\x{202f}\x{205f}\x{3000}]"
)


@dataclass(frozen=True)
class Tokens:
    """Text `n` is `vocabulary[i] for i in ids[offsets[n] : offsets[n + 1]]`."""

    vocabulary: list[str]
    ids: np.ndarray
    offsets: np.ndarray

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)


def tokenize(
    texts: Sequence[str] | pa.Array | pa.ChunkedArray,
    tokenizer: Callable[[str], Iterable[Any]],
    normalize: Callable[[Any], str | None] = lambda token: token.text,
) -> Tokens:
    """Tokenize `texts`, with the same result as calling `tokenizer` on each.

    Args:
        texts: The strings to tokenize.
        tokenizer: A spaCy tokenizer.
        normalize: Returns a spaCy token's vocabulary entry, or None to omit the token.

    Returns:
        The token ids of all texts, and their vocabulary in order of first occurrence.
    """
    array = texts.combine_chunks() if isinstance(texts, pa.ChunkedArray) else pa.array(texts, pa.string())
    pieces = _split_at_spaces(array)
    encoded_pieces = pieces.flatten().dictionary_encode()
    vocabulary: dict[str, int] = {}
    piece_tokens = [
        [vocabulary.setdefault(word, len(vocabulary)) for word in map(normalize, tokenizer(piece)) if word is not None]
        for piece in encoded_pieces.dictionary.to_pylist()
    ]
    tokens = pa.array(piece_tokens, pa.large_list(pa.int32())).take(encoded_pieces.indices)
    offsets = tokens.offsets.to_numpy()[pieces.offsets.to_numpy()]
    return Tokens(list(vocabulary), tokens.flatten().to_numpy(), offsets)


def _split_at_spaces(texts: pa.Array) -> pa.ListArray:
    pieces = pc.split_pattern(texts, " ")
    is_irregular = pc.match_substring_regex(texts, _IRREGULAR_WHITESPACE)
    if not is_irregular.true_count:
        return pieces
    return pc.if_else(is_irregular, pa.ListArray.from_arrays(np.arange(len(texts) + 1, dtype=np.int32), texts), pieces)


def normalize_token(token: Any) -> str | None:
    """Return a spaCy token in lower case, or None for punctuation and whitespace."""
    return None if token.is_punct or token.is_space else token.lower_


@cache
def load_blank_tokenizer(language: str = "en") -> Any:
    """Load spaCy's tokenizer for `language`, which needs no model."""
    import spacy

    return spacy.blank(language).tokenizer
