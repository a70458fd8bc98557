"""The metrics: per-example scores, mean-per-type accuracies, bootstrap intervals and the signature.

This is the only implementation. `zsvqa_hf.scoring`, the `evaluate` module and the lmms-eval tasks all use it, the last
two through metrics/mean_per_type, where zsvqa-hf need not be installed. Therefore it imports only NumPy and, with
relative imports, modules that depend only on the standard library and that are also in that directory.
"""

import hashlib
import json
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import chain, count
from typing import Any, Literal, Protocol, Self, get_args

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from .errors import ZsvqaError, format_count, format_examples
from .result_warnings import ResultWarning, serialize_warnings
from .text import matching as text_matching
from .version import __version__

LABELS = {
    "accuracy": "Simple accuracy",
    "arithmetic_mpt": "Arithmetic MPT",
    "geometric_mpt": "Geometric MPT",
    "harmonic_mpt": "Harmonic MPT",
    "normalized_arithmetic_mpt": "Arithmetic N-MPT",
    "normalized_geometric_mpt": "Geometric N-MPT",
    "normalized_harmonic_mpt": "Harmonic N-MPT",
}
PER_TYPE_METRICS = ("accuracy", "normalized_accuracy")

# "votes" are annotators' answers, which repeat within a row. "alternatives" are accepted spellings, which do not.
ReferenceType = Literal["single", "votes", "alternatives"]

EPSILON = 1e-10  # added to each type's accuracy, so that the geometric and harmonic means are defined at zero
RESAMPLE_COUNT = 1_000
MAX_TYPE_COUNT = 2_000
MAX_SMALL_TYPE_SIZE = 10
_MAX_INSPECTED_ROWS = 20_000  # when inferring the reference type
_UNKNOWN_CLASS = 0  # of a missing prediction, and of an answer that is not in the answer key
_INTEGER_ID = re.compile(r"(0|-?[1-9][0-9]{0,17}|[1-9][0-9]{0,2}(?:,[0-9]{3}){1,5})(?:\.0+|,00?)?")


@dataclass(frozen=True)
class SampleSize:
    """The parameters of a stratified sample: at most `per_type` questions of each type, selected with `seed`."""

    per_type: int
    seed: int = 0


@dataclass(frozen=True)
class ScoringSpec:
    """The resolved decisions that determine a score.

    Attributes:
        matching: The matching mode.
        reference_type: For "votes", accuracy is VQA's soft accuracy. Otherwise a match with any reference is correct.
        sample: The sample that is scored, or None for the full split.
        answer_key: A mapping from answers to class ids, to score as TDIUC's scorer does.
    """

    matching: str
    reference_type: ReferenceType = "single"
    sample: SampleSize | None = None
    answer_key: Mapping[str, int] | None = None

    def __post_init__(self) -> None:
        if self.matching not in text_matching.NORMALIZERS:
            modes = ", ".join(text_matching.NORMALIZERS)
            raise ZsvqaError(f"There is no matching mode {self.matching!r}. Choose from {modes}.")
        if self.reference_type not in get_args(ReferenceType):
            raise ZsvqaError(f"`reference_type=` is {self.reference_type!r}. Choose votes or alternatives.")
        if self.reference_type != "single" and self.answer_key is not None:
            raise ZsvqaError("TDIUC's answer key requires one reference per question, but this data has several.")

    @classmethod
    def resolve(
        cls,
        matching: str | None,
        reference_type: ReferenceType,
        sample: SampleSize | None = None,
        answer_key: Mapping[str, int] | None = None,
        free_text: bool = False,
    ) -> Self:
        """Create a spec. The default `matching` is vqa for votes, else lenient for `free_text`."""
        default_matching = "vqa" if reference_type == "votes" else "lenient" if free_text else "default"
        return cls(matching or default_matching, reference_type, sample, answer_key)

    def format_signature(self, reference_digest: str, missing_count: int, has_intervals: bool) -> str:
        """Return the string that two results must share to be comparable."""
        key_digest = None
        if self.answer_key:
            key_json = json.dumps([dict(self.answer_key)], sort_keys=True, separators=(",", ":"), ensure_ascii=False)
            key_digest = hashlib.sha256(key_json.encode()).hexdigest()[:8]
        fields = {
            "split": reference_digest,
            "sample": self.sample and f"{self.sample.per_type}-per-type,seed-{self.sample.seed}",
            "references": self.reference_type != "single" and self.reference_type,
            "accuracy": self.reference_type == "votes" and "soft",
            "matching": self.matching,
            "answerkey": key_digest,
            "missing-as-wrong": missing_count,
            "bootstrap": has_intervals and f"{RESAMPLE_COUNT}-by-image",
            "version": __version__,
        }
        return "|".join(f"{name}:{value}" for name, value in fields.items() if value)


# Inputs. Columns are dictionary-encoded, so that each distinct string is processed once.


class Encoded(Protocol):
    """A dictionary-encoded column: row `i` is `values[codes[i]]`."""

    @property
    def values(self) -> list[Any]: ...
    @property
    def codes(self) -> np.ndarray: ...


@dataclass(frozen=True)
class _Labels:
    values: list[Any]
    codes: np.ndarray


@dataclass(frozen=True)
class ReferenceArrays:
    """The references, type and image of each question."""

    answers: Encoded  # the references of all questions, concatenated
    answer_counts: np.ndarray  # the number of references per question
    types: Encoded  # the values are sorted, and each occurs
    images: np.ndarray | None = None  # int64 or strings
    type_sizes: Mapping[Any, int] | None = None  # in the full split, if the rows are a sample

    def sum_by_question(self, values: np.ndarray) -> np.ndarray:
        """Reduce one value per reference to one sum per question."""
        if len(values) == len(self.answer_counts):
            return values
        return np.add.reduceat(values, np.cumsum(self.answer_counts) - self.answer_counts)

    def compute_digest(self) -> str:
        """Hash each question's type and references, independently of the row order and the file format."""
        import xxhash  # only the signature needs it, and `evaluate` depends on it

        def hash_rows(column: Encoded) -> np.ndarray:
            texts = (str(value).encode(errors="surrogatepass") for value in column.values)
            return np.fromiter(map(xxhash.xxh3_64_intdigest, texts), np.uint64)[column.codes]

        row_hashes = _hash_integers(hash_rows(self.types)) ^ self.sum_by_question(hash_rows(self.answers))
        return f"{_hash_integers(row_hashes).sum():016x}"


def infer_reference_type(codes: np.ndarray, answer_counts: np.ndarray) -> ReferenceType:
    """Classify the references of a whole dataset.

    Args:
        codes: The dictionary codes of all references, concatenated.
        answer_counts: The number of references per question.

    Returns:
        "single" if no row has several references. "votes" if most such rows repeat a reference exactly, and those are
        a substantial part of the dataset, so that one outlier decides nothing. Otherwise "alternatives".
    """
    if not len(list_rows := np.flatnonzero(answer_counts > 1)):
        return "single"
    rows = list_rows[:: 1 + len(list_rows) // _MAX_INSPECTED_ROWS]
    ends, lengths = np.cumsum(answer_counts)[rows].tolist(), answer_counts[rows].tolist()
    has_repeat = [len(set(codes[end - n : end].tolist())) < n for end, n in zip(ends, lengths, strict=True)]
    repeating_fraction, row_count = np.mean(has_repeat), len(answer_counts)
    # A tenth suffices, because a training split with one answer per row may accompany an evaluation split with votes.
    is_substantial = repeating_fraction * len(list_rows) > min(row_count / 2, 1 + row_count / 10)
    return "votes" if repeating_fraction > 0.5 and is_substantial else "alternatives"


def encode_references(references: Any, question_types: Any, image_ids: Any = None) -> ReferenceArrays:
    """Validate and encode columns: lists, NumPy, torch, pandas or Arrow arrays, or `datasets` columns.

    Args:
        references: For each question a string, a class id, or a list of these.
        question_types: For each question a string or an id.
        image_ids: Each question's image id, or None.

    Raises:
        ZsvqaError: A column is missing, has another length than `references`, or mixes types.
    """
    items, answer_counts = _flatten_lists(_unwrap_column(references, "references"))
    answers = _encode_column(items, "references")
    if answer_counts is None:
        answer_counts = np.ones(len(answers.codes), np.intp)
    if not answer_counts.all():
        raise ZsvqaError(f"references[{answer_counts.argmin()}] is empty. Give each question a reference.")
    _validate_label_types(answers, "references", answer_counts)
    images = None if image_ids is None else _encode_image_ids(image_ids)
    if images is not None:
        _validate_length("image_ids", len(images), len(answer_counts))
    types = _sort_labels(_encode_labels(question_types, "question_types", len(answer_counts)))
    return ReferenceArrays(answers, answer_counts, types, images)


def encode_predictions(
    predictions: Any, references: Encoded, row_count: int, name: str = "predictions", length_source: str = "references"
) -> Encoded:
    """Validate and encode `row_count` predictions. Errors call them `name`, and cite `length_source` for the count."""
    labels = _encode_labels(predictions, name, row_count, length_source)
    if row_count and isinstance(labels.values[0], str) != isinstance(references.values[0], str):
        raise ZsvqaError("One of predictions and references is text and the other class ids. Give both in one form.")
    return labels


def _unwrap_column(items: Any, name: str) -> Any:
    """Convert a `datasets` column to a list, a tensor to an array, and a chunked Arrow array to a contiguous one."""
    if items is None:
        raise ZsvqaError(f"{name} is missing. Give one item for each question.")
    if isinstance(items, str | bytes | dict | set) or not (isinstance(items, Iterable) or _is_encoded(items)):
        raise ZsvqaError(f"{name} must be a list with one item for each question, not a {type(items).__name__}.")
    if hasattr(items, "column_name") and isinstance(items, Sequence):
        items = items[:]
    if hasattr(items, "chunks") and hasattr(items, "combine_chunks"):
        return items.combine_chunks()
    return items.detach().cpu().numpy() if hasattr(items, "detach") else items


def _is_encoded(items: Any) -> bool:
    return hasattr(items, "codes") and isinstance(getattr(items, "values", None), list)


def _is_integer_vector(items: Any) -> bool:
    return isinstance(items, np.ndarray) and items.ndim == 1 and items.dtype.kind in "iu"


def _flatten_lists(rows: Any) -> tuple[Any, np.ndarray | None]:
    """Return the concatenated items and each row's length. The lengths are None if no row is a list."""
    if hasattr(rows, "value_lengths"):  # an Arrow list array
        return rows.flatten(), np.from_dlpack(rows.value_lengths().fill_null(0)).astype(np.intp)
    if getattr(rows, "ndim", 1) == 2:
        return np.ravel(rows), np.full(len(rows), rows.shape[1])
    if hasattr(rows, "dictionary_encode") or _is_encoded(rows) or _is_integer_vector(rows):
        return rows, None
    rows = rows if isinstance(rows, list) else list(rows)
    if set(map(type, rows)) <= {str, int}:
        return rows, None
    rows = [row if isinstance(row, list | tuple) or getattr(row, "shape", None) else [row] for row in rows]
    return chain.from_iterable(rows), np.fromiter(map(len, rows), np.intp)


def _encode_column(items: Any, name: str) -> Encoded:
    if _is_encoded(items := _unwrap_column(items, name)):
        return items
    if _is_integer_vector(items):
        values, codes = _factorize(items)
        return _Labels(values.tolist(), codes)
    if hasattr(items, "dictionary_encode"):  # Arrow
        if not (items.null_count or hasattr(items, "value_lengths")):
            encoded = items.dictionary_encode()
            return _Labels(encoded.dictionary.to_pylist(), np.from_dlpack(encoded.indices).astype(np.intp))
        items = items.to_pylist()
    try:
        labels = _encode_values(items.tolist() if hasattr(items, "tolist") else items)
    except TypeError:
        raise ZsvqaError(f"{name} must contain one string or one integer for each question, not lists.") from None
    if any(hasattr(value, "item") for value in labels.values):  # NumPy or torch scalars
        return _map_labels(labels, lambda value: value.item() if hasattr(value, "item") else value)
    return labels


def _encode_labels(items: Any, name: str, row_count: int, length_source: str = "references") -> Encoded:
    labels = _encode_column(items, name)
    _validate_length(name, len(labels.codes), row_count, length_source)
    _validate_label_types(labels, name)
    return labels


def _encode_image_ids(image_ids: Any) -> np.ndarray:
    """Return int64 if every id is an integer in any spelling (7, "7", 7.0), else strings."""
    labels = _encode_column(image_ids, "image_ids")
    if all(type(value) is int and abs(value) < 2**63 for value in labels.values):
        return np.array(labels.values, np.int64)[labels.codes]
    ids: list[int | str] = []
    for value in labels.values:
        if value is None or value != value:
            raise ZsvqaError(f"An id is {value}. Give every question an image id.")
        match = _INTEGER_ID.fullmatch(text := str(value).strip())
        ids.append(int(match[1].replace(",", "")) if match else text)
    if all(isinstance(value, int) for value in ids):
        return np.array(ids, np.int64)[labels.codes]
    return np.array(list(map(str, ids)), object)[labels.codes]


def _validate_label_types(labels: Encoded, name: str, row_lengths: np.ndarray | None = None) -> None:
    expected_type = str if labels.values and isinstance(labels.values[0], str) else int
    for code, value in enumerate(labels.values):
        if not isinstance(value, expected_type):
            index = np.argmax(labels.codes == code)
            row = index if row_lengths is None else np.searchsorted(np.cumsum(row_lengths), index, side="right")
            raise ZsvqaError(f"{name}[{row}] is {value!r}. Give all strings, or all integer class ids.")


def _validate_length(name: str, length: int, expected: int, length_source: str = "references") -> None:
    if length != expected:
        raise ZsvqaError(
            f"{name} has {length:,} items and {length_source} has {expected:,}. Give one for each question."
        )


def _encode_values(items: Iterable[Any]) -> Encoded:
    code_by_value: dict[Any, int] = defaultdict(count().__next__)
    codes = np.fromiter(map(code_by_value.__getitem__, items), np.intp)
    return _Labels(list(code_by_value), codes)


def _map_labels(labels: Encoded, function: Callable[[Any], Any]) -> Encoded:
    mapped = _encode_values(map(function, labels.values))
    return _Labels(mapped.values, mapped.codes[labels.codes])


def _sort_labels(labels: Encoded) -> Encoded:
    """Drop the values that do not occur, and sort the others."""
    order = sorted(np.flatnonzero(np.bincount(labels.codes)).tolist(), key=labels.values.__getitem__)
    new_codes = np.zeros(len(labels.values), np.intp)
    new_codes[order] = np.arange(len(order))
    return _Labels([labels.values[code] for code in order], new_codes[labels.codes])


def _mask_rows(labels: Encoded, predicate: Callable[[Any], bool]) -> np.ndarray:
    return np.fromiter(map(predicate, labels.values), bool)[labels.codes]


def _factorize(numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Compute `np.unique(numbers, return_inverse=True)`, by counting if the range is small."""
    if len(numbers) and numbers.min() >= 0 and numbers.max() < 8 * len(numbers):
        present = np.bincount(numbers.astype(np.intp, copy=False)) > 0
        return np.flatnonzero(present), (np.cumsum(present) - 1)[numbers]
    return np.unique(numbers, return_inverse=True)


def _hash_integers(numbers: np.ndarray) -> np.ndarray:
    """Hash each number with SplitMix64."""
    states = numbers.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        states = (states ^ (states >> np.uint64(shift))) * np.uint64(factor)
    return states ^ (states >> np.uint64(31))


def _hash_image_ids(images: np.ndarray) -> np.ndarray:
    if images.dtype.kind in "iu":
        return _hash_integers(images)
    labels = _encode_values(images.tolist())
    return _hash_integers(np.array([zlib.crc32(str(value).encode()) for value in labels.values]))[labels.codes]


# Per-example scores, and equations 1 to 9 of "Zero-Shot Transfer VQA Dataset".


_Extractor = Callable[[str, bool], tuple[str, ...]]


def score_examples(
    predictions: Encoded,
    references: ReferenceArrays,
    spec: ScoringSpec,
    extract: _Extractor = text_matching.extract_answers,
) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """Score each prediction against its references. A prediction of None scores 0.

    Args:
        predictions: One prediction per question.
        references: The questions.
        spec: The matching mode, the reference type and any answer key.
        extract: `extract_answers`, or a memoized copy.

    Returns:
        Each row's score from 0 to 1; the class of its most frequent reference, with ties broken alphabetically; and the
        normalized text of the classes, which are numbered from 1. With an answer key, the classes have no text.
    """
    normalize = text_matching.NORMALIZERS[spec.matching]
    class_names: list[str] = []
    exact_classes: dict[str, int] = {}  # any input that TDIUC's scorer accepts is looked up exactly, as there
    if spec.answer_key is None:
        normalized = _sort_labels(_map_labels(references.answers, lambda answer: normalize(str(answer))))
        class_names, expected = normalized.values, normalized.codes + 1
        classes = {text: index for index, text in enumerate(class_names, start=1)}
    else:
        class_by_id = {key_id: index for index, key_id in enumerate(sorted(set(spec.answer_key.values())), start=1)}
        key_classes = {text: class_by_id[key_id] for text, key_id in spec.answer_key.items()}
        classes = {normalize(text): index for text, index in sorted(key_classes.items())}
        if spec.matching == "lenient":
            expected = _classify(references.answers, lambda text: classes.get(normalize(text), _UNKNOWN_CLASS))
        else:
            exact_classes = key_classes
            expected = _classify(references.answers, lambda text: key_classes.get(text, _UNKNOWN_CLASS))

    def get_class(text: str) -> int:
        return exact_classes.get(text) or classes.get(normalize(text), _UNKNOWN_CLASS)

    n = references.answer_counts
    has_one_reference = len(expected) == len(n)
    repeated = predictions if has_one_reference else _Labels(predictions.values, np.repeat(predictions.codes, n))
    if spec.matching == "lenient":
        max_length = max(map(len, classes), default=0)
        is_match = _match_extracted_answers(repeated, references.answers, expected, get_class, extract, max_length)
    else:
        is_match = _classify(repeated, get_class) == expected
    is_match &= expected != _UNKNOWN_CLASS
    if has_one_reference:
        return is_match.astype(float), expected, class_names

    matches = references.sum_by_question(is_match.astype(np.intp))
    scores = (matches > 0).astype(float)
    if spec.reference_type == "votes":
        # The mean over the n leave-one-out subsets: omitting a matching reference removes one match, any other none.
        soft_scores = (matches * np.minimum(matches - 1, 3) + (n - matches) * np.minimum(matches, 3)) / (3 * n)
        scores = np.where(n < 4, scores, soft_scores)  # with n < 4 the formula cannot reach 1

    class_count = len(classes) + 1
    row_offsets = np.arange(len(n)) * class_count
    pairs, votes = np.unique(np.repeat(row_offsets, n) + expected, return_counts=True)
    majority = np.minimum.reduceat(pairs % class_count - votes * class_count, np.searchsorted(pairs, row_offsets))
    return scores, majority % class_count, class_names


def _match_extracted_answers(
    predictions: Encoded,
    references: Encoded,
    expected: np.ndarray,
    get_class: Callable[[str], int],
    extract: _Extractor,
    max_length: int,
) -> np.ndarray:
    """For each pair of a prediction and a reference, return whether an extraction stage has the `expected` class."""

    @cache
    def get_stage_class(text: str) -> int:  # most sentences are longer than any normalized reference
        return get_class(text) if text_matching.compute_min_lenient_length(text) <= max_length else _UNKNOWN_CLASS

    inputs, codes = _factorize(2 * predictions.codes + _mask_option_letters(references))
    stage_classes = np.full((len(inputs), text_matching.EXTRACTION_STAGE_COUNT), _UNKNOWN_CLASS)
    for index, number in enumerate(inputs.tolist()):
        if (prediction := predictions.values[number // 2]) is not None:
            answers = extract(str(prediction), bool(number % 2))
            stage_classes[index] = [get_stage_class(answer or answers[0]) for answer in answers]
    return np.any([classes[codes] == expected for classes in stage_classes.T], axis=0)


def _mask_option_letters(references: Encoded) -> np.ndarray:
    return _mask_rows(references, lambda reference: text_matching.is_option_letter(str(reference)))


def _classify(answers: Encoded, get_class: Callable[[str], int]) -> np.ndarray:
    classes = [_UNKNOWN_CLASS if value is None else get_class(str(value)) for value in answers.values]
    return np.array(classes)[answers.codes]


def compute_means(accuracies: np.ndarray) -> np.ndarray:
    """Return the arithmetic, geometric and harmonic mean over the last axis."""
    values = accuracies + EPSILON
    return np.stack([accuracies.mean(-1), np.exp(np.log(values).mean(-1)), 1 / (1 / values).mean(-1)], axis=-1)


def compute_metrics(accuracy: np.ndarray, normalized: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Map arrays of (..., types) to (..., 7 + 2 * types): the metrics of `LABELS`, then of `PER_TYPE_METRICS`."""
    simple = (accuracy * sizes).sum(-1, keepdims=True) / sizes.sum(-1, keepdims=True)
    return np.concatenate([simple, compute_means(accuracy), compute_means(normalized), accuracy, normalized], axis=-1)


@dataclass(frozen=True)
class ExampleScores:
    """One model's score on each question, and their aggregates. A cell is a (question type, answer class) pair."""

    scores: np.ndarray  # from 0 to 1; fractional only for votes
    types: Encoded  # each value occurs
    answer_classes: np.ndarray
    type_sizes: Mapping[Any, int] | None = None  # in the full split, if the rows are a sample

    @classmethod
    def from_rows(cls, rows: Iterable[Sequence[Any]]) -> Self:
        """Collect (question type, answer class, score) triples."""
        types, answer_classes, scores = zip(*rows, strict=True)
        return cls(np.array(scores), _encode_values(types), _encode_values(answer_classes).codes)

    def sum_by_type(self, values: np.ndarray | None = None) -> np.ndarray:
        return np.bincount(self.types.codes, values, len(self.types.values))

    def name_metrics(self, metrics: np.ndarray) -> dict[str, Any]:
        """Convert an array in the order of `compute_metrics` to the nested keys of a result."""
        values, types = metrics.tolist(), self.types.values
        per_type = {
            name: dict(zip(PER_TYPE_METRICS, values[len(LABELS) + index :: len(types)], strict=True))
            for index, name in enumerate(types)
        }
        return {**dict(zip(LABELS, values, strict=False)), "per_type": per_type}

    def name_metrics_with_counts(self, metrics: np.ndarray) -> dict[str, Any]:
        """Return `name_metrics(metrics)` with the question counts added."""
        result = self.name_metrics(metrics)
        for type_result, question_count in zip(result["per_type"].values(), self.counts.tolist(), strict=True):
            type_result["count"] = question_count
        return result | {"count": len(self.scores)}

    @cached_property
    def counts(self) -> np.ndarray:
        return self.sum_by_type()

    @cached_property
    def sizes(self) -> np.ndarray:
        """Each type's weight in simple accuracy."""
        return np.array([self.type_sizes[name] for name in self.types.values]) if self.type_sizes else self.counts

    @cached_property
    def row_weights(self) -> np.ndarray:
        """Each row's inverse sampling probability."""
        return (self.sizes / self.counts)[self.types.codes]

    @cached_property
    def cells(self) -> np.ndarray:
        return _factorize(self.answer_classes * len(self.types.values) + self.types.codes)[1]

    @cached_property
    def cell_counts(self) -> np.ndarray:
        return np.bincount(self.cells)

    @cached_property
    def cell_accuracy(self) -> np.ndarray:
        return np.bincount(self.cells, self.scores) / self.cell_counts

    @cached_property
    def cell_types(self) -> np.ndarray:
        types = np.empty(len(self.cell_counts), np.intp)
        types[self.cells] = self.types.codes
        return types

    @cached_property
    def answers_per_type(self) -> np.ndarray:
        return np.bincount(self.cell_types)

    @cached_property
    def accuracy(self) -> np.ndarray:
        return 100 * self.sum_by_type(self.scores) / self.counts

    @cached_property
    def normalized(self) -> np.ndarray:
        return 100 * np.bincount(self.cell_types, self.cell_accuracy) / self.answers_per_type

    @cached_property
    def metrics(self) -> np.ndarray:
        return compute_metrics(self.accuracy, self.normalized, self.sizes)


# The Poisson bootstrap, clustered by image.
#
# Drawing a weight for every image in every resample would take longer than reading the files. Instead one sequence is
# drawn, and an image's weights are a window of it, at an offset given by the hash of the image id. An image thus has
# the same weights for every model and split, which pairs their resamples, and the row order has no effect.
OFFSET_BITS = 18
_IMAGE_BLOCK_SIZE = 256  # the windows of a block fit in the CPU cache
_GROUP_BLOCK_SIZE = 16

# (resample, 1): the weight of a pseudo-image, as the quantiles of Exp(1). A bootstrap resamples only observed outcomes,
# so the lower bound adds a pseudo-image that scores 0, and the upper bound one that scores 100. For n images that all
# score 100, this gives the exact Clopper-Pearson bound, 0.025 ** (1 / n).
_PSEUDO_IMAGE_WEIGHTS = -np.log((np.arange(RESAMPLE_COUNT)[:, None] + 0.5) / RESAMPLE_COUNT)


@cache
def _get_bootstrap_weights() -> np.ndarray:
    """Return the weights as (offset, resample). NumPy guarantees that the stream of `RandomState` is stable."""
    weights = np.random.RandomState(0).poisson(1, 2**OFFSET_BITS + RESAMPLE_COUNT).astype("f4")
    return sliding_window_view(weights, RESAMPLE_COUNT)


def sum_weighted_by_image(
    values: Sequence[np.ndarray], groups: np.ndarray, images: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Sum per-row values within groups, weighting all rows of an image equally in each trial.

    Args:
        values: Arrays with one value per row.
        groups: Each row's group index, such as its question type.
        images: Each row's image id.
        weights: The weights as (offset, trial).

    Returns:
        The weighted sums as (value, trial, group), and the sums of the squared per-image sums as (value, group).
    """
    offsets = (_hash_image_ids(images) >> np.uint64(64 - OFFSET_BITS)).astype(np.intp)
    group_count = int(groups.max()) + 1
    totals, squares = [], []
    for first_group in range(0, group_count, _GROUP_BLOCK_SIZE):
        width = min(_GROUP_BLOCK_SIZE, group_count - first_group)
        rows = slice(None) if width == group_count else (groups >= first_group) & (groups < first_group + width)
        image_offsets, image_indices = _factorize(offsets[rows])
        image_count = len(image_offsets)
        bins = (groups[rows] - first_group) * image_count + image_indices
        sums = np.stack([np.bincount(bins, value[rows], width * image_count) for value in values], dtype="f4")
        sums = sums.reshape(-1, image_count)  # (value * group, image)
        total = np.zeros((len(sums), weights.shape[1]))
        for start in range(0, image_count, _IMAGE_BLOCK_SIZE):
            block = slice(start, start + _IMAGE_BLOCK_SIZE)
            total += sums[:, block] @ weights[image_offsets[block]]
        totals.append(total.reshape(len(values), width, -1))
        squares.append(np.vecdot(sums, sums).reshape(len(values), width))
    return np.concatenate(totals, axis=1).transpose(0, 2, 1), np.concatenate(squares, axis=1)


@dataclass(frozen=True)
class Resampled:
    """Metrics in percent as (metric,), and their bootstrap replicates as (resample, metric)."""

    observed: np.ndarray
    replicates: np.ndarray
    low: np.ndarray  # the replicates with a pseudo-image that scores 0
    high: np.ndarray  # the replicates with a pseudo-image that scores 100
    points_per_image: np.ndarray  # (metric,)

    def __sub__(self, other: "Resampled") -> "Resampled":
        observed, replicates = self.observed - other.observed, self.replicates - other.replicates
        return Resampled(observed, replicates, self.low - other.high, self.high - other.low, self.points_per_image)

    def select_first(self, metric_count: int) -> "Resampled":
        return Resampled(*(values[..., :metric_count] for values in vars(self).values()))

    def compute_intervals(self) -> np.ndarray:
        """Return the 95% intervals as (metric, 2), extended if necessary to contain the observed values."""
        tail_size = RESAMPLE_COUNT // 40
        low, high = np.sort(self.low, axis=0)[tail_size - 1], np.sort(self.high, axis=0)[-tail_size]
        return np.stack([np.minimum(low, self.observed), np.maximum(high, self.observed)], axis=-1)


def _add_pseudo_image(score: float, accuracy: np.ndarray, relative_weight: np.ndarray) -> np.ndarray:
    """Return `accuracy` after adding an image with `score`, whose weight is relative to that of all images."""
    return score + (accuracy - score) * np.exp(-relative_weight)


def bootstrap_metrics(examples: ExampleScores, images: np.ndarray) -> Resampled:
    """Resample all metrics, with a Poisson(1) weight for each image.

    Recomputing normalized accuracy (equation 7) per resample is biased upwards: a resample omits a third of the
    rarest answers, on which models fail. Instead each question keeps its weight in the full data, and its residual is
    resampled: from its answer's accuracy or, for an answer that occurs once, from its type's.
    """
    if (type_count := len(examples.counts)) > MAX_TYPE_COUNT:
        raise ZsvqaError(
            f"There are {type_count:,} question types, and intervals allow {MAX_TYPE_COUNT:,}. Check that column."
        )
    n, cells = examples.cell_counts, examples.cells
    center = np.where(n > 1, examples.cell_accuracy, examples.normalized[examples.cell_types] / 100)
    bessel_correction = np.sqrt(n / np.maximum(n - 1, 1))
    residuals = (examples.scores - center[cells]) * (bessel_correction / n)[cells]
    values = [np.ones(len(cells)), (1 / n)[cells], examples.scores, residuals]
    sums, squares = sum_weighted_by_image(values, examples.types.codes, images, _get_bootstrap_weights())
    counts, _, score_sums, residual_sums = sums

    is_present = counts > 0  # a type that a resample omits keeps its score, so the means cover the same types
    accuracy = np.where(is_present, 100 * score_sums / np.maximum(counts, 1), examples.accuracy)
    shift = 100 * (residual_sums - examples.sum_by_type(residuals)) / examples.answers_per_type
    by_type = np.clip([accuracy, examples.normalized + shift], 0, 100)  # (unnormalized and normalized, resample, type)
    has_fixed_sizes = examples.type_sizes is not None or ~is_present.any(-1, keepdims=True)
    sizes = np.where(has_fixed_sizes, examples.sizes, counts)

    # An image's share of a type is the inverse of Kish's effective sample size.
    share = (squares[:2] / np.square([examples.counts, examples.answers_per_type]))[:, None]
    allocation = share / share.sum(-1, keepdims=True)  # a mean gets one pseudo-image, mostly in its smallest types

    def compute_bound(score: float) -> np.ndarray:
        for_means, for_types = (
            _add_pseudo_image(score, by_type, share * amount * _PSEUDO_IMAGE_WEIGHTS) for amount in (allocation, 1)
        )
        metrics = compute_metrics(for_means[0], for_means[1], sizes)
        metrics[:, -2 * type_count :] = np.hstack(list(for_types))
        return metrics

    low, high = compute_bound(0), compute_bound(100)
    points_per_image = (high - low).mean(0)
    # If a type's accuracy is zero, only the arithmetic mean has a usable derivative.
    points_per_image[2:4], points_per_image[5:7] = points_per_image[1], points_per_image[4]
    # Small or low-accuracy types bias the geometric and harmonic means downwards. In simulations, adding `correction`
    # pseudo-images to each type restores the coverage of the upper bound.
    for mean_index, correction in ((1, 1), (2, 1.5)):
        weight = share * allocation * _PSEUDO_IMAGE_WEIGHTS + correction * share[0] * (1 - allocation)
        corrected = compute_means(_add_pseudo_image(100, by_type, weight))
        high[:, 1 + mean_index], high[:, 4 + mean_index] = corrected[..., mean_index]
    return Resampled(examples.metrics, compute_metrics(by_type[0], by_type[1], sizes), low, high, points_per_image)


def bootstrap_groups(examples: ExampleScores, images: np.ndarray, groups: Sequence[np.ndarray]) -> Resampled:
    """Resample the simple accuracy of each group of row indices. Groups may overlap, and must not be empty."""
    rows = np.concatenate(groups)
    codes = np.repeat(np.arange(len(groups)), [len(group) for group in groups])
    weights = examples.row_weights[rows]
    weights = weights / np.bincount(codes, weights)[codes]
    values = [weights, 100 * weights * examples.scores[rows]]
    observed = np.bincount(codes, values[1])
    (weight_sums, score_sums), (share, _) = sum_weighted_by_image(values, codes, images[rows], _get_bootstrap_weights())
    replicates = np.where(weight_sums > 0, score_sums / np.maximum(weight_sums, 1e-30), observed).clip(0, 100)
    low, high = (_add_pseudo_image(score, replicates, share * _PSEUDO_IMAGE_WEIGHTS) for score in (0, 100))
    return Resampled(observed, replicates, low, high, (high - low).mean(0))


# Results


@dataclass(frozen=True)
class Evaluation:
    """One model's predictions, in the order of the references, scored under `spec`. A missing prediction is None."""

    predictions: Encoded
    references: ReferenceArrays
    spec: ScoringSpec

    @classmethod
    def from_columns(
        cls,
        predictions: Any,
        references: ReferenceArrays,
        matching: str | None = None,
        answer_key: Mapping[str, int] | None = None,
        reference_type: ReferenceType | None = None,
    ) -> Self:
        """Validate and encode `predictions`, and resolve the spec from the other arguments."""
        encoded = encode_predictions(predictions, references.answers, len(references.answer_counts))
        if not len(encoded.codes):
            raise ZsvqaError("There is nothing to score: references is empty.")
        reference_type = reference_type or infer_reference_type(references.answers.codes, references.answer_counts)
        return cls(encoded, references, ScoringSpec.resolve(matching, reference_type, answer_key=answer_key))

    @cached_property
    def _extractor(self) -> _Extractor:
        return cache(text_matching.extract_answers)  # the scores and the warnings share its results

    @cached_property
    def example_scores(self) -> ExampleScores:
        scores, classes, _ = score_examples(self.predictions, self.references, self.spec, self._extractor)
        return ExampleScores(scores, self.references.types, classes, self.references.type_sizes)

    @cached_property
    def resampled(self) -> Resampled:
        assert self.references.images is not None
        return bootstrap_metrics(self.example_scores, self.references.images)

    @cached_property
    def missing_count(self) -> int:
        return int(_mask_rows(self.predictions, lambda answer: answer is None).sum())

    @property
    def signature(self) -> str:
        has_intervals = self.references.images is not None
        return self.spec.format_signature(self.references.compute_digest(), self.missing_count, has_intervals)

    def build_result(self, input_warnings: Sequence[ResultWarning] = (), **extra_fields: Any) -> dict[str, Any]:
        """Return the metrics, their intervals if there are image ids, `extra_fields`, the signature and warnings."""
        examples = self.example_scores
        result = examples.name_metrics_with_counts(examples.metrics)
        if self.references.images is not None:
            result["intervals"] = examples.name_metrics(self.resampled.compute_intervals())
        warnings = [*input_warnings, *self.iter_warnings(), *iter_mean_warnings(examples.accuracy, examples)]
        return {**result, **extra_fields, "signature": self.signature, **serialize_warnings(warnings)}

    def iter_warnings(self) -> Iterator[ResultWarning]:
        """Yield warnings about rows that may score 0 for another reason than a wrong answer."""
        total = len(self.predictions.codes)
        if self.missing_count:
            message = f"{self.missing_count:,} of {total:,} questions have no prediction and count as wrong."
            yield ResultWarning("missing_predictions", message)
        if empty_count := _mask_rows(self.predictions, lambda answer: answer == "").sum():
            yield ResultWarning("empty_predictions", f"{empty_count:,} of {total:,} predictions are empty.")
        if unlisted_count := (self.example_scores.answer_classes == _UNKNOWN_CLASS).sum():
            message = (
                f"The answer key does not contain the reference of {unlisted_count:,} of {total:,} questions. As in "
                "TDIUC's scorer, they count as wrong and form one answer class in the normalized metrics."
            )
            yield ResultWarning("unlisted_references", message)
        yield from self._iter_format_warnings()

    def _iter_format_warnings(self) -> Iterator[ResultWarning]:
        """Count the wrong predictions that are not short answers."""
        is_compound = _mask_rows(self.predictions, lambda answer: isinstance(answer, str) and not answer.isalnum())
        wrong_rows = np.flatnonzero(is_compound & (self.example_scores.scores == 0))
        wrong = _sort_labels(_Labels(self.predictions.values, self.predictions.codes[wrong_rows]))
        is_sentence = _mask_rows(wrong, text_matching.is_sentence)
        is_lenient = self.spec.matching == "lenient"
        if is_lenient and is_sentence.any():
            option_counts = self.references.sum_by_question(_mask_option_letters(self.references.answers))
            inputs, codes = _factorize((2 * wrong.codes + (option_counts[wrong_rows] > 0))[is_sentence])
            pairs = ((wrong.values[number // 2], bool(number % 2)) for number in inputs.tolist())
            has_answer = [text_matching.is_short_answer(self._extractor(*pair)[-1], pair[1]) for pair in pairs]
            is_sentence[np.flatnonzero(is_sentence)] = ~np.array(has_answer)[codes]
        is_truncated = _mask_rows(wrong, text_matching.is_truncated_reasoning)
        is_wrapped = _mask_rows(wrong, lambda completion: not is_lenient and text_matching.is_wrapped(completion))
        masks = {
            "are sentences": is_sentence & ~is_wrapped & ~is_truncated,
            "have tags, special tokens or a prompt around the answer": is_wrapped & ~is_truncated,
            "were cut off while reasoning": is_truncated,
        }
        for description, mask in masks.items():
            if mask.any():
                total = len(self.predictions.codes)
                message = f"{mask.sum():,} of {total:,} predictions {description}, and count as wrong."
                yield ResultWarning("verbose_predictions", message)
        if not is_lenient and (is_sentence | is_wrapped).any():
            simple, mean, *_ = replace(self, spec=replace(self.spec, matching="lenient")).example_scores.metrics
            if simple != self.example_scores.metrics[0]:
                message = f'With `matching="lenient"`, simple accuracy is {simple:.2f} and arithmetic MPT {mean:.2f}.'
                yield ResultWarning("lenient_score", message)


def iter_mean_warnings(accuracy: np.ndarray, examples: ExampleScores) -> Iterator[ResultWarning]:
    """Yield warnings about types that dominate a mean of `accuracy`: very small types, and types at zero."""
    names, counts = np.array(examples.types.values, object), examples.counts
    is_small = (counts <= MAX_SMALL_TYPE_SIZE) & (2 * examples.sizes < examples.sizes.max())
    if is_small.any() and not is_small.all():
        means_without_small = compute_means(accuracy[~is_small])
        if len(affected := np.flatnonzero(np.abs(compute_means(accuracy) - means_without_small) >= 1)):
            label = list(LABELS.values())[1 + affected[0]]
            small_types = format_examples(
                f"{names[index]} ({format_count(int(counts[index]), 'question')})" for index in np.flatnonzero(is_small)
            )
            message = (
                f"{label} depends on very few questions, since all types have equal weight: {small_types}. "
                f"Over the other types it is {means_without_small[affected[0]]:.2f}."
            )
            yield ResultWarning("small_types", message)
    if (is_zero := accuracy == 0).any() and not is_zero.all():
        message = (
            f"Accuracy is zero in {format_examples(names[is_zero])}, so the geometric and harmonic means are near zero."
        )
        yield ResultWarning("zero_accuracy_types", message)
