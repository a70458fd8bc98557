"""Dictionary-encoded columns, so that each distinct string is processed once."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, count
from typing import Any, Self

import numpy as np

from zsvqa_hf.errors import ZsvqaError
from zsvqa_hf.io.arrow import Array, flatten_lists


@dataclass(frozen=True)
class Column:
    """Distinct `values`, and for each row its index into them in `codes`."""

    values: list[Any]
    codes: np.ndarray

    @classmethod
    def from_values(cls, items: Any, name: str = "A column") -> "Column":
        """Encode a sequence of scalars.

        Args:
            items: A list, a NumPy, torch, pandas or Arrow array, or a `datasets` column.
            name: The name of `items` in error messages.

        Raises:
            ZsvqaError: If `items` is not a sequence of hashable scalars.
        """
        if isinstance(items := _unwrap_sequence(items, name), Column):
            return items
        if isinstance(items, Array):
            encoded = items.dictionary_encode()
            encoded = encoded.combine_chunks() if hasattr(encoded, "chunks") else encoded
            if encoded.indices.null_count:
                return cls.from_iterable(encoded.to_pylist())
            return cls(encoded.dictionary.to_pylist(), np.from_dlpack(encoded.indices).astype(np.intp))
        if _is_integer_vector(items):
            values, codes = factorize(items)
            return cls(values.tolist(), codes)
        try:
            column = cls.from_iterable(items.tolist() if hasattr(items, "tolist") else items)
        except TypeError:
            raise ZsvqaError(f"{name} must contain one string or one integer for each question, not lists.") from None
        if any(hasattr(value, "item") for value in column.values):  # numpy's or torch's scalars
            return column.map(lambda value: value.item() if hasattr(value, "item") else value)
        return column

    @classmethod
    def from_iterable(cls, items: Iterable[Any]) -> Self:
        code_by_value: dict[Any, int] = defaultdict(count().__next__)
        codes = np.fromiter(map(code_by_value.__getitem__, items), np.intp)
        return cls(list(code_by_value), codes)

    @staticmethod
    def concatenate(columns: Sequence["Column"]) -> "Column":
        starts = np.cumsum([0, *(len(column.values) for column in columns)])
        codes = np.concatenate([column.codes + start for column, start in zip(columns, starts, strict=False)])
        return Column([value for column in columns for value in column.values], codes)

    def __len__(self) -> int:
        return len(self.codes)

    def map(self, function: Callable[[Any], Any]) -> "Column":
        """Apply `function` to each distinct value, and merge equal results."""
        mapped = Column.from_iterable(map(function, self.values))
        return Column(mapped.values, mapped.codes[self.codes])

    def mask(self, predicate: Callable[[Any], bool]) -> np.ndarray:
        return np.array([predicate(value) for value in self.values], bool)[self.codes]

    def take(self, rows: np.ndarray) -> "Column":
        return Column(self.values, self.codes[rows])

    def sort(self) -> "Column":
        """Return an equal column whose `values` are sorted and all in use."""
        used_codes = np.flatnonzero(np.bincount(self.codes)).tolist()
        order = sorted(used_codes, key=self.values.__getitem__)
        new_codes = np.zeros(len(self.values), np.intp)
        new_codes[order] = np.arange(len(order))
        return Column([self.values[code] for code in order], new_codes[self.codes])

    def tolist(self) -> list[Any]:
        return [self.values[code] for code in self.codes.tolist()]


@dataclass(frozen=True)
class ListColumn:
    """A column of lists, stored as the flattened `items` and the list `lengths`."""

    items: Column
    lengths: np.ndarray

    @classmethod
    def from_values(cls, lists: Any, name: str = "A column") -> Self:
        """Encode a sequence of lists, or any input of `Column.from_values`. A scalar is a list of length 1."""
        lists = _unwrap_sequence(lists, name)
        if isinstance(lists, Array):
            lengths, items = flatten_lists(lists)
            return cls(Column.from_values(items, name), lengths.astype(np.intp))
        if getattr(lists, "ndim", 1) == 2:
            return cls(Column.from_values(np.ravel(lists), name), np.full(len(lists), lists.shape[1]))
        if not (isinstance(lists, Column) or _is_integer_vector(lists)):
            lists = lists if isinstance(lists, list) else list(lists)
            if not set(map(type, lists)) <= {str, int}:
                rows = [row if isinstance(row, list | tuple) or getattr(row, "shape", None) else [row] for row in lists]
                return cls(Column.from_values(chain.from_iterable(rows), name), np.fromiter(map(len, rows), np.intp))
        return cls(column := Column.from_values(lists, name), np.ones(len(column), np.intp))

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def has_multiple(self) -> bool:
        return bool((self.lengths > 1).any())

    def reduce(self, operation: np.ufunc, values: np.ndarray) -> np.ndarray:
        """Reduce per-item `values` to one value per row with `operation`. No row may be empty."""
        return values if len(values) == len(self) else operation.reduceat(values, self.starts)

    @property
    def starts(self) -> np.ndarray:
        return np.cumsum(self.lengths) - self.lengths

    @property
    def rows(self) -> np.ndarray:
        """The row index of each item."""
        return np.repeat(np.arange(len(self)), self.lengths)

    def take(self, rows: np.ndarray) -> "ListColumn":
        lengths = self.lengths[rows]
        offset_shifts = self.starts[rows] - (np.cumsum(lengths) - lengths)
        return ListColumn(self.items.take(np.arange(lengths.sum()) + np.repeat(offset_shifts, lengths)), lengths)


def _unwrap_sequence(items: Any, name: str) -> Any:
    """Convert a `datasets` column, which is slow to iterate, to a list, and a tensor to a NumPy array."""
    if isinstance(items, str | bytes | dict | set) or not isinstance(items, Iterable | Column):
        raise ZsvqaError(f"{name} must be a list with one item for each question, not a {type(items).__name__}.")
    if hasattr(items, "column_name") and isinstance(items, Sequence):
        items = items[:]
    return items.detach().cpu().numpy() if hasattr(items, "detach") else items


def _is_integer_vector(items: Any) -> bool:
    return isinstance(items, np.ndarray) and items.ndim == 1 and items.dtype.kind in "iu"


def factorize(numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted distinct `numbers` and each row's index into them. Small integers use a counting sort."""
    if len(numbers) and numbers.min() >= 0 and numbers.max() < 8 * len(numbers):
        is_present = np.bincount(numbers.astype(np.intp, copy=False)) > 0
        return np.flatnonzero(is_present), (np.cumsum(is_present) - 1)[numbers]
    return np.unique(numbers, return_inverse=True)
