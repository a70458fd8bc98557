"""A config's properties, the corpus that a family splits, and the resulting assignment of rows."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from threading import Lock
from typing import TYPE_CHECKING, Any, Literal

import msgspec
import numpy as np
import pyarrow as pa

from zsvqa_hf.errors import ZsvqaError
from zsvqa_hf.io.hashing import hash_json
from zsvqa_hf.splits import CONFIGS, FAMILIES, list_specs
from zsvqa_hf.splits.family import SplitParameters
from zsvqa_hf.splits.tagging import Tagger
from zsvqa_hf.splits.thresholds import choose_thresholds
from zsvqa_hf.splits.word_list import find_concepts
from zsvqa_hf.splits.words import WordIndex
from zsvqa_hf.text.families import find_word_families

if TYPE_CHECKING:
    from spacy.language import Language

    from zsvqa_hf.splits.invariants import Invariant, StoredConfig, StoredSplit


class TypeWords(msgspec.Struct, kw_only=True):
    """One question type's rare words."""

    threshold: int
    function_words: list[str]  # rare, but never held out
    validation: list[str]
    test: list[str]


class HeldOutWord(msgspec.Struct, array_like=True, frozen=True):
    """The manifest's record of one held-out word."""

    part_of_speech: str | None  # noun, verb, adjective, adverb, number or other; None if the dataset omits it
    in_training: bool  # occurs in a training row of the config, for example under another question type
    concept: str | None = None  # the first word of its family or of its line in a word list; pairs and folds only
    training_frequency: int | None = None  # rows of the training images that contain the concept


# A split's code is its index in `SplitConfig.splits`. VALIDATION and TEST also identify the two word partitions.
TRAIN, VALIDATION, TEST, UNUSED = 0, 1, 2, -1


@dataclass(frozen=True)
class Assignment:
    """The rows and the held-out words of one condition."""

    split: np.ndarray  # each row's split code
    held_out_mask: np.ndarray | None = None  # over the vocabulary: the words that at least one type holds out
    held_out_words: pa.ListArray | None = None  # of each row
    types: dict[str, TypeWords] = field(default_factory=dict)
    concept_frequencies: dict[int, int] = field(default_factory=dict)  # training rows, by held-out concept


class InsufficientDataError(ZsvqaError):
    """The data cannot fill all of a config's splits."""


class TokenizedCorpus:
    """The input of every split family. The text is tokenized and tagged once for all configs.

    Args:
        rows: The rows in their source's canonical order, so that no split depends on the input order.
        nlp: The spaCy pipeline.
        **parameters: The fields of `SplitParameters`.
    """

    def __init__(self, rows: pa.Table, nlp: "Language", **parameters: Any) -> None:
        self.rows, self.nlp, self.parameters = rows, nlp, SplitParameters(**parameters)
        self.specs = {spec.config_name: spec for spec in list_specs(self.parameters)}
        self.words = WordIndex.from_table(rows, nlp.tokenizer)
        self.tagger = Tagger(self.words, rows, nlp)
        self._family_assignments: dict[str, Mapping[str, Assignment]] = {}
        self._family_locks = {family: Lock() for family in FAMILIES}

    def get_assignment(self, config: str) -> Assignment:
        """Return a config's assignment. Thread-safe: the first call for a family assigns all of its conditions.

        Args:
            config: A key of `specs`.

        Raises:
            InsufficientDataError: The data cannot fill the config's splits.
        """
        spec = self.specs[config]
        with self._family_locks[spec.family]:
            if spec.family not in self._family_assignments:
                self._family_assignments[spec.family] = FAMILIES[spec.family].assign(self)
        return self._family_assignments[spec.family][spec.condition]

    def list_unseen_words(self, config: str) -> dict[str, list[str]]:
        """Return, for each question type, the sorted held-out words that `config` excludes from its training rows."""
        assignment, split_config = self.get_assignment(config), CONFIGS[config]
        if assignment.held_out_mask is None or split_config.trains_on_held_out_words:
            return {name: [] for name in self.words.type_names}
        if split_config.holds_out == "within a type":
            return {name: sorted(words.validation + words.test) for name, words in assignment.types.items()}
        return dict.fromkeys(self.words.type_names, self.words.get_words(np.flatnonzero(assignment.held_out_mask)))

    def describe_words(self, assignment: Assignment) -> dict[str, HeldOutWord]:
        """Return the record of each held-out word of `assignment`."""
        if (held_out_mask := assignment.held_out_mask) is None:
            return {}
        words, is_training_row = self.words, assignment.split == TRAIN
        in_training = np.zeros(len(held_out_mask), bool)
        in_training[words.word[is_training_row[words.row]]] = True
        in_training[words.other_word[is_training_row[words.other_row]]] = True
        records, indices = {}, np.flatnonzero(held_out_mask).tolist()
        for index, part_of_speech in zip(indices, self.tagger.get_parts_of_speech(held_out_mask), strict=True):
            name = frequency = None
            if assignment.concept_frequencies:
                concept = int(self.concepts[index])
                name, frequency = words.vocabulary[concept], assignment.concept_frequencies[concept]
            records[words.vocabulary[index]] = HeldOutWord(part_of_speech, bool(in_training[index]), name, frequency)
        return records

    @cached_property
    def thresholds(self) -> np.ndarray:
        """The maximum count of a rare word in each question type."""
        return choose_thresholds(self.words, self.parameters.thresholds, self.tagger.listed_mask)

    @cached_property
    def word_partitions(self) -> np.ndarray:
        """VALIDATION or TEST for each word, by a stable hash of the seed and the word."""
        parities = (int(hash_json(self.parameters.seed, word), 16) % 2 for word in self.words.vocabulary)
        return VALIDATION + np.fromiter(parities, np.int8)

    @cached_property
    def word_families(self) -> np.ndarray:
        """Each word's family id, which is the vocabulary index of the family's first word."""
        return find_word_families(self.words.vocabulary, self.nlp)

    @property
    def concepts(self) -> np.ndarray:
        """Each word's concept id: its family id, after merging the families on each line of the word list."""
        return self._concepts[0]

    @property
    def listed_concepts(self) -> dict[str, int]:
        """The concept id of each word of the word list that occurs in the rows, in any inflection."""
        return self._concepts[1]

    @cached_property
    def _concepts(self) -> tuple[np.ndarray, dict[str, int]]:
        if word_list := self.parameters.held_out_words:
            return find_concepts(self.words.vocabulary, word_list, self.nlp)
        return self.word_families, {}


@dataclass(frozen=True, kw_only=True)
class SplitConfig:
    """One condition of a split family: its guarantees, its description, and how runs use it."""

    invariants: "Callable[[StoredConfig], list[Invariant]]" = lambda stored: []
    # A row mask for each reason that a source row is in no split. A row is counted under the first that applies.
    drop_reasons: "Callable[[StoredConfig, StoredSplit], dict[str, np.ndarray]]" = lambda stored, rows: {}
    label: str  # for table columns
    description: str  # for dataset cards and reports
    splits: tuple[str, ...] = ("train", "validation", "test")  # results are reported on the last
    holds_out: Literal["nothing", "within a type", "in every type"]
    trains_on_held_out_words: bool = False
    keeps_source_split: bool = False  # if the source has one, even if its splits share images
    separate_evaluation_images: bool = False  # validation and test share no image
    selects_best_epoch: bool = True  # otherwise a run keeps its last epoch, so that selection adds no variance
    optional: bool = False  # if the data is insufficient for this config, the others are still built
