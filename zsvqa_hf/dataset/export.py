"""Exporting a prepared dataset as a directory that can be uploaded to the Hub as it is."""

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from msgspec.structs import replace

from zsvqa_hf.dataset.card import format_export_card
from zsvqa_hf.dataset.cleaning import find_local_ids
from zsvqa_hf.dataset.layout import (
    EXPORT_IMAGE_NAMES,
    EXPORT_IMAGES,
    EXPORT_MANIFEST_NAME,
    ROWS_PER_GROUP,
    get_skipped_path,
)
from zsvqa_hf.dataset.lmms_tasks import write_lmms_tasks
from zsvqa_hf.dataset.manifest import Manifest
from zsvqa_hf.dataset.prepared import Prepared
from zsvqa_hf.dataset.splitting import list_text_columns
from zsvqa_hf.errors import ZsvqaError, format_examples
from zsvqa_hf.io.digests import hash_file, hash_files
from zsvqa_hf.io.files import create_directory_atomically, to_path
from zsvqa_hf.io.hashing import hash_bytes, hash_json
from zsvqa_hf.io.image_metadata import strip_metadata
from zsvqa_hf.io.images import require_decodable_images
from zsvqa_hf.io.progress import show_progress, split_batches
from zsvqa_hf.io.records import write_json
from zsvqa_hf.specs.base import accept_fields
from zsvqa_hf.specs.dataset import ExportSpec

_IMAGES_PER_GROUP = 100  # the Hub's viewer reads a whole group at a time
_GROUPS_PER_FILE = 25  # about 400 MB of COCO


class _ImageFile(NamedTuple):
    image_id: int | str
    path: str
    digest: bytes | None  # of the user's file, of which `path` may be a converted copy


@accept_fields(ExportSpec)
def export(spec: ExportSpec) -> Path:
    """Write a copy of a dataset that contains no local paths, for upload to the Hub.

    Args:
        spec: The dataset and the output directory.

    Returns:
        The output directory.

    Raises:
        ZsvqaError: The output is not empty, rows or images were modified, or image ids contain local directories.
    """
    dataset, output_directory, with_images = Prepared.open(spec.prepared), to_path(spec.out), spec.with_images
    dataset.check_intact()
    images = dataset.read_images()
    images = images.filter(images["merged_into"].is_null())
    if local := find_local_ids(images["image_id"], images["name"]):
        raise ZsvqaError(
            f"The image ids of {dataset.root} would publish local directory names: {format_examples(local, 3)}. "
            "Prepare its source into a new directory, which gets ids without them, and export that."
        )
    files = _verify_image_files(dataset, images) if with_images else []
    manifest = replace(dataset.manifest, reference_type=dataset.reference_type)  # the lmms-eval tasks read it
    manifest = _remove_local_paths(manifest, has_images=with_images)
    with create_directory_atomically(output_directory) as directory:
        schema = _write_rows(dataset, directory)
        _write_image_names(images, directory / EXPORT_IMAGE_NAMES)
        images_digest = (
            _write_images(files, images["image_id"].type, directory / EXPORT_IMAGES) if with_images else None
        )
        write_lmms_tasks(directory, {name: list(record.rows) for name, record in manifest.configs.items()})
        write_json(directory / EXPORT_MANIFEST_NAME, manifest)
        (directory / "README.md").write_text(format_export_card(manifest, schema, images_digest), "utf-8")
    return output_directory


def _remove_local_paths(manifest: Manifest, *, has_images: bool) -> Manifest:
    """Return the manifest without machine-specific fields."""
    source = replace(manifest.source, location=None)
    return replace(
        manifest,
        source=source,
        has_images=has_images,
        image_roots=[],
        base_directory=None,
        data_dir="",
        files={},
        spacy_model_directory=None,
    )


def _write_rows(dataset: Prepared, directory: Path) -> pa.Schema:
    for config, record in dataset.manifest.configs.items():
        (directory / config).mkdir()
        columns = list_text_columns(several_references=dataset.manifest.several_references, config=config)
        for split in record.rows:
            rows, path = dataset.read(config, split, columns), directory / config / f"{split}.parquet"
            pq.write_table(rows, path, row_group_size=ROWS_PER_GROUP)
            if (skipped := dataset.read_skipped(config, split, columns)) is not None:
                pq.write_table(skipped, get_skipped_path(path))
    return rows.schema


def _write_image_names(images: pa.Table, path: Path) -> None:
    """Write the images' base names if they differ from the ids, so that `images=` can locate the files."""
    names = pc.replace_substring_regex(images["name"], r"^.*[/\\]", "")
    is_unique = pc.count_distinct(names).as_py() == len(names)
    if is_unique and not names.equals(images["image_id"]):
        pq.write_table(pa.table({"image_id": images["image_id"], "name": names}), path)


def _verify_image_files(dataset: Prepared, images: pa.Table) -> list[_ImageFile]:
    """Return the image files, or raise if one changed: it might now duplicate another."""
    paths, rows = dataset.image_paths(), images.filter(images["path"].is_valid()).to_pylist()
    originals = [row["original"] or row["path"] for row in rows]
    files = list(zip(rows, originals, hash_files(originals), strict=True))
    if changed := [file for row, file, content in files if row["digest"] not in (None, (content or b"").hex())]:
        raise ZsvqaError(
            f"Images have changed or gone since they were attached: {format_examples(changed)}. "
            f"Attach them again by preparing {dataset.root} with `images=`."
        )
    require_decodable_images([row["path"] for row in rows if not row["digest"]])
    return [_ImageFile(row["image_id"], paths[row["image_id"]], content) for row, _, content in files]


def _write_images(images: list[_ImageFile], id_type: pa.DataType, directory: Path) -> str:
    """Write the images without metadata, and return a digest of the written files.

    Files that differ only in metadata get a trailing counter, which decoders ignore. Otherwise preparing the export
    would treat them as duplicates and select different rows.
    """
    directory.mkdir()
    schema = pa.schema({"image_id": id_type, "image": pa.struct({"bytes": pa.binary(), "path": pa.string()})})
    files = split_batches(split_batches(images, _IMAGES_PER_GROUP), _GROUPS_PER_FILE)
    numbers: defaultdict[bytes, dict[bytes | None, int]] = defaultdict(dict)  # of each image's distinct files

    def encode_image(image: _ImageFile) -> dict[str, object]:
        content = strip_metadata(image.path)
        previous = numbers[hash_bytes(content)]
        if number := previous.setdefault(image.digest, len(previous)):
            content += b"\0%d" % number
        return {"image_id": image.image_id, "image": {"bytes": content}}

    with show_progress(label="Copying images", total=len(images)) as bar:
        for number, groups in enumerate(files):
            with pq.ParquetWriter(directory / f"{number:05d}-of-{len(files):05d}.parquet", schema) as file:
                for group in groups:
                    file.write_table(pa.Table.from_pylist(list(map(encode_image, group)), schema))
                    bar.update(len(group))
    return hash_json([hash_file(file) for file in sorted(directory.iterdir())])
