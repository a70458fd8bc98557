"""Converting prepared rows into a model's examples."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from zsvqa_hf.dataset.image_files import index_images, list_image_files
from zsvqa_hf.dataset.prepared import Prepared
from zsvqa_hf.models.recipe import Batches, Recipe


def make_examples(
    recipe: Recipe,
    prepared: Prepared,
    tables: Sequence[pa.Table],
    device: torch.device,
    gpu_decoding: bool | None = None,
) -> tuple[list[Batches], Any]:
    """Return each table as the recipe's examples, and the image features that they share."""
    if not recipe.uses_images:
        return [recipe.make_examples(rows, None, np.zeros(len(rows), np.int64), device) for rows in tables], None
    image_ids, paths = list_image_files(prepared, tables)
    features = recipe.encode_images(paths, device, gpu_decoding)
    return [recipe.make_examples(rows, features, index_images(rows, image_ids), device) for rows in tables], features
