"""Writing a prepared dataset.

Rows are written to `data/<digest>/` first, then the card and the manifest are switched to it. An interrupted write
leaves the previous dataset valid, and `datasets`, which keys its cache on the card, is never stale.
"""

import shutil
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from zsvqa_hf.dataset.attach import Images
from zsvqa_hf.dataset.audit import audit_corpus, record_audit
from zsvqa_hf.dataset.card import write_prepared_card
from zsvqa_hf.dataset.layout import (
    BUNDLED_IMAGES,
    IMAGES_NAME,
    MANIFEST_NAME,
    ROWS_PER_GROUP,
    compute_fingerprint,
    get_skipped_path,
    hash_row_groups,
)
from zsvqa_hf.dataset.manifest import Manifest
from zsvqa_hf.dataset.splitting import ConfigRows, SplitCorpus
from zsvqa_hf.io.digests import hash_file
from zsvqa_hf.io.files import PARTIAL_SUFFIX, write_atomically
from zsvqa_hf.io.hashing import hash_json
from zsvqa_hf.io.progress import show_progress
from zsvqa_hf.io.records import write_json
from zsvqa_hf.splits import CONFIGS, get_unseen_config

_PARQUET_OPTIONS = {"write_statistics": False, "write_batch_size": 16_384}  # both only for speed


def store_dataset(
    root: Path, manifest: Manifest, corpus: SplitCorpus, images: Images, replaced: Manifest | None
) -> None:
    """Write the rows and their audit, and complete the `manifest`. `replaced` is the current manifest of `root`."""
    if images.attached:
        corpus = corpus.exclude_unusable_rows(images, source_has_split=bool(manifest.source.has_split))
    corpus = corpus.count_rows(images)
    records = {name: rows.record for name, rows in corpus.configs.items()}
    manifest = msgspec.structs.replace(manifest, configs=records, unavailable=corpus.unavailable)
    staging = root / "data" / f".new{PARTIAL_SUFFIX}"
    shutil.rmtree(staging, ignore_errors=True)
    try:
        manifest = _write_data(staging, manifest, corpus, images)
        name = hash_json([record.fingerprint for record in manifest.configs.values()], images.table["path"].to_pylist())
        data_dir, file_digests = f"data/{name}", {}
        for file in sorted(path for path in staging.rglob("*") if path.is_file()):
            relative = file.relative_to(staging)
            file_digests[relative.as_posix()] = (hash_file(file) or b"").hex()
            (root / data_dir / relative).parent.mkdir(parents=True, exist_ok=True)
            file.replace(root / data_dir / relative)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    manifest = msgspec.structs.replace(manifest, data_dir=data_dir, files=file_digests)
    write_prepared_card(root, manifest, corpus.rows.schema, replaced)
    write_json(root / MANIFEST_NAME, manifest)

    for old in (root / "data").glob("[0-9a-f]" * len(name)):
        if old.name != name:
            shutil.rmtree(old)
    if bundled_files := list((root / BUNDLED_IMAGES).glob("[0-9a-f]" * 32)):
        used = set(images.table["digest"].to_pylist())
        for file in bundled_files:
            if file.name not in used:
                file.unlink()


def _write_data(directory: Path, manifest: Manifest, corpus: SplitCorpus, images: Images) -> Manifest:
    """Write the data files, and return the manifest with the fingerprint of each config."""
    indices = pc.index_in(corpus.rows["image_id"], images.table["image_id"]).to_numpy()
    paths = images.table["path"].combine_chunks() if images.attached else pa.nulls(len(images.table), pa.string())
    writer = _Writer(corpus.rows, paths, indices)
    files: dict[tuple[str, str], Path] = {}
    jobs: dict[tuple[str, str], Future[list[str]]] = {}
    copies = {}
    with ThreadPoolExecutor(2) as pool:
        for name, rows in corpus.configs.items():
            for code, split in enumerate(CONFIGS[name].splits):
                files[name, split] = path = directory / name / f"{split}.parquet"
                if len(excluded_rows := rows.get_indices(code, excluded=True)):
                    writer.write(get_skipped_path(path), rows, excluded_rows)
                if (paired_config := get_unseen_config(name)) != name and _has_same_split(
                    rows, corpus.configs[paired_config], code
                ):
                    copies[name, split] = paired_config, split
                else:
                    jobs[name, split] = pool.submit(writer.write, path, rows, rows.get_indices(code))
        audit_report = audit_corpus(manifest, corpus, images)
        digests = {key: job.result() for key, job in show_progress(jobs.items(), label="Writing")}
    for key, paired_key in copies.items():
        digests[key] = digests[paired_key]
        with write_atomically(files[key]) as partial:
            shutil.copyfile(files[paired_key], partial)
    with write_atomically(directory / IMAGES_NAME) as partial:
        pq.write_table(images.table, partial)
    records = {}
    for name, record in manifest.configs.items():
        fingerprint = compute_fingerprint({split: digests[name, split] for split in record.rows})
        records[name] = msgspec.structs.replace(record, fingerprint=fingerprint)
    manifest = msgspec.structs.replace(manifest, configs=records)
    record_audit(directory, audit_report, manifest, images)
    return manifest


def _has_same_split(first: ConfigRows, second: ConfigRows, code: int) -> bool:
    return first.held_out_words is second.held_out_words and np.array_equal(
        first.get_indices(code), second.get_indices(code)
    )


@dataclass(frozen=True)
class _Writer:
    rows: pa.Table
    paths: pa.Array
    image_indices: np.ndarray  # each row's index in `paths`

    def write(self, path: Path, config: ConfigRows, row_indices: np.ndarray) -> list[str]:
        """Write the selected rows of a config, and return the digest of each row group."""
        table, digests = self.rows, []
        if config.held_out_words is not None:
            table = table.append_column("held_out_words", config.held_out_words)
        schema = self._add_image_column(table[:0], row_indices[:0]).schema
        with write_atomically(path) as partial, pq.ParquetWriter(partial, schema, **_PARQUET_OPTIONS) as file:
            for start in range(0, len(row_indices), ROWS_PER_GROUP):
                part = row_indices[start : start + ROWS_PER_GROUP]
                digests += hash_row_groups(group := table.take(part))
                file.write_table(self._add_image_column(group, part))
        return digests

    def _add_image_column(self, group: pa.Table, row_indices: np.ndarray) -> pa.Table:
        """Add an `Image` column with paths only, so that no image content is stored."""
        paths = self.paths.take(self.image_indices[row_indices])
        fields = [pa.nulls(len(paths), pa.binary()), paths]
        image = pa.StructArray.from_arrays(fields, ["bytes", "path"], mask=paths.is_null())
        return group.add_column(group.column_names.index("image_id") + 1, "image", image)
