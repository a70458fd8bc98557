"""TDIUC, VQA v1 and v2, and OK-VQA: a questions file and an annotations file for each of train and val."""

import re
from collections import defaultdict
from contextlib import ExitStack
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

from zsvqa_hf.errors import ZsvqaError, format_examples
from zsvqa_hf.io.hashing import hash_json
from zsvqa_hf.io.tables import get_table_suffix, read_head
from zsvqa_hf.sources.archives import FileEntry, iter_entries
from zsvqa_hf.sources.corpus import Source, SourceFormat, SourceRequest, get_cached_digest
from zsvqa_hf.sources.vqa_records import FileRole, VqaFiles, read_corpus

SYNTHETIC_MARKER_FILE = "SYNTHETIC.txt"  # if the source contains this file, every result is labelled synthetic
FILE_PATHS = {
    (split, record_type): name.format(split)
    for split in ("train", "val")
    for record_type, name in (
        ("questions", "Questions/OpenEnded_mscoco_{}2014_questions.json"),
        ("annotations", "Annotations/mscoco_{}2014_annotations.json"),
    )
}
_ROLES_BY_FILE_NAME = {Path(name).name.lower(): role for role, name in FILE_PATHS.items()}


def _can_open(source: Any, request: SourceRequest) -> bool:
    if isinstance(source, dict):
        return not request.customizes_columns and any(map(_is_annotations_file, chain.from_iterable(source.values())))
    if not isinstance(source, Path):
        return False
    if source.is_dir():
        with ExitStack() as stack:
            return any(_get_file_role(entry.basename) for entry in iter_entries(source, stack))
    if source.suffix.lower() == ".zip":
        return True
    if request.is_text_only or request.customizes_columns:  # a single file is read as a table
        return False
    return _is_annotations_file(source) or (request.purpose == "split" and bool(_get_file_role(source.name)))


def _is_annotations_file(source: Any) -> bool:
    """Return whether `source` is a VQA annotations file, which has answers but no question texts."""
    if not (isinstance(source, Path) and source.is_file() and get_table_suffix(source) == ".json"):
        return False
    head = read_head(source)
    pattern = rb'(?s)\s*\{.*?"annotations"\s*:\s*\[.*?"answers"\s*:\s*\[\s*\{'
    return b'"question_id"' in head and b'"question":' not in head and bool(re.match(pattern, head))


def _get_file_role(name: str) -> FileRole | None:
    return _ROLES_BY_FILE_NAME.get(name.lower().removeprefix("v2_"))


def _open_source(source: Path | dict[str, list[Any]], request: SourceRequest) -> Source:
    record_types = ["annotations"] if request.purpose == "score" else ["questions", "annotations"]
    image_roots, synthetic = [], False
    if isinstance(source, dict):
        entries = _assign_file_roles(source, record_types)
        directory = next(iter(entries.values())).container
        name, origin = directory.resolve().name, " and ".join(map(str, entries.values()))
    elif source.is_file() and source.suffix.lower() != ".zip":
        if request.purpose == "split":
            raise ZsvqaError(f"{source} is one file of a multi-file dataset. Pass the dataset's directory.")
        entries, name, origin = {("", "annotations"): FileEntry(source.name, source.parent)}, source.stem, str(source)
    else:
        if request.customizes_columns and not request.is_text_only:
            raise ZsvqaError(f"`columns=` applies only to a table, and {source} is not one. Omit it.")
        with ExitStack() as stack:
            all_entries = list(iter_entries(source, stack))
        entries, origin, image_roots = _find_files(source, all_entries, record_types, request), str(source), [source]
        name = source.resolve().stem if source.is_file() else source.resolve().name
        synthetic = any(entry.basename == SYNTHETIC_MARKER_FILE for entry in all_entries)
    files = VqaFiles(entries)
    read = cache(lambda: read_corpus(files, origin, request))

    def compute_digest() -> str:
        corpus = read()
        checksum = hash_json([files.digests[role] for role in entries], synthetic)
        # Dataset format 1 stored one answer per row under the unsalted digest, so multi-reference rows need another.
        return hash_json(checksum, "answers") if "answers" in corpus.rows.column_names else checksum

    def get_digest() -> str:
        return get_cached_digest([files.get_cache_key(), synthetic], compute_digest)

    return Source(name, read, get_digest, image_roots, synthetic=synthetic)


def _find_files(
    root: Path, entries: list[FileEntry], record_types: list[str], request: SourceRequest
) -> dict[FileRole, FileEntry]:
    """Select the file for each required role from the `entries` of `root`, a zip archive or a directory."""
    matches = defaultdict(list)
    for entry in entries:
        if (role := _get_file_role(entry.basename)) and role[1] in record_types:
            matches[role].append(entry)
    splits = {split for split, _ in (FILE_PATHS if request.purpose == "split" or not matches else matches)}
    required_roles = [role for role in FILE_PATHS if role[0] in splits and role[1] in record_types]
    if missing := [FILE_PATHS[role] for role in required_roles if role not in matches]:
        raise ZsvqaError(
            f"{root} lacks {', '.join(missing)}. "
            "Pass TDIUC.zip, a directory with TDIUC's or VQA's four files, or a table."
        )
    for role, candidates in matches.items():
        # Prefer an extracted file to the archive member with the same name.
        extracted_names = {entry.basename for entry in candidates if not entry.archive}
        matches[role] = [entry for entry in candidates if not (entry.archive and entry.basename in extracted_names)]
        if len(matches[role]) > 1:
            raise ZsvqaError(
                f"{root} contains more than one dataset: {format_examples(matches[role])}. Pass the directory of one."
            )
    return {role: matches[role][0] for role in required_roles}


def _assign_file_roles(splits: dict[str, list[Any]], record_types: list[str]) -> dict[FileRole, FileEntry]:
    """Classify the files given for each split as questions or annotations."""
    entries: dict[FileRole, FileEntry] = {}
    for split, paths in splits.items():
        files = {"annotations" if _is_annotations_file(path) else "questions": path for path in paths}
        has_one_file_per_type = len(files) == len(paths) and files.keys() >= set(record_types)
        if not (has_one_file_per_type and all(isinstance(path, Path) for path in paths)):
            raise ZsvqaError(f"In VQA's layout, {split} takes one questions file and one annotations file. Pass both.")
        for record_type in record_types:
            entries[split, record_type] = FileEntry(files[record_type].name, files[record_type].parent)
    return entries


FORMAT = SourceFormat(_can_open, _open_source)
