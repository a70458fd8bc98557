"""An append-only, multi-process store on disk that maps 16-byte keys to arrays of one shape."""

import os
from collections.abc import Sequence
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from zsvqa_hf.errors import ZsvqaError
from zsvqa_hf.io.arrow import to_numpy
from zsvqa_hf.io.files import annotate_os_errors, lock_path
from zsvqa_hf.io.records import read_versioned, write_json

FORMAT_VERSION = 1
KEY_SIZE = 16


class _Layout(msgspec.Struct):
    format_version: int
    dtype: str = ""
    shape: tuple[int, ...] = ()
    provenance: dict[str, str] = msgspec.field(default_factory=dict, name="made_with")  # how the rows were computed

    @property
    def row_size(self) -> int:
        return np.dtype(self.dtype).itemsize * int(np.prod(self.shape))


class ArrayStore:
    """Stores the arrays in `rows.bin` and their keys in `keys.bin`, in the same order.

    A row is synced before its key is written, and is visible only once its key is complete. Readers therefore need
    no lock, and never see a killed writer's partial data, which the next writer truncates.

    Args:
        directory: The store's directory, created on the first write.
        provenance: How the rows are computed, recorded in `layout.json`.
    """

    def __init__(self, directory: Path, provenance: dict[str, str] | None = None) -> None:
        self.directory, self._provenance = directory, provenance or {}
        self._layout_path, self._rows_path, self._keys_path = (
            directory / name for name in ("layout.json", "rows.bin", "keys.bin")
        )
        self._row_count = 0

    def find(self, keys: Sequence[bytes]) -> np.ndarray:
        """Return each key's index in `read_array()`, or -1 for a missing or empty key.

        The stored keys are scanned, since building an index of them would cost more than a small lookup.
        """
        requested = _to_key_array(b"".join(keys)).dictionary_encode()
        requested_indices = pc.index_in(self._read_keys(), requested.dictionary)
        distinct_positions, positions = np.full(len(requested.dictionary), -1), np.full(len(keys), -1)
        distinct_positions[to_numpy(requested_indices.drop_null())] = np.flatnonzero(
            to_numpy(requested_indices.is_valid())
        )
        positions[np.fromiter(map(bool, keys), bool, len(keys))] = distinct_positions[to_numpy(requested.indices)]
        return positions

    def read_array(self) -> np.ndarray:
        """Memory-map the rows that were stored at the last call of `find`."""
        layout = self._read_layout()
        return np.memmap(self._rows_path, layout.dtype, "r", shape=(self._row_count, *layout.shape))

    def add(self, keys: Sequence[bytes], rows: np.ndarray) -> None:
        """Append the rows whose keys are new."""
        layout = _Layout(FORMAT_VERSION, rows.dtype.str, rows.shape[1:], self._provenance)
        self.directory.mkdir(parents=True, exist_ok=True)
        with lock_path(self.directory, lock_file=self.directory / "write.lock"), annotate_os_errors(self._rows_path):
            new_indices = np.flatnonzero(self.find(keys) < 0)
            if not self._row_count:
                write_json(self._layout_path, layout)
            elif (stored := self._read_layout()) != layout:
                raise ZsvqaError(f"{self.directory} has rows of shape {stored.shape}, not {layout.shape}. Delete it.")
            with self._rows_path.open("ab") as row_file, self._keys_path.open("ab") as key_file:
                key_file.truncate(self._row_count * KEY_SIZE)
                row_file.truncate(self._row_count * layout.row_size)
                new_keys = b"".join(keys[index] for index in new_indices.tolist())
                for file, data in (row_file, rows[new_indices].tobytes()), (key_file, new_keys):
                    file.write(data)
                    file.flush()
                    os.fsync(file.fileno())

    def _read_layout(self) -> _Layout:
        hint = f"Delete {self.directory}, which is only a cache."
        return read_versioned(self._layout_path, _Layout, max_version=FORMAT_VERSION, hint=hint)

    def _read_keys(self) -> pa.Array:
        """Read the keys that are completely written, along with their rows."""
        data, self._row_count = b"", 0
        if all(path.exists() for path in (self._layout_path, self._rows_path, self._keys_path)):
            data = self._keys_path.read_bytes()
            self._row_count = min(len(data) // KEY_SIZE, self._rows_path.stat().st_size // self._read_layout().row_size)
        return _to_key_array(data)[: self._row_count]


def _to_key_array(data: bytes) -> pa.Array:
    return pa.Array.from_buffers(pa.binary(KEY_SIZE), len(data) // KEY_SIZE, [None, pa.py_buffer(data)])
