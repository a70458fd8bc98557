"""The source format for question tables, in files or in memory, and their digest."""

import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from zsvqa_hf.errors import ZsvqaError, format_examples
from zsvqa_hf.io.arrow import from_numpy
from zsvqa_hf.io.digests import hash_files
from zsvqa_hf.io.hashing import hash_json, hash_table
from zsvqa_hf.io.tables import describe_table
from zsvqa_hf.sources.corpus import Corpus, Source, SourceFormat, SourceRequest, get_cached_digest
from zsvqa_hf.sources.table_ids import list_image_directories
from zsvqa_hf.sources.table_reader import TablePart, TableReader


def open_tables(
    parts: Sequence[TablePart], request: SourceRequest, name: str, origin: str, image_roots: list[Path]
) -> Source:
    """Open several tables as one source.

    Args:
        parts: The tables and their splits.
        request: The options of `open_source`.
        name: The name of the source.
        origin: The description of the source in error messages.
        image_roots: Where to search for images. If empty, any `images` or `imgs` directory next to a table is used.

    Raises:
        ZsvqaError: If `parts` is empty, or `request` maps an unknown column.
    """
    if not parts:
        raise ZsvqaError("The source contains no table. Pass a file or a table for each split.")
    files = [part.table.absolute() for part in parts if isinstance(part.table, Path)]
    base = Path(os.path.commonpath([file.parent for file in files])) if files else Path.cwd()
    reader = TableReader(parts, request, origin, base)
    read = cache(reader.read_corpus)

    def hash_rows() -> str:
        return _hash_corpus(read(), reader.provided_columns)

    def compute_digest() -> str:
        if len(files) < len(parts):
            return hash_rows()
        paths = list(map(str, files))
        inputs = [paths, hash_files(paths), [part.split for part in parts], request]
        # Never cache the digest of a table with embedded images: reading it restores them if the cache was cleared.
        return get_cached_digest(inputs, hash_rows, lambda: not reader.image_converter.names_by_hash)

    directories = [path for parent in dict.fromkeys(f.parent for f in files) for path in list_image_directories(parent)]
    return Source(name, read, compute_digest, image_roots or directories, base)


def _hash_corpus(corpus: Corpus, provided_columns: Sequence[str]) -> str:
    """Hash the rows as dataset format 1 did: these columns in this order, with row indices for generated ids."""
    rows = corpus.rows
    provided = [name for name in ("question_id", "question_type", "image_id") if name in provided_columns]
    names = ["question", "answer", *provided, "image_name", "question_type", "image_id", "in_training", "question_id"]
    if "question_id" not in provided:
        rows = rows.drop_columns("question_id").append_column("question_id", from_numpy(np.arange(len(rows))))
    checksum = hash_table(rows, filter(rows.column_names.__contains__, dict.fromkeys(names)))
    return hash_json(checksum, hash_table(rows, ["answers"])) if "answers" in rows.column_names else checksum


def _open_source(source: Any, request: SourceRequest) -> Source:
    if not isinstance(source, dict):
        name = source.name.partition(".")[0] if isinstance(source, Path) else "dataset"
        return open_tables([TablePart(source)], request, name, describe_table(source), [])
    parts = [TablePart(table, split) for split, tables in source.items() for table in tables]
    files = [part.table for part in parts if isinstance(part.table, Path)]
    name = files[0].resolve().parent.name if files else "dataset"
    return open_tables(parts, request, name, format_examples(files, 3) or "the dataset", [])


FORMAT = SourceFormat(lambda source, request: True, _open_source)
