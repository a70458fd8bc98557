"""A persistent cache of parses, grammar checks and detections, so that an interrupted command resumes."""

import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import TypeVar

import msgspec
import numpy as np

from zsvqa_hf.errors import ZsvqaError
from zsvqa_hf.io.files import get_cache_directory
from zsvqa_hf.io.hashing import make_text_keys
from zsvqa_hf.io.progress import show_progress
from zsvqa_hf.io.records import check_version

T = TypeVar("T")

FORMAT_VERSION = 1


def sample_items(items: Sequence[T], size: int | None, seed: int) -> list[T]:
    """Sample up to `size` items, in order. Samples of one seed are nested, so they share cache entries."""
    if size is None or size >= len(items):
        return list(items)
    return [items[index] for index in np.sort(np.random.default_rng(seed).permutation(len(items))[:size])]


def compute_cached(
    inputs: Sequence[str],
    compute: Callable[[list[str]], Iterable[dict[str, T]]],
    *,
    fingerprint: object,
    schema: type[T],
    label: str,
) -> list[T]:
    """Return the result for each input, computing only those that are not cached.

    Args:
        inputs: Texts or image digests, which may repeat.
        compute: Takes the distinct uncached inputs and yields batches of results. Each batch is committed at once.
        fingerprint: A JSON value that identifies the model and its settings. It is part of each cache key.
        schema: The type of a result.
        label: The label of the progress bar.

    Raises:
        ZsvqaError: The cache is corrupt or has a newer format.
    """
    keys = make_text_keys(inputs, fingerprint)
    decoder = msgspec.json.Decoder(schema)
    results: dict[str, T] = {}
    with _open_database() as database:
        for item, key in keys.items():
            if row := database.execute("SELECT answer FROM answers WHERE key = ?", (key,)).fetchone():
                results[item] = decoder.decode(row[0])
        if uncached := [item for item in keys if item not in results]:
            with show_progress(label=label, total=len(keys), initial=len(results)) as progress:
                for batch in compute(uncached):
                    rows = [(keys[item], msgspec.json.encode(value)) for item, value in batch.items()]
                    with database:
                        database.executemany("INSERT OR REPLACE INTO answers VALUES (?, ?)", rows)
                    results |= batch
                    progress.update(len(batch))
    return [results[item] for item in inputs]


@contextmanager
def _open_database() -> Iterator[sqlite3.Connection]:
    path = get_cache_directory("profile") / "answers.sqlite"
    try:
        with closing(sqlite3.connect(path, timeout=60)) as database:
            (version,) = database.execute("PRAGMA user_version").fetchone()
            check_version(path, version, FORMAT_VERSION)
            if not version:
                database.execute("CREATE TABLE IF NOT EXISTS answers (key BLOB PRIMARY KEY, answer BLOB)")
                database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
            yield database
    except sqlite3.DatabaseError as error:
        raise ZsvqaError(f"The cache {path} cannot be used ({error}). If it is corrupt, delete it.") from None
