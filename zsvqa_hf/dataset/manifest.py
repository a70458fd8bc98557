"""The manifest of a prepared dataset or an export, and the warnings that apply to results on it."""

from typing import Literal, Self

import msgspec

from zsvqa_hf.result_warnings import ResultWarning
from zsvqa_hf.sources.answers import ReferenceType
from zsvqa_hf.splits import CONFIGS, PAIRED, STANDARD, WORD_FOLD, find_spec, list_specs
from zsvqa_hf.splits.config import HeldOutWord, TypeWords
from zsvqa_hf.splits.family import SplitParameters, WordList

FORMAT_VERSION = 1

# The reasons for excluding rows after the split is made. They are stored keys.
NO_IMAGE = "without a usable image"
COPIED_IMAGE = "whose image has a copy in a later split"
UNPAIRED = "beyond the paired config's number"
BEYOND_FOLDS = "beyond the other folds' number"


def get_family(config: str) -> str | None:
    return spec.family if (spec := find_spec(config)) else None


def is_fold(config: str) -> bool:
    return get_family(config) == WORD_FOLD


class SourceRecord(msgspec.Struct, kw_only=True, frozen=True):
    name: str
    kind: str  # the source format: tdiuc, vqa or table
    digest: str  # of the input
    location: str | None = None  # None in memory, and in an export
    synthetic: bool = False
    full_tdiuc: bool = False
    has_split: bool | None = None  # the source defines a split; None if not recorded
    renumbered_questions: int = 0  # training questions whose id also occurred in validation
    notes: list[str] = []
    columns: dict[str, str] = {}  # the header of each standard column, whether given or inferred


class SplitSettings(msgspec.Struct, kw_only=True, frozen=True):
    seed: int
    thresholds: str | dict[str, int]  # default, paper, auto, or a number for each type
    spacy_model: str  # its name, version and digest
    columns: dict[str, str] = {}  # an empty header ignores the column
    source_config: str | None = None
    reference_type: Literal["votes", "alternatives"] | None = None  # as given; None if inferred
    fold_count: int | None = None
    held_out_words: WordList = ()

    def list_configs(self) -> list[str]:
        """Return the configs that these settings define."""
        return [spec.config_name for spec in list_specs(SplitParameters(fold_count=self.fold_count))]

    def clear_updatable(self) -> Self:
        """Return only the settings that cannot change without splitting the source again."""
        return msgspec.structs.replace(self, reference_type=None, fold_count=None, held_out_words=())

    def list_changed_families(self, other: Self) -> list[str]:
        """Return the split families whose fold count or word list differs in `other`."""
        if self.held_out_words != other.held_out_words:
            return [PAIRED, WORD_FOLD]
        return [WORD_FOLD] if self.fold_count != other.fold_count else []


class ConfigRecord(msgspec.Struct, kw_only=True, frozen=True):
    fingerprint: str = ""  # of the rows in each split; independent of image paths
    rows: dict[str, int] = {}
    skipped_rows: dict[str, int] = {}  # excluded, and stored beside their split
    excluded_rows: dict[str, dict[str, int]] = msgspec.field(default={}, name="set_aside")  # the same, by reason
    missing_rows: dict[str, int] = msgspec.field(default={}, name="absent_rows")  # excluded, and not in the export
    question_types: int | None = None  # in the reported split
    shared_images: int = 0  # between training and the reported split
    separates_near_duplicates: bool = False  # else only identical files are kept out of each other's splits
    types: dict[str, TypeWords] = {}  # where words are held out by type and word partition
    words: dict[str, HeldOutWord] = {}  # all that are held out


class Manifest(msgspec.Struct, kw_only=True, frozen=True):
    format_version: int = FORMAT_VERSION
    source: SourceRecord
    settings: SplitSettings
    versions: dict[str, str]  # of the software that made the split
    language: str  # of the spaCy tokenizer
    several_references: bool = False  # the rows have `answers`
    reference_type: ReferenceType | None = None  # None if not recorded
    has_images: bool = False
    image_roots: list[str] = []  # as given to `images=`, and searched again when none is given
    base_directory: str | None = msgspec.field(default=None, name="home")  # at write time, if it bundles images
    spacy_model_directory: str | None = None  # if `spacy_model=` was a directory
    data_dir: str = ""  # relative to the prepared directory
    files: dict[str, str] = {}  # the digest of each file in `data_dir`
    configs: dict[str, ConfigRecord] = {}
    unavailable: dict[str, str] = {}  # the reason for each config that could not be built
    unused_words: dict[str, str] = {}  # the reason for each word of the user's list that is not held out

    def list_warnings(self, config: str) -> list[ResultWarning]:
        """Return the warnings that apply to every result on `config`."""
        warnings = [ResultWarning("source_rows", note) for note in self.source.notes]
        if self.source.synthetic:
            warnings.append(
                ResultWarning("synthetic_data", "The data is synthetic: these figures say nothing about TDIUC.")
            )
        record, split = self.configs[config], CONFIGS[config].splits[-1]
        for reason, rows in (*record.excluded_rows.items(), (NO_IMAGE, record.missing_rows)):
            if counts := ", ".join(f"{count:,} of {name}" for name, count in rows.items()):
                warnings.append(ResultWarning("excluded_rows", f"Excluded rows of {config} {reason}: {counts}."))
        if record.shared_images:
            message = (
                f"{config} keeps the source's own split, which shares images: {record.shared_images:,} of "
                f"{split} also occur in training, so its scores may be too high."
            )
            warnings.append(ResultWarning("shared_images", message))
        row_count, total_row_count = sum(record.rows.values()), sum(self.configs[STANDARD].rows.values())
        if 2 * row_count < total_row_count:
            message = f"Most rows are lost in {config}: it keeps only {row_count:,} of {total_row_count:,}."
            warnings.append(ResultWarning("few_rows_retained", message))
        types = max(len(other.types) for other in self.configs.values())
        if record.question_types and 2 * record.question_types < types:
            message = (
                f"Most question types are lost in {config}: its {split} split has only {record.question_types} of "
                f"{types}, so a mean per type covers only those."
            )
            warnings.append(ResultWarning("few_types_retained", message))
        return warnings

    def list_notes(self) -> list[str]:
        """Return the distinct warning messages of all configs."""
        return list(dict.fromkeys(str(warning) for config in self.configs for warning in self.list_warnings(config)))
