"""The exception for errors that the user can correct, and helpers that format its messages.

A message names an option as Python spells it, in backticks: `images=`, `skip_bad_images=True`, `thresholds="auto"`.
The command line rewrites these as flags.
"""

from collections.abc import Iterable
from itertools import islice


class ZsvqaError(ValueError):
    """Invalid input or a missing dependency. The message names the file, the record and what to do."""


class NewerFormatError(ZsvqaError):
    """A later release wrote the file, so this release must not modify it."""


def format_examples(items: Iterable[object], limit: int = 5) -> str:
    """Join the first `limit` items with commas, followed by an ellipsis if there are more."""
    texts = [str(item) for item in islice(items, limit + 1)]
    return ", ".join(texts if len(texts) <= limit else [*texts[:limit], "..."])


def format_count(count: int, noun: str) -> str:
    """Format a count with its noun: "1 row", "1,200 rows"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def describe_cause(error: BaseException) -> str:
    """Return the first line of a library's error, for quotation in a `ZsvqaError`."""
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
