"""Typed JSON records and the versions of stored formats."""

from pathlib import Path
from typing import Any, TypeVar

import msgspec

from zsvqa_hf.errors import NewerFormatError, ZsvqaError
from zsvqa_hf.io.files import read_bytes, write_bytes

T = TypeVar("T")

BOM = b"\xef\xbb\xbf"


def decode_json(data: bytes, schema: type[T], *, origin: object, hint: str) -> T:
    """Decode `data` as `schema`, or raise a `ZsvqaError` with `origin`, the location of the error and `hint`."""
    try:
        return msgspec.json.decode(data.removeprefix(BOM), type=schema)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ZsvqaError(f"{origin}: {error}. {hint}") from None


def read_json(path: Path, schema: type[T], *, hint: str) -> T:
    return decode_json(read_bytes(path), schema, origin=path, hint=hint)


def read_versioned(path: Path, schema: type[T], *, max_version: int, hint: str, key: str = "format_version") -> T:
    """Read a versioned JSON record.

    Args:
        path: The JSON file.
        schema: The type to decode.
        max_version: The newest supported format version.
        hint: The last sentence of the error for an invalid file.
        key: The field that contains the format version.

    Raises:
        NewerFormatError: If the version exceeds `max_version`.
        ZsvqaError: If the file does not match `schema`.
    """
    data = read_bytes(path)
    header: Any = decode_json(data, msgspec.defstruct("Header", [(key, int)]), origin=path, hint=hint)
    check_version(path, getattr(header, key), max_version)
    return decode_json(data, schema, origin=path, hint=hint)


def check_version(origin: object, version: int, max_version: int) -> None:
    if version > max_version:
        raise NewerFormatError(f"{origin} has format {version}, which only a newer release reads. Upgrade zsvqa-hf.")


def write_json(path: Path, value: Any, *, indent: int = 2) -> None:
    """Write `value` atomically; `indent=0` gives one line."""
    write_bytes(path, msgspec.json.format(msgspec.json.encode(value), indent=indent) + b"\n")
