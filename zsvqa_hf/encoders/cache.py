"""The feature cache: the output of each frozen encoder for each distinct image or text.

Processes coordinate only through the cache's locks: each encodes any chunk that is not locked. The same code therefore
serves one process, the processes of one launch, and unrelated runs.
"""

import math
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from zsvqa_hf.io.digests import hash_files, read_verified_file
from zsvqa_hf.io.files import LockedError, get_cache_directory, lock_path, write_bytes
from zsvqa_hf.io.hashing import hash_bytes
from zsvqa_hf.io.images import require_decodable_images
from zsvqa_hf.io.progress import show_progress, split_batches
from zsvqa_hf.io.store import ArrayStore
from zsvqa_hf.runtime.ranks import get_process_count

_MIN_CHUNKS_PER_PROCESS = 4  # so that a small set is distributed too
_MAX_WRITES = 256  # each write scans the store, so a large set writes several chunks at once


class CachedArrays:
    """One encoder's fixed-shape outputs, indexed by 16-byte keys.

    Args:
        namespace: The subdirectory of the cache.
        fingerprint: The encoder's fingerprint.
        settings: How the outputs are computed, such as precision and decoder. Each combination has its own store.
        is_valid: Returns a mask of the usable rows of the legacy store, which release 0.1.0 wrote without recording
            the settings. By default all of its rows are used.
    """

    def __init__(
        self,
        namespace: str,
        fingerprint: str,
        settings: dict[str, str],
        is_valid: Callable[[np.ndarray], np.ndarray] | None = None,
    ) -> None:
        directory = get_cache_directory(namespace, fingerprint)
        self.store, self._legacy_store = (
            ArrayStore(directory / "-".join(settings.values()), settings),
            ArrayStore(directory),
        )
        self._is_valid = is_valid

    def fill(
        self, keys: list[bytes], encode: Callable[[list[bytes]], np.ndarray], *, chunk_size: int, label: str
    ) -> int:
        """Encode and store the missing ones among the distinct `keys`, and return how many this process encoded."""

        def encode_missing(locked_keys: list[bytes]) -> int:
            if missing_keys := self._find_missing(locked_keys):
                self.store.add(
                    missing_keys, np.concatenate([encode(part) for part in split_batches(missing_keys, chunk_size)])
                )
            return len(missing_keys)

        keys_per_write = chunk_size * math.ceil(len(keys) / (chunk_size * _MAX_WRITES))
        return (
            _distribute_chunks(self.store.directory, keys, encode_missing, keys_per_write, label)
            if self._find_missing(keys)
            else 0
        )

    def make_reader(self, keys: Sequence[bytes]) -> Callable[[np.ndarray], np.ndarray]:
        """Return a function that maps indices into `keys` to their rows. All `keys` must be cached."""
        sources = [
            (store.read_array(), row_indices) for store, row_indices in self._find(keys) if (row_indices >= 0).any()
        ]

        def read(key_indices: np.ndarray) -> np.ndarray:
            (array, row_indices), *other_sources = sources
            rows = np.asarray(array[row_indices[key_indices]])
            for array, row_indices in other_sources:
                rows[row_indices[key_indices] >= 0] = array[row_indices[key_indices][row_indices[key_indices] >= 0]]
            return rows

        return read

    def _find(self, keys: Sequence[bytes]) -> list[tuple[ArrayStore, np.ndarray]]:
        legacy_indices = self._legacy_store.find(keys)
        if self._is_valid and len(matches := np.flatnonzero(legacy_indices >= 0)):
            legacy_indices[matches[~self._is_valid(self._legacy_store.read_array()[legacy_indices[matches]])]] = -1
        return [(self._legacy_store, legacy_indices), (self.store, self.store.find(keys))]

    def _find_missing(self, keys: list[bytes]) -> list[bytes]:
        row_indices = np.maximum(*(row_indices for _, row_indices in self._find(keys)))
        return [keys[index] for index in np.flatnonzero(row_indices < 0)]


class CachedBlobs:
    """One encoder's variable-size outputs: one file per image, named by the digest of the image file."""

    def __init__(self, fingerprint: str, settings: dict[str, str]) -> None:
        self.directory = get_cache_directory("features", fingerprint, "-".join([*settings.values(), "blobs-1"]))

    def get_path(self, digest: bytes) -> Path:
        return self.directory / digest.hex()[:2] / digest.hex()

    def get(self, digest: bytes) -> bytes | None:
        return path.read_bytes() if (path := self.get_path(digest)).exists() else None

    def fill(self, paths: Sequence[str], encode: Callable[[list[str]], list[bytes]], *, chunk_size: int) -> list[bytes]:
        """Encode and store the images that are not cached, and return the digest of every image."""
        digests = hash_images(paths)
        paths_by_digest = dict(zip(digests, paths, strict=True))

        def find_missing(requested: list[bytes]) -> list[bytes]:
            return [digest for digest in requested if not self.get_path(digest).exists()]

        def encode_missing(locked_keys: list[bytes]) -> int:
            if missing := find_missing(locked_keys):
                for digest, blob in zip(missing, encode([paths_by_digest[digest] for digest in missing]), strict=True):
                    read_verified_file(paths_by_digest[digest], digest)  # else `blob` may encode other content
                    write_bytes(self.get_path(digest), blob)
            return len(missing)

        if missing := find_missing(sorted(paths_by_digest)):
            require_decodable_images([paths_by_digest[digest] for digest in missing])  # fail before the slow encoding
            _distribute_chunks(self.directory, sorted(paths_by_digest), encode_missing, chunk_size, "Encoding images")
        return digests


def hash_images(paths: Sequence[str]) -> list[bytes]:
    """Return the digest of each file. If any is missing, raise an error that lists all unusable files."""
    digests = [digest for digest in hash_files(paths) if digest]
    if len(digests) < len(paths):
        require_decodable_images(paths)
    return digests


def _distribute_chunks(
    directory: Path, keys: list[bytes], process_chunk: Callable[[list[bytes]], int], max_chunk_size: int, label: str
) -> int:
    """Process each chunk of `keys` under its lock: unlocked chunks first, then those locked by other processes."""
    min_chunk_count = _MIN_CHUNKS_PER_PROCESS * get_process_count() if get_process_count() > 1 else 1
    chunks, encoded_count = split_batches(keys, min(max_chunk_size, math.ceil(len(keys) / min_chunk_count))), 0
    with show_progress(label=label, total=len(keys)) as bar:
        for wait in False, True:
            locked_chunks = []
            for chunk in chunks:
                try:
                    with lock_path(directory / hash_bytes(b"".join(chunk)).hex(), wait=wait):
                        encoded_count += process_chunk(chunk)
                    bar.update(len(chunk))
                except LockedError:
                    locked_chunks.append(chunk)
            chunks = locked_chunks
    return encoded_count
