"""A corpus as integers: which word occurs in which row, of which type, on which image."""

import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from zsvqa_hf.io.arrow import build_list_array, from_numpy, to_numpy
from zsvqa_hf.splits.locations import get_parent_rows
from zsvqa_hf.text.tokens import normalize_token, tokenize

_COMPOUND_PART = re.compile(r"[^\W\d_]{3,}")  # shorter runs of letters are mostly initials and clitics


def rank_values(column: pa.ChunkedArray) -> tuple[pa.Array, np.ndarray]:
    """Return the sorted distinct values, and each element's index among them."""
    values = column.unique().sort()
    return values, pc.index_in(column, values).to_numpy()


def sort_unique(numbers: np.ndarray) -> np.ndarray:
    """Sort `numbers` in place and return the distinct ones. `np.unique` hashes first, and is several times slower."""
    numbers.sort()
    return numbers[np.append(True, numbers[1:] != numbers[:-1])[: len(numbers)]]


@dataclass(frozen=True)
class TypedWords:
    """The sorted (type, word) pairs that occur. With many types, a dense table would be larger than the corpus."""

    type: np.ndarray
    word: np.ndarray
    count: np.ndarray
    occurrence_index: np.ndarray  # the index of each occurrence's pair


@dataclass(frozen=True)
class WordIndex:
    """The word occurrences, question type and image of every row."""

    vocabulary: list[str]  # sorted
    type_names: list[str]  # sorted
    row_type: np.ndarray
    row_image: np.ndarray
    question_words: pa.ListArray  # each row's vocabulary indices
    answer_words: pa.ListArray
    # One element for each occurrence of a word: first those in questions, then those in answers.
    row: np.ndarray
    word: np.ndarray
    # The same for the words of a row's other references, and those inside its compounds, such as toy_camel.
    # They are not counted, but exclude the row from training.
    other_row: np.ndarray
    other_word: np.ndarray

    @classmethod
    def from_table(cls, rows: pa.Table, tokenizer: Any) -> Self:
        """Index `rows`. Stored `question_words` and `answer_words` are reused; other text is tokenized."""
        other_rows, other_texts = _extract_other_references(rows)
        is_stored = "question_words" in rows.column_names
        texts = (
            other_texts.chunks if is_stored else rows["question"].chunks + rows["answer"].chunks + other_texts.chunks
        )
        encoded = pa.chunked_array(texts, pa.string()).combine_chunks().dictionary_encode()
        with ThreadPoolExecutor(1) as pool:  # Arrow works while spaCy holds the GIL
            types, images = (pool.submit(rank_values, rows[name]) for name in ("question_type", "image_id"))
            tokens = tokenize(encoded.dictionary, tokenizer, normalize_token)
        stored = rows["question_words"].chunks + rows["answer_words"].chunks if is_stored else []
        vocabulary, indices = rank_values(
            pa.chunked_array([tokens.vocabulary, *map(pc.list_flatten, stored)], pa.string())
        )
        lists = pa.ListArray.from_arrays(tokens.offsets.astype(np.int32), indices[tokens.ids]).take(encoded.indices)
        if is_stored:
            lengths = pc.list_value_length(pa.chunked_array(stored))
            lists = pa.concat_arrays(
                [build_list_array(lengths.to_numpy(), from_numpy(indices[len(tokens.vocabulary) :])), lists]
            )
        lists, other_lists = lists[: 2 * len(rows)], lists[2 * len(rows) :]
        type_names, row_type = types.result()
        words = vocabulary.to_pylist()
        row, word = (
            np.repeat(np.tile(np.arange(len(rows), dtype=np.int32), 2), lists.value_lengths()),
            lists.flatten().to_numpy(),
        )
        other = np.repeat(other_rows, other_lists.value_lengths()), other_lists.flatten().to_numpy()
        other_row, other_word = np.concatenate([other, *_find_compound_parts(words, [(row, word), other])], axis=1)
        return cls(
            vocabulary=words,
            type_names=type_names.to_pylist(),
            row_type=row_type,
            row_image=images.result()[1],
            question_words=lists[: len(rows)],
            answer_words=lists[len(rows) :],
            row=row,
            word=word,
            other_row=other_row,
            other_word=other_word,
        )

    @cached_property
    def image_count(self) -> int:
        return int(self.row_image.max()) + 1

    @cached_property
    def word_counts(self) -> np.ndarray:
        """Each word's count over all types."""
        return np.bincount(self.typed.word, self.typed.count, len(self.vocabulary)).astype(np.int64)

    @cached_property
    def rows_by_type(self) -> list[np.ndarray]:
        order = np.argsort(self.row_type.astype(np.int16), kind="stable")
        return np.split(order, np.cumsum(self.type_row_counts)[:-1])

    @cached_property
    def typed(self) -> TypedWords:
        encoded = pa.array(self._encode_typed_words(self.row, self.word)).dictionary_encode()
        keys, indices = np.unique(encoded.dictionary.to_numpy(), return_inverse=True)
        occurrence_index = indices.astype(np.int32)[encoded.indices.to_numpy()]
        count = np.zeros(len(keys), np.int64)
        np.add.at(count, occurrence_index, 1)
        return TypedWords(*np.divmod(keys, len(self.vocabulary)), count, occurrence_index)

    def _encode_typed_words(self, row: np.ndarray, word: np.ndarray) -> np.ndarray:
        return self.row_type[row] * np.int32(len(self.vocabulary)) + word

    @cached_property
    def type_row_counts(self) -> np.ndarray:
        return np.bincount(self.row_type)

    def compute_row_minima(self, values: np.ndarray, initial: int) -> np.ndarray:
        """Return each row's minimum of `initial` and its words' `values`, which has one element per typed word."""
        minima = np.full(len(self.row_type), initial, np.int32)
        np.minimum.at(minima, self.row, values.astype(np.int32)[self.typed.occurrence_index])
        return minima

    def find_rows_by_other_references(self, typed_mask: np.ndarray) -> np.ndarray:
        """Return the indices of the rows with a masked typed word in one of their other references."""
        keys = self.typed.type[typed_mask] * len(self.vocabulary) + self.typed.word[typed_mask]
        return self.other_row[np.isin(self._encode_typed_words(self.other_row, self.other_word), keys)]

    def mask_words(self, indices: np.ndarray) -> np.ndarray:
        """Convert vocabulary indices to a mask."""
        return np.bincount(indices, minlength=len(self.vocabulary)) > 0

    def mask_rows_with(self, word_mask: np.ndarray) -> np.ndarray:
        """Mask the rows with a masked word in the question or in any reference."""
        row_mask = np.zeros(len(self.row_type), bool)
        row_mask[self.row[word_mask[self.word]]] = row_mask[self.other_row[word_mask[self.other_word]]] = True
        return row_mask

    def mask_answers_with(self, word_mask: np.ndarray) -> np.ndarray:
        """Mask the rows with a masked word in their most frequent reference."""
        rows = get_parent_rows(self.answer_words)[word_mask[self.answer_words.flatten().to_numpy()]]
        return np.bincount(rows, minlength=len(self.row_type)) > 0

    def group_by_row(self, occurrences: np.ndarray) -> pa.ListArray:
        """Return each row's sorted distinct words among `occurrences`."""
        word_count = len(self.vocabulary)
        row, word = np.divmod(
            sort_unique(self.row[occurrences].astype(np.int64) * word_count + self.word[occurrences]), word_count
        )
        return self.decode(build_list_array(np.bincount(row, minlength=len(self.row_type)), from_numpy(word)))

    def get_words(self, indices: np.ndarray) -> list[str]:
        return [self.vocabulary[word] for word in indices.tolist()]

    def decode(self, lists: pa.ListArray) -> pa.ListArray:
        """Convert lists of vocabulary indices to lists of words."""
        return build_list_array(
            to_numpy(lists.value_lengths()), pa.array(self.vocabulary, pa.string()).take(lists.flatten())
        )


def _find_compound_parts(
    vocabulary: list[str], occurrences: list[tuple[np.ndarray, np.ndarray]]
) -> Iterator[np.ndarray]:
    """Yield [row, word] for the vocabulary words, singular or plural, inside the tokens of `occurrences`."""
    indices = {word: index for index, word in enumerate(vocabulary)}

    def find_parts(token: str) -> list[int]:
        parts = [] if token.isalnum() else _COMPOUND_PART.findall(token)
        forms = (
            stem + suffix
            for part in parts
            for stem, suffix in (
                (part, ""),
                (part, "s"),
                (part, "es"),
                (part.removesuffix("s"), ""),
                (part.removesuffix("es"), ""),
            )
        )
        return sorted({indices[form] for form in forms if form in indices})

    parts = pa.array(map(find_parts, vocabulary), pa.list_(pa.int32()))
    has_parts = parts.value_lengths().to_numpy() > 0
    for row, word in occurrences:
        selected = np.flatnonzero(has_parts[word])
        lists = parts.take(word[selected])
        yield np.array([np.repeat(row[selected], lists.value_lengths()), lists.flatten().to_numpy()], np.int32)


def _extract_other_references(rows: pa.Table) -> tuple[np.ndarray, pa.ChunkedArray]:
    """Return the row index and the text of each reference that differs from its row's `answer`."""
    if "answers" not in rows.column_names:
        return np.zeros(0, np.int32), pa.chunked_array([], pa.string())
    row, texts = get_parent_rows(rows["answers"]), pc.list_flatten(rows["answers"])
    differs = pc.not_equal(texts, rows["answer"].take(row))
    return row[differs.to_numpy()], texts.filter(differs)
