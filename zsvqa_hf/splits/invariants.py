"""The configs' invariants, checked on the stored rows. This module shares no logic with the split families."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any, Self, TypedDict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from zsvqa_hf.errors import format_examples
from zsvqa_hf.io.arrow import build_list_array
from zsvqa_hf.splits.config import SplitConfig, TypeWords
from zsvqa_hf.splits.locations import get_parent_rows
from zsvqa_hf.splits.tagging import LISTED_WORDS
from zsvqa_hf.splits.words import sort_unique
from zsvqa_hf.text.tokens import load_blank_tokenizer, normalize_token, tokenize

_MIN_PART_LENGTH = 3  # of a word inside a compound
PARTITION_BITS = {"validation": 1, "test": 2}  # a row with words of both partitions has 3


def _list_number_inflections(word: str) -> list[str]:
    """Return the regular plurals and singular of `word`, independently of `find_word_families`."""
    if len(word) < 3:
        return []
    singulars = [word[:-1]] if len(word) > 3 and word.endswith("s") else []
    return [f"{word}s", f"{word}es", *singulars]


class Invariant(TypedDict):
    """The result of one check."""

    statement: str
    holds: bool
    violations: int
    examples: str


def make_invariant(statement: str, violations: Sequence | np.ndarray) -> Invariant:
    """Return the result for `statement`, which holds if `violations` is empty."""
    count = len(violations)
    return Invariant(statement=statement, holds=not count, violations=count, examples=format_examples(violations))


Occurrences = tuple[np.ndarray, np.ndarray]  # the row index and the word index of each


class Lexicon:
    """The question types, and the manifest's held-out words with their plurals and singulars.

    Args:
        configs: Each config's words by question type. Empty for a config that does not partition its words.
        words: Each config's held-out words. Where `configs` is empty, they count as test words of every type.
    """

    def __init__(self, configs: Mapping[str, Mapping[str, TypeWords]], words: Mapping[str, Iterable[str]]) -> None:
        self._configs = configs
        self.unpartitioned_words = {name: list(words[name]) for name in configs if not configs[name]}
        self.types = list(dict.fromkeys(name for types in configs.values() for name in types))
        records = [record for types in configs.values() for record in types.values()]
        held_out = {word for record in records for word in (*record.validation, *record.test)}
        held_out = held_out.union(*self.unpartitioned_words.values())
        self.words = sorted(held_out.union(*map(_list_number_inflections, held_out)))
        self._word_index = {word: index for index, word in enumerate(self.words)}
        self._word_array = pa.array(self.words, pa.string())

    def get_indices(self, words: Iterable[str]) -> list[int]:
        return [self._word_index[word] for word in words]

    def get_partition_table(self, config: str, *, in_every_type: bool) -> np.ndarray:
        """Return the `PARTITION_BITS` of `config`'s words, [type, word]. `in_every_type` merges the types' bits."""
        table = np.zeros((len(self.types), len(self.words)), np.int8)
        table[:, self.get_indices(self.unpartitioned_words.get(config, ()))] = PARTITION_BITS["test"]
        for name, record in self._configs[config].items():
            for split, bit in PARTITION_BITS.items():
                table[self.types.index(name), self.get_indices(getattr(record, split))] |= bit
        return np.broadcast_to(np.bitwise_or.reduce(table), table.shape) if in_every_type else table

    def find(self, word_lists: pa.ChunkedArray | pa.ListArray) -> Occurrences:
        """Find the lexicon's words in each row's list of words."""
        indices = np.asarray(pc.index_in(pc.list_flatten(word_lists), self._word_array).fill_null(-1))
        matches = np.flatnonzero(indices >= 0)
        return get_parent_rows(word_lists)[matches], indices[matches]

    def find_in_compounds(self, word_lists: pa.ChunkedArray | pa.ListArray) -> Occurrences:
        """Find the lexicon's words inside each row's tokens, which does not rely on the tokenizer's word boundaries."""
        tokens = pc.list_flatten(word_lists)
        distinct = tokens.unique()
        compounds = distinct.filter(pc.match_substring_regex(distinct, r"[^\pL\pN]"))
        compound, word = self.find(pc.split_pattern_regex(compounds, r"\PL+"))
        is_word = np.array([len(self.words[index]) >= _MIN_PART_LENGTH for index in word], bool)
        if not is_word.any():
            return compound[:0], word[:0]
        parts = build_list_array(np.bincount(compound[is_word], minlength=len(compounds)), pa.array(word[is_word]))
        matches = parts.take(pc.index_in(tokens, compounds))
        return get_parent_rows(word_lists)[np.asarray(pc.list_parent_indices(matches))], np.asarray(
            pc.list_flatten(matches)
        )

    def find_in_texts(self, text_lists: pa.ChunkedArray) -> Occurrences:
        """Find the lexicon's words in each row's list of texts."""
        texts = pc.list_flatten(text_lists).combine_chunks().dictionary_encode()
        tokens = tokenize(texts.dictionary, load_blank_tokenizer(), normalize_token)
        words = build_list_array(tokens.lengths, pa.array(tokens.vocabulary, pa.string()).take(tokens.ids))
        text, word = np.concatenate([self.find(words), self.find_in_compounds(words)], axis=1)
        by_text = build_list_array(np.bincount(text, minlength=len(words)), pa.array(word[np.argsort(text)]))
        matches = by_text.take(texts.indices)
        return get_parent_rows(text_lists)[get_parent_rows(matches)], matches.flatten().to_numpy()


@dataclass(frozen=True)
class StoredSplit:
    """A split's rows, indexed by the words of a `Lexicon`."""

    question_ids: pa.ChunkedArray
    image_ids: pa.ChunkedArray
    answers: pa.ChunkedArray  # strings, or lists of strings
    row_type: np.ndarray
    # One element for each occurrence of a word of the lexicon.
    row: np.ndarray
    word: np.ndarray
    in_answer: np.ndarray
    declared_words: Occurrences | None  # in the `held_out_words` column
    other_words: Occurrences  # in the `answers` column, and inside compounds

    @classmethod
    def from_table(cls, rows: pa.Table, lexicon: Lexicon) -> Self:
        question_row, question_word = lexicon.find(rows["question_words"])
        answer_row, answer_word = lexicon.find(rows["answer_words"])
        multiple_references = "answers" in rows.column_names
        others = [lexicon.find_in_compounds(rows[name]) for name in ("question_words", "answer_words")]
        if multiple_references:
            others.append(lexicon.find_in_texts(rows["answers"]))
        other_row, other_word = np.concatenate(others, axis=1)
        return cls(
            question_ids=rows["question_id"],
            image_ids=rows["image_id"],
            answers=rows["answers" if multiple_references else "answer"],
            row_type=pc.index_in(rows["question_type"], pa.array(lexicon.types, pa.string())).to_numpy(),
            row=np.concatenate([question_row, answer_row]),
            word=np.concatenate([question_word, answer_word]),
            in_answer=np.arange(len(question_row) + len(answer_row)) >= len(question_row),
            declared_words=lexicon.find(rows["held_out_words"]) if "held_out_words" in rows.column_names else None,
            other_words=(other_row, other_word),
        )

    def take(self, indices: np.ndarray, declared_words: Occurrences | None) -> Self:
        """Return the rows at `indices`. `declared_words` are a config's `held_out_words` for all rows."""
        new_indices = np.full(len(self), -1, np.int32)
        new_indices[indices] = np.arange(len(indices))

        def filter_occurrences(row: np.ndarray, *columns: np.ndarray) -> Any:
            selected = np.flatnonzero((row := new_indices[row]) >= 0)
            return row[selected], *(column[selected] for column in columns)

        row, word, in_answer = filter_occurrences(self.row, self.word, self.in_answer)
        return replace(
            self,
            question_ids=self.question_ids.take(indices),
            image_ids=self.image_ids.take(indices),
            answers=self.answers.take(indices),
            row_type=self.row_type[indices],
            row=row,
            word=word,
            in_answer=in_answer,
            declared_words=declared_words and filter_occurrences(*declared_words),
            other_words=filter_occurrences(*self.other_words),
        )

    def __len__(self) -> int:
        return len(self.row_type)

    def get_occurrence_partitions(self, partition_table: np.ndarray) -> np.ndarray:
        """Return the partition bits of each occurrence."""
        return partition_table[self.row_type[self.row], self.word]

    def compute_row_partitions(self, partition_table: np.ndarray) -> np.ndarray:
        """Return the union of the partition bits of each row's words."""
        bits = np.zeros(len(self), np.int8)
        np.bitwise_or.at(bits, self.row, self.get_occurrence_partitions(partition_table))
        return bits

    def mask_held_out_rows(self, partition_table: np.ndarray) -> np.ndarray:
        """Mask the rows with a held-out word in the question or in any reference."""
        row_mask = self.mask_rows(self.get_occurrence_partitions(partition_table) > 0)
        row, word = self.other_words
        row_mask[row[partition_table[self.row_type[row], word] > 0]] = True
        return row_mask

    def mask_rows(self, occurrences: np.ndarray) -> np.ndarray:
        """Mask the rows that contain any of `occurrences`."""
        return np.bincount(self.row[occurrences], minlength=len(self)) > 0

    def describe_rows(self, row_mask: np.ndarray) -> list[str]:
        """Name each masked row for a message."""
        ids = self.question_ids.take(np.flatnonzero(row_mask))
        return [f"question {question_id}" for question_id in ids.to_pylist()]

    def find_shared_images(self, other: Self) -> list[int | str]:
        return self.image_ids.filter(is_in(self.image_ids, other.image_ids)).unique().to_pylist()


@dataclass(frozen=True)
class StoredConfig:
    """A config's stored rows, with the checks from which a family composes its invariants."""

    config: SplitConfig
    splits: dict[str, StoredSplit]
    configs: Mapping[str, dict[str, StoredSplit]]  # the splits of every config
    source: list[StoredSplit]  # every row of the source
    partition_table: np.ndarray  # see `Lexicon.get_partition_table`
    types: Mapping[str, TypeWords]
    lexicon: Lexicon
    is_complete: bool  # the excluded rows are stored too

    @property
    def train(self) -> StoredSplit:
        return self.splits["train"]

    def check_unseen_within_type(self) -> Invariant:
        leaks = self.train.describe_rows(self.train.mask_held_out_rows(self.partition_table))
        return make_invariant("No training row has a held-out word of its type", leaks)

    def check_unseen_in_all_types(self) -> Invariant:
        held_out, words = self.partition_table.max(axis=0), self.lexicon.words
        inflections = [form for index in np.flatnonzero(held_out) for form in _list_number_inflections(words[index])]
        held_out[self.lexicon.get_indices(inflections)] = 1
        row_mask = self.train.mask_held_out_rows(np.broadcast_to(held_out, self.partition_table.shape))
        return make_invariant(
            "No training row has a held-out word of any type, singular or plural", self.train.describe_rows(row_mask)
        )

    def check_word_partitions(self) -> list[Invariant]:
        words, table = np.array(self.lexicon.words, object), self.partition_table
        misassigned = [
            question
            for name, bit in PARTITION_BITS.items()
            for question in self.splits[name].describe_rows(self.splits[name].compute_row_partitions(table) != bit)
        ]
        shared_words = words[(table == sum(PARTITION_BITS.values())).any(0)]
        return [
            make_invariant("Each held-out row has words of its own partition, and only those", misassigned),
            make_invariant("Validation and test share no held-out word", shared_words),
            self.check_function_words(),
            self.check_declared_words(),
        ]

    def check_function_words(self) -> Invariant:
        held_out = {self.lexicon.words[word] for word in np.flatnonzero(self.partition_table.any(axis=0))}
        return make_invariant("No function word of the published list is held out", sorted(LISTED_WORDS & held_out))

    def check_declared_words(self) -> Invariant:
        word_count, mismatches = np.int64(len(self.lexicon.words)), []
        for rows in self.splits.values():
            assert rows.declared_words
            is_held_out, (row, word) = rows.get_occurrence_partitions(self.partition_table) > 0, rows.declared_words
            expected = sort_unique(rows.row[is_held_out] * word_count + rows.word[is_held_out])
            differences = np.setxor1d(expected, sort_unique(row * word_count + word), assume_unique=True)
            mismatches += rows.describe_rows(np.bincount(differences // word_count, minlength=len(rows)) > 0)
        return make_invariant("held_out_words lists exactly each row's held-out words", mismatches)

    def check_thresholds(self) -> Invariant:
        words, types = self.lexicon.words, self.lexicon.types
        word_count = np.int64(len(words))
        occurrence_keys = [
            (rows.row_type[rows.row] * word_count + rows.word)[rows.get_occurrence_partitions(self.partition_table) > 0]
            for rows in self.source
        ]
        keys, counts = np.unique(np.concatenate(occurrence_keys), return_counts=True)
        thresholds = np.array([self.types[name].threshold for name in types])
        frequent_keys = keys[counts > thresholds[keys // word_count]]
        violations = [f"{words[key % word_count]} in {types[key // word_count]}" for key in frequent_keys]
        return make_invariant("No held-out word is above its threshold", violations)

    def check_training_images_disjoint(self) -> Invariant:
        shared = [image for name in PARTITION_BITS for image in self.splits[name].find_shared_images(self.train)]
        return make_invariant("Training shares no image with validation or test", shared)

    def check_all_images_disjoint(self) -> Invariant:
        pairs = combinations(self.splits.values(), 2)
        shared = [image for first, second in pairs for image in second.find_shared_images(first)]
        return make_invariant("No two splits share an image", shared)

    def check_split_ratio(self) -> list[Invariant]:
        """Check the 70/30 ratio, unless the excluded rows that it depends on are missing."""
        if not self.is_complete:
            return []
        training_counts, *evaluation_counts = map(self.count_rows_by_type, self.splits.values())
        is_unbalanced = np.abs(training_counts - 7 / 3 * sum(evaluation_counts)) >= 1
        return [make_invariant("Every type is split 70/30", self.get_type_names(is_unbalanced))]

    def count_rows_by_type(self, rows: StoredSplit) -> np.ndarray:
        return np.bincount(rows.row_type, minlength=len(self.lexicon.types))

    def get_type_names(self, type_mask: np.ndarray) -> list[str]:
        return [self.lexicon.types[index] for index in np.flatnonzero(type_mask)]


def is_in(values: pa.ChunkedArray, *others: pa.ChunkedArray) -> np.ndarray:
    """Mask the `values` that occur in any of `others`."""
    value_set = pa.chunked_array([chunk for other in others for chunk in other.chunks], values.type)
    if pa.types.is_integer(values.type):
        return np.isin(values.to_numpy(), value_set.to_numpy())
    return pc.is_in(values, value_set).to_numpy()
