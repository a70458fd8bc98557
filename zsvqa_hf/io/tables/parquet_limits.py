"""Bound the decoded size of a Parquet file before its columns are materialized."""

from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from zsvqa_hf.errors import ZsvqaError

_MAX_EXPANSION_RATIO = 100
_RATIO_EXEMPT_BYTES = 10**9
_MAX_PROBED_FILE_BYTES = 10**8  # a larger file is checked only by its metadata and its decoded batches
_MIN_VALUE_BYTES = 4  # a string's offset or a number


class ExpansionGuard:
    """Counts the decoded bytes of one file, and raises `ZsvqaError` above a multiple of the file size."""

    def __init__(self, path: Path, file: pq.ParquetFile) -> None:
        self.path, self.file, self.metadata, self.file_size = path, file, file.metadata, path.stat().st_size
        self.max_bytes = max(_RATIO_EXEMPT_BYTES, _MAX_EXPANSION_RATIO * self.file_size)
        self.decoded_bytes = 0
        self._check_size(sum(self.metadata.row_group(group).total_byte_size for group in range(file.num_row_groups)))

    def count_batch(self, batch: pa.Array) -> pa.Array:
        self._check_size(batch.nbytes)
        self.decoded_bytes += batch.nbytes
        return batch

    def check_column(self, name: str) -> int:
        """Check the top-level column `name` without expanding it, and return the largest safe batch size."""
        batch_size = self.max_bytes
        if self.file_size > _MAX_PROBED_FILE_BYTES:
            return batch_size
        for index in range(self.metadata.num_columns):
            leaf = self.metadata.schema.column(index)
            if leaf.path != name and not leaf.path.startswith(f"{name}."):
                continue
            if not (leaf.max_repetition_level or leaf.physical_type.endswith("BYTE_ARRAY")):
                continue  # one number per row, and the row count is limited
            # Corrupt chunk metadata aborts the process in `column`, but raises an error in this streaming scan.
            self.file.reader.scan_contents([index])
            chunks = [self.metadata.row_group(group).column(index) for group in range(self.metadata.num_row_groups)]
            self._check_size(sum(chunk.total_uncompressed_size for chunk in chunks))
            self._check_size(sum(chunk.num_values for chunk in chunks) * max(_MIN_VALUE_BYTES, leaf.length))
            if leaf.physical_type != "BYTE_ARRAY":
                continue
            # No value is larger than its column chunk.
            if sum(chunk.total_uncompressed_size * chunk.num_values for chunk in chunks) <= self.max_bytes:
                continue
            if any(encoding.startswith("DELTA") for chunk in chunks for encoding in chunk.encodings):
                batch_size = min(batch_size, *(self.max_bytes // (1 + c.total_uncompressed_size) for c in chunks))
            else:
                groups = [(group, chunk.num_values) for group, chunk in enumerate(chunks) if chunk.has_dictionary_page]
                self._check_dictionaries(leaf.path, groups)
        return max(1, batch_size)

    def _check_dictionaries(self, leaf_path: str, groups: list[tuple[int, int]]) -> None:
        """Measure the values of the given (row group, value count) pairs while they remain dictionary-encoded."""
        with pq.ParquetFile(self.path, metadata=self.metadata, read_dictionary=[leaf_path]) as file:

            def iter_leaves(group: int, batch_size: int) -> Iterator[pa.Array]:
                for batch in file.iter_batches(batch_size, [group], [leaf_path], use_threads=False):
                    array = batch.column(0)
                    while pa.types.is_nested(array.type):
                        array = array.field(0) if pa.types.is_struct(array.type) else array.values
                    if pa.types.is_dictionary(array.type):
                        yield array

            # The first row brings the whole dictionary, whose longest value usually proves that the column is small.
            upper_bound = 0
            for group, value_count in groups:
                first = next(iter_leaves(group, 1), None)
                longest = None if first is None else pc.max(pc.binary_length(first.dictionary)).as_py()
                upper_bound += value_count * (self.max_bytes if longest is None else longest)
            if self.decoded_bytes + upper_bound > self.max_bytes:
                size = 0
                for group, _ in groups:
                    for array in iter_leaves(group, 65_536):
                        size += pc.sum(pc.binary_length(array.dictionary).take(array.indices)).as_py() or 0
                        self._check_size(size)

    def _check_size(self, additional_bytes: int) -> None:
        if self.decoded_bytes + additional_bytes > self.max_bytes:
            raise ZsvqaError(
                f"{self.path} unpacks to over {self.max_bytes:,} bytes, more than {_MAX_EXPANSION_RATIO} times its "
                "size. If the file is correct, write it without compression and dictionary encoding."
            )
