"""The decoding pass over image files, which validates each file and caches its thumbnail by content digest."""

import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path

import numpy as np
import PIL
from PIL import Image

from zsvqa_hf.errors import ZsvqaError
from zsvqa_hf.io.files import get_cache_directory, write_atomically
from zsvqa_hf.io.images import is_directly_convertible, open_image, open_upright, to_rgb
from zsvqa_hf.io.progress import show_progress, split_batches
from zsvqa_hf.io.store import ArrayStore

LUMA_SIZE, COLOR_SIZE = 32, 8
# A thumbnail is the luma, a smaller RGB image, and a flag that is set if the file needs a converted copy.
THUMBNAIL_DTYPE = np.dtype(
    [("luma", "u1", (LUMA_SIZE, LUMA_SIZE)), ("color", "u1", (COLOR_SIZE, COLOR_SIZE, 3)), ("is_converted", "?")]
)

_FILES_PER_TASK = 16
_FILES_PER_WRITE = 4096


def get_converted_path(digest: str) -> Path:
    """Return the path of the RGB copy of an image that `datasets` would decode as blank."""
    return get_cache_directory("images", "converted") / f"{digest}.png"


def load_thumbnails(paths_by_digest: Mapping[str, str]) -> tuple[np.ndarray, np.ndarray]:
    """Decode the files whose thumbnail or converted copy is not cached.

    Args:
        paths_by_digest: The path of an image file for each content digest.

    Returns:
        The memory-mapped cache of `THUMBNAIL_DTYPE` records, and each file's index in it, or -1 if it does not decode.
    """
    store = ArrayStore(get_cache_directory("thumbnails", f"pillow-{PIL.__version__}"))
    digests = list(paths_by_digest)
    keys = list(map(bytes.fromhex, digests))

    def read_cache() -> tuple[np.ndarray, np.ndarray]:
        indices = store.find(keys)
        is_empty = not (indices >= 0).any()
        return np.zeros(0, THUMBNAIL_DTYPE) if is_empty else store.read_array().view(THUMBNAIL_DTYPE)[:, 0], indices

    def decode_batch(batch: list[int]) -> list[bytes | None]:
        return [_decode_file(paths_by_digest[digests[index]], digests[index]) for index in batch]

    thumbnails, indices = read_cache()
    cached = np.flatnonzero(indices >= 0)
    converted = cached[thumbnails["is_converted"][indices[cached]]].tolist()
    pending = [index for index in np.flatnonzero(indices < 0).tolist() if keys[index]]
    pending += [index for index in converted if not get_converted_path(digests[index]).exists()]
    if not pending:
        return thumbnails, indices
    with ThreadPoolExecutor(os.cpu_count()) as pool, show_progress(label="Checking images", total=len(pending)) as bar:
        for batch in split_batches(pending, _FILES_PER_WRITE):
            results = chain.from_iterable(pool.map(decode_batch, split_batches(batch, _FILES_PER_TASK)))
            if decoded := {keys[index]: record for index, record in zip(batch, results, strict=True) if record}:
                store.add(list(decoded), np.frombuffer(b"".join(decoded.values()), np.uint8).reshape(len(decoded), -1))
            bar.update(len(batch))
    return read_cache()


def _decode_file(path: str, digest: str) -> bytes | None:
    """Return a file's thumbnail record, or None if it does not decode. Write its converted copy if it needs one."""
    try:
        with open_image(path) as image:
            # A JPEG is decoded at a reduced scale. `box` excludes the padding of its last row and column.
            draft = image.draft(None, (2 * LUMA_SIZE, 2 * LUMA_SIZE)) if image.format in ("JPEG", "MPO") else None
            box = draft[1] if draft else None
            image.load()
            is_converted = not is_directly_convertible(image)
            rgb = to_rgb(open_upright(image) if is_converted else image)
            resized = rgb.resize((LUMA_SIZE, LUMA_SIZE), Image.Resampling.BILINEAR, box, reducing_gap=3)
            thumbnail = open_upright(resized)  # `resize` keeps the EXIF orientation
    except ZsvqaError:
        return None
    if is_converted:
        with write_atomically(get_converted_path(digest)) as partial:
            rgb.save(partial, "PNG")
    return (
        thumbnail.convert("L").tobytes() + thumbnail.reduce(LUMA_SIZE // COLOR_SIZE).tobytes() + bytes([is_converted])
    )
