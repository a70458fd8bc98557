"""Resolving the sources of `profile` to a list of uniquely named corpora."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from zsvqa_hf.dataset.prepared import Prepared, is_prepared
from zsvqa_hf.errors import ZsvqaError
from zsvqa_hf.io.files import to_path, to_paths
from zsvqa_hf.io.tables import READERS, get_table_suffix
from zsvqa_hf.profiling.texts import TextCorpus
from zsvqa_hf.profiling.trees import Tree, get_leaves, read_trees
from zsvqa_hf.sources import open_source
from zsvqa_hf.sources.corpus import HUB_PREFIX
from zsvqa_hf.sources.images import find_images, find_named_images
from zsvqa_hf.sources.texts import read_text
from zsvqa_hf.specs.profiling import ProfileSpec

MAX_CORPORA = 200
_COLUMN_NAMES = {"question": "text", "question_type": "type", "image_id": "image_id", "image_name": "image"}
_TREE_SUFFIXES = (".trees", ".tree", ".mrg", ".ptb")
_INPUT_SUFFIXES = frozenset({".txt", ".zip", *_TREE_SUFFIXES, *READERS})
_BRACKETS = {"-LRB-": "(", "-RRB-": ")"}


def read_corpora(sources: Iterable[Any], spec: ProfileSpec) -> list[TextCorpus]:
    """Read the parts of `sources` that `spec` selects, and attach their trees and detections."""
    named_sources = list(_iter_named_sources(sources))
    if not named_sources:
        raise ZsvqaError("There is nothing to profile. Pass at least one file, table or prepared dataset.")
    has_prepared = any(is_prepared(source) for _, source in named_sources)
    if spec.config and not has_prepared:
        raise ZsvqaError(
            "`config=` selects a config of a prepared dataset, but no source is one. "
            "Omit it, or select a Hub-style source's config with `source_config=`."
        )
    # If there is a prepared dataset, `split` applies to it alone, and the other sources are read in full.
    source_splits = [] if has_prepared else _list_names(spec.split)
    detections_paths = to_paths(spec.detections)
    if len(detections_paths) not in (0, 1, len(named_sources)):
        raise ZsvqaError(f"Pass `detections=` once for all {len(named_sources)} sources, or once for each, in order.")

    entries: list[tuple[Any, TextCorpus]] = []
    for index, (name, source) in enumerate(named_sources):
        parts = _read_source(source, spec, source_splits)
        detections_path = detections_paths[index % len(detections_paths)] if detections_paths else None
        for part in parts:
            label = part.name if name is None else name if len(parts) == 1 else f"{name}: {part.name}"
            corpus = replace(part, name=label, detections_path=detections_path)
            corpus = corpus.clean_texts(source if _is_path(source) else label)
            entries += [(source, subset) for subset in (corpus.split_by_type() if spec.by_type else [corpus])]
    if len(entries) > MAX_CORPORA:
        raise ZsvqaError(f"The sources give {len(entries):,} corpora, and the limit is {MAX_CORPORA}. Profile fewer.")
    corpora = _deduplicate_names(entries)
    if not (tree_paths := to_paths(spec.trees)):
        return corpora
    if len(tree_paths) != len(corpora):
        raise ZsvqaError(f"Pass `trees=` once for each of the {len(corpora)} corpora, in order.")
    return [replace(corpus, trees=_read_trees(path)) for corpus, path in zip(corpora, tree_paths, strict=True)]


def _list_names(names: str | Sequence[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())


def _iter_named_sources(sources: Iterable[Any], prefix: str | None = None) -> Iterator[tuple[str | None, Any]]:
    """Flatten nested dicts and lists of sources. A source's name is the path of dict keys that leads to it."""
    for source in sources:
        if isinstance(source, Mapping):  # including a DatasetDict
            for name, part in source.items():
                yield from _iter_named_sources([part], f"{prefix}/{name}" if prefix else str(name))
        elif isinstance(source, list | tuple) and _is_source_list(source):
            yield from _iter_named_sources(source, prefix)
        else:
            yield prefix, to_path(source) if _is_path(source) and _is_existing_path(source) else source


def _is_source_list(items: Sequence[Any]) -> bool:
    """Distinguish a list of sources from a list of texts. Raise `ZsvqaError` for a path that does not exist."""
    if any(map(_is_source, items[:MAX_CORPORA])):
        return True
    if len(items) > MAX_CORPORA:  # too long to be a list of sources
        return False
    paths = [item for item in items if isinstance(item, str) and _has_path_syntax(item)]
    if missing := [path for path in paths if not _is_existing_path(path)]:
        raise ZsvqaError(
            f"The list item {missing[0]!r} looks like a path, but does not exist. Correct the path, or, if the items "
            "are texts, pass them as a `datasets.Dataset` or a `pandas.Series`."
        )
    return bool(paths)


def _is_source(item: Any) -> bool:
    if isinstance(item, str):
        is_file = os.path.isfile(path := to_path(item)) and bool(path.suffix)  # noqa: PTH113  (never raises)
        return item.startswith(HUB_PREFIX) or is_file or is_prepared(item)
    return isinstance(item, os.PathLike | Iterable)


def _has_path_syntax(text: str) -> bool:
    """Return whether `text` has an input file's suffix, or has a directory separator and no whitespace."""
    has_separator = "/" in text or os.sep in text
    return get_table_suffix(Path(text)) in _INPUT_SUFFIXES or (has_separator and len(text.split()) == 1)


def _is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def _is_existing_path(path: Any) -> bool:
    return os.path.exists(to_path(path))  # noqa: PTH110  (never raises)


def _read_source(source: Any, spec: ProfileSpec, source_splits: Sequence[str]) -> list[TextCorpus]:
    if is_prepared(source):
        return list(_iter_prepared_corpora(Prepared.open(source), spec))
    if isinstance(source, Path) and source.is_file() and get_table_suffix(source) in _TREE_SUFFIXES:
        trees = _read_trees(source)
        texts = [" ".join(_BRACKETS.get(word, word) for word in get_leaves(tree)) for tree in trees]
        return [TextCorpus(_get_stem(source), pa.table({"text": pa.array(texts, pa.string())}), trees=trees)]
    return [_read_source_split(source, spec, split) for split in source_splits or [""]]


def _read_source_split(source: Any, spec: ProfileSpec, split: str) -> TextCorpus:
    columns = {"question": spec.column} if spec.column else {}
    opened = open_source(
        source, columns, "objects" if "objects" in spec.selected_measures else "profile", spec.source_config, split
    )
    corpus = opened.read()

    def find_source_images(names: dict[Any, str | None]) -> dict[Any, str]:
        paths = find_named_images(names, opened.base) if opened.base else {}
        return paths | find_images(names, opened.image_roots, corpus.source_format, located_ids=paths, in_source=True)

    name = _get_stem(source) if isinstance(source, Path) and source.is_file() else opened.name
    return TextCorpus(
        f"{name}/{split}" if split else name,
        _select_columns(corpus.rows),
        notes=[f"{name} is synthetic: its metrics say nothing about TDIUC."] if opened.synthetic else [],
        find_images=find_source_images,
        source_format=corpus.source_format,
    )


def _get_stem(path: Path) -> str:
    return Path(path.stem if path.suffix.lower() == ".gz" else path.name).stem


def _read_trees(path: Path) -> list[Tree]:
    return list(read_trees(read_text(path), path))


def _iter_prepared_corpora(prepared: Prepared, spec: ProfileSpec) -> Iterator[TextCorpus]:
    """Yield the selected configs and splits, by default each config's reported split."""
    requested_configs, requested_splits = _list_names(spec.config), _list_names(spec.split)
    for selector in requested_configs or prepared.configs:
        config, _, explicit_split = selector.partition("/")
        config_splits = list(prepared.get_config(config).rows)
        if explicit_split:
            splits = [explicit_split]
        elif requested_configs:
            splits = requested_splits or [""]  # "" is the concatenation of all splits
        elif requested_splits:  # skip a split that only other configs have: `standard` has no `test`
            dataset_splits = {split for name in prepared.configs for split in prepared.get_config(name).rows}
            splits = [split for split in requested_splits if split in config_splits or split not in dataset_splits]
        else:
            splits = [prepared.get_reported_split(config)]
        for split in splits:
            columns = ["question_id", "question", "question_type", "image_id"]
            tables = [prepared.read(config, name, columns) for name in ([split] if split else config_splits)]
            rows = pa.concat_tables(tables).sort_by("question_id")  # so that STTR does not depend on the split order
            yield TextCorpus(
                f"{config}/{split}" if split else config,
                _select_columns(rows),
                notes=prepared.notes(config),
                find_images=lambda _: prepared.image_paths() if prepared.manifest.has_images else {},
                source_format=prepared.manifest.source.kind,
            )


def _select_columns(rows: pa.Table) -> pa.Table:
    """Select the columns of a `TextCorpus` from a source's rows, and rename them."""
    return pa.table({name: rows[column] for column, name in _COLUMN_NAMES.items() if column in rows.column_names})


def _deduplicate_names(entries: list[tuple[Any, TextCorpus]]) -> list[TextCorpus]:
    """Append the source's path to each duplicate name, and the corpus's position if that is still a duplicate."""
    counts = Counter(corpus.name for _, corpus in entries)
    names = [
        f"{corpus.name} ({source})" if counts[corpus.name] > 1 and _is_path(source) else corpus.name
        for source, corpus in entries
    ]
    counts = Counter(names)
    return [
        replace(corpus, name=f"{name} {position}" if counts[name] > 1 else name)
        for position, (name, (_, corpus)) in enumerate(zip(names, entries, strict=True), 1)
    ]
