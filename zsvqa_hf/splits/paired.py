"""`paired_seen` and `paired_unseen`: the same test rows and training size, with and without a set of words."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from zsvqa_hf.io.hashing import generate_random_keys
from zsvqa_hf.splits import PAIRED, get_conditions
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
from zsvqa_hf.splits.locations import has_training_answer

_SEEN, _UNSEEN = "seen", "unseen"
_CAPACITY_DIVISOR = 4  # at most a quarter of a type's training rows contain a held-out word


def _assign_conditions(corpus: TokenizedCorpus) -> dict[str, Assignment]:
    image_split = split_by_image(corpus.words, corpus.parameters.seed)
    unseen = _assign_unseen(corpus, image_split)
    return {_SEEN: _assign_seen(corpus, image_split, unseen), _UNSEEN: unseen}


def _assign_unseen(corpus: TokenizedCorpus, image_split: np.ndarray) -> Assignment:
    """Train on the rows that contain no held-out word."""
    words, frequencies = corpus.words, _select_concepts(corpus, image_split)
    held_out_mask = np.isin(corpus.concepts, list(frequencies))
    split = np.where(words.mask_rows_with(held_out_mask) & (image_split != TEST), UNUSED, image_split).astype(np.int8)
    if "answers" in corpus.rows.column_names:
        # A row with a held-out answer belongs to no group if another of its references is a training answer.
        answers = corpus.rows["answers"]
        rows = np.flatnonzero(words.mask_answers_with(held_out_mask) & (split == TEST))
        split[rows[has_training_answer(answers.take(rows), answers.filter(pa.array(split == TRAIN)))]] = UNUSED
    if not (held_out_mask.any() and (split == VALIDATION).any() and (split == TEST).any()):
        raise InsufficientDataError(describe_requirements(corpus, image_split))
    held_out_words = words.group_by_row(np.flatnonzero(held_out_mask[words.word]))
    return Assignment(split, held_out_mask, held_out_words, concept_frequencies=frequencies)


def _assign_seen(corpus: TokenizedCorpus, image_split: np.ndarray, unseen: Assignment) -> Assignment:
    """Restore each training row that `unseen` excludes, replacing a random row of the same type."""
    is_restored = (image_split == TRAIN) & (unseen.split == UNUSED)
    split = np.where(is_restored, TRAIN, unseen.split).astype(np.int8)
    keys = generate_random_keys(len(split), corpus.parameters.seed, "paired rows")
    for rows in corpus.words.rows_by_type:
        control_rows = rows[unseen.split[rows] == TRAIN]
        split[control_rows[np.argsort(keys[control_rows])[: is_restored[rows].sum()]]] = UNUSED
    return replace(unseen, split=split)


def _select_concepts(corpus: TokenizedCorpus, image_split: np.ndarray) -> dict[int, int]:
    """Return the training frequency of the candidates that fit each type's capacity and contain no function word."""
    words, family, candidates = corpus.words, corpus.concepts, find_candidates(corpus, image_split)
    capacity = np.bincount(words.row_type[image_split == TRAIN], minlength=len(words.type_names)) // _CAPACITY_DIVISOR
    while True:  # only the selected word families are tagged
        selected = _select_within_capacity(candidates, words.row_type, capacity)
        if not (is_function := corpus.tagger.mask_function_words(np.isin(family, selected))).any():
            return {concept: len(candidates[concept]) for concept in selected}
        for family_id in set(family[is_function].tolist()):
            del candidates[family_id]


def _select_within_capacity(candidates: dict[int, np.ndarray], row_type: np.ndarray, capacity: np.ndarray) -> list[int]:
    """Greedily select candidates, in order, whose combined rows do not exceed any type's `capacity`."""
    is_uncovered, selected = np.ones(len(row_type), bool), []
    for family_id, rows in candidates.items():
        new_rows = rows[is_uncovered[rows]]
        remaining_capacity = capacity - np.bincount(row_type[new_rows], minlength=len(capacity))
        if remaining_capacity.min() >= 0:
            is_uncovered[new_rows], capacity = False, remaining_capacity
            selected.append(family_id)
    return selected


def _check_shared_invariants(stored: StoredConfig) -> list[Invariant]:
    seen, unseen = (stored.configs[config] for config in get_conditions(PAIRED).values())
    unmatched = [
        question
        for split in ("validation", "test")
        for rows, other_rows in ((seen[split], unseen[split]), (unseen[split], seen[split]))
        for question in rows.describe_rows(~is_in(rows.question_ids, other_rows.question_ids))
    ]
    is_unequal = stored.count_rows_by_type(seen["train"]) != stored.count_rows_by_type(unseen["train"])
    validation = stored.splits["validation"]
    leaks = validation.describe_rows(validation.mask_held_out_rows(stored.partition_table))
    return [
        make_invariant("Both paired configs have the same validation and test rows", unmatched),
        make_invariant("Both paired configs train on as many rows of each type", stored.get_type_names(is_unequal)),
        make_invariant("No validation row has a held-out word", leaks),
        stored.check_function_words(),
        stored.check_declared_words(),
        stored.check_all_images_disjoint(),
    ]


def _check_seen_invariants(stored: StoredConfig) -> list[Invariant]:
    omitted = [
        question
        for rows in stored.source
        for question in rows.describe_rows(
            rows.mask_held_out_rows(stored.partition_table)
            & is_in(rows.image_ids, stored.train.image_ids)
            & ~is_in(rows.question_ids, stored.train.question_ids)
        )
    ]
    return [
        make_invariant("Training keeps each row of its images with a held-out word", omitted),
        *_check_shared_invariants(stored),
    ]


def _mask_drop_reasons(stored: StoredConfig, rows: StoredSplit) -> dict[str, np.ndarray]:
    has_held_out_word = rows.mask_held_out_rows(stored.partition_table)
    return {
        "held-out word not allowed in its split": has_held_out_word,
        "replaced by a row with a held-out word": ~has_held_out_word,
    }


_UNSEEN_CONFIG = SplitConfig(
    invariants=lambda stored: [stored.check_unseen_in_all_types(), *_check_shared_invariants(stored)],
    drop_reasons=_mask_drop_reasons,
    label=_UNSEEN,
    description="no training row has a held-out word, in any inflection; some test rows do",
    holds_out="in every type",
    separate_evaluation_images=True,
    selects_best_epoch=False,
    optional=True,
)
_SEEN_CONFIG = replace(
    _UNSEEN_CONFIG,
    invariants=_check_seen_invariants,
    label=_SEEN,
    description="the test rows and amount of training of paired_unseen, with its held-out words in training",
    trains_on_held_out_words=True,
)

FAMILY = SplitFamily(
    list_conditions=lambda parameters: [_SEEN, _UNSEEN],
    find_config={_SEEN: _SEEN_CONFIG, _UNSEEN: _UNSEEN_CONFIG}.get,
    assign=_assign_conditions,
    unseen_condition=_UNSEEN,
)
