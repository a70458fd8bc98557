"""Unlabelled texts for profiling: one text per line, SQuAD questions, COCO captions, or an in-memory list."""

import re
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from zsvqa_hf.errors import ZsvqaError
from zsvqa_hf.io.arrow import from_numpy
from zsvqa_hf.io.ids import normalize_ids
from zsvqa_hf.io.records import decode_json
from zsvqa_hf.io.tables import READERS, get_table_suffix, read_head, read_utf8, translate_read_errors
from zsvqa_hf.sources.corpus import Corpus, Source, SourceFormat, SourceRequest
from zsvqa_hf.sources.layouts import TEXT_HEADERS

MAX_CORPUS_BYTES = 2 * 10**9
_HINT = "Pass SQuAD's JSON, COCO's captions, a VQA questions file, or a list of objects."


class _Question(msgspec.Struct, gc=False):
    question: str


class _Paragraph(msgspec.Struct):
    qas: list[_Question]


class _Article(msgspec.Struct):
    paragraphs: list[_Paragraph]


class _Squad(msgspec.Struct):
    data: list[_Article]


class _Caption(msgspec.Struct, gc=False):
    caption: str
    image_id: int | str


class _Image(msgspec.Struct, gc=False):
    id: int | str
    file_name: str | None = None


class _Coco(msgspec.Struct):
    annotations: list[_Caption]
    images: list[_Image]


def read_text(path: Path) -> str:
    """Read a UTF-8 file of at most `MAX_CORPUS_BYTES`, without its BOM. Raise `ZsvqaError` if that fails."""
    with translate_read_errors(path):
        return read_utf8(path, MAX_CORPUS_BYTES).decode("utf-8-sig")


def _can_open(source: Any, request: SourceRequest) -> bool:
    if not request.is_text_only:
        return False
    if not isinstance(source, Path):
        is_records = isinstance(source, list) and any(isinstance(item, dict) for item in source[:1])
        return not (
            is_records or isinstance(source, dict) or hasattr(source, "columns") or hasattr(source, "with_format")
        )
    if get_table_suffix(source) == ".json":
        return not request.columns and _detect_json_schema(source) is not None
    return get_table_suffix(source) not in READERS and not _has_header(source, request.columns.get("question"))


def _detect_json_schema(path: Path) -> type | None:
    """Return the SQuAD or COCO schema, or None for any other JSON file, which is read as a table."""
    if re.search(rb'"paragraphs"\s*:', read_head(path)):
        return _Squad
    try:
        keys = decode_json(read_utf8(path), dict[str, msgspec.Raw], origin=path, hint=_HINT).keys()
    except ZsvqaError:
        return None
    return _Coco if keys >= {"annotations", "images"} else None


def _has_header(path: Path, column: str | None) -> bool:
    """Return whether the first line is a table header. Spreadsheets also export tab-separated tables as .txt."""
    first_line = "".join(read_head(path).decode(errors="replace").lstrip().casefold().splitlines()[:1])
    fields = {field.strip(' "') for field in re.split("[\t,;|]" if column else "\t", first_line)}
    return column.casefold() in fields if column else len(fields) > 1 and not fields.isdisjoint(TEXT_HEADERS)


def _open_source(source: Any, request: SourceRequest) -> Source:
    if not isinstance(source, Path):
        return Source("texts", lambda: Corpus(pa.table({"question": _to_text_array(source)}), "table"))
    directories = [path for path in [source.parent / "images"] if path.is_dir()]
    return Source(source.name, lambda: Corpus(_read_file(source), "table"), image_roots=directories, base=source.parent)


def _to_text_array(source: Any) -> pa.Array:
    try:
        texts = source if isinstance(source, pa.Array | pa.ChunkedArray) else pa.array(list(source), from_pandas=True)
        return texts.cast(pa.large_string())
    except (TypeError, UnicodeError, pa.ArrowException) as error:
        raise ZsvqaError(
            f"This {type(source).__name__} cannot be read as texts ({error}). "
            "Pass a path, a table, a list of texts, or a dict that maps names to any of these."
        ) from None


def _read_file(path: Path) -> pa.Table:
    if get_table_suffix(path) != ".json":
        text = read_text(path).replace("\r\n", "\n").replace("\r", "\n")
        return pa.table({"question": pc.split_pattern(pa.array([text], pa.large_string()), "\n").flatten()})
    document: Any = decode_json(read_utf8(path), _detect_json_schema(path) or _Squad, origin=path, hint=_HINT)
    if isinstance(document, _Squad):
        texts = [qa.question for article in document.data for paragraph in article.paragraphs for qa in paragraph.qas]
        return pa.table({"question": pa.array(texts, pa.string())})
    names = {image.id: image.file_name for image in document.images}
    return pa.table(
        {
            "question": pa.array([record.caption for record in document.annotations], pa.string()),
            "image_id": from_numpy(normalize_ids([record.image_id for record in document.annotations])),
            "image_name": pa.array([names.get(record.image_id) for record in document.annotations], pa.string()),
        }
    )


FORMAT = SourceFormat(_can_open, _open_source)
