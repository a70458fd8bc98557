"""Open input files: suffixes, gzip, UTF-8 validation, size limits and the errors for unreadable files."""

import gzip
import io
import mmap
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TextIO, cast

import pyarrow as pa

from zsvqa_hf.errors import ZsvqaError, describe_cause
from zsvqa_hf.io.files import UNREADABLE_ERRNOS, make_unreadable_error
from zsvqa_hf.io.records import BOM

MAX_FILE_BYTES = 8 * 10**9  # of a file that is read into memory at once
# Real tables compress by a factor of about 40 at most. Small files are accepted at any ratio.
_MAX_COMPRESSION_RATIO = 100
_RATIO_EXEMPT_BYTES = 10**8
_UTF8_HINT = "Save it as UTF-8 (in a spreadsheet: CSV UTF-8)."


def get_table_suffix(path: Path) -> str:
    """Return the suffix of `path`, in lower case and without `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


@contextmanager
def translate_read_errors(origin: object) -> Iterator[None]:
    """Convert library exceptions for a corrupt or oversized file to a `ZsvqaError` that names `origin`."""
    try:
        yield
    except UnicodeError:
        raise ZsvqaError(f"{origin} is not UTF-8 text. {_UTF8_HINT}") from None
    except MemoryError:
        raise ZsvqaError(f"{origin} does not fit in memory. Pass a subset, or use a larger machine.") from None
    except (pa.ArrowException, OSError, EOFError, zlib.error, zipfile.BadZipFile, RecursionError) as error:
        if isinstance(error, OSError) and error.errno:
            if error.errno in UNREADABLE_ERRNOS and Path(error.filename or str(origin)) == Path(str(origin)):
                raise make_unreadable_error(origin, error) from None
            raise  # such as a full disk, or a cache that is not writable
        raise make_corruption_error(origin, error) from None


def make_corruption_error(origin: object, error: BaseException) -> ZsvqaError:
    return ZsvqaError(f"{origin} is damaged ({describe_cause(error)}). Save or download it again.")


def check_compression_ratio(origin: object, compressed_size: int, uncompressed_size: int) -> None:
    """Raise `ZsvqaError` if a file exceeds the compression ratio limit, since it could exhaust memory."""
    if uncompressed_size > (max_bytes := max(_RATIO_EXEMPT_BYTES, _MAX_COMPRESSION_RATIO * compressed_size)):
        raise ZsvqaError(
            f"{origin} unpacks to over {max_bytes:,} bytes, more than {_MAX_COMPRESSION_RATIO} times its size. "
            "If the file is correct, decompress it first."
        )


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Open a UTF-8 file, gzipped if its suffix is `.gz`, without a BOM and without newline translation."""
    with translate_read_errors(path), io.TextIOWrapper(_open_binary(path), "utf-8-sig", newline="") as file:
        try:
            yield file
        except UnicodeDecodeError:
            file.seek(0)
            file.reconfigure(errors="surrogateescape")
            for line_number, line in enumerate(file, 1):
                if re.search("[\udc80-\udcff]", line):
                    raise ZsvqaError(f"{path} is not UTF-8 text (line {line_number}). {_UTF8_HINT}") from None
            raise


def read_utf8(path: Path, max_bytes: int = MAX_FILE_BYTES) -> bytes:
    """Return the decompressed bytes of a text file; raise `ZsvqaError` if there are more than `max_bytes`."""
    with translate_read_errors(path), _open_binary(path, max_bytes) as file:
        return file.read()


def map_utf8(path: Path) -> bytes | mmap.mmap:
    """Like `read_utf8`, but memory-map the file unless it is gzipped or empty."""
    with translate_read_errors(path):
        if _is_gzipped(path) or not path.stat().st_size:
            return read_utf8(path)
        with _open_binary(path, MAX_FILE_BYTES) as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def read_head(path: Path) -> bytes:
    """Return the first 64 KiB of a text file, decompressed and without a BOM, for format detection."""
    with translate_read_errors(path), (gzip.open if _is_gzipped(path) else open)(path, "rb") as file:
        return cast(bytes, file.read(1 << 16)).removeprefix(BOM)


def _open_binary(path: Path, max_bytes: int | None = None) -> BinaryIO:
    if b"\0" in read_head(path):  # without a BOM, UTF-16 would decode as UTF-8
        raise ZsvqaError(f"{path} is not UTF-8 text: it contains NUL bytes, as UTF-16 does. {_UTF8_HINT}")
    size = _measure_uncompressed_size(path) if _is_gzipped(path) else path.stat().st_size
    if max_bytes and size > max_bytes:
        raise ZsvqaError(f"{path} has {size:,} bytes, and the limit is {max_bytes:,}. Pass a subset.")
    return cast(BinaryIO, gzip.open(path)) if _is_gzipped(path) else path.open("rb")


def _is_gzipped(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def _measure_uncompressed_size(path: Path) -> int:
    """Count the decompressed bytes, since gzip stores the size only modulo 4 GiB."""
    compressed_size = path.stat().st_size
    with gzip.open(path) as file:
        while file.read(1 << 22):
            check_compression_ratio(path, compressed_size, file.tell())
        return file.tell()
