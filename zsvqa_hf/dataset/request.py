"""A request to split a source, and its comparison with an existing dataset."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import msgspec
import pyarrow.compute as pc

from zsvqa_hf.dataset import migrations
from zsvqa_hf.dataset.attach import Images
from zsvqa_hf.dataset.cleaning import anonymize_image_ids, drop_unspaced_rows
from zsvqa_hf.dataset.manifest import Manifest, SplitSettings
from zsvqa_hf.dataset.prepared import Prepared
from zsvqa_hf.dataset.splitting import read_stored_rows
from zsvqa_hf.io.files import to_path
from zsvqa_hf.sources import is_local, open_source
from zsvqa_hf.sources.corpus import Corpus, Source
from zsvqa_hf.specs.dataset import DatasetSpec
from zsvqa_hf.splits import STANDARD
from zsvqa_hf.splits.thresholds import parse_thresholds
from zsvqa_hf.splits.word_list import read_held_out_words
from zsvqa_hf.text.spacy_model import DEFAULT_MODEL, has_fingerprint, load_model


def get_source_location(source: Any) -> str | None:
    """Return the path of a source's first file, or its name, or None for an in-memory source."""
    if isinstance(source, Mapping) and source:
        first = next(iter(source.values()))
        return get_source_location(first[0] if isinstance(first, list | tuple) and first else first)
    if is_local(source):
        return str(to_path(source).resolve())
    return str(source) if isinstance(source, str | Path) else None


def resolve_settings(spec: DatasetSpec, stored: SplitSettings | None) -> SplitSettings:
    """Return the `stored` settings, or the defaults, with those that `spec` gives. `spacy_model` is not resolved."""
    provided = {
        "seed": spec.seed,
        "thresholds": parse_thresholds(spec.thresholds) if spec.thresholds else None,
        "columns": None if spec.columns is None else {name: header or "" for name, header in spec.columns.items()},
        "source_config": spec.source_config,
        "reference_type": spec.reference_type,
        "fold_count": spec.folds and int(spec.folds),
        "held_out_words": read_held_out_words(spec.held_out_words) if spec.held_out_words else None,
    }
    settings = stored or SplitSettings(seed=0, thresholds="default", spacy_model="")
    return msgspec.structs.replace(settings, **{name: value for name, value in provided.items() if value is not None})


def get_stored_model(manifest: Manifest) -> str:
    """Return the name or directory of the spaCy model that made a split."""
    return manifest.spacy_model_directory or manifest.settings.spacy_model.partition(" ")[0]


@dataclass(frozen=True)
class SplitRequest:
    """A source and its split settings. The rows and the spaCy model are loaded lazily."""

    source: Source
    location: str | None
    model: str
    is_model_provided: bool
    settings: SplitSettings  # `spacy_model` is the stored fingerprint, or empty

    @classmethod
    def from_spec(cls, spec: DatasetSpec, stored: Manifest | None) -> Self:
        """Open the source. Each setting that `spec` omits is taken from the `stored` manifest."""
        source, settings = spec.inputs, resolve_settings(spec, stored.settings if stored else None)
        if not isinstance(source, Source):
            source = open_source(
                source, settings.columns, "split", config=settings.source_config, reference_type=settings.reference_type
            )
        model = str(spec.spacy_model or (get_stored_model(stored) if stored else DEFAULT_MODEL))
        return cls(source, get_source_location(spec.inputs), model, bool(spec.spacy_model), settings)

    @cached_property
    def raw_corpus(self) -> Corpus:
        return self.source.read()

    @cached_property
    def corpus(self) -> Corpus:
        corpus = drop_unspaced_rows(self.raw_corpus)
        return replace(corpus, rows=anonymize_image_ids(corpus.rows))

    def has_settings_of(self, existing: Manifest) -> bool:
        """Compare settings: an installed spaCy model by name (upgrades keep the split), a directory by weights."""
        if existing.settings.clear_updatable() != self.settings.clear_updatable():
            return False
        if not self.is_model_provided:
            return True
        if to_path(self.model).is_dir():
            return has_fingerprint(load_model(self.model), existing.settings.spacy_model)
        return existing.settings.spacy_model.startswith(f"{self.model} ")

    def has_rows_of(self, existing: Prepared) -> bool:
        """Whether `existing` contains the same rows, regardless of file format and row order."""
        corpus = self.raw_corpus if migrations.has_uncleaned_rows(existing.manifest) else self.corpus
        rows, images = corpus.rows, Images.from_prepared(existing)
        if Images.from_rows(rows).table.select(["image_id", "name"]) != images.table.select(["image_id", "name"]):
            return False
        rows, stored = (
            images.merge_ids(rows),
            read_stored_rows(existing).drop_columns(["question_words", "answer_words"]),
        )
        if existing.manifest.source.has_split or "in_training" in rows.column_names:
            training = existing.read_full_split(STANDARD, "train", ["question_id"])["question_id"]
            stored = stored.append_column("in_training", pc.is_in(stored["question_id"], training))
        compared = {*rows.column_names, *stored.column_names} - {"image_name"}
        compared -= migrations.list_incomparable_columns(existing.manifest, stored)
        if not compared <= {*rows.column_names} & {*stored.column_names}:
            return False
        order = [(name, "ascending") for name in sorted(compared - {"answers"})]
        return bool(rows.select(sorted(compared)).sort_by(order) == stored.select(sorted(compared)).sort_by(order))
