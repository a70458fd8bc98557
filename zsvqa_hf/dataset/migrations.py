"""Migrations of datasets that earlier releases stored. Each returns a new value and leaves its arguments unchanged."""

import dataclasses
import re
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from zsvqa_hf.dataset.cleaning import is_unspaced
from zsvqa_hf.dataset.manifest import NO_IMAGE, ConfigRecord, Manifest
from zsvqa_hf.errors import format_count
from zsvqa_hf.sources.answers import ReferenceType, infer_reference_type
from zsvqa_hf.sources.rows import DEFAULT_QUESTION_TYPE
from zsvqa_hf.splits import CONFIGS, METHOD_VERSION, STANDARD
from zsvqa_hf.splits.config import TRAIN, Assignment, HeldOutWord, TokenizedCorpus
from zsvqa_hf.splits.standard import assign_images
from zsvqa_hf.splits.words import rank_values

if TYPE_CHECKING:
    from zsvqa_hf.dataset.prepared import Prepared


def add_exclusion_reasons(manifest: Manifest, *, is_export: bool) -> Manifest:
    """Add the reason for excluded rows. 0.1.0 only excluded rows without an image, and did not export them."""

    def migrate(record: ConfigRecord) -> ConfigRecord:
        if record.excluded_rows or not record.skipped_rows:
            return record
        if is_export:
            return replace(record, missing_rows=record.skipped_rows, skipped_rows={})
        return replace(record, excluded_rows={NO_IMAGE: record.skipped_rows})

    return replace(manifest, configs={name: migrate(record) for name, record in manifest.configs.items()})


def add_split_counts(prepared: "Prepared", *configs: str) -> Manifest:
    """Return the manifest with `question_types` and `shared_images` counted for those `configs` that lack them."""
    records = dict(prepared.manifest.configs)
    for name in configs:
        if prepared.get_config(name).question_types is not None:
            continue
        types, images = prepared.read(name, prepared.get_reported_split(name), ["question_type", "image_id"]).columns
        shared_count = 0
        if CONFIGS[name].keeps_source_split:
            shared_count = pc.is_in(images.unique(), prepared.read(name, "train", ["image_id"])[0].unique()).true_count
        records[name] = replace(records[name], question_types=len(types.unique()), shared_images=shared_count)
    return replace(prepared.manifest, configs=records)


def read_reference_type(prepared: "Prepared") -> ReferenceType:
    """Return the recorded reference type, or else infer it from the stored references."""
    manifest = prepared.manifest
    if manifest.reference_type or not manifest.several_references:
        return manifest.reference_type or "single"
    parts = [prepared.read_full_split(STANDARD, split, ["answers"]) for split in manifest.configs[STANDARD].rows]
    return infer_reference_type(pa.concat_tables(parts)["answers"].combine_chunks())


def read_held_out_words(prepared: "Prepared", config: str) -> dict[str, HeldOutWord]:
    """Return a config's word records. If only word lists are stored, derive them without parts of speech."""
    record = prepared.get_config(config)
    if not (words := _list_undescribed_words(record)):
        return record.words
    train = prepared.read(config, "train", ["question_words", "answer_words"])
    training_words = {word for column in train.columns for word in pc.list_flatten(column).unique().to_pylist()}
    return {word: HeldOutWord(None, word in training_words) for word in sorted(words)}


def add_word_records(record: ConfigRecord, split_codes: np.ndarray, corpus: TokenizedCorpus) -> ConfigRecord:
    """Add `words`, with parts of speech, to a record that only has word lists by question type."""
    if not (words := _list_undescribed_words(record)):
        return record
    held_out_mask = np.array([word in words for word in corpus.words.vocabulary], bool)
    return replace(record, words=corpus.describe_words(Assignment(split_codes, held_out_mask)))


def _list_undescribed_words(record: ConfigRecord) -> set[str]:
    if record.words:
        return set()
    return {word for words in record.types.values() for word in (*words.validation, *words.test)}


def add_source_details(manifest: Manifest, rows: pa.Table, standard_split_codes: np.ndarray) -> Manifest:
    """Infer the source's `has_split` and `notes` from the rows, if the manifest does not record them."""
    if manifest.source.has_split is not None:
        return manifest
    generated_codes = assign_images(rank_values(rows["image_id"])[1], manifest.settings.seed)
    has_split = not np.array_equal(generated_codes == TRAIN, standard_split_codes == TRAIN)
    notes = []
    if unspaced_count := int(is_unspaced(rows).sum()):
        notes.append(
            f"{format_count(unspaced_count, 'row')} in a script without spaces, such as Chinese, had entire sentences "
            "tokenized as single words. Prepare the source into a new directory."
        )
    return replace(manifest, source=replace(manifest.source, has_split=has_split, notes=notes))


def enable_image_groups(prepared: "Prepared") -> "Prepared":
    """Separate near-duplicates in a dataset that gets its first images. One that had images keeps its rows."""
    if prepared.manifest.has_images:
        return prepared
    records = {
        name: replace(record, separates_near_duplicates=True) for name, record in prepared.manifest.configs.items()
    }
    return dataclasses.replace(prepared, manifest=replace(prepared.manifest, configs=records))


def has_earlier_split(manifest: Manifest) -> bool:
    """Whether a config was split by an earlier release, whose guarantees are weaker than the current invariants."""
    has_image_groups = all(record.separates_near_duplicates for record in manifest.configs.values())
    return manifest.versions.get("method") != str(METHOD_VERSION) or not has_image_groups


def reword_card_notes(card_text: str) -> str:
    """Update the wording of generated notes, so that they are not preserved as a user's edits."""
    return re.sub(r"(?m)^\*\*Rows of (.+) were left out: ", r"**Excluded rows of \1: ", card_text)


def has_uncleaned_rows(manifest: Manifest) -> bool:
    """Whether the rows were stored by method 1, which did not clean them."""
    return manifest.versions.get("method") == "1"


def list_incomparable_columns(manifest: Manifest, stored_rows: pa.Table) -> set[str]:
    """Return the columns that may differ from the source because method 1 recognized fewer headers."""
    if not has_uncleaned_rows(manifest):
        return set()
    columns = {"answers"}
    if np.array_equal(stored_rows["question_id"], np.arange(len(stored_rows))):
        columns.add("question_id")
    if stored_rows["question_type"].unique().to_pylist() == [DEFAULT_QUESTION_TYPE]:
        columns.add("question_type")
    return columns
