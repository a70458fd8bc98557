"""Decode images by content rather than by suffix, and report the unreadable ones."""

import os
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import IO, cast

from PIL import Image, ImageOps

from zsvqa_hf.errors import ZsvqaError, format_examples
from zsvqa_hf.io.files import StrPath, get_cache_directory
from zsvqa_hf.io.hashing import hash_json
from zsvqa_hf.io.progress import show_progress, split_batches
from zsvqa_hf.io.records import write_json

# What Pillow raises for a file that is missing, not an image, truncated or too large.
DECODE_ERRORS = (OSError, EOFError, RuntimeError, SyntaxError, ValueError, Image.DecompressionBombError)
ImageInput = StrPath | IO[bytes] | Image.Image
MAX_IMAGE_PIXELS = 178_956_970  # Pillow's default hard limit: 537 MB as RGB

_HIGH_BIT_DEPTH_MODES = ("I", "I;16", "I;16B", "I;16L", "F")
_FILES_PER_TASK = 16
_MAX_LISTED_FILES = 5  # per error type


class ImageTooLargeError(ZsvqaError):
    """An image has more than `MAX_IMAGE_PIXELS` pixels."""


@contextmanager
def open_image(file: StrPath | IO[bytes]) -> Iterator[Image.Image]:
    """Open an image without decoding it, and convert decoding errors in the block to `ZsvqaError`."""
    # Pillow warns from half of the limit. `catch_warnings` is not thread-safe, so the filter stays installed.
    if ("ignore", None, Image.DecompressionBombWarning, None, 0) not in warnings.filters[:1]:
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)
    try:
        with Image.open(file) as image:
            if image.width * image.height > MAX_IMAGE_PIXELS:  # the application may have disabled Pillow's check
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise ImageTooLargeError(f"{file} is too large: over {MAX_IMAGE_PIXELS:,} pixels. Downscale it.") from None
    except DECODE_ERRORS as error:
        raise ZsvqaError(f"{file} cannot be read as an image ({error}). Restore or replace the file.") from None


def open_rgb(image: ImageInput, *, min_size: int | None = None) -> Image.Image:
    """Decode an image to RGB, with its EXIF orientation applied.

    Args:
        image: A path, a binary file or a PIL image.
        min_size: If set, a JPEG may be decoded faster at 1/2, 1/4 or 1/8 scale, provided that its width and height
            remain at least `min_size` pixels.

    Raises:
        ZsvqaError: If `image` cannot be decoded.
    """
    return to_rgb(open_upright(image, min_size=min_size))


def open_upright(image: ImageInput, *, min_size: int | None = None) -> Image.Image:
    """Decode an image as `open_rgb` does, but keep its mode."""
    if not isinstance(image, Image.Image):
        with open_image(image) as opened:
            if min_size:
                opened.draft(None, (min_size, min_size))
            upright = _apply_exif_orientation(opened)
            # A copy has no decoder state. Pillow 13's WebP decoder keeps some in `info`, and fails if that is cleared.
            return upright if opened.format == "JPEG" else upright.copy()
    try:
        return _apply_exif_orientation(image.copy())
    except DECODE_ERRORS as error:
        raise ZsvqaError(f"{image} cannot be read as an image ({error}). Restore or replace the file.") from None


def _apply_exif_orientation(image: Image.Image) -> Image.Image:
    image.load()
    with suppress(Exception):  # corrupt EXIF data raises many exception types; the pixels remain valid
        ImageOps.exif_transpose(image, in_place=True)
    return image


def is_directly_convertible(image: Image.Image) -> bool:
    """Return whether `convert("RGB")`, which `datasets` uses, is safe: it clips 16-bit values and discards alpha."""
    if image.mode in _HIGH_BIT_DEPTH_MODES:
        return False
    return not image.has_transparency_data or image.convert("RGBA").getchannel("A").getextrema()[0] == 255


def to_rgb(image: Image.Image) -> Image.Image:
    """Convert to RGB, scaling high-bit-depth grayscale by its maximum and compositing transparency over white."""
    if is_directly_convertible(image):
        return image if image.mode == "RGB" else image.convert("RGB")
    if image.mode in _HIGH_BIT_DEPTH_MODES:
        grayscale = image.convert("F")
        max_value = cast(float, grayscale.getextrema()[1]) or 1
        return grayscale.point(lambda value: value * (255 / max_value)).convert("L").convert("RGB")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


def find_image_errors(paths: Sequence[str]) -> dict[str, str]:
    """Decode every file in parallel and collect the failures.

    Args:
        paths: The image files.

    Returns:
        "missing", "empty", "too large" or "damaged" for each path that fails.
    """

    def check_image(path: str) -> str | None:
        try:
            open_upright(path, min_size=1)
        except ImageTooLargeError:
            return "too large"
        except ZsvqaError:
            return "missing" if not Path(path).is_file() else "damaged" if Path(path).stat().st_size else "empty"
        return None

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        batches = pool.map(lambda batch: list(map(check_image, batch)), split_batches(list(paths), _FILES_PER_TASK))
        errors = show_progress(chain.from_iterable(batches), label="Checking images", total=len(paths))
        return {path: error_type for path, error_type in zip(paths, errors, strict=True) if error_type}


def describe_image_errors(errors: Iterable[tuple[str, str]], total: int) -> str:
    """Summarize (path, error type) pairs out of `total` images. A long list is written to a file in the cache."""
    groups: dict[str, list[str]] = defaultdict(list)
    for name, error_type in errors:
        groups[error_type].append(os.fsencode(name).decode(errors="replace"))
    lines = [f"{sum(map(len, groups.values())):,} of {total:,} images cannot be used:"]
    lines += [
        f"  {error_type}: {len(names):,} ({format_examples(names, _MAX_LISTED_FILES)})"
        for error_type, names in sorted(groups.items())
    ]
    if "too large" in groups:
        lines.append(f"The limit is {MAX_IMAGE_PIXELS:,} pixels per image.")
    if any(len(names) > _MAX_LISTED_FILES for names in groups.values()):
        listing_path = get_cache_directory("unusable-images") / f"{hash_json(groups)}.json"
        write_json(listing_path, groups)
        lines.append(f"The whole list is in {listing_path}.")
    return "\n".join(lines)


def require_decodable_images(paths: Sequence[str]) -> None:
    """Raise one `ZsvqaError` that lists the images of a prepared dataset that no longer decode."""
    if errors := find_image_errors(paths):
        hint = "Restore them, or prepare the dataset again with `images=`."
        raise ZsvqaError(f"{describe_image_errors(errors.items(), len(paths))}\n{hint}")
