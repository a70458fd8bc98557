"""Derive, validate and merge the image ids of a table."""

import logging
import os
from collections import defaultdict
from itertools import product
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from zsvqa_hf.errors import ZsvqaError, format_examples
from zsvqa_hf.io.arrow import combine_chunks, dictionary_encode, from_numpy, take, to_numpy, to_string_array
from zsvqa_hf.io.columns import Column
from zsvqa_hf.io.ids import find_duplicate_ids
from zsvqa_hf.sources.images import IMAGE_SUFFIXES, find_unique_suffix_depth
from zsvqa_hf.sources.rows import RowBuffer

logger = logging.getLogger(__name__)


def resolve_image_ids(rows: RowBuffer) -> None:
    """Normalize `image_id`. If it is missing, use the shortest unique path suffix of each `image_name`."""
    if "image_id" not in rows.columns:
        names, codes = dictionary_encode(rows.columns["image_name"])
        depth = find_unique_suffix_depth(names)
        rows.columns["image_id"] = take(to_string_array(["/".join(name.split("/")[-depth:]) for name in names]), codes)
    ids = rows.parse_ids("image_id")
    rows.columns["image_id"] = from_numpy(ids)
    if ids.dtype == object:  # as distinct ids, 7 and 0007 could put one image in both training and evaluation
        unpadded = pc.replace_substring_regex(rows.columns["image_id"].unique(), r"^0+(\d+)$", r"\1")
        if len(duplicates := find_duplicate_ids(np.array(unpadded.to_pylist(), object))):
            raise ZsvqaError(
                f"{rows.origin}: image_id is written with and without leading zeros ({format_examples(duplicates)}). "
                "Use one format for all ids."
            )


def list_image_directories(directory: Path) -> list[Path]:
    """List the subdirectories in which the images of a table in `directory` are searched by default."""
    return [path for path in sorted(directory.iterdir()) if path.name.lower() in ("images", "imgs") and path.is_dir()]


def reject_image_aliases(rows: RowBuffer, base: Path) -> None:
    """Reject names that may denote one image, because they could be assigned to different splits.

    Such names differ only in letter case, an omitted suffix or omitted parent directories. They are accepted if both
    are files relative to `base`, since their content is then compared.
    """
    column = rows.columns["image_id" if "image_id" in rows.columns else "image_name"]
    if to_numpy(pc.ascii_is_alnum(column)).all():  # neither suffixes nor directories
        return
    roots = [base, *list_image_directories(base)]

    def is_file(name: str) -> bool:
        return any(os.path.isfile(root / name) for root in roots)  # noqa: PTH113

    distinct_names = column.unique()
    stems = pc.replace_substring_regex(pc.utf8_lower(distinct_names), r"^.*[/\\]|\..*$", "")
    stem_codes = to_numpy(stems.dictionary_encode().indices)
    groups = defaultdict(list)
    for name in take(distinct_names, np.bincount(stem_codes)[stem_codes] > 1).to_pylist():
        stem, _, suffix = name.rpartition(".")
        stem, suffix = (stem, suffix.lower()) if suffix.lower() in IMAGE_SUFFIXES else (name, "")
        groups[stem.replace("\\", "/").lower()].append((name, suffix.replace("jpeg", "jpg")))
    for stem, names in groups.items():
        if len(names) == 1 and "/" not in stem:
            continue
        parts = stem.split("/")
        for other_stem in filter(groups.__contains__, ("/".join(parts[start:]) for start in range(len(parts)))):
            for (name, suffix), (other, other_suffix) in product(names, groups[other_stem]):
                has_other_format = suffix and other_suffix and suffix != other_suffix
                are_case_sensitive_ids = other_stem == stem and not (suffix or other_suffix)
                if name == other or has_other_format or are_case_sensitive_ids:
                    continue
                if not (is_file(name) and is_file(other)):
                    raise ZsvqaError(
                        f"{rows.origin}: {name!r} and {other!r} may be the same image. Use one name for each image. "
                        "If they differ, add a column `image_id` with a distinct number for each."
                    )


def merge_image_ids_by_file(rows: RowBuffer) -> None:
    """Give all rows with the same image file the smallest of their ids, because splits separate images by id."""
    ids = Column.from_values(combine_chunks(rows.columns["image_id"])).sort()
    names, file_codes = dictionary_encode(rows.columns["image_name"])
    file_by_id = np.zeros(len(ids.values), file_codes.dtype)
    file_by_id[ids.codes[::-1]] = file_codes[::-1]
    has_conflict = file_by_id[ids.codes] != file_codes
    rows.reject(
        has_conflict,
        "one image_id refers to different images",
        "Give each image a unique id, also across splits.",
        "image_id",
    )
    if merged_count := len(ids.values) - len(names):
        logger.warning(
            "%s: %s image ids were merged with another id that has the same file.", rows.origin, f"{merged_count:,}"
        )
        first_id_codes = np.unique(file_by_id, return_index=True)[1]
        rows.columns["image_id"] = take(pa.array(ids.values, rows.columns["image_id"].type), first_id_codes[file_codes])
