"""Verifies the join of a predictions file and the references, using the other columns that both contain."""

import re
from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa

from zsvqa_hf.errors import ZsvqaError
from zsvqa_hf.io.arrow import take
from zsvqa_hf.io.columns import Column, ListColumn
from zsvqa_hf.io.ids import find_duplicate_ids, locate_ids, normalize_id, normalize_ids
from zsvqa_hf.io.tables import normalize_header
from zsvqa_hf.result_warnings import ResultWarning
from zsvqa_hf.scoring.readers import PredictionsFile, to_text_column
from zsvqa_hf.scoring.references import References
from zsvqa_hf.text.matching import normalize_default

_MAX_CHECKED_ROWS = 5_000  # evenly spaced; a wrong join affects whole ranges of rows
_MAX_MISMATCH_FRACTION = 0.1  # above 0, because the columns may come from another release of the dataset


def verify_join(file: PredictionsFile, ids: np.ndarray, references: References) -> Iterator[ResultWarning]:
    """Compare each column that `file` shares with `references` on the joined rows.

    A value conflicts if it belongs to another question. A value that no question has, such as a type from another
    taxonomy, is no evidence, except in a column named `question`.

    Args:
        file: The predictions.
        ids: The question id of each row of `file`.
        references: The questions.

    Yields:
        A warning for each column that conflicts in a few rows.

    Raises:
        ZsvqaError: A column conflicts in more than a tenth of the checked rows.
    """
    if not file.shared_headers:
        return
    file_rows = locate_ids(references.question_ids, ids)
    if not len(rows := np.flatnonzero(file_rows >= 0)):
        return
    rows = rows[:: 1 + len(rows) // _MAX_CHECKED_ROWS]
    for header, name in file.shared_headers.items():
        if (column := _read_reference_column(references, name)) is None:
            continue
        normalize, expected = _NORMALIZERS[name], column.take(rows)
        texts, values = to_text_column(take(file.table[header], file_rows[rows])).tolist(), expected.items.tolist()
        row_values = (values[start : start + n] for start, n in zip(expected.starts, expected.lengths, strict=True))
        conflicts = [
            (index, text, accepted[0])
            for index, (text, accepted) in enumerate(zip(texts, row_values, strict=True))
            if text and text not in accepted and not any(_is_consistent(name, text, value) for value in accepted)
        ]
        if conflicts and normalize_header(header.rpartition(".")[2]) != "question":
            known_keys = {normalize(value) for value in column.items.values if value is not None}
            conflicts = [
                item for item in conflicts if any(normalize(line) in known_keys for line in item[1].split("\n"))
            ]
        if not conflicts:
            continue
        index, text, first_value = conflicts[0]
        message = (
            f"{file.path}: {header!r} disagrees with {references.name} in {len(conflicts):,} of {len(rows):,} checked "
            f"rows. For question {references.question_ids[rows[index]]} it is {text[:80]!r}, not {first_value!r}."
        )
        if len(conflicts) > _MAX_MISMATCH_FRACTION * len(rows):
            raise ZsvqaError(
                f"{message} So {file.id_header!r} does not identify the same questions. Select the ids with "
                f"`id_column=` or `columns=`. If the ids are correct, remove {header!r} from the file."
            )
        yield ResultWarning("join_conflicts", message)


def resolve_ids_by_image(file: PredictionsFile, references: References) -> np.ndarray:
    """Replace the image names that identify a file's rows with question ids. Unknown names are kept.

    Raises:
        ZsvqaError: The references have no images, or several questions per image.
    """
    references = references.full_split or references
    column = _read_reference_column(references, "image") or _read_reference_column(references, "image_id")
    keys = to_image_keys(column.items) if column else None
    if keys is None or len(find_duplicate_ids(keys)):
        raise ZsvqaError(
            f"{file.path} has no column 'question_id', and {file.id_header!r} does not identify one question of "
            f"{references.name}. Select the column with `id_column=`."
        )
    rows = locate_ids(to_image_keys(file.ids), keys)
    return normalize_ids(np.where(rows >= 0, references.question_ids.astype(object)[rows], file.ids).tolist())


def to_image_keys(images: Column | np.ndarray | pa.ChunkedArray) -> np.ndarray:
    """Return image names or ids without their directory and suffix."""
    return normalize_ids(Column.from_values(images).map(_normalize_image).tolist())


def _is_consistent(name: str, text: str, expected: str | None) -> bool:
    if expected is None:
        return True
    key, expected_key = _NORMALIZERS[name](text), _NORMALIZERS[name](expected)
    # A prompt may surround the question on either side.
    return key in expected_key or expected_key in key if name == "question" else key == expected_key


def _read_reference_column(references: References, name: str) -> ListColumn | None:
    if name == "answer":
        return references.answers
    if name == "question_type":
        return ListColumn.from_values(references.types)
    if name != "image_id" and references.read_column and (table := references.read_column(name)):
        rows = locate_ids(references.question_ids, normalize_ids(table["question_id"]))
        return ListColumn.from_values(Column.from_values(table[1]).take(rows))
    images = references.images
    # An integer id says nothing about a file name.
    if images is not None and (name == "image_id" or (name == "image" and images.dtype == object)):
        return ListColumn.from_values(images)
    return None


def _normalize_image(image: object) -> str:
    name = str(normalize_id(image)).replace("\\", "/").rpartition("/")[2]
    return re.sub(r"\.[A-Za-z]{3,4}$", "", name)


def _normalize_text(text: object) -> str:
    return "".join(filter(str.isalnum, str(text).casefold()))


_NORMALIZERS: dict[str, Callable[[str], str]] = {
    "question": _normalize_text,
    "question_type": _normalize_text,
    "image_id": _normalize_image,
    "image": _normalize_image,
    "answer": normalize_default,
}
