"""The questions that predictions are scored against: those of a source or a prepared split, or a sample of them."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pyarrow as pa

from zsvqa_hf.errors import ZsvqaError
from zsvqa_hf.io.columns import Column, ListColumn
from zsvqa_hf.io.hashing import hash_integers
from zsvqa_hf.io.ids import hash_ids, normalize_ids
from zsvqa_hf.io.tables import describe_table
from zsvqa_hf.metrics import ReferenceArrays, ReferenceType, SampleSize
from zsvqa_hf.result_warnings import ResultWarning
from zsvqa_hf.scoring.breakdown import HeldOut
from zsvqa_hf.sources import read_references
from zsvqa_hf.splits import CONFIGS

if TYPE_CHECKING:
    from zsvqa_hf.dataset.prepared import Prepared

POOLED = "validation+test"


@dataclass(frozen=True)
class Sample(SampleSize):
    """A stratified sample, selected by a hash of the seed and the question ids.

    Args:
        per_type: The maximum number of questions of each type.
        seed: The seed of the selection.
    """

    def __post_init__(self) -> None:
        if self.per_type < 1:
            raise ZsvqaError(f"A sample needs at least 1 question of each type, not {self.per_type}.")

    def rows(self, question_ids: Any, question_types: Any) -> np.ndarray:
        """Select the sample. A larger sample contains a smaller one with the same seed.

        Args:
            question_ids: Each question's id.
            question_types: Each question's type.

        Returns:
            The sorted row indices of the sample.
        """
        types = Column.from_values(question_types).codes
        order = np.lexsort((hash_integers(hash_ids(normalize_ids(question_ids)) ^ np.uint64(self.seed % 2**64)), types))
        rank_in_type = np.arange(len(order)) - np.searchsorted(types[order], types[order])
        return np.sort(order[rank_in_type < self.per_type])


@dataclass(frozen=True)
class References:
    """Each question's id, references, type and image."""

    question_ids: np.ndarray
    answers: ListColumn
    types: Column  # sorted
    images: np.ndarray | None
    name: str  # for messages
    split: str | None = None  # CONFIG/SPLIT@FINGERPRINT, for the rows of a prepared dataset
    warnings: list[ResultWarning] = field(default_factory=list)
    unlabelled: Sequence[str] = ()  # the ids of questions that were excluded because they have no reference
    held_out: HeldOut | None = None
    sample: Sample | None = None
    full_split: Self | None = None  # before sampling
    reference_type: ReferenceType = "single"  # of the whole dataset
    # For "question" or "image", returns `question_id` and that column, or None if the source lacks it.
    read_column: Callable[[str], pa.Table | None] | None = None

    @classmethod
    def from_table(cls, rows: pa.Table, name: str, warnings: Sequence[ResultWarning], split: str | None = None) -> Self:
        images = normalize_ids(rows["image_id"]) if "image_id" in rows.column_names else None
        warnings = list(warnings)
        if images is None:
            warnings.append(ResultWarning("no_image_ids", f"There are no intervals, because {name} has no image ids."))
        answers = ListColumn.from_values(rows["answers" if "answers" in rows.column_names else "answer"])
        types = Column.from_values(rows["question_type"]).sort()
        return cls(normalize_ids(rows["question_id"]), answers, types, images, name, split, warnings)

    @classmethod
    def from_source(
        cls,
        source: Any,
        columns: Mapping[str, str | None] | None = None,
        config: str | None = None,
        split: str | None = None,
        reference_type: ReferenceType | None = None,
    ) -> Self:
        """Read the references of any source that `prepare` accepts, or of one of the source's configs and splits."""
        corpus = read_references(source, columns, config, split, reference_type)
        warnings = [ResultWarning("source_rows", message) for message in corpus.notes]

        def read_column(name: str) -> pa.Table | None:
            name = "image_name" if name == "image" else name
            return corpus.rows.select(["question_id", name]) if name in corpus.rows.column_names else None

        return replace(
            cls.from_table(corpus.rows, describe_table(source), warnings),
            unlabelled=corpus.unlabelled_ids,
            reference_type=corpus.reference_type,
            read_column=read_column,
        )

    @classmethod
    def from_split(cls, prepared: "Prepared", config: str, split: str, sample: Sample | None = None) -> Self:
        """Read a prepared split, or several whose names are joined by "+"."""
        rows = prepared.read(config, split, ["question_id", prepared.reference_column, "question_type", "image_id"])
        split_id = f"{config}/{split}@{prepared.get_config(config).fingerprint}"
        return replace(
            cls.from_table(rows, f"{config} {split}", prepared.list_warnings(config), split_id),
            held_out=None if CONFIGS[config].holds_out == "nothing" else HeldOut.from_split(prepared, config, split),
            reference_type=prepared.reference_type,
            read_column=lambda name: (
                prepared.read(config, split, ["question_id", name]) if name == "question" else None
            ),
        ).apply_sample(sample)

    @property
    def has_multiple(self) -> bool:
        """Whether the references are annotators' votes, so that accuracy is VQA's soft accuracy."""
        return self.reference_type == "votes"

    @property
    def split_name(self) -> str:
        """The prepared split, such as "test". Empty for the references of a source."""
        return (self.split or "").partition("/")[2].partition("@")[0]

    def is_subset(self, other: "References") -> bool:
        """Return whether `other`, which is of the same split, contains every question."""
        return other.sample is None or bool(np.isin(self.question_ids, other.question_ids).all())

    @property
    def type_sizes(self) -> dict[Any, int] | None:
        """For a sample, each type's size before sampling."""
        if self.full_split is None:
            return None
        return dict(zip(self.full_split.types.values, np.bincount(self.full_split.types.codes).tolist(), strict=True))

    def apply_sample(self, sample: Sample | None) -> Self:
        if sample is None:
            return self
        if self.full_split:
            return self.full_split.apply_sample(sample)
        rows = sample.rows(self.question_ids, self.types)
        if len(rows) == len(self.question_ids):
            return self
        message = (
            f"Scored on a sample: {len(rows):,} of the {len(self.question_ids):,} questions of {self.name}, at most "
            f"{sample.per_type:,} of each type (seed {sample.seed}). Simple accuracy weights each type by its share of "
            "the full split. The normalized metrics cover only the sample's answers, so they tend to be higher."
        )
        name, warnings = f"the sample of {self.name}", [*self.warnings, ResultWarning("sample", message)]
        return replace(self._take(rows), name=name, warnings=warnings, sample=sample, full_split=self)

    def select_types(self, types: Collection[str]) -> Self:
        return self._take(np.flatnonzero(self.types.mask(types.__contains__)))

    def _take(self, rows: np.ndarray) -> Self:
        return replace(
            self,
            question_ids=self.question_ids[rows],
            answers=self.answers.take(rows),
            types=self.types.take(rows).sort(),
            images=None if self.images is None else self.images[rows],
            held_out=self.held_out and self.held_out.take(rows),
        )

    def to_arrays(self) -> ReferenceArrays:
        """Return the columns that the metrics use."""
        return ReferenceArrays(self.answers.items, self.answers.lengths, self.types, self.images, self.type_sizes)
