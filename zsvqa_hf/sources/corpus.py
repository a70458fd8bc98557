"""The interface of a source format: its request, the opened source, and the corpus that it returns."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import pyarrow as pa

from zsvqa_hf.io.files import get_cache_directory, write_bytes
from zsvqa_hf.io.hashing import hash_json
from zsvqa_hf.sources.answers import ReferenceType
from zsvqa_hf.version import __version__

HUB_PREFIX = "hf://"

# The purpose determines the required columns. "split": questions, answers and images. "score": ids and answers.
# "profile": texts only, in source order. "objects": texts and their images.
Purpose = Literal["split", "score", "profile", "objects"]


@dataclass(frozen=True)
class SourceRequest:
    """The options of `open_source`."""

    columns: Mapping[str, str]  # canonical column name -> source header
    ignored_columns: tuple[str, ...]  # canonical column names that are not detected
    purpose: Purpose
    config: str | None  # of a Hub-style source
    split: str | None  # the split of the source to keep

    @property
    def customizes_columns(self) -> bool:
        return bool(self.columns or self.ignored_columns)

    @property
    def is_text_only(self) -> bool:
        return self.purpose in ("profile", "objects")


@dataclass(frozen=True)
class Corpus:
    """All rows of a source, with unique question ids, in an order that depends only on their content.

    The columns are `question_id`, `image_id`, `question`, `question_type` and `answer`; `answers` if any row has
    several references; `in_training` if the source defines a split; and `image_name` if it names its image files.
    Purposes other than "split" may return a subset of these columns.
    """

    rows: pa.Table
    source_format: str  # "tdiuc", "vqa" or "table", which determines the numbering scheme of image ids
    renumbered_questions: int = 0
    notes: list[str] = field(default_factory=list)  # warnings to show with every result on these rows
    unlabelled_ids: list[str] = field(default_factory=list)  # questions excluded because they have no answer
    column_mapping: dict[str, str] = field(default_factory=dict)  # canonical column name -> header, for a table
    reference_type: ReferenceType = "single"  # set by `open_source`


@dataclass(frozen=True)
class Source:
    """An opened input, whose rows are loaded only when `read` is called."""

    name: str
    read: Callable[[], Corpus]
    compute_digest: Callable[[], str] = str
    image_roots: list[Path] = field(default_factory=list)  # directories, archives and tables to search for images
    base: Path | None = None  # the directory against which relative image names are resolved
    synthetic: bool = False

    @cached_property
    def digest(self) -> str:
        """A content hash that changes whenever the rows change."""
        return self.compute_digest()


@dataclass(frozen=True)
class SourceFormat:
    """A reader for one type of input: an existing `Path`, a Hub address, an in-memory object, or a dict of these.

    Attributes:
        accepts: Returns whether this format handles the input.
        open: Opens an accepted input.
        has_configs: Whether the format supports `SourceRequest.config`.
    """

    accepts: Callable[[Any, SourceRequest], bool]
    open: Callable[[Any, SourceRequest], Source]
    has_configs: bool = False


def get_cached_digest(
    inputs: object, compute: Callable[[], str], should_cache: Callable[[], bool] = lambda: True
) -> str:
    """Return the digest cached for `inputs` (file hashes and options), or call `compute` on a cache miss."""
    path = get_cache_directory("sources") / hash_json(__version__, inputs)
    if path.exists() and (digest := path.read_text()):
        return digest
    digest = compute()
    if should_cache():
        write_bytes(path, digest.encode(), sync=False)
    return digest
