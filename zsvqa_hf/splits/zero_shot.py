"""`zero_shot`: the published method, in which a word is rare, and held out, within one question type."""

import numpy as np

from zsvqa_hf.splits.balance import balance_splits
from zsvqa_hf.splits.config import (
    TEST,
    TRAIN,
    UNUSED,
    VALIDATION,
    Assignment,
    InsufficientDataError,
    SplitConfig,
    TokenizedCorpus,
    TypeWords,
)
from zsvqa_hf.splits.family import SplitFamily
from zsvqa_hf.splits.invariants import Invariant, StoredConfig, StoredSplit, is_in


def _assign_rows(corpus: TokenizedCorpus) -> Assignment:
    words, typed = corpus.words, corpus.words.typed
    is_rare = typed.count <= corpus.thresholds[typed.type]
    is_function = corpus.tagger.mask_function_words(words.mask_words(typed.word[is_rare]))[typed.word]
    partitions = np.where(is_rare & ~is_function, corpus.word_partitions[typed.word], TRAIN)
    excluded_rows = words.find_rows_by_other_references(partitions != TRAIN)
    return assign_by_partition(
        corpus, partitions, is_rare & is_function, excluded_rows, separate_evaluation_images=False
    )


def assign_by_partition(
    corpus: TokenizedCorpus,
    partitions: np.ndarray,
    function_word_mask: np.ndarray,
    excluded_rows: np.ndarray,
    *,
    separate_evaluation_images: bool,
) -> Assignment:
    """Assign each row to the split of its held-out words, and balance the splits.

    Args:
        corpus: The rows.
        partitions: VALIDATION or TEST for each typed word that is held out, otherwise TRAIN.
        function_word_mask: The typed words to record as rare function words. It does not affect the split.
        excluded_rows: The rows to exclude from training, because another reference contains a held-out word.
        separate_evaluation_images: Whether validation and test must share no image.

    Raises:
        InsufficientDataError: A split would be empty.
    """
    words, typed = corpus.words, corpus.words.typed
    occurrence_partitions = partitions.astype(np.int8)[typed.occurrence_index]
    occurrences = np.flatnonzero(occurrence_partitions)
    eligible_split = np.zeros(len(words.row_type), np.int8)
    np.bitwise_or.at(eligible_split, words.row[occurrences], occurrence_partitions[occurrences])
    eligible_split[eligible_split == VALIDATION | TEST] = UNUSED
    eligible_split[excluded_rows[eligible_split[excluded_rows] == TRAIN]] = UNUSED

    split = balance_splits(
        words, eligible_split, corpus.parameters.seed, separate_evaluation_images=separate_evaluation_images
    )
    if not all((split == code).any() for code in (TRAIN, VALIDATION, TEST)):
        raise InsufficientDataError(
            f"The data is too small to split: of {len(split):,} questions on {words.image_count:,} images, "
            f"{(eligible_split != TRAIN).sum():,} contain a rare word, which cannot fill train, validation and test "
            "from different images. Add data with more varied words, or set `thresholds=`."
        )
    offsets = np.searchsorted(typed.type, np.arange(len(words.type_names) + 1))
    spans = map(slice, offsets, offsets[1:])
    types = {
        name: TypeWords(
            threshold=threshold,
            function_words=words.get_words(typed.word[span][function_word_mask[span]]),
            validation=words.get_words(typed.word[span][partitions[span] == VALIDATION]),
            test=words.get_words(typed.word[span][partitions[span] == TEST]),
        )
        for name, threshold, span in zip(words.type_names, corpus.thresholds.tolist(), spans, strict=True)
    }
    return Assignment(split, words.mask_words(typed.word[partitions != TRAIN]), words.group_by_row(occurrences), types)


def mask_drop_reasons(stored: StoredConfig, rows: StoredSplit) -> dict[str, np.ndarray]:
    """Return the mask of the `rows` to which each reason applies. See `SplitConfig.drop_reasons`."""
    partitions = rows.compute_row_partitions(stored.partition_table)
    in_train, in_validation, in_test = (is_in(rows.image_ids, split.image_ids) for split in stored.splits.values())
    in_other_split = np.where(partitions == TEST, in_validation, in_test) & stored.config.separate_evaluation_images
    reasons = {
        "both validation and test words": partitions == VALIDATION | TEST,
        "held-out word, but image in another split": (partitions > 0) & (in_train | in_other_split),
        "no held-out word, but image held out": (partitions == 0) & (in_validation | in_test),
    }
    if len(rows.other_words[0]):
        has_held_out_word = rows.mask_held_out_rows(stored.partition_table)
        reasons["held-out word in another reference or a compound"] = (partitions == 0) & has_held_out_word
    return reasons | {"exceeds the 70/30 ratio": np.ones(len(rows), bool)}


def _check_invariants(stored: StoredConfig) -> list[Invariant]:
    return [
        stored.check_unseen_within_type(),
        *stored.check_word_partitions(),
        stored.check_training_images_disjoint(),
        *stored.check_split_ratio(),
        stored.check_thresholds(),
    ]


FAMILY = SplitFamily.from_config(
    SplitConfig(
        invariants=_check_invariants,
        drop_reasons=mask_drop_reasons,
        label="zero-shot",
        description="each held-out row has a word that no training row of its type has",
        holds_out="within a type",
    ),
    _assign_rows,
)
