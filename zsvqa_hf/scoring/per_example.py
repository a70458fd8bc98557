"""The per-example table: each question's prediction, score and group."""

import csv
import json
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from zsvqa_hf.errors import ZsvqaError
from zsvqa_hf.io.arrow import build_list_array
from zsvqa_hf.io.columns import Column
from zsvqa_hf.io.files import write_atomically
from zsvqa_hf.scoring.breakdown import WORD_LOCATIONS
from zsvqa_hf.scoring.results import AlignedPredictions

# A CSV file has no metadata, so these leading columns identify one that zsvqa wrote.
_LEADING_COLUMNS = ("question_id", "question_type", "prediction", "score", "word_location", "held_out_words")
_PARQUET_MARKER = b"zsvqa_per_example"


def build_per_example_table(aligned: AlignedPredictions, **constants: str | int) -> pa.Table:
    """Build a table with one row per question.

    Args:
        aligned: One model's predictions.
        **constants: Further columns with one value for all rows, such as `config="zero_shot"`.

    Returns:
        `question_id`, `question_type`, `prediction` (null if missing), `score` (0 to 1), `word_location` and
        `held_out_words` (null without held-out words), `references`, `image_id` if there are images, and `constants`.
    """
    references, row_count = aligned.references, len(aligned.predictions)
    locations, words = pa.nulls(row_count, pa.string()), pa.nulls(row_count, pa.list_(pa.string()))
    if held_out := references.held_out:
        locations = pa.array(WORD_LOCATIONS).take(held_out.locations)
        words = build_list_array(held_out.words.lengths, _to_string_array(held_out.words.items))
    leading = [
        references.question_ids,
        _to_string_array(references.types),
        _to_string_array(aligned.predictions),
        aligned.example_scores.scores,
        locations,
        words,
    ]
    columns = dict(zip(_LEADING_COLUMNS, leading, strict=True))
    columns["references"] = build_list_array(references.answers.lengths, _to_string_array(references.answers.items))
    if references.images is not None:
        columns["image_id"] = references.images
    return pa.table(columns | {name: pa.repeat(value, row_count) for name, value in constants.items()})


def check_per_example_output(path: Path) -> None:
    """Raise `ZsvqaError` if `path` has an unsupported suffix, or exists and is not a per-example table."""
    if path.suffix.lower() not in (".parquet", ".csv"):
        raise ZsvqaError(f"`per_example=` is {path}, which names no format. End the name in .parquet or .csv.")
    if path.exists() and not (path.is_file() and _is_per_example_file(path)):
        raise ZsvqaError(f"{path} already exists and zsvqa did not write it. Name another file, or remove it.")


def write_per_example_table(path: Path, table: pa.Table) -> None:
    """Write a per-example table atomically.

    Args:
        path: The output file, ending in .parquet or .csv. In CSV, lists are JSON, and text that a spreadsheet would
            evaluate as a formula starts with an apostrophe.
        table: Rows from `build_per_example_table`. Further columns must be appended after its own.

    Raises:
        ZsvqaError: `path` has another suffix, or is a file that zsvqa did not write.
    """
    check_per_example_output(path)
    with write_atomically(path) as temporary_path:
        if path.suffix.lower() == ".parquet":
            pq.write_table(table.replace_schema_metadata({_PARQUET_MARKER: b"1"}), temporary_path)
            return
        with temporary_path.open("w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(table.column_names)
            for batch in table.to_batches(65_536):
                writer.writerows(zip(*(map(_format_cell, cells) for cells in batch.to_pydict().values()), strict=True))


def _to_string_array(column: Column) -> pa.Array:
    return pa.array([None if value is None else str(value) for value in column.values], pa.string()).take(column.codes)


def _format_cell(value: Any) -> Any:
    if isinstance(value, list):
        return json.dumps(value, ensure_ascii=False)
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(tuple("=+-@")) else value


def _is_per_example_file(path: Path) -> bool:
    if path.suffix.lower() == ".csv":
        with path.open("rb") as file:
            return file.readline(1024).startswith(",".join(_LEADING_COLUMNS).encode())
    try:
        return _PARQUET_MARKER in (pq.read_schema(path).metadata or {})
    except pa.ArrowInvalid:
        return False
