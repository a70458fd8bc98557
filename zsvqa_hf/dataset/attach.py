"""Attaching images: locating, validating and hashing their files."""

import logging
import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from zsvqa_hf.dataset.layout import BUNDLED_IMAGES, build_image_table
from zsvqa_hf.dataset.near_duplicates import group_near_duplicates
from zsvqa_hf.dataset.prepared import Prepared
from zsvqa_hf.dataset.thumbnails import get_converted_path, load_thumbnails
from zsvqa_hf.errors import ZsvqaError
from zsvqa_hf.io.digests import hash_files
from zsvqa_hf.io.files import get_cache_directory, to_paths, write_atomically
from zsvqa_hf.io.images import describe_image_errors, find_image_errors
from zsvqa_hf.sources.corpus import Source
from zsvqa_hf.sources.download import download_images
from zsvqa_hf.sources.images import TDIUC_EXTRA, ImageId, find_images, find_named_images, get_image_origin
from zsvqa_hf.specs.dataset import ImageOptions

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ImageSearch:
    """The image options of a call, and the image directories that a previous call recorded."""

    options: ImageOptions
    previous_roots: Sequence[Path] = ()

    @property
    def roots(self) -> list[Path]:
        return to_paths(self.options.images)

    def add_previous_roots(self, previous: Prepared) -> Self:
        roots = [root for root in map(Path, previous.manifest.image_roots) if root.exists()]
        return replace(self, previous_roots=[*self.previous_roots, *roots])

    def list_roots(self) -> list[str]:
        return list(dict.fromkeys(str(root.absolute()) for root in (*self.roots, *self.previous_roots)))


@dataclass(frozen=True)
class Images:
    """The table of `Prepared.read_images`. Once images are `attached`, one without a path has been skipped."""

    table: pa.Table
    attached: bool = False

    @classmethod
    def from_rows(cls, rows: pa.Table) -> Self:
        if "image_name" not in rows.column_names:
            return cls(build_image_table(rows["image_id"].unique().sort()))
        images = rows.group_by(["image_id", "image_name"]).aggregate([]).sort_by("image_id")
        return cls(build_image_table(images["image_id"], name=images["image_name"]))

    @classmethod
    def from_prepared(cls, prepared: Prepared) -> Self:
        return cls(prepared.read_images(), prepared.manifest.has_images)

    def replace_columns(self, **columns: Any) -> Self:
        ids, *others = self.table.columns
        kept = dict(zip(self.table.column_names[1:], others, strict=True))
        return replace(self, table=build_image_table(ids, **kept | columns))

    def copy_file_columns(self, previous: Self) -> Self:
        """Return the images with the paths and digests that `previous` has for them."""
        known = previous.table.take(pc.index_in(self.table["image_id"], previous.table["image_id"]))
        files = {name: known[name] for name in ("path", "original", "digest")}
        if self.table["image_id"] == previous.table["image_id"]:
            files["group"] = known["group"]
        return replace(self.replace_columns(**files), attached=previous.attached)

    def clear_file_columns(self) -> Self:
        table = self.table
        return type(self)(build_image_table(table["image_id"], name=table["name"], merged_into=table["merged_into"]))

    def merge_duplicates(self) -> Self:
        """Merge images with identical content into the one with the lowest id."""
        ids = self.table["image_id"]
        firsts = ids.take(pc.index_in(self.table["digest"], self.table["digest"], skip_nulls=True))
        return self.replace_columns(merged_into=pc.if_else(pc.equal(firsts, ids), None, firsts))

    def merge_ids(self, rows: pa.Table) -> pa.Table:
        """Replace the id of each duplicate image in `rows` by its `merged_into`."""
        if self.table["merged_into"].null_count == len(self.table):
            return rows
        merged_into = self.table["merged_into"].take(pc.index_in(rows["image_id"], self.table["image_id"]))
        ids = pc.coalesce(merged_into, rows["image_id"])
        return rows.set_column(rows.column_names.index("image_id"), "image_id", ids)

    def find_diverged_duplicates(self) -> list[str]:
        """Return the paths of merged duplicates whose content is no longer identical."""
        merged = self.table.filter(self.table["merged_into"].is_valid())
        others = self.table["digest"].take(pc.index_in(merged["merged_into"], self.table["image_id"]))
        return merged["path"].filter(pc.not_equal(merged["digest"], others)).to_pylist()

    def assign_groups(self) -> Self:
        """Compare the pixels of the image files, and fill the `group` column."""
        digests, files = self.table["digest"], pc.coalesce(self.table["original"], self.table["path"])
        paths = dict(zip(digests.to_pylist(), files.to_pylist(), strict=True))
        paths.pop(None, None)
        file_indices = pc.index_in(digests, pa.array(paths, pa.string())).fill_null(-1).to_numpy()
        labels = np.append(group_near_duplicates(paths), -1)[file_indices]
        last_indices = np.zeros(len(paths) + 1, np.int64)
        np.maximum.at(last_indices, labels, np.arange(len(labels)))
        return self.replace_columns(group=self.table["image_id"].take(pa.array(last_indices[labels], mask=labels < 0)))

    def get_labels(self, ids: pa.ChunkedArray, column: Literal["digest", "group"]) -> np.ndarray:
        """Return an integer per id that is equal where `column` is, and -1 for a skipped image."""
        indices = pc.index_in(ids, self.table["image_id"])
        if self.attached:
            indices = pc.index_in(self.table[column], self.table[column], skip_nulls=True).take(indices)
        return indices.fill_null(-1).to_numpy()

    def count_near_duplicates(self) -> int:
        """Count the distinct files in excess of one per group."""
        return int(pc.count_distinct(self.table["digest"]).as_py() - pc.count_distinct(self.table["group"]).as_py())

    def copy_cached_images(self, directory: Path, previous_directory: Path | None = None) -> tuple[Self, str | None]:
        """Copy into `directory` the images whose only file is in the cache or in `previous_directory`.

        Returns:
            The updated images, and the absolute path of `directory` if it bundles any image.
        """
        if not self.attached:
            return self, None
        base_directory = directory.resolve() / BUNDLED_IMAGES
        transient = [
            get_cache_directory("images") / "embedded",
            get_cache_directory("images") / "exported",
            base_directory,
        ]
        transient += [previous_directory.resolve() / BUNDLED_IMAGES] if previous_directory else []
        prefixes = (*(f"{root}{os.sep}" for root in transient), *(f"{root.as_posix()}/" for root in transient))
        columns, has_any = self.table.select(["path", "original", "digest"]).to_pydict(), False
        for index, content in enumerate(columns["digest"]):
            files = columns["original" if columns["original"][index] else "path"]
            if content and files[index].startswith(prefixes):
                _link_or_copy(Path(files[index]), base_directory / content)
                files[index], has_any = str(base_directory / content), True
        images = self.replace_columns(**{name: pa.array(values, pa.string()) for name, values in columns.items()})
        return images, str(directory.resolve()) if has_any else None


def _link_or_copy(file: Path, target: Path) -> None:
    if not (target.exists() and target.stat().st_size == file.stat().st_size):
        with write_atomically(target, sync=False) as partial:
            try:
                partial.hardlink_to(file)
            except OSError:  # another file system
                shutil.copyfile(file, partial)


def attach_images(before: Images, source_format: str, search: ImageSearch, source: Source | None) -> Images:
    """Locate, hash, validate and group the current files of the images in `before`."""
    ids = before.table["image_id"].to_pylist()
    names = dict(zip(ids, before.table["name"].to_pylist(), strict=True))
    known = {row["image_id"]: row for row in before.table.filter(before.table["path"].is_valid()).to_pylist()}
    paths = _locate_images(
        names, {i: row["original"] or row["path"] for i, row in known.items()}, source_format, search, source
    )

    # A few images in the source, such as TDIUC's own, do not mean that the user wants images yet.
    if not (before.attached or search.roots or search.options.download_images or 2 * len(paths) > len(ids)):
        if any(get_image_origin(image_id, source_format) != TDIUC_EXTRA for image_id in paths):
            logger.warning("The source has only %s of its %s images, so none is attached.", len(paths), len(ids))
        return before.replace_columns(path=pa.array(map(paths.get, ids), pa.string())) if paths or known else before

    file_digests = zip(paths, hash_files(list(paths.values())), strict=True)
    digests = {image_id: (content or b"").hex() for image_id, content in file_digests}
    errors, copies = _check_images(paths, digests, known)
    if errors := errors | {image_id: "missing" for image_id in ids if image_id not in paths}:
        files = {i: paths.get(i) or names[i] or f"id {i}" for i in sorted(errors)}
        listing = describe_image_errors(
            ((files[i], f"{get_image_origin(i, source_format)} images, {errors[i]}") for i in files), len(ids)
        )
        skipped_before = before.attached and known.keys().isdisjoint(errors)
        if not (search.options.skip_bad_images or skipped_before) or len(errors) == len(ids):
            hint = "Pass their directory as `images=`, or leave their questions out with `skip_bad_images=True`."
            raise ZsvqaError(f"{listing}\n{hint}")
        logger.warning("%s\nTheir questions are excluded, and every result will say so.", listing)

    def build_column(values: dict[ImageId, str]) -> pa.Array:
        return pa.array([None if i in errors else values.get(i) for i in ids], pa.string())

    originals = {image_id: paths[image_id] for image_id in copies}
    images = before.replace_columns(
        path=build_column(paths | copies), original=build_column(originals), digest=build_column(digests)
    )
    images = replace(images, attached=True)
    is_grouped = before.table["group"].null_count == before.table["digest"].null_count
    return images if is_grouped and images.table["digest"] == before.table["digest"] else images.assign_groups()


def _locate_images(
    names: dict[ImageId, str | None],
    previous: dict[ImageId, str],
    source_format: str,
    search: ImageSearch,
    source: Source | None,
) -> dict[ImageId, str]:
    """Search in order: `images=`, previous roots, the source, previous paths, downloads."""
    paths = find_images(names, search.roots, source_format)
    paths |= find_images(names, search.previous_roots, source_format, located_ids=paths)
    if source:
        paths = (find_named_images(names, source.base) if source.base else {}) | paths
        paths |= find_images(names, source.image_roots, source_format, located_ids=paths, in_source=True)
    paths |= {image_id: path for image_id, path in previous.items() if image_id not in paths and Path(path).is_file()}
    if search.options.download_images:
        archives = download_images(
            [i for i in names if i not in paths], source_format, skip_unavailable=search.options.skip_bad_images
        )
        paths |= find_images(names, archives, source_format, located_ids=paths)
    return paths


def _check_images(
    paths: dict[ImageId, str], digests: dict[ImageId, str], known: dict[ImageId, dict[str, Any]]
) -> tuple[dict[ImageId, str], dict[ImageId, str]]:
    """Return the error of each unusable image, and an RGB copy of each that `datasets` would decode as blank.

    Content that `known` or the cache records as decodable is not decoded again.
    """
    copies = {row["digest"]: row["path"] for row in known.values() if row["original"] and Path(row["path"]).exists()}
    valid_digests = {row["digest"] for row in known.values() if not row["original"]} | copies.keys()
    unchecked = {digests[image_id]: path for image_id, path in paths.items() if digests[image_id] not in valid_digests}
    thumbnails, indices = load_thumbnails(unchecked)
    is_converted = thumbnails["is_converted"][indices[indices >= 0]]
    decoded = list(compress(unchecked, indices >= 0))
    copies |= {digest: str(get_converted_path(digest)) for digest in compress(decoded, is_converted)}
    valid_digests.update(decoded)
    failed = [path for image_id, path in paths.items() if digests[image_id] not in valid_digests]
    errors = dict.fromkeys(failed, "damaged") | find_image_errors(failed)
    return (
        {image_id: errors[path] for image_id, path in paths.items() if path in errors},
        {image_id: copies[content] for image_id, content in digests.items() if content in copies},
    )
