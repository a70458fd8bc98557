"""The image files that rows refer to."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from zsvqa_hf.dataset.prepared import Prepared


def list_image_files(prepared: Prepared, tables: Sequence[pa.Table]) -> tuple[pa.Array, list[str]]:
    """Return the sorted distinct image ids of `tables`, and the path of each."""
    paths_by_id = prepared.image_paths()
    ids = pc.unique(pa.chunked_array([chunk for table in tables for chunk in table["image_id"].chunks])).sort()
    # An id without a file gets a nonexistent path, so that it is reported together with the missing files.
    return ids, [paths_by_id.get(image_id) or f"the file of image_id {image_id}" for image_id in ids.to_pylist()]


def index_images(rows: pa.Table, image_ids: pa.Array) -> np.ndarray:
    return pc.index_in(rows["image_id"], image_ids).to_numpy().astype(np.int64)
