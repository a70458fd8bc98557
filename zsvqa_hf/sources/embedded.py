"""Images embedded in table cells. Each is written to the cache once, named by its content hash."""

import ast
import base64
import hashlib
import io
import os
import re
from collections.abc import Container, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from zsvqa_hf.io.files import get_cache_directory, write_bytes
from zsvqa_hf.io.hashing import hash_bytes
from zsvqa_hf.io.ids import normalize_id
from zsvqa_hf.io.tables import normalize_header, read_table, translate_read_errors

IMAGE_SEPARATOR = "\n"  # joins the names in a cell with several images
_MIN_BASE64_LENGTH = 48  # a shorter string cannot be an encoded image
# The base64 signatures of JPEG, PNG, GIF, WebP, BMP and TIFF, optionally in a data URL or a serialized one-item list.
_BASE64_IMAGE = re.compile(
    r"""(?:\[?b?['"])?(?:data:[\w/+.-]*;base64,)?((?:/9j/|iVBORw0KGgo|R0lGOD|UklGR|Qk|SUkq|TU0A)[\w+/=\s]+)['"]?\]?"""
)
_IMAGE_TABLE_HEADERS = {"id": ["image_id", "id"], "image": ["image"]}


class ImageCellConverter:
    """Converts each cell of an image column to a file name: the path in the cell, or that of its cached content."""

    def __init__(self, *, write: bool = True) -> None:
        self.write = write
        self.names_by_hash: dict[bytes, str] = {}  # keyed by a fast hash: an image repeats for each question

    def __call__(self, cells: list[Any]) -> list[str | None]:
        return [
            cell if type(cell) is str and len(cell) < _MIN_BASE64_LENGTH else self._convert_cell(cell) for cell in cells
        ]

    def _convert_cell(self, cell: Any) -> str | None:
        if isinstance(cell, str):
            with suppress(ValueError, SyntaxError):
                if match := _BASE64_IMAGE.fullmatch(cell.strip()):
                    return self._store_image(base64.b64decode(match[1] + "=="))
                if cell.startswith("{'bytes':"):  # as pandas writes a Hub dataset's images into CSV
                    cell = ast.literal_eval(cell)
        if isinstance(cell, dict):
            return self._convert_cell(cell.get("bytes") or cell.get("path"))
        if isinstance(cell, bytes):
            return self._store_image(cell) if cell else None
        if hasattr(cell, "getbands"):  # a PIL image
            buffer = io.BytesIO()
            cell.save(buffer, "TIFF" if cell.mode in ("CMYK", "F", "I", "YCbCr") else "PNG", exif=cell.getexif())
            return self._store_image(buffer.getvalue())
        if hasattr(cell, "__len__") and not isinstance(cell, str):
            return IMAGE_SEPARATOR.join(filter(None, map(self._convert_cell, cell))) or None
        if cell is None or cell != cell:  # NaN is pandas' missing value
            return None
        return str(cell).removesuffix(".0") if isinstance(cell, float) else str(cell)

    def _store_image(self, content: bytes) -> str:
        key = hash_bytes(content)
        if key not in self.names_by_hash:
            name = hashlib.sha256(content).hexdigest()[:24]
            if self.write:
                path = get_cache_directory("images", "embedded") / name
                if not (os.path.isfile(path) and path.stat().st_size == len(content)):  # noqa: PTH113
                    write_bytes(path, content, sync=False)
                name = path.as_posix()
            self.names_by_hash[key] = name
        return self.names_by_hash[key]


def is_image_table(path: Path) -> bool:
    """Return whether `path` is a Parquet file with only an id and an image column, as in GQA."""
    if path.suffix.lower() != ".parquet":
        return False
    import pyarrow.parquet as pq

    with translate_read_errors(path):
        return set(map(normalize_header, pq.read_schema(path).names)) in ({"id", "image"}, {"imageid", "image"})


def iter_table_images(path: Path, image_ids: Container[int | str]) -> Iterator[tuple[int | str, str]]:
    """Yield the id and file path of each image in the table at `path` whose id is in `image_ids`."""
    ids = read_table(path, {"id": _IMAGE_TABLE_HEADERS["id"]})
    ids_by_row = {
        row: normalize_id(text)
        for text, row in zip(*ids.to_pydict().values(), strict=True)
        if normalize_id(text) in image_ids
    }
    if not ids_by_row:
        return
    converter, row_numbers = ImageCellConverter(), iter(range(1, max(ids_by_row) + 1))

    def convert_requested_cells(cells: list[Any]) -> list[str | None]:
        return converter([cell if next(row_numbers, 0) in ids_by_row else None for cell in cells])

    images = read_table(path, {"image": _IMAGE_TABLE_HEADERS["image"]}, converters={"image": convert_requested_cells})
    yield from (
        (ids_by_row[row], str(path.parent / name)) for name, row in zip(*images.to_pydict().values(), strict=True)
    )
