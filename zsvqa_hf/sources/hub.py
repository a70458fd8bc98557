"""A dataset in the Hugging Face Hub layout: a local directory, or `hf://datasets/OWNER/NAME`.

`datasets` only resolves the files of each config and split. They are then read column by column, like any table,
which avoids the second copy of every image that `datasets` would write.
"""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from zsvqa_hf.errors import ZsvqaError, describe_cause, format_examples
from zsvqa_hf.io.progress import show_progress
from zsvqa_hf.io.tables import READERS, get_table_suffix, normalize_header
from zsvqa_hf.sources.corpus import HUB_PREFIX, Source, SourceFormat, SourceRequest, get_cached_digest
from zsvqa_hf.sources.embedded import is_image_table
from zsvqa_hf.sources.layouts import ColumnLayout
from zsvqa_hf.sources.rows import normalize_split_name
from zsvqa_hf.sources.table_reader import TablePart
from zsvqa_hf.sources.tabular import open_tables

_ADDRESS = re.compile(rf"{HUB_PREFIX}datasets/([\w.-]+/[\w.-]+)(?:@([^@]+))?")
_SPLIT_NAMES = "train|training|val|valid|validate|validation|dev|eval|test|testdev|testing"
_SPLIT_IN_NAME = re.compile(rf"(?<![a-z])({_SPLIT_NAMES})(?:set)?(?![a-z])")

logger = logging.getLogger(__name__)


def _can_open(source: Any, request: SourceRequest) -> bool:
    if isinstance(source, dict):
        return any(_can_open(part, request) for parts in source.values() for part in parts)
    return isinstance(source, str) or (isinstance(source, Path) and source.is_dir())


def _open_source(source: Any, request: SourceRequest) -> Source:
    parts: list[TablePart] = []
    image_roots: list[Path] = []
    parts_by_split = source if isinstance(source, dict) else {None: [source]}
    locations = [(split, location) for split, split_parts in parts_by_split.items() for location in split_parts]
    for split, location in locations:
        if not _can_open(location, request):
            parts.append(TablePart(location, split))
            continue
        location_parts = list(
            _iter_local_parts(location, request.config)
            if isinstance(location, Path)
            else _iter_hub_parts(location, request)
        )
        tables = [part for part in location_parts if not is_image_table(part.table)]
        if not tables:
            raise ZsvqaError(
                f"{location} contains no question table, and lacks TDIUC's or VQA's four files. Pass the table's path."
            )
        parts += [TablePart(part.table, split or part.split) for part in tables]
        if isinstance(location, Path):
            image_directory = location.resolve().with_name(_get_image_config(location.resolve().name) or "-")
            image_roots += [location, image_directory] if image_directory.is_dir() else [location]
        else:
            image_roots += [part.table for part in location_parts if part not in tables]
    first_location = locations[0][1]
    if isinstance(first_location, Path):
        name = first_location.resolve().name
    else:
        name = str(first_location).partition("@")[0].rpartition("/")[2]
    return open_tables(parts, request, name, format_examples((location for _, location in locations), 3), image_roots)


def _get_image_config(config: str) -> str | None:
    """Return `X_images` for `X_instructions`, which is GQA's naming convention, and None otherwise."""
    return config.removesuffix("instructions") + "images" if config.endswith("instructions") else None


def _iter_local_parts(directory: Path, config: str | None) -> Iterator[TablePart]:
    """Yield the table files of a directory, from its dataset card or else from its file names."""
    card = directory / "README.md"
    if not (card.is_file() and re.search(rb"(?m)^configs:", card.read_bytes())):
        if config:  # without a card, each config is a subdirectory
            for name in config.split("+"):
                if not (directory / name).is_dir():
                    raise ZsvqaError(f"{directory} has no config {name!r}: no dataset card or subdirectory defines it.")
                yield from (
                    TablePart(part.table, _parse_split_name(name) or part.split)
                    for part in _iter_local_parts(directory / name, None)
                )
            return
        # Check for files named after splits first: `datasets` would load adjacent image directories as the data.
        tables = _list_table_files(directory)
        if named_parts := [TablePart(path, split) for path in tables if (split := _parse_split_name(path.name))]:
            _check_shard_names(named_parts, directory)
            yield from named_parts
            return
        for pattern, depth in (("*/state.json", 1), ("state.json", 0)):  # the layout of `save_to_disk`
            if shards := [
                shard for state in sorted(directory.glob(pattern)) for shard in state.parent.glob("data-*.arrow")
            ]:
                yield from (TablePart(shard, shard.parent.name if depth else None) for shard in sorted(shards))
                return
        if len(tables) == 1 and not (directory / "data").is_dir():
            yield TablePart(tables[0])
            return
    files = _list_data_files(str(directory.absolute()), None, config, directory)
    yield from (TablePart(Path(file), split) for split, file in files)


def _check_shard_names(parts: list[TablePart], directory: Path) -> None:
    """Raise an error unless the file names of each split differ only in shard numbers and hashes."""
    for split in dict.fromkeys(part.split for part in parts):
        names = [part.table.name for part in parts if part.split == split]
        if len({re.sub(r"\d+|-[0-9a-f]{16}", "", name) for name in names}) > 1:
            raise ZsvqaError(
                f"{directory} has several files that could be its {split} split: {format_examples(names)}. "
                "Select the files with `train=` and `validation=`."
            )


def _list_table_files(directory: Path) -> list[Path]:
    return sorted(
        path
        for path in directory.iterdir()
        if get_table_suffix(path) in READERS and not path.name.startswith((".", "~$"))
    )


def _parse_split_name(name: str) -> str | None:
    return match[1] if (match := _SPLIT_IN_NAME.search(name.lower())) else None


def _iter_hub_parts(address: str, request: SourceRequest) -> Iterator[TablePart]:
    """Download the requested table files into the `huggingface_hub` cache, and yield them."""
    from huggingface_hub import hf_hub_download

    if not (match := _ADDRESS.fullmatch(address)):
        raise ZsvqaError(f"{address} is not a dataset address. Use {HUB_PREFIX}datasets/OWNER/NAME.")
    files = _list_data_files(
        match[1], match[2], request.config, address, with_images=request.purpose in ("split", "objects")
    )
    requested_splits = set(map(normalize_split_name, (request.split or "").split("+")))
    selected = [(split, url) for split, url in files if normalize_split_name(split) in requested_splits]
    if not (selected or request.is_text_only):
        selected = _drop_unlabelled_splits(files, request, address)
    for split, url in show_progress(selected or files, label=f"Downloading {match[1]}"):
        commit, _, name = url.partition("@")[2].partition("/")
        with _wrap_hub_errors(address):
            yield TablePart(Path(hf_hub_download(match[1], name, repo_type="dataset", revision=commit)), split)


def _drop_unlabelled_splits(
    files: list[tuple[str, str]], request: SourceRequest, address: str
) -> list[tuple[str, str]]:
    """Return the (split, URL) pairs without the splits whose Parquet footers prove that they have no answers."""
    splits = dict.fromkeys(split for split, _ in files)
    if len(splits) == 1:
        return files
    headers = ColumnLayout(request).get_headers()
    names = [name for choice in headers["answer"] for name in ([choice] if isinstance(choice, str) else choice)]
    answer_fields = sorted(
        {normalize_header(name.partition(".")[0]) for name in names} | set(map(normalize_header, names))
    )
    for split in splits:
        if all(_is_unlabelled(url, answer_fields) for name, url in files if name == split):
            logger.info("Skipped the split %r of %s: no answers.", split, address)
            files = [(name, url) for name, url in files if name != split]
    return files


def _is_unlabelled(url: str, answer_fields: list[str]) -> bool:
    """Return whether a remote Parquet file has questions, and only nulls or empty strings in `answer_fields`."""

    def classify_file() -> str:
        import pyarrow.parquet as pq
        from huggingface_hub import HfFileSystem

        with HfFileSystem().open(url, "rb", cache_type="none") as file:
            metadata = pq.read_metadata(file)
        fields = [normalize_header(column.path.partition(".")[0]) for column in metadata.schema]
        # A column of the null type has no statistics.
        fields = [
            "" if str(leaf.logical_type) == "Null" else field
            for field, leaf in zip(fields, metadata.schema, strict=True)
        ]
        for group in map(metadata.row_group, range(metadata.num_row_groups)):
            for chunk in (group.column(index) for index, field in enumerate(fields) if field in answer_fields):
                statistics = chunk.statistics
                is_blank = statistics is not None and (
                    statistics.null_count == chunk.num_values or (statistics.has_min_max and statistics.max == "")
                )
                if not is_blank:
                    return "labelled"
        return "unlabelled" if "question" in fields else "labelled"

    try:  # the URL contains a commit hash, so the result remains valid, also offline
        return url.endswith(".parquet") and get_cached_digest([url, answer_fields], classify_file) == "unlabelled"
    except Exception:  # the download reports the cause
        return False


def _list_data_files(
    path: str, revision: str | None, config: str | None, origin: object, *, with_images: bool = False
) -> list[tuple[str, str]]:
    """Return the split and URL of each table in a config, or in several configs joined by "+"."""
    from datasets import get_dataset_config_names, load_dataset_builder

    if not isinstance(origin, Path) and Path(path).exists():
        raise ZsvqaError(
            f"`datasets` would resolve {path} to the local directory of that name. "
            "Pass that directory, or change the working directory."
        )
    with _wrap_hub_errors(origin):
        names = get_dataset_config_names(path, revision)
        choices = [name for name in names if not re.search(r"(^|_)images$", name)] or names
        selected = config.split("+") if config else ["default"] if "default" in choices else choices
        if not set(selected) <= set(names) or (len(selected) > 1 and not config):
            problem = f"has no config {config!r}" if config else "has several configs"
            raise ZsvqaError(f"{origin} {problem}. Select one with `source_config=`: {format_examples(choices, 20)}.")
        images = [name for name in names if with_images and name in ("images", *map(_get_image_config, selected))]
        return [
            (str(split), file)
            for name in dict.fromkeys([*selected, *images])
            for split, files in (load_dataset_builder(path, name, revision=revision).config.data_files or {}).items()
            for file in files
            if get_table_suffix(Path(file)) in READERS
        ]


@contextmanager
def _wrap_hub_errors(origin: object) -> Iterator[None]:
    try:
        yield
    except ZsvqaError:
        raise
    except Exception as error:  # `datasets` and its HTTP client raise many unrelated exception types
        if isinstance(origin, Path):
            raise ZsvqaError(
                f"{origin} lacks TDIUC's or VQA's four files, and `datasets` cannot read it ({describe_cause(error)}). "
                "Pass the table's path, or each split's files with `train=` and `validation=`."
            ) from None
        raise ZsvqaError(
            f"Could not get {origin}: {describe_cause(error)}. Check its name and the connection, or pass a local copy."
        ) from None


FORMAT = SourceFormat(_can_open, _open_source, has_configs=True)
