"""A corpus of texts to profile."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from zsvqa_hf.errors import ZsvqaError
from zsvqa_hf.profiling.trees import Tree
from zsvqa_hf.sources.texts import MAX_CORPUS_BYTES
from zsvqa_hf.text.tokens import Tokens, load_blank_tokenizer, tokenize

MAX_TEXT_BYTES = 100_000  # four times SQuAD's longest question


@dataclass(frozen=True)
class TextCorpus:
    """`rows` has the column `text`, and optionally `type`, `image_id` and `image` (the image's file name)."""

    name: str
    rows: pa.Table
    notes: Sequence[str] = ()
    trees: list[Tree] | None = None  # read from a file, instead of parsing the texts
    # Takes file names (or None) by image id, and returns the paths of the images that the source provides.
    find_images: Callable[[dict[Any, str | None]], dict[Any, str]] = field(default=lambda _: {})
    source_format: str = "table"  # determines how image ids map to file names
    detections_path: Path | None = None

    def clean_texts(self, origin: object) -> Self:
        """Return a copy with trimmed texts and without empty ones. Error messages name `origin`."""
        texts = pc.utf8_trim_whitespace(self.rows["text"])
        byte_counts = pc.binary_length(texts).fill_null(0).to_numpy()
        if not byte_counts.any():
            raise ZsvqaError(f"{origin} contains no text. Pass at least one question or caption.")
        if byte_counts.max() > MAX_TEXT_BYTES:
            raise ZsvqaError(
                f"{origin}: text {byte_counts.argmax() + 1:,} is over {MAX_TEXT_BYTES:,} bytes. "
                "Pass one question or caption per line, or a table."
            )
        if byte_counts.sum(dtype=np.int64) > MAX_CORPUS_BYTES:
            raise ZsvqaError(f"{origin} contains over {MAX_CORPUS_BYTES // 10**9} GB of text. Profile a subset.")
        rows = self.rows.set_column(self.rows.column_names.index("text"), "text", texts.cast(pa.string()))
        return replace(self, rows=rows if byte_counts.all() else rows.filter(byte_counts > 0))

    def split_by_type(self) -> list[Self]:
        if "type" not in self.rows.column_names:
            raise ZsvqaError(
                f"{self.name} has no question types. Omit `by_type=True`, or add a `question_type` column."
            )
        types = pc.utf8_lower(self.rows["type"])
        return [
            replace(self, name=f"{self.name}: {name}", rows=self.rows.filter(pc.equal(types, name)))
            for name in sorted(pc.unique(types).to_pylist())
        ]

    @cached_property
    def texts(self) -> list[str]:
        return self.rows["text"].to_pylist()

    @cached_property
    def tokens(self) -> Tokens:
        """spaCy's tokens, in lower case."""
        return tokenize(self.rows["text"], load_blank_tokenizer(), lambda token: token.lower_)
