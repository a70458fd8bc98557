"""Source formats, each of which converts one type of input to the same Arrow table."""

import logging
import os
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, get_args

from zsvqa_hf.errors import ZsvqaError
from zsvqa_hf.io.files import to_path
from zsvqa_hf.registry import Registry
from zsvqa_hf.sources.answers import ReferenceType, infer_reference_type
from zsvqa_hf.sources.corpus import HUB_PREFIX, Corpus, Purpose, Source, SourceFormat, SourceRequest

logger = logging.getLogger(__name__)

# The first format that accepts a source reads it.
FORMATS: Registry[SourceFormat] = Registry(
    "source format",
    {
        "vqa": "zsvqa_hf.sources.vqa_json:FORMAT",
        "hub": "zsvqa_hf.sources.hub:FORMAT",
        "texts": "zsvqa_hf.sources.texts:FORMAT",
        "table": "zsvqa_hf.sources.tabular:FORMAT",
    },
)

# Each entry returns a local path. Only a string selects one: pass ./demo or a Path for a directory with that name.
BUILT_IN_SOURCES: Registry[Any] = Registry(
    "source", {"demo": "zsvqa_hf.sources.demo:get_demo_directory", "tdiuc": "zsvqa_hf.sources.download:download_tdiuc"}
)


def open_source(
    source: Any,
    columns: Mapping[str, str | None] | None = None,
    purpose: Purpose = "split",
    config: str | None = None,
    split: str | None = None,
    reference_type: ReferenceType | None = None,
) -> Source:
    """Detect the format of `source` and open it without reading its rows.

    Args:
        source: "demo", "tdiuc", "hf://datasets/OWNER/NAME", a path, an in-memory table, or a mapping from split names
            to tables, files or lists of files.
        columns: The source's header for each canonical column name that should not be detected. None or "" means
            that the source has no such column.
        purpose: What the rows are read for, which determines the required columns.
        config: The config of a Hub-style source, or several joined by "+".
        split: The split of the source to keep, or several joined by "+". By default, all rows are kept.
        reference_type: "single", "votes" or "alternatives". By default, it is inferred from the references.

    Returns:
        The source, whose `read()` returns its rows.

    Raises:
        ZsvqaError: If the source or one of its files is missing or ambiguous, or an option does not apply to it.
    """
    if reference_type not in (None, *get_args(ReferenceType)):
        raise ZsvqaError(f"`reference_type=` is {reference_type!r}. Choose from {', '.join(get_args(ReferenceType))}.")
    mapping = {name: header for name, header in (columns or {}).items() if header}
    request = SourceRequest(mapping, tuple(sorted((columns or {}).keys() - mapping.keys())), purpose, config, split)
    source = _resolve_source(source)
    source_format = next(candidate for candidate in FORMATS.values() if candidate.accepts(source, request))
    if config and not source_format.has_configs:
        raise ZsvqaError("`source_config=` applies only to a Hub-style source, and this is not one. Omit it.")
    opened = source_format.open(source, request)

    @cache
    def read_corpus() -> Corpus:
        corpus = opened.read()
        inferred_type = infer_reference_type(
            corpus.rows["answers" if "answers" in corpus.rows.column_names else "answer"]
        )
        corpus = replace(corpus, reference_type=reference_type or inferred_type)
        if corpus.column_mapping:
            pairs = ", ".join(f"{name}={header}" for name, header in corpus.column_mapping.items())
            logger.info("Columns of %s: %s. Reference type: %s.", opened.name, pairs, corpus.reference_type)
        return corpus

    return opened if request.is_text_only else replace(opened, read=read_corpus)


def read_references(
    source: Any,
    columns: Mapping[str, str | None] | None = None,
    config: str | None = None,
    split: str | None = None,
    reference_type: ReferenceType | None = None,
) -> Corpus:
    """Read the reference answers of a source as `prepare` would store them, without requiring questions or images.

    Args:
        source: Any input of `open_source`.
        columns: The source's header for each canonical column name that should not be detected.
        config: The config of a Hub-style source.
        split: The split of the source to keep.
        reference_type: As in `open_source`.

    Returns:
        A corpus with at least the columns `question_id`, `question_type` and `answer`.

    Raises:
        ZsvqaError: If the source cannot be opened, or its rows are invalid.
    """
    return open_source(source, columns, "score", config, split, reference_type).read()


def is_local(source: Any) -> bool:
    """Return whether `source` is a path rather than a built-in name, a Hub address or an in-memory table."""
    if isinstance(source, str) and source in BUILT_IN_SOURCES:
        return False
    return isinstance(source, str | os.PathLike) and not _parse_hub_address(source)


def _parse_hub_address(source: Any) -> str | None:
    """Return `source` as a Hub address, or None. Restores the slash that `Path` removes from "hf://"."""
    text = Path(source).as_posix() if isinstance(source, str | os.PathLike) else ""
    return HUB_PREFIX + text.removeprefix("hf:/") if text.startswith("hf:/") else None


def _resolve_source(source: Any) -> Any:
    """Resolve names to existing paths or Hub addresses, and each value of a mapping to a list of parts."""
    if isinstance(source, Mapping):
        return {str(name): [_resolve_source(part) for part in _to_part_list(parts)] for name, parts in source.items()}
    if isinstance(source, str) and source in BUILT_IN_SOURCES:
        return BUILT_IN_SOURCES[source]()
    if not is_local(source):
        return _parse_hub_address(source) or source
    if not os.path.exists(path := to_path(source)):  # noqa: PTH110  (never raises)
        raise ZsvqaError(
            f"{path} does not exist. Pass a file, a directory, demo, tdiuc, or {HUB_PREFIX}datasets/OWNER/NAME."
        )
    return path


def _to_part_list(parts: Any) -> list[Any]:
    is_part_list = isinstance(parts, list | tuple) and not any(isinstance(part, dict) for part in parts[:1])
    return list(parts) if is_part_list else [parts]
