"""Validation and normalization that apply to the rows of every source format."""

import re
import unicodedata
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from zsvqa_hf.errors import ZsvqaError, format_count, format_examples
from zsvqa_hf.io.arrow import (
    Array,
    dictionary_encode,
    flatten_lists,
    from_numpy,
    repeat_string,
    take,
    to_numpy,
    to_string_array,
)
from zsvqa_hf.io.hashing import hash_integers, hash_strings
from zsvqa_hf.io.ids import encode_ids, normalize_ids
from zsvqa_hf.io.tables import MAX_ROWS, format_ignore_hint
from zsvqa_hf.sources.answers import drop_blank_references, find_majority_answers, has_text

MAX_TYPES = 200
MAX_TEXT_BYTES = 10_000
DEFAULT_QUESTION_TYPE = "all"  # the question type of data that has none
_CONTENT_ID_LIMIT = 9 * 10**14  # a spreadsheet keeps 15 digits
_EVALUATION_PREFIXES = ("val", "dev", "test", "eval")
# VQA's `question_type` is only the first words of the question, so `answer_type` is used instead.
_QUESTION_PREFIX = re.compile(r"(what|how|is|are|does|do|which|why|where|who|can|could|has|was|none of the above)( |$)")


@dataclass
class RowBuffer:
    """The columns of a source during their conversion to a `Corpus`. The methods modify them in place."""

    columns: dict[str, Array]
    origin: str
    describe_row: Callable[[int], str]  # formats a row's original index for messages
    notes: list[str] = field(default_factory=list)
    unlabelled_ids: list[str] = field(default_factory=list)
    ignorable_columns: Collection[str] = ()  # detected columns, whose errors tell how to ignore them
    uses_answer_types: bool = False  # whether `answer_type` replaced `question_type`

    def __post_init__(self) -> None:
        self.source_indices = np.arange(len(next(iter(self.columns.values()))))

    def __len__(self) -> int:
        return len(self.source_indices)

    def select(self, selection: np.ndarray) -> None:
        """Filter the rows by a boolean mask, or gather them by an array of indices."""
        if not (selection.all() if selection.dtype == bool else np.array_equal(selection, np.arange(len(self)))):
            self.columns = {name: take(column, selection) for name, column in self.columns.items()}
            self.source_indices = self.source_indices[selection]

    def reject(self, mask: np.ndarray, problem: str, hint: str, column: str = "") -> None:
        """Raise a `ZsvqaError` that lists the rows in `mask`, if there are any. `column` has the invalid values."""
        if mask.any():
            hint += self._get_ignore_hint(column)
            raise ZsvqaError(f"{self.origin}: {problem} in {self._describe_rows(mask)}. {hint}")

    def exclude(self, mask: np.ndarray, reason: str) -> None:
        """Drop the rows in `mask`, and record `reason` in `notes`."""
        if mask.any():
            self.notes.append(f"Excluded {self._describe_rows(mask)}: {reason}.")
            self.select(~mask)

    def _get_ignore_hint(self, column: str) -> str:
        return format_ignore_hint(column) if column in self.ignorable_columns else ""

    def _describe_rows(self, mask: np.ndarray) -> str:
        examples = format_examples(map(self.describe_row, self.source_indices[mask]))
        return f"{format_count(int(mask.sum()), 'row')} ({examples})"

    def select_split(self, requested: str | None) -> None:
        """Keep the rows of the `requested` split, or of several joined by "+"."""
        if requested:
            names, codes = (
                dictionary_encode(self.columns["split"]) if "split" in self.columns else ([], np.zeros(0, int))
            )
            selected = set(map(normalize_split_name, requested.split("+")))
            if missing := selected - {normalize_split_name(name) for name in names if name}:
                hint = f"Choose from {format_examples(filter(None, names), 20)}." if names else "Omit `split=`."
                raise ZsvqaError(f"{self.origin} has no split {min(missing)!r}. {hint}")
            self.select(np.array([normalize_split_name(name or "") in selected for name in names])[codes])

    def resolve_answers(self) -> None:
        """Set `answer` to the majority of `answers`, using any existing `answer` to break ties.

        Rows without a reference are excluded. `answers` is kept only if some row has several references.
        """
        if not 0 < len(self) <= MAX_ROWS:
            raise ZsvqaError(
                f"{self.origin} has {len(self):,} questions. The number must be between 1 and {MAX_ROWS:,}."
            )
        references = drop_blank_references(self.columns.pop("answers"))
        lengths, _ = flatten_lists(references)
        self.columns["answer"] = find_majority_answers(references, self.columns.get("answer"))
        if lengths.max() > 1:
            self.columns["answers"] = references
        if not lengths.any():
            raise ZsvqaError(f"{self.origin} has no answers; it may be a test split. Pass labelled questions.")
        if "question_id" in self.columns and not lengths.all():
            ids = take(self.columns["question_id"], lengths == 0)
            self.unlabelled_ids = ids.drop_null().cast(pa.string()).to_pylist()
        if "split" in self.columns and not lengths.all():
            names, codes = dictionary_encode(self.columns["split"])
            is_labelled = (np.bincount(codes, lengths) > 0) | np.array([not name for name in names])
            for code in np.flatnonzero(~is_labelled):
                row_count = format_count(int(np.sum(codes == code)), "row")
                self.notes.append(f"Excluded the split {names[code]!r} ({row_count}): no answers.")
            self.select(is_labelled[codes])
        self.exclude(to_numpy(self.columns["answer"].is_null()), "empty answer")

    def resolve_question_types(self) -> None:
        """Fill in and validate `question_type`. Types equal in NFC, ignoring case, get the commonest spelling."""
        answer_types = self.columns.pop("answer_type", None)
        names, codes = dictionary_encode(
            self.columns.setdefault("question_type", repeat_string(DEFAULT_QUESTION_TYPE, len(self)))
        )
        counts = np.bincount(codes)
        prefix_count = sum(
            count for name, count in zip(names, counts, strict=True) if _QUESTION_PREFIX.match(name or "")
        )
        if answer_types is not None and not answer_types.null_count and 2 * prefix_count > len(self):
            self.columns["question_type"], self.uses_answer_types = answer_types, True
            return self.resolve_question_types()
        names = [unicodedata.normalize("NFC", name or "").strip() for name in names]
        if "" in names:
            self.reject(
                np.array(names)[codes] == "",
                "question_type is empty",
                "Fill it in, or remove the row.",
                "question_type",
            )
        spellings = {name.casefold(): name for _, name in sorted(zip(counts, names, strict=True))}
        if len(spellings) > MAX_TYPES:
            raise ZsvqaError(
                f"{self.origin} has {len(spellings):,} question types, and the limit is {MAX_TYPES}. Use coarser types."
                + self._get_ignore_hint("question_type")
            )
        self.columns["question_type"] = take(to_string_array([spellings[name.casefold()] for name in names]), codes)
        return None

    def check_texts(self, *names: str) -> None:
        """Reject empty or oversized strings in those of the named columns that exist."""
        for name in filter(self.columns.__contains__, names):
            lengths, texts = flatten_lists(self.columns[name])
            if pa.types.is_string(texts.type):
                if not name.startswith("answer"):  # rows with empty answers are already excluded
                    self.reject(~has_text(texts), f"{name} is empty", "Fill it in, or remove the row.", name)
                if (is_too_long := to_numpy(pc.binary_length(texts)) > MAX_TEXT_BYTES).any():
                    mask = np.bincount(np.repeat(np.arange(len(self)), lengths), is_too_long) > 0
                    self.reject(mask, f"{name} is over {MAX_TEXT_BYTES:,} bytes", "Shorten it.")

    def resolve_training_mask(self, *, strict: bool) -> None:
        """Replace `split` with `in_training`. Unknown split names are errors if `strict`, else evaluation."""
        if (split := self.columns.pop("split", None)) is None:
            return
        names, codes = dictionary_encode(split)
        names = [(name or "").lower() for name in names]
        if strict:
            is_unknown = np.array([not name.startswith(("train", *_EVALUATION_PREFIXES)) for name in names])[codes]
            self.reject(is_unknown, "split is unknown", "Use train, validation or test.", "split")
        is_training = np.array([bool(re.search(r"(?<![a-z])train", name)) for name in names])
        if is_training.any() and not is_training.all():
            self.columns["in_training"] = from_numpy(is_training[codes])

    def parse_ids(self, name: str) -> np.ndarray:
        """Return the column `name` as normalized ids, rejecting those in scientific notation."""
        ids = normalize_ids(column := self.columns[name])
        if ids.dtype == object:
            is_rounded = to_numpy(pc.match_substring_regex(column, r"^\d[.,]\d+[eE]\+\d+$"))
            self.reject(is_rounded, "an id was rounded to a form like 1.2E+07", "Format the column as text.", name)
        return ids

    def disambiguate_question_ids(self) -> tuple[np.ndarray, int]:
        """Return the question ids and the number of training ids renumbered because they collide with evaluation ids.

        Evaluation ids never change, because prediction files refer to them.
        """
        ids = self.parse_ids("question_id")
        if "in_training" not in self.columns:
            return ids, 0
        (keys,), in_training = encode_ids(ids), to_numpy(self.columns["in_training"])
        collisions = in_training & np.isin(keys, keys[~in_training])
        if collisions.any():
            ids = ids.copy()
            ids[collisions] = (
                "train-" + ids[collisions] if ids.dtype == object else ids[collisions] + 10 ** len(str(ids.max()))
            )
        return ids, int(collisions.sum())

    def sort_by_id(self, ids: np.ndarray) -> None:
        """Set `question_id` to `ids` and sort the rows by it, rejecting duplicates."""
        self.columns["question_id"] = from_numpy(ids)
        if ids.dtype == object or not (ids[1:] > ids[:-1]).all():
            order = to_numpy(pc.sort_indices(from_numpy(ids))) if ids.dtype == object else np.argsort(ids)
            if (is_duplicate := ids[order[1:]] == ids[order[:-1]]).any():
                mask = np.zeros(len(ids), bool)
                mask[np.argsort(ids, kind="stable")[1:][is_duplicate]] = True
                self.reject(mask, "question_id is repeated", "Give each question a unique id.", "question_id")
            self.select(order.astype(np.intp))

    def compute_sort_order(self, keys: dict[str, Array]) -> np.ndarray:
        """Return the row indices sorted by `keys`, then by the references."""
        if "answers" in self.columns:
            keys = keys | {"answers": pc.binary_join(self.columns["answers"], to_string_array(["\n"])[0])}
        return to_numpy(pc.sort_indices(pa.table(keys), [(name, "ascending") for name in keys])).astype(np.intp)

    def compute_content_ids(self) -> np.ndarray:
        """Derive ids from a hash of the image id and the question, so that they are stable when other rows change."""
        images = dictionary_encode(self.columns["image_id"].cast(pa.string()))
        questions = dictionary_encode(self.columns.get("question", repeat_string("", len(self))))
        hashes = hash_integers(
            hash_integers(hash_strings(images[0])[images[1]]) ^ hash_strings(questions[0])[questions[1]]
        )
        hashes = (hashes % np.uint64(_CONTENT_ID_LIMIT)).astype(np.int64)
        tie_breakers: dict[str, Array] = {
            name: self.columns[name] for name in ("in_training", "question_type", "answer") if name in self.columns
        }
        order = self.compute_sort_order(
            {"hash": from_numpy(hashes), "folded": pc.utf8_lower(self.columns["answer"]), **tie_breakers}
        )
        ids, offsets = np.empty_like(hashes), np.arange(len(self))
        ids[order] = np.maximum.accumulate(hashes[order] - offsets) + offsets  # a collision gets the next unused id
        return ids


def normalize_split_name(name: str) -> str:
    """Lowercase a split name, and map `val`, `valid` and `validate` to `validation`."""
    return re.sub(r"^val(id(ate)?)?$", "validation", name.strip().lower())
