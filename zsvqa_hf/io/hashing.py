"""Digests and pseudo-random numbers that are stable across machines and NumPy versions."""

import hashlib
from collections.abc import Iterable

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

_SPLITMIX_GAMMA = np.uint64(0x9E3779B97F4A7C15)


def hash_json(*values: object) -> str:
    """Return a digest of JSON-serializable `values`, as 16 hex digits."""
    return hashlib.sha256(msgspec.json.encode(values, order="sorted")).hexdigest()[:16]


def hash_bytes(content: bytes) -> bytes:
    """Return a fast, non-cryptographic 16-byte digest of `content`, for cache keys."""
    return xxhash.xxh3_128_digest(content)


def make_text_keys(texts: Iterable[str], context: object) -> dict[str, bytes]:
    """Return a database key for each text, namespaced by the JSON-serializable `context`."""
    prefix = hashlib.sha256(msgspec.json.encode(context)).digest()
    return {text: hashlib.sha256(prefix + text.encode()).digest() for text in texts}


def hash_strings(texts: Iterable[object]) -> np.ndarray:
    """Return a 64-bit hash of each text."""
    return np.array([xxhash.xxh3_64_intdigest(str(text).encode(errors="surrogatepass")) for text in texts], np.uint64)


def hash_integers(numbers: np.ndarray) -> np.ndarray:
    """Return the SplitMix64 hash of each number."""
    return _mix_bits(numbers.astype(np.uint64) + _SPLITMIX_GAMMA)


def generate_random_keys(count: int, seed: int, purpose: str) -> np.ndarray:
    """Return `count` distinct 64-bit numbers from a SplitMix64 stream seeded by `seed` and `purpose`."""
    return _mix_bits(np.arange(count, dtype=np.uint64) * _SPLITMIX_GAMMA + np.uint64(int(hash_json(seed, purpose), 16)))


def _mix_bits(states: np.ndarray) -> np.ndarray:
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        states = (states ^ (states >> np.uint64(shift))) * np.uint64(factor)
    return states ^ (states >> np.uint64(31))


def hash_table(table: pa.Table, columns: Iterable[str]) -> str:
    """Return a digest of integer, string or list-of-string `columns` that is independent of their chunking."""
    return hash_json([_hash_column(table[name]) for name in columns])


def _hash_column(column: pa.ChunkedArray) -> str:
    if pa.types.is_list(column.type):
        return hash_json(_hash_column(pc.list_value_length(column)), _hash_column(pc.list_flatten(column)))
    if not pa.types.is_string(column.type):
        return hashlib.sha256(column.to_numpy().astype("<i8")).hexdigest()
    digest = hashlib.sha256()
    for chunk in filter(len, column.chunks):
        _, offsets, data = chunk.buffers()
        offset_values = np.frombuffer(offsets, np.int32, chunk.offset + len(chunk) + 1)
        digest.update(data[offset_values[chunk.offset] : offset_values[-1]])
    return hash_json(_hash_column(pc.binary_length(column)), digest.hexdigest())
