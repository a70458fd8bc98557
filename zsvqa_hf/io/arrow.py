"""Convert Arrow arrays to and from Python and NumPy without importing pandas.

pyarrow's conversions (`pa.array`, `to_numpy`, a Python scalar in a compute function) import pandas, which takes as
long as scoring half a million answers.
"""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

Array: TypeAlias = pa.Array | pa.ChunkedArray


def combine_chunks(array: Array) -> pa.Array:
    """Return `array` as one contiguous array, without a copy if it has one chunk."""
    if isinstance(array, pa.Array):
        return array
    return array.chunk(0) if array.num_chunks == 1 else pa.concat_arrays(array.chunks or [pa.nulls(0, array.type)])


def from_numpy(values: np.ndarray) -> pa.Array:
    """Convert a NumPy array of numbers, booleans or `str` objects to Arrow."""
    if values.dtype == object:
        return to_string_array(values.tolist())
    data = np.packbits(values, bitorder="little") if values.dtype == bool else np.ascontiguousarray(values)
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, pa.py_buffer(data)])


def to_numpy(array: Array) -> np.ndarray:
    """Convert a numeric or boolean array to NumPy. Nulls become 0 or False."""
    if pa.types.is_boolean(array.type):
        return to_numpy(array.cast(pa.uint8())).view(bool)
    if array.null_count:
        array = pc.coalesce(array, from_numpy(np.zeros(1, np.uint8)).cast(array.type)[0])
    return np.from_dlpack(combine_chunks(array))


def to_string_array(strings: Sequence[str]) -> pa.Array:
    """Convert `strings` to Arrow; raise `TypeError` if an item is not a `str`."""
    data = "\0".join(strings).encode()
    offsets = pa.py_buffer(np.array([0, len(data)], np.int64))
    joined = pa.Array.from_buffers(pa.large_string(), 1, [None, offsets, pa.py_buffer(data)])
    parts = pc.split_pattern(joined, "\0").values
    if len(parts) != len(strings):  # no strings, or one contains the separator
        return pa.array(strings, pa.string()) if strings else pa.nulls(0, pa.string())
    return parts.cast(pa.string())


def repeat_string(text: str, count: int) -> pa.Array:
    return pa.repeat(to_string_array([text])[0], count)


def take(values: Array | pa.Table, rows: np.ndarray) -> Array | pa.Table:
    """Select from `values` by `rows`, an array of indices or a boolean mask."""
    return values.filter(from_numpy(rows)) if rows.dtype == bool else values.take(from_numpy(rows))


def dictionary_encode(strings: Array) -> tuple[list[str], np.ndarray]:
    """Return the distinct strings, and each row's index into them."""
    encoded = combine_chunks(strings).dictionary_encode(null_encoding="encode")
    return encoded.dictionary.to_pylist(), to_numpy(encoded.indices)


def build_list_array(lengths: np.ndarray, items: Array) -> pa.ListArray:
    """Split `items` into consecutive lists of the given `lengths`."""
    return pa.ListArray.from_arrays(
        from_numpy(np.append(0, np.cumsum(lengths)).astype(np.int32)), combine_chunks(items)
    )


def flatten_lists(array: Array) -> tuple[np.ndarray, pa.Array]:
    """Return the lengths and items, inverting `build_list_array`. A scalar counts as a list of length 1."""
    if not is_list(array.type):
        return np.ones(len(array), np.int32), combine_chunks(array)
    return to_numpy(pc.list_value_length(array)), combine_chunks(pc.list_flatten(array))


def is_list(dtype: pa.DataType) -> bool:
    return isinstance(dtype, pa.ListType | pa.LargeListType | pa.FixedSizeListType) and not pa.types.is_map(dtype)


def concatenate_strings(arrays: Sequence[Array]) -> pa.ChunkedArray:
    """Concatenate string arrays. The result is a list array if any input is one."""
    if any(is_list(array.type) for array in arrays):
        return pa.chunked_array([build_list_array(*flatten_lists(array)) for array in arrays])
    return pa.chunked_array(list(map(combine_chunks, arrays)), pa.string())
