"""Decode VQA-style questions and annotations files, and join their records into a corpus."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from mmap import mmap
from pathlib import Path
from typing import Any, cast

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from zsvqa_hf.errors import ZsvqaError, format_count, format_examples
from zsvqa_hf.io.arrow import (
    Array,
    build_list_array,
    combine_chunks,
    dictionary_encode,
    from_numpy,
    repeat_string,
    take,
    to_numpy,
    to_string_array,
)
from zsvqa_hf.io.digests import hash_files
from zsvqa_hf.io.hashing import hash_bytes
from zsvqa_hf.io.ids import find_duplicate_ids, locate_ids, normalize_ids
from zsvqa_hf.io.records import BOM, decode_json
from zsvqa_hf.io.tables import MAX_FILE_BYTES, iter_list_chunks, map_utf8
from zsvqa_hf.sources.archives import FileEntry
from zsvqa_hf.sources.corpus import Corpus, SourceRequest
from zsvqa_hf.sources.rows import RowBuffer

_CORRUPT_FILE_HINT = "Repair the file, or download it again."
_SAME_RELEASE_HINT = "Take both files from the same release."

FileRole = tuple[str, str]  # the split name, and "questions" or "annotations"
RawId = int | float | str
Columns = dict[str, Array]


class _Question(msgspec.Struct, gc=False):
    question_id: RawId
    image_id: RawId
    question: str


class _Answer(msgspec.Struct, gc=False):
    answer: str | int | float | None
    raw_answer: str | int | float | None = None  # OK-VQA's `answer` is only a stem


class _Annotation(msgspec.Struct, gc=False):
    question_id: RawId
    answers: tuple[_Answer, ...] = ()
    image_id: RawId | None = None
    question_type: str | int | None = None
    answer_type: str | None = None
    multiple_choice_answer: str | int | None = None


class _Questions(msgspec.Struct):
    questions: list[_Question]


class _Annotations(msgspec.Struct):
    annotations: list[_Annotation]
    question_types: object = None  # OK-VQA names its types "one" to "ten", and maps them to descriptions here


@dataclass
class VqaFiles:
    """The questions and annotations files of one dataset."""

    entries: dict[FileRole, FileEntry]
    digests: dict[FileRole, str] = field(default_factory=dict)  # filled in as the files are read

    def read_columns(
        self, role: FileRole, schema: type[Any], extract: Callable[[list[Any]], Columns]
    ) -> tuple[Any, Columns]:
        """Decode a file, and return its document and the columns that `extract` builds from its records."""
        entry, key = self.entries[role], role[1]
        data = entry.reopen_and_read(MAX_FILE_BYTES) if entry.archive else map_utf8(Path(str(entry)))
        self.digests[role] = hash_bytes(cast(bytes, data)).hex()
        try:
            batches = [extract(getattr(document := chunk, key)) for chunk in _decode_in_chunks(data, key, schema)]
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            # Either a chunk boundary was inside a record or the file is invalid. Decoding it in full handles both.
            document = decode_json(data[:], schema, origin=entry, hint=_CORRUPT_FILE_HINT)
            batches = [extract(getattr(document, key))]
        if not len(batches[0]["question_id"]):
            raise ZsvqaError(f"{entry} contains no records. {_CORRUPT_FILE_HINT}")
        return document, _concatenate_batches(batches)

    def get_cache_key(self) -> list[Any]:
        """Return a value that changes with the files' content, without decoding them."""
        entries = self.entries.values()
        file_hashes = hash_files([str(Path(str(entry)).absolute()) for entry in entries if not entry.archive])
        member_checksums = [(entry.archive.getinfo(entry.name).CRC, entry.size) for entry in entries if entry.archive]
        return [list(self.entries), file_hashes, member_checksums]


def read_corpus(files: VqaFiles, origin: str, request: SourceRequest) -> Corpus:
    """Read, validate and normalize the records of all splits. `origin` describes the source in error messages."""
    splits = dict.fromkeys(split for split, _ in files.entries)
    columns = _concatenate_batches([_read_split(files, split) for split in splits])
    ids = columns["question_id"]
    source_format = "tdiuc" if columns["answer_type"].null_count else "vqa"
    # Drop `image_id` if any value is null. A partially null `question_type` is kept, and rejected with its rows below.
    if columns["image_id"].null_count:
        del columns["image_id"]
    if columns["question_type"].null_count == len(ids):
        del columns["question_type"]
    rows = RowBuffer(columns, origin, lambda index: f"question {ids[index]}")
    del columns
    rows.select_split(request.split)
    rows.resolve_answers()
    rows.resolve_question_types()
    rows.resolve_training_mask(strict=False)
    rows.check_texts("question", "answer", "answers")
    question_ids, renumbered_count = rows.disambiguate_question_ids()
    rows.sort_by_id(question_ids)
    return Corpus(pa.table(rows.columns), source_format, renumbered_count, rows.notes, rows.unlabelled_ids)


def _concatenate_batches(batches: list[Columns]) -> Columns:
    """Concatenate batches by column. Ids become strings if they are integers in only some batches."""
    columns = {}
    for name in batches[0]:
        arrays = [batch[name] for batch in batches]
        if len({array.type for array in arrays}) > 1:
            arrays = [array.cast(pa.string()) for array in arrays]
        columns[name] = combine_chunks(pa.chunked_array(arrays))
    return columns


def _decode_in_chunks(data: bytes | mmap, key: str, schema: type[Any]) -> Iterator[Any]:
    """Yield one document per chunk of the list under `key`. Only the last contains the other top-level keys."""
    decode = msgspec.json.Decoder(schema).decode
    start = list_start.end() if (list_start := re.search(rb'"%s"\s*:\s*\[\s*' % key.encode(), data)) else len(data)
    *chunks, last_chunk = iter_list_chunks(data, start)
    yield from (decode(b"".join([b'{"%s":[' % key.encode(), chunk, b"]}"])) for chunk in chunks)
    yield decode(b"".join([data[:start].removeprefix(BOM), last_chunk]))


def _read_split(files: VqaFiles, split: str) -> Columns:
    """Read a split's annotations, and join them with its questions if it has a questions file."""
    document, columns = files.read_columns((split, "annotations"), _Annotations, _extract_annotation_columns)
    if isinstance(type_names := document.question_types, dict):
        names, codes = dictionary_encode(columns["question_type"])
        columns["question_type"] = take(_to_nullable_strings([type_names.get(name, name) for name in names]), codes)
    if split:
        columns["split"] = repeat_string(split, len(columns["question_id"]))
    if (split, "questions") not in files.entries:
        return columns
    questions_file, annotations_file = files.entries[split, "questions"], files.entries[split, "annotations"]
    _, questions = files.read_columns((split, "questions"), _Questions, _extract_question_columns)
    question_ids, annotation_ids = normalize_ids(questions["question_id"]), normalize_ids(columns["question_id"])
    order = locate_ids(annotation_ids, question_ids)
    if len(question_ids) != len(annotation_ids) or order.min() < 0 or np.bincount(order).max() > 1:
        _check_ids_match({"question": (questions_file, question_ids), "annotation": (annotations_file, annotation_ids)})
    image_ids = take(questions["image_id"], order)
    all_image_ids = _concatenate_batches([{"ids": image_ids}, {"ids": columns["image_id"]}])["ids"]
    is_mismatch = to_numpy(pc.not_equal(all_image_ids[: len(order)], all_image_ids[len(order) :]))
    origin = f"{questions_file} and {annotations_file.basename}"
    rows = RowBuffer(columns, origin, lambda index: f"question {annotation_ids[index]}")
    rows.reject(is_mismatch, "they differ on image_id", _SAME_RELEASE_HINT)
    return columns | {"image_id": image_ids, "question": take(questions["question"], order)}


def _check_ids_match(ids_by_record_type: dict[str, tuple[FileEntry, np.ndarray]]) -> None:
    """Raise an error for question ids that are repeated, or that occur in only one of the two files."""
    for file, ids in ids_by_record_type.values():
        if len(duplicates := find_duplicate_ids(ids)):
            raise ZsvqaError(
                f"{file}: question_id is repeated in {format_count(len(duplicates), 'row')} "
                f"({format_examples(duplicates)}). Give each question a unique id."
            )
    for (record_type, (file, ids)), (_, other_ids) in zip(
        ids_by_record_type.items(), reversed(ids_by_record_type.values()), strict=True
    ):
        if len(unmatched := other_ids[locate_ids(other_ids, ids) < 0]):
            raise ZsvqaError(
                f"{file} has no {record_type} for {len(unmatched):,} of the question ids "
                f"({format_examples(unmatched)}). {_SAME_RELEASE_HINT}"
            )


def _extract_question_columns(records: list[_Question]) -> Columns:
    return {
        "question_id": from_numpy(normalize_ids([record.question_id for record in records])),
        "image_id": from_numpy(normalize_ids([record.image_id for record in records])),
        "question": to_string_array([record.question for record in records]),
    }


def _extract_annotation_columns(records: list[_Annotation]) -> Columns:
    vote_lists = [record.answers for record in records]
    if vote_lists and vote_lists[0] and vote_lists[0][0].raw_answer is not None:
        answers = [
            vote.answer if vote.raw_answer is None else vote.raw_answer for votes in vote_lists for vote in votes
        ]
    else:
        answers = [vote.answer for votes in vote_lists for vote in votes]
    is_single_vote = len(answers) == len(vote_lists) and all(vote_lists)
    row_count = len(records)
    lengths = np.ones(row_count, np.int32) if is_single_vote else np.fromiter(map(len, vote_lists), np.int32, row_count)
    nulls = pa.nulls(row_count, pa.string())
    try:
        image_ids = from_numpy(normalize_ids([record.image_id for record in records]))
    except ZsvqaError:  # some ids are null
        image_ids = pa.nulls(row_count, pa.int64())
    preferred = nulls if is_single_vote else _to_nullable_strings([record.multiple_choice_answer for record in records])
    has_answer_types = bool(records) and records[0].answer_type is not None
    return {
        "question_id": from_numpy(normalize_ids([record.question_id for record in records])),
        "image_id": image_ids,
        "question_type": _to_nullable_strings([record.question_type for record in records]),
        "answer_type": _to_nullable_strings([record.answer_type for record in records]) if has_answer_types else nulls,
        "answers": build_list_array(lengths, _to_nullable_strings(answers)),
        "answer": preferred,
    }


def _to_nullable_strings(values: list[Any]) -> pa.Array:
    try:
        return to_string_array(values)
    except TypeError:
        texts = to_string_array(["" if value is None else str(value) for value in values])
        return pc.if_else(from_numpy(np.array([value is None for value in values])), pa.nulls(1, pa.string())[0], texts)
