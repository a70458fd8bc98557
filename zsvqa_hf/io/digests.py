"""Content digests of files, cached while a file's metadata is unchanged."""

import os
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import chain
from pathlib import Path

import numpy as np
import xxhash

from zsvqa_hf.errors import ZsvqaError
from zsvqa_hf.io.files import get_cache_directory
from zsvqa_hf.io.hashing import hash_bytes
from zsvqa_hf.io.progress import show_progress, split_batches
from zsvqa_hf.io.store import KEY_SIZE, ArrayStore

# The minimum age for caching. A newer file could change within the timestamp resolution and keep its stat key.
_MIN_FILE_AGE_NS = 2_000_000_000
_FILES_PER_WRITE = 4096
_FILES_PER_TASK = 64
_THREAD_COUNT = 4  # more threads would contend for the GIL
_PINNED_DIGESTS: ContextVar[dict[str, bytes | None]] = ContextVar("pinned_digests")


class _Buffers(threading.local):
    """A per-thread read buffer: allocating one per file would cost more than reading and hashing the file."""

    def __init__(self) -> None:
        self.block = memoryview(bytearray(1 << 20))


_buffers = _Buffers()


def hash_file(path: str | Path) -> bytes | None:
    """Return `hash_bytes` of the file's content, or None if the file is unreadable."""
    digest = xxhash.xxh3_128()
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            while size := file.readinto(_buffers.block):
                digest.update(_buffers.block[:size])
    except OSError:
        return None
    return digest.digest()


def read_verified_file(path: str, digest: bytes) -> bytes:
    """Return the file's content. Raise `ZsvqaError` if `digest` is no longer its digest."""
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123  (pathlib costs as much as reading does)
        content = file.readall()
    if hash_bytes(content) != digest:
        raise ZsvqaError(f"{path} changed while it was being read. Repeat the command once it is complete.")
    return content


def hash_files(paths: Sequence[str]) -> list[bytes | None]:
    """Return `hash_file` of each path, cached by path, inode, size, mtime and ctime."""
    digests = list(map(_PINNED_DIGESTS.get({}).get, paths))
    return digests if all(digests) else _hash_current_files(paths)


@contextmanager
def pin_digests(paths: Sequence[str]) -> Iterator[None]:
    """Within the block, make `hash_files` return the digests that `paths` have now, without a `stat` call each."""
    token = _PINNED_DIGESTS.set(dict(zip(paths, hash_files(paths), strict=True)))
    try:
        yield
    finally:
        _PINNED_DIGESTS.reset(token)


def _hash_current_files(paths: Sequence[str]) -> list[bytes | None]:
    cache = ArrayStore(get_cache_directory("digests"))
    stat_keys = _compute_stat_keys(paths)
    positions = cache.find(stat_keys)
    digests: list[bytes | None] = [None] * len(paths)
    if len(cached_indices := np.flatnonzero(positions >= 0)):
        rows = cache.read_array()[positions[cached_indices]].view(f"V{KEY_SIZE}").ravel().tolist()  # as bytes
        for index, row in zip(cached_indices.tolist(), rows, strict=True):
            digests[index] = row

    def hash_batch(indices: list[int]) -> list[bytes | None]:
        return [hash_file(paths[index]) for index in indices]

    uncached_indices = np.flatnonzero(positions < 0).tolist()
    with (
        ThreadPoolExecutor(_THREAD_COUNT) as pool,
        show_progress(label="Reading files", total=len(uncached_indices)) as progress_bar,
    ):
        for batch in split_batches(uncached_indices, _FILES_PER_WRITE):
            cacheable = {}
            results = chain.from_iterable(pool.map(hash_batch, split_batches(batch, _FILES_PER_TASK)))
            for index, digest in zip(batch, results, strict=True):
                digests[index] = digest
                if digest and stat_keys[index]:
                    cacheable[stat_keys[index]] = digest
            if cacheable:
                cache.add(list(cacheable), np.frombuffer(b"".join(cacheable.values()), np.uint8).reshape(-1, KEY_SIZE))
            progress_bar.update(len(batch))
    return digests


def _compute_stat_keys(paths: Sequence[str]) -> list[bytes]:
    """Return each file's cache key, or b"" if it is missing or too new. Unlike mtime, ctime cannot be backdated."""
    stat_keys, max_ctime_ns = [], time.time_ns() - _MIN_FILE_AGE_NS
    for path in map(os.fsencode, paths):
        try:
            status = os.stat(path)  # noqa: PTH116
        except OSError:
            stat_keys.append(b"")
            continue
        stat_fields = b"%b\0%d %d %d %d" % (path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        stat_keys.append(hash_bytes(stat_fields) if status.st_ctime_ns <= max_ctime_ns else b"")
    return stat_keys


def hash_files_together(paths: Sequence[str], salt: str = "") -> str | None:
    """Return one hex digest of `salt` and the files' contents in order, or None if a file is unreadable."""
    digests = [digest for digest in hash_files(paths) if digest]
    return hash_bytes(salt.encode() + b"".join(digests)).hex() if len(digests) == len(paths) else None
