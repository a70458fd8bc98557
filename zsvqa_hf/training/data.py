"""Reading a config's training set, dev set and reported split."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from zsvqa_hf.dataset.prepared import Prepared
from zsvqa_hf.errors import ZsvqaError
from zsvqa_hf.io.hashing import hash_strings
from zsvqa_hf.splits import CONFIGS

DEV_IMAGE_FRACTION = 0.05


class TrainingSplits(NamedTuple):
    train: pa.Table
    dev: pa.Table
    reported: pa.Table


def read_training_splits(prepared: Prepared, config: str, columns: Sequence[str] = ()) -> TrainingSplits:
    """Read a config. The dev set is `validation` if there is a test split, and else 5% of the training images."""
    columns = list(dict.fromkeys(["question_id", "image_id", "question_type", prepared.reference_column, *columns]))
    train, *held_out = (prepared.read(config, split, columns) for split in CONFIGS[config].splits)
    if len(held_out) == 1:
        images = pc.unique(train["image_id"])  # ordered by hash, so every model and seed has the same dev set
        dev_indices = np.argsort(hash_strings(images.to_pylist()))[: max(1, round(DEV_IMAGE_FRACTION * len(images)))]
        is_dev = pc.is_in(train["image_id"], images.take(dev_indices))
        train, held_out = train.filter(pc.invert(is_dev)), [train.filter(is_dev), *held_out]
    if not all(map(len, (train, *held_out))):
        raise ZsvqaError(f"{config} of {prepared.root} is too small to train on and evaluate. Prepare more images.")
    return TrainingSplits(train, *held_out)
