"""`word_fold_K`: cross-validation over words. Each fold trains without its words, and with those of the other folds."""

import math
from collections import Counter

import numpy as np

from zsvqa_hf.io.hashing import generate_random_keys
from zsvqa_hf.splits import WORD_FOLD, find_spec
from zsvqa_hf.splits.candidates import describe_requirements, find_candidates, split_by_image
from zsvqa_hf.splits.config import (
    TEST,
    TRAIN,
    UNUSED,
    VALIDATION,
    Assignment,
    InsufficientDataError,
    SplitConfig,
    TokenizedCorpus,
)
from zsvqa_hf.splits.family import SplitFamily
from zsvqa_hf.splits.invariants import Invariant, StoredConfig, StoredSplit, is_in, make_invariant

_MAX_LOST_FRACTION = 0.5  # of a type's training rows, in one fold
_DROPPED_FRACTION = 0.1  # of a type's candidates, each time that a fold exceeds that limit


def _assign_folds(corpus: TokenizedCorpus) -> dict[str, Assignment]:
    words, seed = corpus.words, corpus.parameters.seed
    image_split = split_by_image(words, seed)
    candidates = find_candidates(corpus, image_split)
    is_function = corpus.tagger.mask_function_words(np.isin(corpus.concepts, list(candidates)))
    for concept in set(corpus.concepts[is_function].tolist()):
        del candidates[concept]
    type_counts = np.bincount(words.row_type[image_split == TRAIN], minlength=len(words.type_names))
    folds, lost_rows = _partition_candidates(corpus, candidates, _MAX_LOST_FRACTION * type_counts)
    if not (any(folds) and (image_split == VALIDATION).any() and (image_split == TEST).any()):
        raise InsufficientDataError(describe_requirements(corpus, image_split))

    # Every fold takes its rows from one seeded order, so that folds differ in as few other rows as possible.
    retained_counts = type_counts - _count_by_type(corpus, lost_rows).max(axis=0)
    keys = generate_random_keys(len(image_split), seed, "fold rows")
    training_rows = [rows[image_split[rows] == TRAIN] for rows in words.rows_by_type]
    training_rows = [rows[np.argsort(keys[rows])] for rows in training_rows]
    assignments = {}
    for index, (concepts, is_lost) in enumerate(zip(folds, lost_rows, strict=True)):
        split = np.where(image_split == TRAIN, UNUSED, image_split).astype(np.int8)
        for rows, count in zip(training_rows, retained_counts, strict=True):
            split[rows[~is_lost[rows]][:count]] = TRAIN
        held_out_mask = np.isin(corpus.concepts, concepts)
        assignments[str(index)] = Assignment(
            split,
            held_out_mask,
            words.group_by_row(np.flatnonzero(held_out_mask[words.word])),
            concept_frequencies={concept: len(candidates[concept]) for concept in concepts},
        )
    return assignments


def _partition_candidates(
    corpus: TokenizedCorpus, candidates: dict[int, np.ndarray], capacity: np.ndarray
) -> tuple[list[list[int]], np.ndarray]:
    """Return each fold's concepts, and the mask [fold, row] of the training rows that contain them.

    Candidates are dropped, in their seeded order, until no fold loses more than `capacity` rows of any type.
    """
    row_type, fold_count = corpus.words.row_type, corpus.parameters.fold_count or 0
    type_counts = {c: np.bincount(row_type[rows], minlength=len(capacity)) for c, rows in candidates.items()}
    concepts = [concept for concept in candidates if (type_counts[concept] <= capacity).all()]
    while True:
        by_frequency = sorted(concepts, key=lambda concept: -len(candidates[concept]))
        block_count = math.ceil(len(concepts) / fold_count)
        keys = generate_random_keys(block_count * fold_count, corpus.parameters.seed, "word folds")
        fold_indices = np.argsort(keys.reshape(block_count, fold_count)).ravel()
        folds: list[list[int]] = [[] for _ in range(fold_count)]
        lost_rows = np.zeros((fold_count, len(row_type)), bool)
        for concept, index in zip(by_frequency, fold_indices, strict=False):
            folds[index].append(concept)
            lost_rows[index, candidates[concept]] = True
        excess = _count_by_type(corpus, lost_rows).max(axis=0) - capacity
        if excess.max() <= 0:
            return folds, lost_rows
        of_type = [concept for concept in concepts if type_counts[concept][excess.argmax()]]
        dropped = set(of_type[: math.ceil(_DROPPED_FRACTION * len(of_type))])
        concepts = [concept for concept in concepts if concept not in dropped]


def _count_by_type(corpus: TokenizedCorpus, row_masks: np.ndarray) -> np.ndarray:
    """Return the number of masked rows as [mask, type]."""
    words = corpus.words
    return np.array([np.bincount(words.row_type[mask], minlength=len(words.type_names)) for mask in row_masks])


def _check_invariants(stored: StoredConfig) -> list[Invariant]:
    names = [name for name in stored.configs if (spec := find_spec(name)) and spec.family == WORD_FOLD]
    first = stored.configs[names[0]]
    unmatched = [
        question
        for split in ("validation", "test")
        if not first[split].question_ids.equals(stored.splits[split].question_ids)
        for rows, other_rows in ((first[split], stored.splits[split]), (stored.splits[split], first[split]))
        for question in rows.describe_rows(~is_in(rows.question_ids, other_rows.question_ids))
    ]
    is_unequal = stored.count_rows_by_type(stored.train) != stored.count_rows_by_type(first["train"])
    fold_counts = Counter(word for name in names for word in stored.lexicon.unpartitioned_words[name])
    return [
        stored.check_unseen_in_all_types(),
        make_invariant("Every fold has the same validation and test rows", unmatched),
        make_invariant("Every fold trains on as many rows of each type", stored.get_type_names(is_unequal)),
        make_invariant("No word is held out by two folds", [word for word, count in fold_counts.items() if count > 1]),
        stored.check_function_words(),
        stored.check_declared_words(),
        stored.check_all_images_disjoint(),
    ]


def _mask_drop_reasons(stored: StoredConfig, rows: StoredSplit) -> dict[str, np.ndarray]:
    has_held_out_word = rows.mask_held_out_rows(stored.partition_table)
    return {
        "held-out word not allowed in its split": has_held_out_word,
        "exceeds the smallest fold": ~has_held_out_word,
    }


def _find_config(condition: str) -> SplitConfig | None:
    if not (condition.isdecimal() and condition == str(int(condition))):
        return None
    return SplitConfig(
        invariants=_check_invariants,
        drop_reasons=_mask_drop_reasons,
        label=f"fold {condition}",
        description="no training row has a word of this fold, in any inflection; all folds share their evaluation rows",
        holds_out="in every type",
        separate_evaluation_images=True,
        selects_best_epoch=False,
        optional=True,
    )


FAMILY = SplitFamily(
    list_conditions=lambda parameters: list(map(str, range(parameters.fold_count or 0))),
    find_config=_find_config,
    assign=_assign_folds,
)
