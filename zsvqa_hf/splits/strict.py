"""`zero_shot_strict`: a held-out word, in any inflection, occurs in no training row of any type."""

import numpy as np

from zsvqa_hf.splits.config import TEST, TRAIN, VALIDATION, Assignment, SplitConfig, TokenizedCorpus
from zsvqa_hf.splits.family import SplitFamily
from zsvqa_hf.splits.invariants import Invariant, StoredConfig
from zsvqa_hf.splits.words import WordIndex
from zsvqa_hf.splits.zero_shot import assign_by_partition, mask_drop_reasons

_MIN_PARTITION_FRACTION = 0.025  # of a type's rows; below it, more frequent words are held out too
_MAX_FAMILY_FRACTION = 0.3  # of a type's rows; a more frequent word family is required for training


def _assign_rows(corpus: TokenizedCorpus) -> Assignment:
    """Hold out each word family entirely, in one partition, or not at all."""
    words, typed, family, tagger = corpus.words, corpus.words.typed, corpus.word_families, corpus.tagger
    # The count of each typed word's family within its type, and of each word's family over all types.
    typed_family = np.unique(typed.type * np.int64(len(family)) + family[typed.word], return_inverse=True)[1]
    type_counts = np.bincount(typed_family, typed.count)[typed_family]
    total_counts = np.bincount(family, words.word_counts, len(family))[family]
    max_counts = np.maximum(_MAX_FAMILY_FRACTION * words.type_row_counts, corpus.thresholds)
    is_required = np.isin(family, family[typed.word[type_counts > max_counts[typed.type]]])
    is_rare = np.isin(family, family[typed.word[total_counts[typed.word] <= corpus.thresholds[typed.type]]])
    is_rare &= ~is_required
    word_partitions = corpus.word_partitions[family]

    # Rare words rank first. A type with too few of them takes further words in this order.
    order = np.lexsort((family, total_counts, ~is_rare))
    frequency_rank = np.empty(len(family), np.int32)
    frequency_rank[order] = np.arange(len(family))
    excluded_mask = is_required
    while True:
        is_additional = _select_additional_words(words, frequency_rank, excluded_mask, word_partitions)
        held_out_mask = np.isin(family, family[~excluded_mask & (is_rare | is_additional)])
        is_function = tagger.mask_function_words(held_out_mask)
        if not is_function.any():
            break
        excluded_mask = excluded_mask | np.isin(family, family[is_function])

    return assign_by_partition(
        corpus,
        np.where(held_out_mask, word_partitions, TRAIN)[typed.word],
        tagger.mask_function_words(is_rare)[typed.word],
        words.other_row[held_out_mask[words.other_word]],
        separate_evaluation_images=True,
    )


def _select_additional_words(
    words: WordIndex, frequency_rank: np.ndarray, excluded_mask: np.ndarray, word_partitions: np.ndarray
) -> np.ndarray:
    """Mask the lowest-ranked words that give each partition `_MIN_PARTITION_FRACTION` of every type's rows."""
    sentinel_rank = len(frequency_rank)
    selected_ranks = np.zeros(sentinel_rank + 1, bool)
    for partition in (VALIDATION, TEST):
        ranks = np.where(excluded_mask | (word_partitions != partition), sentinel_rank, frequency_rank)
        row_ranks = words.compute_row_minima(ranks[words.typed.word], sentinel_rank)
        for rows in words.rows_by_type:
            selected_ranks[np.sort(row_ranks[rows])[: int(_MIN_PARTITION_FRACTION * len(rows)) + 1]] = True
    return selected_ranks[frequency_rank]


def _check_invariants(stored: StoredConfig) -> list[Invariant]:
    return [
        stored.check_unseen_in_all_types(),
        *stored.check_word_partitions(),
        stored.check_all_images_disjoint(),
        *stored.check_split_ratio(),
    ]


FAMILY = SplitFamily.from_config(
    SplitConfig(
        invariants=_check_invariants,
        drop_reasons=mask_drop_reasons,
        separate_evaluation_images=True,
        label="strict",
        description="each held-out row has a word that no training row has, in any inflection",
        holds_out="in every type",
        optional=True,
    ),
    _assign_rows,
)
