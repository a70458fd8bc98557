"""Progress bars and batching for long-running steps."""

import sys
from collections.abc import Iterable
from typing import Any, TypeVar

from zsvqa_hf.runtime.ranks import is_main_process

T = TypeVar("T")


def show_progress(items: Iterable[Any] | None = None, *, label: str, **options: Any) -> Any:
    """Return a tqdm bar on the main process's stderr. It appears after a second, and refreshes slowly without a TTY."""
    from tqdm.auto import tqdm

    interval = 0.2 if sys.stderr.isatty() else 5
    return tqdm(items, desc=label, disable=not is_main_process(), delay=1, mininterval=interval, leave=False, **options)


def split_batches(items: list[T], size: int) -> list[list[T]]:
    """Split `items` into lists of at most `size`, like `itertools.batched` in Python 3.12."""
    return [items[start : start + size] for start in range(0, len(items), size)]
