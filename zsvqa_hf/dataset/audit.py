"""Auditing a prepared directory: each config's invariants and statistics, recomputed from its rows."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from itertools import combinations
from pathlib import Path
from typing import NamedTuple, TypedDict

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from zsvqa_hf.dataset.attach import Images
from zsvqa_hf.dataset.layout import compute_fingerprint, hash_row_groups
from zsvqa_hf.dataset.manifest import NO_IMAGE, ConfigRecord, Manifest
from zsvqa_hf.dataset.migrations import add_split_counts, has_earlier_split
from zsvqa_hf.dataset.prepared import Prepared
from zsvqa_hf.dataset.splitting import SplitCorpus, list_text_columns
from zsvqa_hf.errors import ZsvqaError
from zsvqa_hf.io.digests import hash_files
from zsvqa_hf.io.hashing import hash_json
from zsvqa_hf.io.ids import find_duplicate_ids, normalize_ids
from zsvqa_hf.io.records import read_json, write_json
from zsvqa_hf.specs.base import accept_fields
from zsvqa_hf.specs.dataset import AuditSpec
from zsvqa_hf.splits import CONFIGS, PAPER_CONFIG, STANDARD
from zsvqa_hf.splits.config import SplitConfig, TypeWords
from zsvqa_hf.splits.invariants import (
    PARTITION_BITS,
    Invariant,
    Lexicon,
    StoredConfig,
    StoredSplit,
    is_in,
    make_invariant,
)
from zsvqa_hf.splits.locations import flatten_references, has_training_answer
from zsvqa_hf.version import __version__

AUDIT_NAME = "audit.json"
UNREADABLE_IMAGES = "Every image file is readable, so that copies can be checked"
_REBUILD_HINT = "Prepare the dataset again."


class RareWords(TypedDict):
    """A row of the paper's Table 2."""

    threshold: int
    with_function_words: int
    held_out: int


class SplitStatistics(TypedDict):
    """A column of the paper's Table 3, and the upper bound for a model that only predicts training answers."""

    questions: int
    images: int
    types: dict[str, int]
    unseen_in_question: int  # rows with a held-out word in the question alone
    unseen_in_answer: int
    unseen_in_both: int
    best_closed_accuracy: float
    best_closed_arithmetic_mpt: float


class ConfigAudit(TypedDict):
    invariants: list[Invariant]
    splits: dict[str, SplitStatistics]
    rare_words: dict[str, RareWords]
    dropped: dict[str, int]  # rows, by reason
    seen_under_another_type: float | None  # held-out rows all of whose held-out words occur in training


class Audit(TypedDict):
    """What `zsvqa audit --json` prints. Shares and accuracies are percentages."""

    holds: bool
    configs: dict[str, ConfigAudit]
    unavailable: dict[str, str]
    notes: list[str]


class _AuditInputs(msgspec.Struct):
    """The key of audit.json that identifies what was audited, other than the files that the manifest lists."""

    inputs_digest: str | None = None


class _Split(NamedTuple):
    usable: StoredSplit  # the rows that load
    full_split: StoredSplit  # with those that were excluded


class _Config(NamedTuple):
    splits: dict[str, _Split]
    fingerprint: str


@dataclass(frozen=True)
class _FullSplits(Mapping[str, dict[str, StoredSplit]]):
    """The full splits of each config, loaded on access."""

    names: list[str]
    load_config: Callable[[str], _Config]

    def __getitem__(self, name: str) -> dict[str, StoredSplit]:
        return {split: rows.full_split for split, rows in self.load_config(name).splits.items()}

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)


@accept_fields(AuditSpec)
def audit(spec: AuditSpec) -> Audit:
    """Check each config's invariants on the stored rows, and compute the statistics of its splits.

    Args:
        spec: The dataset.

    Returns:
        The report that `zsvqa audit --json` prints. `holds` is true if no invariant is violated.

    Raises:
        ZsvqaError: The dataset is missing or damaged.
    """
    prepared = Prepared.open(spec.prepared)
    lexicon = _build_lexicon(prepared.manifest)

    def read_config(name: str) -> _Config:
        with ThreadPoolExecutor(2) as pool:
            jobs = {
                split: pool.submit(_read_split, prepared, name, split, lexicon)
                for split in prepared.get_config(name).rows
            }
        fingerprint = compute_fingerprint({split: job.result()[1] for split, job in jobs.items()})
        return _Config({split: job.result()[0] for split, job in jobs.items()}, fingerprint)

    if (images := _rehash_images(prepared)).attached:
        images = images.assign_groups()
    return _audit_configs(add_split_counts(prepared, *prepared.configs), lexicon, read_config, images)


def audit_corpus(manifest: Manifest, corpus: SplitCorpus, images: Images) -> Audit:
    """Audit rows before they are stored. Each row is indexed once for all configs."""
    lexicon = _build_lexicon(manifest)
    all_rows = StoredSplit.from_table(corpus.rows, lexicon)

    def select_config(name: str) -> _Config:
        rows, record, splits = corpus.configs[name], manifest.configs[name], {}
        declared = None if rows.held_out_words is None else lexicon.find(rows.held_out_words)
        for code, split in enumerate(CONFIGS[name].splits):
            usable = full_split = all_rows.take(rows.get_indices(code), declared)
            if split in record.skipped_rows:
                full_split = all_rows.take(np.flatnonzero(rows.split == code), declared)
            splits[split] = _Split(usable, full_split)
        return _Config(splits, record.fingerprint)

    report = _audit_configs(manifest, lexicon, select_config, images)
    # An earlier release's split is kept on purpose: its violations are listed, but do not fail `prepare`.
    report["holds"] |= has_earlier_split(manifest)
    return report


def record_audit(directory: Path, report: Audit, manifest: Manifest, images: Images) -> None:
    """Store the result of `audit_corpus` with the rows in `directory`."""
    digest = None if has_earlier_split(manifest) else _hash_audit_inputs(manifest, images)
    write_json(directory / AUDIT_NAME, {**report, "inputs_digest": digest})


def load_current_audit(prepared: Prepared) -> Audit:
    """Return the recorded audit if the rows, manifest, images and release are unchanged, and else audit again."""
    if AUDIT_NAME in prepared.manifest.files and prepared.has_files_as_written():
        recorded_digest = read_json(prepared.data / AUDIT_NAME, _AuditInputs, hint=_REBUILD_HINT).inputs_digest
        if recorded_digest == _hash_audit_inputs(prepared.manifest, _rehash_images(prepared)):
            return read_recorded_audit(prepared)
    return audit(prepared)


def read_recorded_audit(prepared: Prepared) -> Audit:
    """Read the audit that `prepare` stored with the rows."""
    return read_json(prepared.data / AUDIT_NAME, Audit, hint=_REBUILD_HINT)


def _hash_audit_inputs(manifest: Manifest, images: Images) -> str:
    records = msgspec.structs.replace(manifest, data_dir="", files={})
    return hash_json(__version__, records, images.table["digest"].drop_null().to_pylist())


def _build_lexicon(manifest: Manifest) -> Lexicon:
    records = manifest.configs
    return Lexicon({name: records[name].types for name in records}, {name: records[name].words for name in records})


def _read_split(prepared: Prepared, config: str, split: str, lexicon: Lexicon) -> tuple[_Split, list[str]]:
    """Read a split and hash its row groups."""
    columns = list_text_columns(several_references=prepared.manifest.several_references, config=config)
    rows, path = prepared.read_full_split(config, split, columns), prepared.get_split_path(config, split)
    if set(rows.column_names) != set(columns) or any(column.null_count for column in rows.columns):
        raise ZsvqaError(f"{path} has lost columns or values. Prepare the dataset again.")
    if not set(rows["question_type"].unique().to_pylist()) <= set(lexicon.types):
        raise ZsvqaError(f"{path} has types that the manifest lacks. Prepare the dataset again.")
    usable = full_split = StoredSplit.from_table(rows, lexicon)
    if split in prepared.get_config(config).skipped_rows:
        usable = StoredSplit.from_table(rows := prepared.read(config, split, columns), lexicon)
    return _Split(usable, full_split), hash_row_groups(rows)


def _rehash_images(prepared: Prepared) -> Images:
    """Return the images with the current digests of their files. A file that is missing has none."""
    images = Images.from_prepared(prepared)
    if not images.attached:
        return images
    files = pc.coalesce(images.table["original"], images.table["path"], "").to_pylist()
    digests = [digest and digest.hex() for digest in hash_files(files)]
    return images.replace_columns(digest=pa.array(digests, pa.string()))


def _audit_configs(
    manifest: Manifest, lexicon: Lexicon, load_config: Callable[[str], _Config], images: Images
) -> Audit:
    # Auditing a config needs at most `standard` and one other config of its family, so only these stay in memory.
    load_config = lru_cache(3)(load_config)
    full_splits, configs = _FullSplits(list(manifest.configs), load_config), {}
    for name, record in manifest.configs.items():
        source = list(full_splits[STANDARD].values())
        splits, fingerprint = load_config(name)
        config, usable = CONFIGS[name], {split: rows.usable for split, rows in splits.items()}
        holds_out = config.holds_out != "nothing"
        # As in the paper's Table 3, a config that holds nothing out is described by the paper's words.
        word_partitions = lexicon.get_partition_table(
            name if holds_out else PAPER_CONFIG, in_every_type=config.holds_out == "in every type"
        )
        stored = StoredConfig(
            config,
            full_splits[name],
            full_splits,
            source,
            word_partitions,
            record.types,
            lexicon,
            not record.missing_rows,
        )
        invariants = [*_check_integrity(record, usable, fingerprint), *config.invariants(stored)]
        if images.attached and not (config.keeps_source_split and manifest.source.has_split is not False):
            invariants.append(_check_duplicate_images(config, usable, images))
        trained = flatten_references(usable["train"].answers).unique()
        configs[name] = ConfigAudit(
            invariants=invariants,
            splits={split: _describe_split(rows, trained, word_partitions, lexicon) for split, rows in usable.items()},
            rare_words={question_type: _count_rare_words(words) for question_type, words in record.types.items()},
            dropped=_count_dropped_rows(record, stored) if holds_out else {},
            seen_under_another_type=_compute_seen_percentage(usable, word_partitions) if record.types else None,
        )
    return Audit(
        holds=all(invariant["holds"] for config in configs.values() for invariant in config["invariants"]),
        configs=configs,
        unavailable=manifest.unavailable,
        notes=manifest.list_notes(),
    )


def _check_integrity(record: ConfigRecord, splits: dict[str, StoredSplit], fingerprint: str) -> list[Invariant]:
    ids = pa.chunked_array([chunk for rows in splits.values() for chunk in rows.question_ids.chunks])
    return [
        make_invariant(
            "The rows match the manifest's fingerprint", [] if fingerprint == record.fingerprint else [fingerprint]
        ),
        make_invariant("No question occurs twice", find_duplicate_ids(normalize_ids(ids))),
    ]


def _check_duplicate_images(config: SplitConfig, splits: dict[str, StoredSplit], images: Images) -> Invariant:
    """Check for near-duplicates across splits. If a file cannot be compared, the check fails."""
    ids = {split: rows.image_ids.unique() for split, rows in splits.items()}
    labels = {split: images.get_labels(ids[split], "group") for split in splits}
    if unreadable := [image for split in splits for image in ids[split].filter(labels[split] < 0).to_pylist()]:
        return make_invariant(UNREADABLE_IMAGES, unreadable)
    copies = [
        image
        for first, second in combinations(splits, 2)
        if first == "train" or config.separate_evaluation_images
        for image in ids[second].filter(np.isin(labels[second], labels[first])).to_pylist()
    ]
    return make_invariant("No image has a copy or near-duplicate in another split", copies)


def _count_rare_words(words: TypeWords) -> RareWords:
    held_out = len(words.validation) + len(words.test)
    return RareWords(
        threshold=words.threshold, with_function_words=len(words.function_words) + held_out, held_out=held_out
    )


def _describe_split(
    rows: StoredSplit, trained: pa.Array, word_partitions: np.ndarray, lexicon: Lexicon
) -> SplitStatistics:
    is_held_out = rows.get_occurrence_partitions(word_partitions) > 0
    in_question, in_answer = rows.mask_rows(is_held_out & ~rows.in_answer), rows.mask_rows(is_held_out & rows.in_answer)
    answerable = has_training_answer(rows.answers, trained)
    counts = np.bincount(rows.row_type)
    present = np.flatnonzero(counts)
    per_type = np.bincount(rows.row_type, answerable)[present] / counts[present]
    return SplitStatistics(
        questions=len(rows),
        images=len(rows.image_ids.unique()),
        types={lexicon.types[t]: int(counts[t]) for t in present},
        unseen_in_question=int((in_question & ~in_answer).sum()),
        unseen_in_answer=int((in_answer & ~in_question).sum()),
        unseen_in_both=int((in_question & in_answer).sum()),
        best_closed_accuracy=_compute_percentage(answerable),
        best_closed_arithmetic_mpt=_compute_percentage(per_type),
    )


def _count_dropped_rows(record: ConfigRecord, stored: StoredConfig) -> dict[str, int]:
    """Count the source rows that are in no split, each under the first reason that applies."""
    counts: Counter[str] = Counter()
    for rows in stored.source:
        unused = ~is_in(rows.question_ids, *(split.question_ids for split in stored.splits.values()))
        for reason, applies in stored.config.drop_reasons(stored, rows).items():
            counts[reason] += int(np.count_nonzero(unused & applies))
            unused &= ~applies
    excluded = {reason: sum(rows.values()) for reason, rows in record.excluded_rows.items()}
    return {**counts, "no usable image": excluded.pop(NO_IMAGE, 0), **excluded}


def _compute_seen_percentage(splits: dict[str, StoredSplit], word_partitions: np.ndarray) -> float:
    """Return the percentage of held-out rows all of whose held-out words occur in some training row."""
    trained = np.bincount(splits["train"].word, minlength=word_partitions.shape[1]) > 0
    held_out = [splits[name] for name in PARTITION_BITS]
    return _compute_percentage(
        ~np.concatenate(
            [
                rows.mask_rows((rows.get_occurrence_partitions(word_partitions) > 0) & ~trained[rows.word])
                for rows in held_out
            ]
        )
    )


def _compute_percentage(values: np.ndarray) -> float:
    return 100 * float(values.sum()) / max(len(values), 1)
