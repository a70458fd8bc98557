"""The stored layout of a dataset: file names, the image table and row fingerprints."""

from collections.abc import Mapping
from pathlib import Path

import pyarrow as pa

from zsvqa_hf.io.digests import hash_files
from zsvqa_hf.io.hashing import hash_json, hash_table

MANIFEST_NAME = "manifest.json"
IMAGES_NAME = "images.parquet"
BUNDLED_IMAGES = "data/images"  # images that have no file outside the dataset
EXPORT_MANIFEST_NAME = "split_manifest.json"
EXPORT_IMAGES = "images"  # an export's directory, and config, of images
EXPORT_IMAGE_NAMES = "image_names.parquet"
ROWS_PER_GROUP = 100_000  # part of the format: each group of rows has a digest of its own


def build_image_table(ids: pa.Array | pa.ChunkedArray, **columns: pa.Array | pa.ChunkedArray) -> pa.Table:
    """Build the table of `Prepared.read_images`. Omitted columns are null."""
    dtypes = dict.fromkeys(("name", "path", "original", "digest"), pa.string())
    dtypes |= dict.fromkeys(("merged_into", "group"), ids.type)
    return pa.table(
        {"image_id": ids} | {name: columns.get(name, pa.nulls(len(ids), dtype)) for name, dtype in dtypes.items()}
    )


def find_outdated_copies(images: pa.Table) -> dict[int | str, str]:
    """Return, by image id, the originals that were modified after conversion or whose copy is missing."""
    converted = images.filter(images["original"].is_valid()).to_pylist()
    contents = hash_files([image["original"] for image in converted])
    return {
        image["image_id"]: image["original"]
        for image, content in zip(converted, contents, strict=True)
        if (content and content.hex() != image["digest"]) or not Path(image["path"]).exists()
    }


def get_skipped_path(split_path: Path) -> Path:
    return split_path.with_suffix(".skipped")


def hash_row_groups(rows: pa.Table) -> list[str]:
    columns = sorted(set(rows.column_names) - {"image"})
    return [hash_table(rows.slice(offset, ROWS_PER_GROUP), columns) for offset in range(0, len(rows), ROWS_PER_GROUP)]


def compute_fingerprint(digests_by_split: Mapping[str, list[str]]) -> str:
    return hash_json(digests_by_split)
