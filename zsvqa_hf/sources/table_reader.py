"""Read one or more tables into a corpus."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from zsvqa_hf.errors import ZsvqaError
from zsvqa_hf.io.arrow import (
    Array,
    concatenate_strings,
    dictionary_encode,
    flatten_lists,
    from_numpy,
    is_list,
    repeat_string,
    take,
    to_numpy,
)
from zsvqa_hf.io.ids import find_duplicate_ids, normalize_ids
from zsvqa_hf.io.tables import ROW_NUMBER, Headers, get_source_header, get_table_suffix, normalize_header, read_table
from zsvqa_hf.sources.answers import drop_blank_references, find_majority_answers, is_among_references, parse_list_cells
from zsvqa_hf.sources.conversations import expand_conversations
from zsvqa_hf.sources.corpus import Corpus, SourceRequest
from zsvqa_hf.sources.embedded import IMAGE_SEPARATOR, ImageCellConverter
from zsvqa_hf.sources.layouts import CANDIDATE_COLUMNS, HEADERS, ColumnLayout
from zsvqa_hf.sources.rows import MAX_TYPES, RowBuffer
from zsvqa_hf.sources.table_ids import merge_image_ids_by_file, reject_image_aliases, resolve_image_ids

_MAX_PATH_BYTES = 255 * 4

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TablePart:
    """One file or in-memory table, and the split that it belongs to."""

    table: Any
    split: str | None = None


class TableReader:
    """Reads the parts of one source into a `Corpus`."""

    def __init__(self, parts: Sequence[TablePart], request: SourceRequest, origin: str, base: Path) -> None:
        self.parts, self.request, self.origin, self.base = parts, request, origin, base
        self.layout = ColumnLayout(request)
        self.image_converter = ImageCellConverter(write=request.purpose != "score")
        self.headers: dict[str, str] = {}  # canonical column name -> matched source header
        self.provided_columns: list[str] = []  # the columns whose values come from the source

    def read_corpus(self) -> Corpus:
        """Read, validate and normalize all parts."""
        rows = self._read_rows()
        rows.select_split(self.request.split)
        if self.request.is_text_only:
            return self._build_text_corpus(rows)
        self._resolve_references(rows)
        self._drop_incomplete_columns(rows)
        for_split = self.request.purpose == "split"
        has_images = "image" in rows.columns or "image_id" in rows.columns
        if for_split and not has_images:
            raise ZsvqaError(
                f"{self.origin} names no images. Add a column `image` or `image_id`, or map one with `columns=`."
            )
        if "image" in rows.columns:
            rows.columns["image_name"] = rows.columns.pop("image")
            is_too_long = to_numpy(pc.binary_length(rows.columns["image_name"])) > _MAX_PATH_BYTES
            rows.reject(is_too_long, "image is not a path", "Use a file name, or one image in base64.", "image")
        rows.resolve_question_types()
        if for_split:
            rows.check_texts("question")
        rows.check_texts("answer", "answers", "question_id", "image_id", "image_name")
        rows.resolve_training_mask(strict=for_split and "split" in self.headers)
        if for_split and "split" in self.provided_columns and "in_training" not in rows.columns:
            logger.warning("%s lacks training or evaluation rows, so `standard` is split 70/30 by image.", self.origin)
        if for_split:
            reject_image_aliases(rows, self.base)
        if has_images:
            resolve_image_ids(rows)
        renumbered_count = self._resolve_question_ids(rows)
        mapping = self._get_column_mapping(rows)
        return Corpus(pa.table(rows.columns), "table", renumbered_count, rows.notes, rows.unlabelled_ids, mapping)

    def _get_column_mapping(self, rows: RowBuffer) -> dict[str, str]:
        """Return the source header of each column that determined the rows."""
        used_columns = {*self.provided_columns, "answers"}
        mapping = {name: self.headers[name] for name in HEADERS if name in used_columns and name in self.headers}
        if rows.uses_answer_types:
            mapping["question_type"] = self.headers["answer_type"]
        return {"question": self.headers["answer"]} | mapping if "speaker" in self.headers else mapping

    def _read_rows(self) -> RowBuffer:
        """Concatenate the parts. Their split names replace any `split` column, unless all parts have the same name."""
        tables = [self._read_table(part.table, labelled=len(self.parts) == 1) for part in self.parts]
        missing_columns = self.layout.get_required_columns(labelled=True) - self.headers.keys()
        if missing_columns - {"question"}:
            self._read_table(self.parts[0].table, labelled=True)  # raises the missing-column error
        names = dict.fromkeys(name for table in tables for name in table.column_names if name != ROW_NUMBER)
        columns = {
            name: concatenate_strings(
                [table[name] if name in table.column_names else pa.nulls(len(table), pa.string()) for table in tables]
            )
            for name in names
        }
        splits = {part.split for part in self.parts}
        if splits != {None} and (len(splits) > 1 or "split" not in columns):
            self.headers.pop("split", None)
            pairs = zip(self.parts, tables, strict=True)
            columns["split"] = concatenate_strings(
                [repeat_string(part.split or "", len(table)) for part, table in pairs]
            )
        end_offsets = np.cumsum(list(map(len, tables)))
        row_numbers = np.concatenate([to_numpy(table[ROW_NUMBER]) for table in tables])

        def describe_row(index: int) -> str:
            part = self.parts[int(np.searchsorted(end_offsets, index, "right"))]
            label = part.table.name if isinstance(part.table, Path) else part.split
            return f"row {row_numbers[index]} of {label}" if len(self.parts) > 1 else f"row {row_numbers[index]}"

        rows = RowBuffer(columns, self.origin, describe_row, ignorable_columns=self.layout.get_ignorable_columns())
        if "image" in columns and self.request.purpose != "score":
            has_several_images = to_numpy(pc.match_substring(columns["image"], IMAGE_SEPARATOR))
            if has_several_images.all():
                rows.reject(has_several_images, "there are several images", "Give each question one image.")
            rows.exclude(has_several_images, "several images")
        if "question" in columns and is_list(columns["question"].type):  # only for "score", which does not need it
            del rows.columns["question"]
        if "speaker" in columns:
            expand_conversations(rows, needs_images=not self.request.is_text_only)
        return rows

    def _read_table(self, source: Any, *, labelled: bool) -> pa.Table:
        headers = self.layout.get_headers()
        is_shard = isinstance(source, Path) and source.suffix == ".parquet"
        if is_shard and not (labelled or self.request.is_text_only or _has_answers(source, headers["answer"])):
            headers.pop("image", None)  # its rows will be excluded, so skip extracting its images
        is_json = isinstance(source, Path) and get_table_suffix(source) in (".json", ".jsonl", ".ndjson")
        list_columns = ["answer", "answers", "speaker", *CANDIDATE_COLUMNS]
        table = read_table(
            source,
            headers,
            optional=set(headers) - self.layout.get_required_columns(labelled=labelled),
            lists=[*list_columns, "question"] if self.request.purpose == "score" else list_columns,
            converters={"image": self.image_converter},
            unneeded=partial(self.layout.get_unused_columns, may_embed_images=not is_json),
            ignorable=self.layout.get_ignorable_columns(),
            hint=f"Select the column with `{'column' if self.request.is_text_only else 'columns'}=`.",
        )
        self.headers |= {name: get_source_header(table, name) for name in table.column_names if name != ROW_NUMBER}
        if "image" in table.column_names:
            image_names = self._resolve_image_names(table, source)
            table = table.set_column(table.column_names.index("image"), "image", image_names)
        return table

    def _resolve_image_names(self, table: pa.Table, source: Any) -> Array:
        """Make image names relative to `base`, because tables in different directories may reuse a name."""
        names = pc.replace_substring_regex(pc.replace_substring(table["image"], "\\", "/"), r"^(\./)+", "")
        values, codes = dictionary_encode(names)
        has_index_column = self.headers.get("question_id") == "index" and "question_id" in table.column_names
        if self.image_converter.names_by_hash and has_index_column:
            # VLMEvalKit embeds each image once. Other rows with that image contain the `index` of the first row.
            first_codes = dict(zip(table["question_id"].to_pylist(), codes.tolist(), strict=True))
            resolved_codes = np.array([first_codes.get(name, code) for code, name in enumerate(values)])
            return take(names.unique(), resolved_codes[codes])
        if not isinstance(source, Path) or (directory := source.absolute().parent) == self.base:
            return names
        prefix = directory.relative_to(self.base)
        paths = [
            (prefix / value).as_posix() if value and os.path.isfile(directory / value) else value  # noqa: PTH113
            for value in values
        ]
        return take(pa.array(paths, pa.string()), codes)

    def _build_text_corpus(self, rows: RowBuffer) -> Corpus:
        columns = rows.columns
        if "image" in columns:
            columns["image_name"] = columns.pop("image")
            columns.setdefault("image_id", columns["image_name"])
        if "image_id" in columns and (has_image_id := to_numpy(columns["image_id"].is_valid())).any():
            ids = from_numpy(normalize_ids(take(columns["image_id"], has_image_id)))
            null_then_ids = pa.concat_arrays([pa.nulls(1, ids.type), ids])
            columns["image_id"] = take(null_then_ids, has_image_id.cumsum() * has_image_id)
        if "question_type" in columns:
            columns["question_type"] = columns["question_type"].fill_null("no type")
            if 0 < len(dictionary_encode(columns["question_type"])[0]) <= MAX_TYPES:
                rows.resolve_question_types()
        column_names = ("question", "question_type", "image_id", "image_name")
        return Corpus(pa.table({name: columns[name] for name in column_names if name in columns}), "table")

    def _resolve_references(self, rows: RowBuffer) -> None:
        """Parse the references. If both columns exist, `answers` contains the references and `answer` breaks ties."""
        is_plural = normalize_header(self.headers["answer"]).endswith("answers")
        answer_cells = parse_list_cells(rows.columns.pop("answer"), allow_numeric=is_plural)
        if normalize_header(self.headers["answer"]) == "label" and "answer" not in self.request.columns:
            labels = dictionary_encode(flatten_lists(answer_cells)[1])[0]
            if any(labels) and all(label.isdecimal() for label in labels if label):
                raise ZsvqaError(
                    f"{self.origin}: 'label' contains only numbers, which may be class ids. "
                    "If they are the answers, map the column with `columns=`, as in answer=label."
                )
        self._check_candidate_references(rows, answer_cells)
        if "answers" not in rows.columns:
            rows.columns["answers"] = answer_cells
        else:
            reference_lists = drop_blank_references(parse_list_cells(rows.columns["answers"], allow_numeric=True))
            answer_cells = drop_blank_references(answer_cells)
            rows.columns["answer"] = preferred = find_majority_answers(answer_cells)
            has_list = flatten_lists(reference_lists)[0] > 0
            has_both = has_list & to_numpy(preferred.is_valid())
            if 2 * np.sum(has_both & ~is_among_references(reference_lists, preferred)) > has_both.sum():
                answer_header, list_header = self.headers["answer"], self.headers["answers"]
                raise ZsvqaError(
                    f"{self.origin}: the answer could be in {answer_header!r} or in {list_header!r}, which disagree. "
                    f"Select one with `columns=`, as in answer={list_header}."
                )
            rows.columns["answers"] = take(
                concatenate_strings([answer_cells, reference_lists]), np.arange(len(rows)) + len(rows) * has_list
            )
        rows.resolve_answers()

    def _check_candidate_references(self, rows: RowBuffer, answer_cells: Array) -> None:
        """Remove the other columns that could contain the references, and raise an error if one disagrees."""
        for name in [name for name in CANDIDATE_COLUMNS if name in rows.columns]:
            references = drop_blank_references(answer_cells)
            candidates = drop_blank_references(parse_list_cells(rows.columns.pop(name), allow_numeric=False))
            answers, other_answers = find_majority_answers(references), find_majority_answers(candidates)
            agrees = is_among_references(references, other_answers) | is_among_references(candidates, answers)
            header, other_header = self.headers["answer"], self.headers[name]
            rows.reject(
                to_numpy(answers.is_valid()) & to_numpy(other_answers.is_valid()) & ~agrees,
                f"the answer could be in {header!r} or in {other_header!r}, which disagree",
                f"Select the references with `columns=`, as in answer={other_header} or answer={header}.",
            )

    def _drop_incomplete_columns(self, rows: RowBuffer) -> None:
        """Drop all-null columns, and columns with nulls that are optional or have an ambiguous header."""
        for name, column in list(rows.columns.items()):
            is_ambiguous = self.layout.is_ambiguous(name, self.headers.get(name, ""))
            is_optional = is_ambiguous or (name.startswith("image") and self.request.purpose == "score")
            is_incomplete = column.null_count == len(column) or (column.null_count and is_optional)
            has_too_many_types = (
                is_ambiguous and name == "question_type" and len(dictionary_encode(column)[0]) > MAX_TYPES
            )
            if has_too_many_types or (is_incomplete and (name != "question" or self.request.purpose == "score")):
                del rows.columns[name]
        self.provided_columns = list(rows.columns)

    def _resolve_question_ids(self, rows: RowBuffer) -> int:
        """Assign question ids and sort the rows. Return the number of renumbered training ids."""
        ids, renumbered_count = rows.disambiguate_question_ids() if "question_id" in rows.columns else (None, 0)
        has_content = {"question", "image_id"} <= rows.columns.keys() or (ids is None and "image_name" in rows.columns)
        by_content = has_content and (
            ids is None or self.layout.is_ambiguous("question_id", self.headers["question_id"])
        )
        if by_content and (ids is None or len(find_duplicate_ids(ids))):
            if ids is not None:
                header = self.headers["question_id"]
                logger.warning("%s: %r has duplicates, so it is not used as the question id.", self.origin, header)
                self.provided_columns.remove("question_id")
            ids, renumbered_count = rows.compute_content_ids(), 0
        if ids is None:
            raise ZsvqaError(
                f"{self.origin} has no question ids. Add a column `question_id`, or name it with `columns=`."
            )
        trusts_ids = self.request.purpose == "score" and {"question_id", "image_id"} <= self.headers.keys()
        if "image_name" in rows.columns and not trusts_ids:
            merge_image_ids_by_file(rows)
        if not by_content:
            rows.sort_by_id(ids)
            return renumbered_count
        keys = ("image_id", "answer", "image_name", "in_training", "question", "question_type", "question_id")
        rows.columns["question_id"] = from_numpy(ids)
        rows.select(rows.compute_sort_order({name: rows.columns[name] for name in keys if name in rows.columns}))
        return renumbered_count


def _has_answers(path: Path, headers: Headers) -> bool:
    table = read_table(path, {"answer": headers}, optional=["answer"], lists=["answer"])
    return "answer" in table.column_names and len(flatten_lists(drop_blank_references(table["answer"]))[1]) > 0
