"""Tables of possibly nested records: common JSON layouts, JSON Lines and lists of dicts."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, compress
from mmap import mmap
from operator import attrgetter
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from msgspec import Raw
from msgspec.json import decode, encode

from zsvqa_hf.errors import ZsvqaError, format_examples
from zsvqa_hf.io.records import BOM
from zsvqa_hf.io.tables.opening import read_utf8
from zsvqa_hf.io.tables.request import ColumnRequest, normalize_header

MAX_DEPTH = 3  # of a dotted path
_SAMPLE_RECORDS = 200
_BATCH_BYTES = 1 << 19
# By priority, the keys that select the records in an object with several lists.
_RECORD_LIST_KEYS = ("annotations", "questions", "data", "predictions", "results", "logs", "samples", "outputs")
_STRING_OR_NAN = re.compile(rb'("[^"\\]*(?:\\.[^"\\]*)*")|NaN|-?Infinity')
_HINT = "Write one JSON object a line, or one list of objects."

Keys = tuple[str, ...]


class _UniqueKey:
    """An object key compared by identity, so that duplicate keys do not overwrite records."""

    def __init__(self, text: str) -> None:
        self.text = text


@dataclass(frozen=True)
class _EncodedRecords:
    """A file's undecoded JSON records, with their line or record numbers."""

    encoded: Sequence[bytes | Raw]
    numbers: np.ndarray
    unit: str
    path: Path
    byte_count: int

    def decode_batches(self, schema: Any) -> Iterator[list[Any]]:
        decode_list = _make_decoder(list[schema])
        batch_size = 1 + _BATCH_BYTES * len(self.encoded) // self.byte_count
        for start in range(0, len(self.encoded), batch_size):
            batch = self.encoded[start : start + batch_size]
            with suppress(msgspec.DecodeError):
                if len(values := decode_list(b"[%s]" % b",".join(batch))) == len(batch):
                    yield values
                    continue
            for number, record in zip(self.numbers[start:], batch, strict=False):
                try:
                    _make_decoder(schema)(record)
                except msgspec.DecodeError as error:
                    raise ZsvqaError(f"{self.path}, {self.unit} {number}: {error}. {_HINT}") from None
            raise RecursionError("its records nest too deeply")


def iter_list_chunks(data: bytes | mmap, start: int) -> Iterator[memoryview]:
    """Split a JSON list into chunks of records, small enough to be decoded within the CPU cache.

    Args:
        data: The JSON document.
        start: The offset of the list's first record.

    Yields:
        Comma-separated records; the last chunk includes the rest of `data`. Chunks end where the first record's
        first key recurs. If that is inside a nested object, the chunk is invalid JSON, which callers must handle.
    """
    if prefix := re.match(rb'\{\s*"\w+"', data[start : start + _BATCH_BYTES]):
        boundary = re.compile(rb",\s*(?=%s)" % re.escape(prefix[0]))
        while separator := boundary.search(data, start + _BATCH_BYTES):
            yield memoryview(data)[start : separator.start()]
            start = separator.end()
    yield memoryview(data)[start:]


def read_json_table(path: Path, request: ColumnRequest) -> pa.Table:
    """Read JSON or JSON Lines. Infer the columns from the first records, and from all records if that fails."""
    data = read_utf8(path).removeprefix(BOM)
    if (prefix := re.match(rb"\s*\[\s*", data)) and len(chunks := list(iter_list_chunks(data, prefix.end()))) > 1:

        def decode_chunks(schema: Any) -> Iterator[list[Any]]:
            texts = (b"".join([b"[", chunk, b"" if chunk is chunks[-1] else b"]"]) for chunk in chunks)
            return map(_make_decoder(list[schema]), texts)

        with suppress(msgspec.DecodeError, ZsvqaError):
            return _decode_columns(decode_chunks, next(decode_chunks(dict[str, Any]))[:_SAMPLE_RECORDS], request)
    if b"NaN" in data or b"Infinity" in data:  # invalid JSON that Python's `json` writes
        data = _STRING_OR_NAN.sub(lambda match: match[1] or b"null", data)
    records = _split_records(data, path, request)
    if not records.encoded:
        raise ZsvqaError(f"{path} contains no records. {_HINT}")
    request.check_row_count(len(records.encoded))
    sample = next(records.decode_batches(dict[str, Any]))[:_SAMPLE_RECORDS]
    if len(sample) < len(records.encoded):
        with suppress(ZsvqaError):
            return _decode_columns(records.decode_batches, sample, request, records.numbers)
        sample += _deduplicate_by_shape(chain.from_iterable(records.decode_batches(dict[str, Any])))
    return _decode_columns(records.decode_batches, sample, request, records.numbers)


def _make_decoder(schema: Any) -> Callable[[Any], Any]:
    """Return a decoder that keeps floats as their source text."""
    return msgspec.json.Decoder(schema, float_hook=str).decode


def read_records(records: Sequence[Mapping[str, Any]], request: ColumnRequest) -> pa.Table:
    paths = _collect_key_paths([*records[:_SAMPLE_RECORDS], *_deduplicate_by_shape(records)])
    header = [".".join(keys) for keys in paths]
    indices = request.select_columns(header)
    cells = {
        name: [request.convert_cells(name, [_get_nested_value(record, paths[index]) for record in records])]
        for name, index in indices.items()
    }
    return request.build_table(header, indices, cells, np.arange(1, len(records) + 1))


def _decode_columns(
    decode_batches: Callable[[Any], Iterator[list[Any]]],
    sample: list[dict[str, Any]],
    request: ColumnRequest,
    numbers: np.ndarray | None = None,
) -> pa.Table:
    """Decode only the requested keys. A key missing from `sample` is an error."""
    paths = _collect_key_paths(sample)
    header = [".".join(keys) for keys in paths]
    indices = request.select_columns(header)
    selected_keys = {paths[index][0] for index in indices.values()}
    fields = {keys[0]: f"field{index}" for index, keys in enumerate(paths) if len(keys) == 1}
    if any(re.search(r'["\\\x00-\x1f]', key) for key in fields):  # invalid in msgspec field names
        return read_records(list(chain.from_iterable(decode_batches(dict[str, Any]))), request)
    schema = msgspec.defstruct(
        "Record",
        [(name, Any if key in selected_keys else Raw, None) for key, name in fields.items()],
        rename={name: key for key, name in fields.items()},
        forbid_unknown_fields=True,
        gc=False,
    )
    batches: dict[str, list[pa.Array]] = {name: [] for name in indices}
    row_count = 0
    for records in decode_batches(schema):
        request.check_row_count(row_count := row_count + len(records))
        for name, index in indices.items():
            key, *nested_keys = paths[index]
            cells = list(map(attrgetter(fields[key]), records))
            batches[name].append(
                request.convert_cells(
                    name, [_get_nested_value(cell, nested_keys) for cell in cells] if nested_keys else cells
                )
            )
    return request.build_table(header, indices, batches, np.arange(1, row_count + 1) if numbers is None else numbers)


def _split_records(data: bytes, path: Path, request: ColumnRequest) -> _EncodedRecords:
    records: Sequence[Any]
    try:
        if re.match(rb"\s*\[", data):
            records = decode(data, type=list[Raw])
        else:
            members = decode(data, type=dict[_UniqueKey, Raw], dec_hook=lambda _, text: _UniqueKey(text))
            records = (
                _extract_object_records([(key.text, value) for key, value in members.items()], request)
                if members
                else []
            )
    except msgspec.DecodeError as error:
        if re.match(rb"\s*(\[|\{\s*\n|\S[^\r\n]*+\s*$)", data):  # a single document, not JSON Lines
            raise ZsvqaError(f"{path}: {error}. {_HINT}") from None
        lines = data.splitlines()
        stripped_lines = list(map(bytes.strip, lines))
        numbers = np.flatnonzero(np.fromiter(map(bool, stripped_lines), bool)) + 1
        return _EncodedRecords(list(compress(lines, stripped_lines)), numbers, "line", path, len(data))
    return _EncodedRecords(records, np.arange(1, len(records) + 1), "record", path, len(data))


def _extract_object_records(members: list[tuple[str, Raw]], request: ColumnRequest) -> Sequence[Any]:
    """Return the records of a top-level object: a nested list, columns, records keyed by id, or the object itself."""
    if len(members) > _SAMPLE_RECORDS:
        return _convert_keyed_records(members)
    document = dict(members)
    lists = [key for key, value in members if re.match(rb"\[\s*[{\]]", value)]
    if list_key := next(filter(lists.__contains__, _RECORD_LIST_KEYS), None):
        return decode(document[list_key], type=list[Raw])
    if document.keys() >= {"columns", "data"}:  # pandas' orient="split"
        names, rows = decode(document["columns"], type=list[str]), decode(document["data"], type=list[list[Raw]])
        return [encode(dict(zip(names, row, strict=False))) for row in rows]
    missing_count, _ = request.rank_header(list(document))
    if request.match_columns(list(document)) and not (missing_count and len(lists) == 1):
        is_by_column = all(re.match(rb"[\[{]", value) for value in document.values())
        return _transpose_columns(members) if is_by_column else [encode(document)]
    if len(lists) == 1:
        return decode(document[lists[0]], type=list[Raw])
    if 0 < len(lists) < len(members):
        raise ZsvqaError(f"{request.origin} has several lists of records: {format_examples(lists)}. Keep one.")
    objects = [key for key, value in members if re.match(rb"\{", value)]
    if object_key := next(filter(objects.__contains__, _RECORD_LIST_KEYS), None):
        return _split_records(bytes(document[object_key]), Path(request.origin), request).encoded
    if objects and any(not re.match(rb"[\[{]|null", value) for value in document.values()):
        raise ZsvqaError(
            f"{request.origin} mixes summary values with the objects {format_examples(map(repr, objects))}. "
            "Keep only the object that contains the records."
        )
    return _convert_keyed_records(members)


def _transpose_columns(members: list[tuple[str, Raw]]) -> list[bytes]:
    rows: dict[Any, dict[str, Raw]] = {}
    for key, value in members:
        cells = decode(value, type=dict[str, Raw] | list[Raw])
        for row, cell in cells.items() if isinstance(cells, dict) else enumerate(cells):
            rows.setdefault(row, {})[key] = cell
    return list(map(encode, rows.values()))


def _convert_keyed_records(members: list[tuple[str, Raw]]) -> list[bytes]:
    """Add each key to its record as `question_id`, unless the records have ids. Keys from 0 may be row indices."""
    first_key, first = members[0][0], decode(members[0][1])
    ids = {"questionid", "qid", "id", "index"} if first_key == "0" else {"questionid", "qid"}
    name = b"key" if isinstance(first, dict) and not ids.isdisjoint(map(normalize_header, first)) else b"question_id"
    return [
        b'{"%s":%s,%s' % (name, encode(key), bytes(value)[1:])
        if re.match(rb'\{\s*"', value)
        else encode({"question_id": key, "answer": value})
        for key, value in members
    ]


def _deduplicate_by_shape(records: Iterable[Mapping[str, Any]]) -> list[Any]:
    shapes = {(*record, *map(type, record.values()), *map(_is_empty, record.values())): record for record in records}
    return list(shapes.values())


def _is_empty(value: Any) -> bool:
    return isinstance(value, list | dict) and not value


def _collect_key_paths(records: Iterable[Any]) -> list[Keys]:
    """Return every key path in `records`. A list of records contributes the keys of its items."""
    paths: dict[Keys, None] = {}

    def visit_value(value: Any, keys: Keys) -> None:
        if isinstance(value, list | np.ndarray):
            for item in value[:_SAMPLE_RECORDS]:
                visit_value(item, keys)
        elif isinstance(value, Mapping) and len(keys) < MAX_DEPTH:
            for key, item in value.items():
                paths[*keys, key] = None
                visit_value(item, (*keys, key))

    for record in records:
        visit_value(record, ())
    return [keys for keys in paths if all(isinstance(key, str) for key in keys)]


def _get_nested_value(value: Any, keys: Sequence[str]) -> Any:
    if keys and isinstance(value, dict):
        return _get_nested_value(value.get(keys[0]), keys[1:])
    return [_get_nested_value(item, keys) for item in value] if keys and isinstance(value, list | np.ndarray) else value
