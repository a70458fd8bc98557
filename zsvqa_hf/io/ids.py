"""Question and image ids: normalization, lookup and hashing."""

import re
import zlib
from array import array
from contextlib import suppress
from typing import Any

import numpy as np

from zsvqa_hf.errors import ZsvqaError
from zsvqa_hf.io.columns import Column
from zsvqa_hf.io.hashing import hash_integers

_INTEGER_PATTERN = re.compile(r"(0|-?[1-9][0-9]{0,17}|[1-9][0-9]{0,2}(?:,[0-9]{3}){1,5})(?:\.0+|,00?)?")


def normalize_ids(items: Any) -> np.ndarray:
    """Normalize a sequence of ids.

    Args:
        items: Any input of `Column.from_values`.

    Returns:
        An int64 array if every id is an integer (7, "7", 7.0 or "7,000", but not "007"), else an array of strings.

    Raises:
        ZsvqaError: If an id is None or NaN.
    """
    if hasattr(items, "dictionary_encode"):  # Arrow
        items = _cast_arrow_ids(items)
    if isinstance(items, np.ndarray) and items.dtype.kind == "i" and items.ndim == 1:
        return items.astype(np.int64, copy=False)
    if isinstance(items, list):
        with suppress(TypeError, OverflowError):
            return np.frombuffer(array("q", items), np.int64)
        with suppress(TypeError, ValueError, OverflowError):
            if list(map(str, numbers := array("q", map(int, items)))) == items:
                return np.frombuffer(numbers, np.int64)
    column = Column.from_values(items, "Ids").map(normalize_id)
    if all(type(value) is int for value in column.values):
        return np.array(column.values, np.int64)[column.codes]
    return np.array([str(value) for value in column.values], object)[column.codes]


def _cast_arrow_ids(column: Any) -> Any:
    """Cast an Arrow column to an int64 array if that is lossless; otherwise return it unchanged."""
    import pyarrow as pa

    if len(column) == 0 or column.null_count:
        return column
    try:
        numbers = column.cast(pa.int64())
        if not numbers.cast(column.type).equals(column):  # such as "007"
            return column
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return column
    return np.from_dlpack(numbers.combine_chunks() if hasattr(numbers, "chunks") else numbers)


def normalize_id(value: Any) -> int | str:
    """Normalize one id as `normalize_ids` does."""
    if value is None or value != value:
        raise ZsvqaError(f"An id is {value}. Give every question its ids.")
    text = str(value).strip()
    return int(match[1].replace(",", "")) if (match := _INTEGER_PATTERN.fullmatch(text)) else text


def encode_ids(*arrays: np.ndarray) -> list[np.ndarray]:
    """Encode id arrays as integers, with equal codes for equal ids across all `arrays`."""
    if all(ids.dtype.kind == "i" for ids in arrays):
        return list(arrays)
    codes = Column.from_iterable(str(value) for ids in arrays for value in ids.tolist()).codes
    return np.split(codes, np.cumsum([len(ids) for ids in arrays])[:-1])


def find_duplicate_ids(ids: np.ndarray) -> np.ndarray:
    """Return the ids that occur more than once."""
    (keys,) = encode_ids(ids)
    sorted_keys = np.sort(keys)
    if not len(duplicates := sorted_keys[1:][sorted_keys[1:] == sorted_keys[:-1]]):
        return ids[:0]
    keys, first_indices = np.unique(keys, return_index=True)
    return ids[first_indices[np.isin(keys, duplicates)]]


def locate_ids(requested: np.ndarray, available: np.ndarray) -> np.ndarray:
    """Return the index in `available` of each `requested` id, or -1."""
    requested, available = encode_ids(requested, available)
    if np.array_equal(requested, available):
        return np.arange(len(requested))
    rows = np.full(len(requested), -1)
    if len(available):
        requested_order, order = np.argsort(requested), np.argsort(available)  # sorted queries are faster
        candidates = order[np.searchsorted(available[order], requested[requested_order]).clip(max=len(available) - 1)]
        rows[requested_order] = np.where(available[candidates] == requested[requested_order], candidates, -1)
    return rows


def hash_ids(ids: np.ndarray) -> np.ndarray:
    """Return a machine-independent hash of each integer or string id."""
    if ids.dtype.kind in "iu":
        return hash_integers(ids)
    column = Column.from_values(ids)
    return hash_integers(np.array([zlib.crc32(str(value).encode()) for value in column.values]))[column.codes]
