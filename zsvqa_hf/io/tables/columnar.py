"""Columnar tables: Parquet, Arrow, `datasets.Dataset` and DataFrames."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from zsvqa_hf.errors import ZsvqaError
from zsvqa_hf.io.arrow import build_list_array, combine_chunks, flatten_lists, is_list
from zsvqa_hf.io.tables.nested import MAX_DEPTH, Keys, read_records
from zsvqa_hf.io.tables.request import ColumnRequest

_BATCH_ROWS = 65_536
_BATCH_IMAGES = 64

# Takes a column name and a maximum batch size, and yields that column in batches.
BatchReader = Callable[[str, int], Iterable[pa.Array]]


def read_parquet(path: Path, request: ColumnRequest) -> pa.Table:
    import pyarrow.parquet as pq

    from zsvqa_hf.io.tables.parquet_limits import ExpansionGuard

    # With a buffer, a row group is read page by page, however large it is.
    with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
        guard = ExpansionGuard(path, file)

        def iter_batches(name: str, batch_size: int) -> Iterator[pa.Array]:
            batch_size = min(batch_size, guard.check_column(name))
            for group in range(file.num_row_groups):
                for batch in file.iter_batches(batch_size, [group], [name], use_threads=False):
                    yield guard.count_batch(batch[name])

        return _read_batches(file.schema_arrow, file.metadata.num_rows, iter_batches, request)


def read_arrow_file(path: Path, request: ColumnRequest) -> pa.Table:
    """Read an Arrow IPC stream, as `Dataset.save_to_disk` writes it."""
    table = pa.ipc.open_stream(pa.memory_map(str(path))).read_all()
    table.validate(full=True)
    return _read_arrow_table(table, request)


def read_in_memory(source: Any, request: ColumnRequest) -> pa.Table:
    if hasattr(source, "with_format") and hasattr(source, "__len__"):  # a Dataset

        def iter_batches(name: str, batch_size: int) -> Iterator[pa.Array]:
            return (
                combine_chunks(batch[name])
                for batch in source.select_columns(name).with_format("arrow").iter(batch_size)
            )

        return _read_batches(source.features.arrow_schema, len(source), iter_batches, request)
    if hasattr(source, "__arrow_c_stream__") and hasattr(source, "columns"):  # pyarrow's, pandas' or polars'
        try:
            table = pa.table(source)
        except (pa.ArrowException, ValueError, OverflowError):  # a column of mixed types, or of PIL images
            source = (source.reset_index() if source.index.name else source).to_dict("records")
        else:
            return _read_arrow_table(table, request)
    if isinstance(source, list) and all(isinstance(record, dict) for record in source):
        return read_records(source, request)
    raise ZsvqaError(f"A {type(source).__name__} cannot be read as a table. Give a path, a Dataset or a DataFrame.")


def _read_arrow_table(table: pa.Table, request: ColumnRequest) -> pa.Table:
    def iter_batches(name: str, batch_size: int) -> Iterator[pa.Array]:
        return (batch[name] for batch in table.select([name]).to_batches(batch_size))

    return _read_batches(table.schema, len(table), iter_batches, request)


def _read_batches(schema: pa.Schema, row_count: int, iter_batches: BatchReader, request: ColumnRequest) -> pa.Table:
    request.check_row_count(row_count)
    paths = list(_iter_field_paths(schema))
    header = [".".join(keys) for keys, _ in paths]
    indices = request.select_columns(header)
    if request.all_columns:
        indices = {name: index for name, index in indices.items() if not _is_bytes(paths[index][1])}
    labels, strings = _read_class_labels(schema), {}
    for name, index in indices.items():
        (field_name, *keys), dtype = paths[index]
        batch_size = _BATCH_IMAGES if name in request.converters else _BATCH_ROWS
        columns = (_select_field(batch, keys) for batch in iter_batches(field_name, batch_size))
        if name in request.converters or pa.types.is_floating(dtype) or pa.types.is_nested(dtype):
            strings[name] = [request.convert_cells(name, column.to_pylist()) for column in columns]
        else:
            strings[name] = [_cast_to_strings(column, labels.get(header[index])) for column in columns]
    return request.build_table(header, indices, strings, np.arange(1, row_count + 1))


def _iter_field_paths(fields: Iterable[pa.Field], parent_keys: Keys = ()) -> Iterator[tuple[Keys, pa.DataType]]:
    """Yield each key path with its value type. A list of structs contributes the keys of its items."""
    for field in fields:
        keys, dtype = (*parent_keys, field.name), field.type
        while is_list(dtype):
            dtype = dtype.value_type
        yield keys, dtype
        if pa.types.is_struct(dtype) and len(keys) < MAX_DEPTH:
            yield from _iter_field_paths(dtype, keys)


def _select_field(column: pa.Array, keys: Sequence[str]) -> pa.Array:
    if keys and is_list(column.type):
        lengths, items = flatten_lists(column)
        return build_list_array(lengths, _select_field(items, keys))
    return _select_field(pc.struct_field(column, [keys[0]]), keys[1:]) if keys else column


def _cast_to_strings(column: pa.Array, labels: list[str] | None) -> pa.Array:
    if is_list(column.type):
        lengths, items = flatten_lists(column)
        inner_lengths, strings = flatten_lists(_cast_to_strings(items, labels))
        return build_list_array(np.diff(np.append(0, inner_lengths.cumsum())[np.append(0, lengths.cumsum())]), strings)
    if labels:  # -1 means no label
        return pa.array(labels).take(pc.if_else(pc.less(column, 0), None, column))
    strings = column.cast(pa.string())
    strings.validate(full=True)  # the Parquet reader does not validate UTF-8
    return strings


def _is_bytes(dtype: pa.DataType) -> bool:
    return dtype in (pa.binary(), pa.large_binary())


class _Feature(msgspec.Struct):
    names: list[str] | None = None
    feature: "_Feature | None" = None  # of a list's items


def _read_class_labels(schema: pa.Schema) -> dict[str, list[str] | None]:
    """Return the label names of each `datasets.ClassLabel` column."""
    labels = {}
    with suppress(msgspec.DecodeError, KeyError, TypeError):
        for name, feature_json in msgspec.json.decode(schema.metadata[b"huggingface"])["info"]["features"].items():
            with suppress(msgspec.ValidationError):
                feature = msgspec.convert(feature_json, _Feature)
                labels[name] = (feature.feature or feature).names
    return labels
