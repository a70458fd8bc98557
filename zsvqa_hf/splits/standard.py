"""`standard`: the source's own split."""

import numpy as np

from zsvqa_hf.io.hashing import generate_random_keys
from zsvqa_hf.splits.config import TRAIN, VALIDATION, Assignment, SplitConfig, TokenizedCorpus
from zsvqa_hf.splits.family import SplitFamily


def _assign_rows(corpus: TokenizedCorpus) -> Assignment:
    if "in_training" in corpus.rows.column_names:
        return Assignment(np.where(corpus.rows["in_training"].to_numpy(), TRAIN, VALIDATION).astype(np.int8))
    return Assignment(assign_images(corpus.words.row_image, corpus.parameters.seed))


def assign_images(row_image: np.ndarray, seed: int) -> np.ndarray:
    """Assign a random 70% of the images to training, for a source without a split.

    Args:
        row_image: The index of each row's image among the sorted image ids.
        seed: The split seed.

    Returns:
        TRAIN or VALIDATION for each row.
    """
    image_count = row_image.max() + 1
    in_training = np.argsort(generate_random_keys(image_count, seed, "standard")) < 0.7 * (image_count - 1)
    return np.where(in_training, TRAIN, VALIDATION).astype(np.int8)[row_image]


FAMILY = SplitFamily.from_config(
    SplitConfig(
        label="standard",
        description="the source's own split, or 70/30 by image if it has none",
        splits=("train", "validation"),
        keeps_source_split=True,
        holds_out="nothing",
    ),
    _assign_rows,
)
