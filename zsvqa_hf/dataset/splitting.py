"""A corpus with each config's row assignment, computed from a source or read from a prepared dataset."""

from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Self

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from zsvqa_hf.dataset.attach import Images
from zsvqa_hf.dataset.manifest import BEYOND_FOLDS, COPIED_IMAGE, NO_IMAGE, UNPAIRED, ConfigRecord, get_family
from zsvqa_hf.dataset.migrations import add_word_records
from zsvqa_hf.dataset.prepared import Prepared
from zsvqa_hf.errors import ZsvqaError
from zsvqa_hf.io.hashing import generate_random_keys
from zsvqa_hf.splits import CONFIGS, PAIRED, STANDARD, WORD_FOLD
from zsvqa_hf.splits.config import TRAIN, UNUSED, InsufficientDataError, TokenizedCorpus
from zsvqa_hf.splits.words import rank_values

# In their stored order. `answers` exists only with several references, and `image` is added on writing.
_COLUMNS = (
    "question_id",
    "image_id",
    "question",
    "question_type",
    "answer",
    "answers",
    "question_words",
    "answer_words",
)


def list_text_columns(*, several_references: bool, config: str = STANDARD) -> list[str]:
    """Return a config's columns, except for `image`."""
    columns = [name for name in _COLUMNS if name != "answers" or several_references]
    return columns if CONFIGS[config].holds_out == "nothing" else [*columns, "held_out_words"]


@dataclass(frozen=True)
class ConfigRows:
    """One config's part of a corpus. Each array has an element for every row of the corpus."""

    split: np.ndarray  # see `Assignment`
    held_out_words: pa.Array | pa.ChunkedArray | None
    excluded_mask: np.ndarray
    record: ConfigRecord

    def get_indices(self, code: int, *, excluded: bool = False) -> np.ndarray:
        return np.flatnonzero((self.split == code) & (self.excluded_mask == excluded))

    def has_assignment_of(self, other: Self | None) -> bool:
        if other is None or not np.array_equal(self.split, other.split):
            return False
        if self.held_out_words is other.held_out_words:
            return True
        used = np.flatnonzero(self.split != UNUSED)
        first, second = (pa.table([rows.held_out_words], ["words"])[0].take(used) for rows in (self, other))
        return bool(first == second.cast(first.type))


@dataclass(frozen=True)
class SplitCorpus:
    """The configs of a corpus. They share one table of `rows`, sorted by question id, to limit memory use."""

    rows: pa.Table
    configs: dict[str, ConfigRows] = field(default_factory=dict)
    unavailable: dict[str, str] = field(default_factory=dict)

    @classmethod
    def from_tokenized(cls, tokenized: TokenizedCorpus) -> Self:
        corpus, words = cls(tokenized.rows).add_missing_configs(tokenized), tokenized.words
        rows = corpus.rows.append_column("question_words", words.decode(words.question_words))
        rows = rows.append_column("answer_words", words.decode(words.answer_words))
        rows = rows.select(list_text_columns(several_references="answers" in rows.column_names))
        ids = rows["question_id"]
        if not pc.any(pc.greater(ids[:-1], ids[1:])).as_py():
            return replace(corpus, rows=rows)
        order = pc.sort_indices(ids).to_numpy()
        configs = {
            name: replace(
                config,
                split=config.split[order],
                held_out_words=config.held_out_words and config.held_out_words.take(order),
            )
            for name, config in corpus.configs.items()
        }
        return replace(corpus, rows=rows.take(order), configs=configs)

    @classmethod
    def from_prepared(cls, prepared: Prepared) -> Self:
        rows = read_stored_rows(prepared)
        configs = {}
        for name, record in prepared.manifest.configs.items():
            holds_out = CONFIGS[name].holds_out != "nothing"
            columns = ["question_id", "held_out_words"] if holds_out else ["question_id"]
            parts = [prepared.read_full_split(name, split, columns) for split in record.rows]
            stored = pa.concat_tables(parts)
            indices = pc.index_in(rows["question_id"], stored["question_id"])
            # An unused row has index -1, which selects the appended last element.
            codes = np.repeat([*range(len(parts)), UNUSED], [*map(len, parts), 1]).astype(np.int8)
            excluded_rows = [
                np.arange(len(part)) >= count for part, count in zip(parts, record.rows.values(), strict=True)
            ]
            index = indices.fill_null(-1).to_numpy()
            words = stored["held_out_words"].take(indices).combine_chunks() if holds_out else None
            configs[name] = ConfigRows(codes[index], words, np.concatenate([*excluded_rows, [False]])[index], record)
        return cls(rows, configs, prepared.manifest.unavailable)

    def add_missing_configs(self, tokenized: TokenizedCorpus) -> Self:
        """Add missing configs and word records. Existing assignments are unchanged."""
        configs = {
            name: replace(rows, record=add_word_records(rows.record, rows.split, tokenized))
            for name, rows in self.configs.items()
        }
        unavailable = dict(self.unavailable)
        missing = {name: CONFIGS[name] for name in tokenized.specs if name not in configs and name not in unavailable}
        with ThreadPoolExecutor(3) as pool:  # NumPy and the tagger work outside the GIL
            jobs = {name: pool.submit(_build_config, name, tokenized) for name in missing}
        for name, job in jobs.items():
            try:
                configs[name] = job.result()
            except InsufficientDataError as error:
                if not missing[name].optional:
                    raise
                unavailable[name] = str(error)
        return replace(self, configs={n: configs[n] for n in tokenized.specs if n in configs}, unavailable=unavailable)

    def remove_families(self, families: Collection[str]) -> Self:
        """Return the corpus without the configs of `families`."""
        return replace(
            self,
            configs={name: rows for name, rows in self.configs.items() if get_family(name) not in families},
            unavailable={name: text for name, text in self.unavailable.items() if get_family(name) not in families},
        )

    def list_changed_configs(self, other: Self) -> list[str]:
        """Return the configs that `other`, which has the same rows, lacks or assigns differently."""
        return [name for name, rows in self.configs.items() if not rows.has_assignment_of(other.configs.get(name))]

    def _label_images(self, images: Images) -> dict[str, np.ndarray]:
        """Return for each config an integer per row, which is equal for images that the config treats as one."""
        get_labels = cache(lambda column: images.get_labels(self.rows["image_id"], column))
        return {
            name: get_labels("group" if rows.record.separates_near_duplicates else "digest")
            for name, rows in self.configs.items()
        }

    def exclude_unusable_rows(self, image_table: Images, *, source_has_split: bool) -> Self:
        """Exclude the rows whose image is unusable or has a copy in a later split."""
        reasons = {}
        for name, images in self._label_images(image_table).items():
            rows = self.configs[name]
            config, usable = CONFIGS[name], (rows.split != UNUSED) & (images >= 0)
            latest = np.zeros(images.max() + 1, np.int8)
            np.maximum.at(latest, images[usable], rows.split[usable])
            must_differ = (rows.split == TRAIN) | config.separate_evaluation_images
            must_differ &= not (config.keeps_source_split and source_has_split)
            copied = usable & must_differ & (rows.split < latest[images])
            reasons[name] = {NO_IMAGE: (rows.split != UNUSED) & (images < 0), COPIED_IMAGE: copied}
        for family, reason in (PAIRED, UNPAIRED), (WORD_FOLD, BEYOND_FOLDS):
            self._balance_configs({name: reasons[name] for name in reasons if get_family(name) == family}, reason)
        configs = {}
        for name, rows in self.configs.items():
            counts = {
                reason: _count_by_split(name, rows.split[mask]) for reason, mask in reasons[name].items() if mask.any()
            }
            record = msgspec.structs.replace(rows.record, excluded_rows=counts)
            configs[name] = replace(rows, excluded_mask=np.any(list(reasons[name].values()), axis=0), record=record)
        return replace(self, configs=configs)

    def _balance_configs(self, reasons: dict[str, dict[str, np.ndarray]], reason: str) -> None:
        """Add exclusions to `reasons` until its configs have equally many training rows of each type."""
        if not any(mask.any() for masks in reasons.values() for mask in masks.values()):
            return
        types, keys = rank_values(self.rows["question_type"])[1], generate_random_keys(len(self.rows), 0, "unpaired")
        training_masks = {
            name: (self.configs[name].split == TRAIN) & ~np.any(list(masks.values()), axis=0)
            for name, masks in reasons.items()
        }
        allowed = np.min(
            [np.bincount(types[rows], minlength=types.max() + 1) for rows in training_masks.values()], axis=0
        )
        for name, training_mask in training_masks.items():
            rows = np.flatnonzero(training_mask)
            is_control = np.asarray(pc.list_value_length(self.configs[name].held_out_words))[rows] == 0
            rows = rows[np.lexsort((keys[rows], is_control, types[rows]))]  # control rows are excluded first
            rank = np.arange(len(rows)) - np.searchsorted(types[rows], types[rows])
            reasons[name][reason] = np.bincount(rows[rank >= allowed[types[rows]]], minlength=len(types)) > 0

    def count_rows(self, image_table: Images) -> Self:
        """Store the counts in each config's record, and mark configs with an empty split as unavailable."""
        types, configs, unavailable = rank_values(self.rows["question_type"])[1], {}, dict(self.unavailable)
        for name, images in self._label_images(image_table).items():
            rows = self.configs[name]
            splits, counts = CONFIGS[name].splits, _count_by_split(name, rows.split[~rows.excluded_mask])
            if empty := [split for split in splits if split not in counts]:
                reason = f"No question in {name}'s {empty[0]} split has a usable image of its own. Check `images=`"
                if not CONFIGS[name].optional:
                    raise ZsvqaError(f"{reason}.")
                unavailable[name] = f"{reason}, and prepare the source into a new directory."
                continue
            reported = rows.get_indices(len(splits) - 1)
            may_share = CONFIGS[name].keeps_source_split
            shared = np.intersect1d(images[reported], images[rows.get_indices(TRAIN)]) if may_share else ()
            record = msgspec.structs.replace(
                rows.record,
                fingerprint="",
                rows=counts,
                skipped_rows=_count_by_split(name, rows.split[rows.excluded_mask]),
                question_types=int(np.count_nonzero(np.bincount(types[reported]))),
                shared_images=len(shared),
            )
            configs[name] = replace(rows, record=record)
        return replace(self, configs=configs, unavailable=unavailable)


def group_images(tokenized: TokenizedCorpus, images: Images) -> None:
    """Make the splitters assign each group of near-duplicates as one image.

    A group takes the index of its last image, and the indices of its other images remain unused. The image count and
    all other indices, from which the seeded assignment follows, are therefore the same as without groups.
    """
    if not (images.attached and images.count_near_duplicates()):
        return
    row_image = tokenized.words.row_image
    labels = images.get_labels(tokenized.rows["image_id"], "group")
    last_indices = np.zeros(len(images.table) + 1, row_image.dtype)
    np.maximum.at(last_indices, labels, row_image)
    tokenized.words = replace(tokenized.words, row_image=np.where(labels >= 0, last_indices[labels], row_image))


def read_stored_rows(prepared: Prepared) -> pa.Table:
    """Read every source row of a prepared dataset, sorted by question id."""
    columns = list_text_columns(several_references=prepared.manifest.several_references)
    parts = [prepared.read_full_split(STANDARD, split, columns) for split in prepared.get_config(STANDARD).rows]
    return pa.concat_tables(parts).combine_chunks().sort_by("question_id")


def _build_config(name: str, tokenized: TokenizedCorpus) -> ConfigRows:
    assignment = tokenized.get_assignment(name)
    record = ConfigRecord(
        types=assignment.types, words=tokenized.describe_words(assignment), separates_near_duplicates=True
    )
    return ConfigRows(assignment.split, assignment.held_out_words, np.zeros(len(assignment.split), bool), record)


def _count_by_split(config: str, codes: np.ndarray) -> dict[str, int]:
    counts = {split: int(np.count_nonzero(codes == code)) for code, split in enumerate(CONFIGS[config].splits)}
    return {split: count for split, count in counts.items() if count}
