"""Select training and evaluation rows that share no image, at a 70/30 ratio in every question type.

Most images have a rare word, so assigning all of those to evaluation would leave few training rows. Images are
assigned by Lagrangian relaxation, with one multiplier per question type, to retain the most rows at that ratio.
All sums are of integers, so the result does not depend on floating-point rounding.
"""

import numpy as np

from zsvqa_hf.io.hashing import generate_random_keys
from zsvqa_hf.splits.config import TEST, TRAIN, UNUSED, VALIDATION
from zsvqa_hf.splits.words import WordIndex

_ITERATION_COUNT = 60
_FIXED_POINT_SCALE = 1000


def balance_splits(
    words: WordIndex, eligible_split: np.ndarray, seed: int, *, separate_evaluation_images: bool
) -> np.ndarray:
    """Return each row's split code: its `eligible_split`, which its words determine, or UNUSED."""
    if separate_evaluation_images:
        eligible_split = _partition_evaluation_images(words, eligible_split, seed)
    has_evaluation_image = _select_evaluation_images(words, eligible_split, seed)[words.row_image]
    split = np.where((eligible_split > TRAIN) == has_evaluation_image, eligible_split, UNUSED).astype(np.int8)
    keys = generate_random_keys(len(split), seed, "rows")
    for type_rows in words.rows_by_type:
        rows = type_rows[split[type_rows] != UNUSED]
        rows = rows[np.argsort(keys[rows])]
        held_out_rows, training_rows = rows[split[rows] > TRAIN], rows[split[rows] == TRAIN]
        held_out_count = min(len(held_out_rows), 3 * len(training_rows) // 7)
        split[_move_one_row_per_split_first(held_out_rows, split)[held_out_count:]] = UNUSED
        split[training_rows[round(7 * held_out_count / 3) :]] = UNUSED
    return split


def _move_one_row_per_split_first(rows: np.ndarray, split: np.ndarray) -> np.ndarray:
    """Move one test row and one validation row to the front, so that truncation empties neither split."""
    first_indices = np.unique(split[rows], return_index=True)[1][::-1]
    return np.concatenate([rows[first_indices], np.delete(rows, first_indices)])


def _compute_type_weights(words: WordIndex) -> np.ndarray:
    """Weight the rows of small types more, because they dominate the variance of a mean per type."""
    return np.sqrt(np.sqrt(words.type_row_counts.max() / words.type_row_counts))


def _partition_evaluation_images(words: WordIndex, eligible_split: np.ndarray, seed: int) -> np.ndarray:
    """Assign each image to validation or test by a weighted vote of its rows, and drop its rows of the other split."""
    rows = np.flatnonzero(eligible_split > TRAIN)
    groups = 2 * words.row_type[rows] + eligible_split[rows] - VALIDATION  # one per type and split
    row_weights = _to_fixed_point(np.sqrt(len(rows) / np.bincount(groups)[groups]))
    test_margin = np.zeros(words.image_count, np.int64)
    np.add.at(test_margin, words.row_image[rows], np.where(eligible_split[rows] == TEST, row_weights, -row_weights))
    tie_break = generate_random_keys(words.image_count, seed, "halves") % 2 == 1
    image_split = np.where((test_margin > 0) | ((test_margin == 0) & tie_break), TEST, VALIDATION)
    return np.where((eligible_split > TRAIN) & (eligible_split != image_split[words.row_image]), UNUSED, eligible_split)


def _select_evaluation_images(words: WordIndex, eligible_split: np.ndarray, seed: int) -> np.ndarray:
    """Return an image mask that approximately maximizes the weighted sum of min(held-out, 3/7 training) per type."""
    from scipy.sparse import csr_array

    image_count, type_count = shape = words.image_count, len(words.type_names)
    # Row counts, [image, type]. Floats represent these sums exactly, and are faster.
    held_out_counts, training_counts = (
        csr_array((np.ones(np.count_nonzero(row_mask)), (words.row_image[row_mask], words.row_type[row_mask])), shape)
        for row_mask in (eligible_split > TRAIN, eligible_split == TRAIN)
    )
    training_totals, candidates = training_counts.sum(axis=0), np.flatnonzero(held_out_counts.sum(axis=1))
    held_out_counts, training_counts = held_out_counts[candidates], training_counts[candidates]
    # Up to 3% of noise, so that images with equal counts do not all switch in the same iteration.
    noise = (generate_random_keys(image_count, seed, "images") % 61).astype(np.int64)[candidates] - 30
    gain_scale = _FIXED_POINT_SCALE + noise

    weights = _compute_type_weights(words)
    multipliers = np.full(type_count, 0.3)  # the fraction of each type's weight on its training rows
    best_selection, best_objective = np.zeros(len(candidates), bool), (0, 0)
    for iteration in range(_ITERATION_COUNT):
        gain = held_out_counts @ _to_fixed_point(7 * weights * (1 - multipliers))
        loss = training_counts @ _to_fixed_point(3 * weights * multipliers)
        selection = gain * gain_scale > loss * _FIXED_POINT_SCALE
        supply, capacity = 7 * (selection @ held_out_counts), 3 * (training_totals - selection @ training_counts)
        retained = np.minimum(supply, capacity) // 7
        objective = (int(np.minimum(retained, 2).sum()), int(retained @ _to_fixed_point(weights)))
        if objective > best_objective:
            best_selection, best_objective = selection, objective
        step = (supply - capacity) / (supply + capacity + 1) / np.sqrt(2 + iteration)
        multipliers = np.clip(multipliers + step, 0, 1)

    image_mask = np.zeros(image_count, bool)
    image_mask[candidates[best_selection]] = True
    return image_mask


def _to_fixed_point(values: np.ndarray) -> np.ndarray:
    return np.rint(_FIXED_POINT_SCALE * values).astype(np.int64)
