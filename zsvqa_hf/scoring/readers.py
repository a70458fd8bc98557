"""Reads the question ids and answers of a predictions file."""

import logging
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa

from zsvqa_hf.errors import ZsvqaError, format_examples
from zsvqa_hf.io.arrow import dictionary_encode, flatten_lists, is_list, take
from zsvqa_hf.io.columns import Column
from zsvqa_hf.io.ids import locate_ids, normalize_ids
from zsvqa_hf.io.tables import ROW_NUMBER, normalize_header, read_all_columns
from zsvqa_hf.metrics import ReferenceArrays, ScoringSpec, score_examples
from zsvqa_hf.scoring.references import References
from zsvqa_hf.text.matching import is_count, normalize_default, normalize_lenient

logger = logging.getLogger(__name__)

_ID_NAMES = ("question_id", "qid", "id")
_LMMS_EVAL_COLUMN = "filtered_resps"  # in the sample logs of lmms-eval, where `answer` and `target` are the reference
_PREDICTION_NAMES = (
    "prediction", "pred", "predicted", "predicted_answer", "pred_answer", "pred_ans", "model_answer", "model_output",
    "model_response", "response", "reply", "output", "generated_text", "completion", "text",
)  # fmt: skip

# The columns that the references may contain too, by canonical name.
_SHARED_NAMES = {
    "question": ("question", "prompt", "query", "input"),
    "question_type": ("question_type", "type", "category"),
    "image_id": ("image_id", "img_id"),
    "image": ("image", "image_name", "image_path", "image_file", "file_name", "img_name", "img_path", "img"),
    "answer": ("gt_answer", "gt_ans", "gt", "ground_truth", "target"),
}

_MIN_COPY_AGREEMENT = 0.9  # below 1, because copied references may be from another release or spelled differently
_METADATA_HEADER = re.compile(
    r"(question|prompt|query|input|instruction|model(name)?|checkpoint|split|dataset|source|task|metadata|category|lang"
    r"(uage)?|date|time(stamp)?|seed|index|correct|score|confidence|.*(id|hash|type|path|url|image(name)?|filename))"
)
_QUESTION_OR_FILE = re.compile(r".*(\?|\.(jpe?g|png|webp))", re.IGNORECASE | re.DOTALL)
_NUMBER_OR_FLAG = re.compile(r"[-+]?[\d.]+(e[-+]?\d+)?|true|false", re.IGNORECASE)


@dataclass(frozen=True)
class PredictionsFile:
    """The ids and answers of one table, in any format. Answers are stripped, and a null is an empty string."""

    path: Path
    ids: np.ndarray
    answers: Column
    table: pa.Table  # all columns
    id_header: str
    header: str  # of the answers
    is_answer_column_declared: bool  # by `answer_column` or by the format
    is_keyed_by_image: bool  # `ids` are image names, as in a VizWiz submission

    @classmethod
    def read(cls, path: Path, id_column: str | None, answer_column: str | None) -> Self:
        """Read a file, and log which columns it uses unless they are the standard two.

        Raises:
            ZsvqaError: The file is unreadable, or its id or answer column is missing, ambiguous or invalid.
        """
        id_names = [id_column] if id_column else _ID_NAMES
        answer_names = [answer_column] if answer_column else [_LMMS_EVAL_COLUMN, "answer", *_PREDICTION_NAMES]
        table = read_all_columns(path, [*id_names, *answer_names], id_header=id_names[0])
        id_headers, image_headers = _find_headers(table, id_names), []
        if not (id_headers or id_column):
            if _LMMS_EVAL_COLUMN in table.column_names:
                id_headers = _find_headers(table, ["doc_id"])  # elsewhere it may identify a document
            else:
                id_headers = image_headers = _find_headers(table, [*_SHARED_NAMES["image"], "image_id"])
        answer_headers = _find_headers(table, answer_names)
        for headers, expected_name, option in (
            (id_headers, id_names[0], "id_column"),
            (answer_headers, answer_column or "answer", "answer_column"),
        ):
            if not headers:
                present = format_examples((repr(name[:40]) for name in table.column_names if name != ROW_NUMBER), 12)
                raise ZsvqaError(
                    f"{path} has no column {expected_name!r}. Select the column with `{option}=`: it has "
                    f"{present or 'none'}."
                )
        id_header, (header, *candidates) = id_headers[0], answer_headers
        for name in (id_header, header):
            if is_list(table[name].type):
                row = table[ROW_NUMBER][int(np.argmax(flatten_lists(table[name])[0] > 1))]
                raise ZsvqaError(f"{path}, row {row}: {name!r} contains several values. Give one text or number.")
        if table[id_header].null_count:
            rows = table[ROW_NUMBER].filter(table[id_header].is_null()).to_pylist()
            raise ZsvqaError(
                f"{path} has no {id_header} in {len(rows):,} of its rows: {format_examples(rows)}. Fill it in."
            )

        is_declared = bool(answer_column) or header == _LMMS_EVAL_COLUMN
        if normalize_header(header) != "answer":  # beside a clearer header, these are the question or metadata
            candidates = [name for name in candidates if name.lower() != "text" and "." not in name]
        if not is_declared:
            differing = [name for name in candidates if not table[name].equals(table[header])]
            _reject_ambiguous_column(path, header, differing)
        if (id_header, header) != ("question_id", "answer") or table.num_columns > 3:
            id_name = "image" if image_headers else "question_id"
            logger.info("Columns of %s: %s=%s, prediction=%s.", path, id_name, id_header, header)
        ids, answers = normalize_ids(table[id_header]), to_text_column(table[header])
        return cls(path, ids, answers, table, id_header, header, is_declared, bool(image_headers))

    @property
    def shared_headers(self) -> dict[str, str]:
        """The canonical name of each other column that the references may contain too."""
        headers = {header: name for name, names in _SHARED_NAMES.items() for header in _find_headers(self.table, names)}
        return {header: name for header, name in headers.items() if header not in (self.id_header, self.header)}

    def reject_copied_references(self, ids: np.ndarray, references: References) -> None:
        """Raise if the answers almost equal the references and another column could contain the predictions."""
        headers = [name for name in self.table.column_names if name not in (self.id_header, self.header, ROW_NUMBER)]
        if self.is_answer_column_declared or not headers:
            return
        rows = locate_ids(references.question_ids, ids)
        answered = np.flatnonzero(rows >= 0)
        if not len(rows := rows[answered]):
            return
        expected, types = references.answers.take(answered), references.types.take(answered)
        arrays = ReferenceArrays(expected.items, expected.lengths, types)
        agreement = _compute_agreement(self.answers.take(rows), arrays)
        if agreement < _MIN_COPY_AGREEMENT:
            return
        other_columns = {name: to_text_column(take(self.table[name], rows)) for name in headers}
        candidates = [
            name
            for name, column in other_columns.items()
            if _compute_agreement(column, arrays) < agreement
            and _may_contain_predictions(name, column, expected.items, types)
        ]
        _reject_ambiguous_column(self.path, self.header, candidates)


def _find_headers(table: pa.Table, names: Sequence[str]) -> list[str]:
    """Return the headers that match `names`, best first. A name also matches a path's last key: `doc.question_id`."""
    headers = [header for header in table.column_names if header != ROW_NUMBER]

    def match_headers(name: str, last_key: bool) -> Iterable[str]:
        keys = [header.rpartition(".")[2] if last_key else header for header in headers]
        matching_headers = [
            header for header, key in zip(headers, keys, strict=True) if normalize_header(key) == normalize_header(name)
        ]
        return sorted(matching_headers, key=lambda header: (header != name, not header.startswith("doc.")))

    matches = [header for last_key in (False, True) for name in names for header in match_headers(name, last_key)]
    return list(dict.fromkeys(matches))


def _reject_ambiguous_column(path: Path, header: str, candidates: Sequence[str]) -> None:
    if candidates:
        raise ZsvqaError(
            f"{path} may have the references or other text under {header!r}, and the model's under "
            f"{format_examples(map(repr, candidates))}. Select the model's column with `answer_column=`."
        )


def to_text_column(column: pa.ChunkedArray) -> Column:
    """Convert a column to strings. Of a list, keep the first item."""
    if is_list(column.type):
        return Column.from_iterable((cell and cell[0]) or "" for cell in column.to_pylist())
    values, codes = dictionary_encode(column)
    return Column([text or "" for text in values], codes.astype(np.intp))


def _compute_agreement(answers: Column, references: ReferenceArrays) -> float:
    return float(np.mean(score_examples(answers, references, ScoringSpec("default"))[0]))


def _may_contain_predictions(header: str, column: Column, references: Column, types: Column) -> bool:
    """Return whether a column contains known answers or, failing that, is not metadata of the question."""
    column, is_metadata = column.sort(), _METADATA_HEADER.fullmatch(normalize_header(header.rpartition(".")[2]))
    if column.map(normalize_default).tolist() == types.map(normalize_default).tolist():
        return False
    if all(_NUMBER_OR_FLAG.fullmatch(text) for text in column.values if text) and any(column.values):
        is_counts = all(text.isdecimal() for text in column.values if text) and references.mask(is_count).mean() >= 0.5
        is_boolean = "true" in column.values or "false" in column.values
        return not is_metadata and (
            is_counts or (is_boolean and {"yes", "no"} >= set(map(normalize_default, references.values)))
        )
    reference_answers = set(map(normalize_lenient, references.values))
    if column.mask(lambda text: normalize_lenient(text) in reference_answers).mean() > 0.1:
        return True
    return not is_metadata and column.mask(lambda text: bool(_QUESTION_OR_FILE.fullmatch(text))).mean() < 0.5
