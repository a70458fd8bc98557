"""Uniform access to files in directories and zip archives. Member paths are never used as output paths."""

import os
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from zsvqa_hf.errors import ZsvqaError
from zsvqa_hf.io.files import make_unreadable_error, read_bytes
from zsvqa_hf.io.tables import check_compression_ratio

_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError, UnicodeError, OSError)


@dataclass(frozen=True, slots=True)
class FileEntry:
    """A regular file, or a member of a zip archive."""

    name: str  # relative to `container`, which is a directory or an archive
    container: Path
    archive: zipfile.ZipFile | None = None

    def __str__(self) -> str:
        return f"{self.container}/{self.name}"

    @property
    def basename(self) -> str:
        return self.name.replace("\\", "/").rpartition("/")[2]  # some Windows tools zip with backslashes

    @property
    def size(self) -> int:
        return self.archive.getinfo(self.name).file_size if self.archive else Path(str(self)).stat().st_size

    def read(self, max_bytes: int) -> bytes:
        """Return the file's content. Raise `ZsvqaError` if it is corrupt or larger than `max_bytes`."""
        if self.size > max_bytes:
            raise ZsvqaError(f"{self} has {self.size:,} bytes, and the limit is {max_bytes:,}. Is it the right file?")
        if not self.archive:
            return read_bytes(Path(str(self)))
        check_compression_ratio(self, self.archive.getinfo(self.name).compress_size, self.size)
        try:
            return self.archive.read(self.name)
        except _ZIP_ERRORS as error:
            raise ZsvqaError(f"{self} cannot be unpacked ({error}). Download the archive again.") from None

    def reopen_and_read(self, max_bytes: int) -> bytes:
        """Read a member whose archive was closed after it was listed."""
        with zipfile.ZipFile(self.container) as archive:
            return FileEntry(self.name, self.container, archive).read(max_bytes)


def iter_entries(root: Path, stack: ExitStack) -> Iterator[FileEntry]:
    """Yield the members of a zip archive, or the files under a directory followed by the members of its archives.

    The archives remain open until `stack` is closed.
    """
    if root.is_file():
        yield from (
            [FileEntry(root.name, root.parent)] if root.suffix == ".parquet" else _iter_archive_members(root, stack)
        )
        return
    archives, visited = [], set()
    for directory, subdirectories, names in os.walk(root, followlinks=True):
        visited.add(os.path.realpath(directory))
        subdirectories[:] = sorted(
            name
            for name in filter(_is_visible, subdirectories)
            if os.path.realpath(f"{directory}/{name}") not in visited
        )
        prefix = "".join(f"{part}/" for part in Path(directory).relative_to(root).parts)
        for name in sorted(filter(_is_visible, names)):
            if name.lower().endswith(".zip"):
                archives.append(Path(directory, name))
            else:
                yield FileEntry(prefix + name, root)
    for archive in archives:
        if zipfile.is_zipfile(archive):  # skip an unrelated, partially downloaded archive
            yield from _iter_archive_members(archive, stack)


def _iter_archive_members(path: Path, stack: ExitStack) -> Iterator[FileEntry]:
    try:
        archive = stack.enter_context(zipfile.ZipFile(path))
    except (FileNotFoundError, PermissionError) as error:
        raise make_unreadable_error(path, error) from None
    except _ZIP_ERRORS:
        raise ZsvqaError(f"{path} is not a complete zip archive. Download it again.") from None
    for name in sorted(archive.namelist()):
        if not name.endswith("/") and all(map(_is_visible, PurePosixPath(name).parts)):
            yield FileEntry(name, path, archive)


def _is_visible(name: str) -> bool:
    return not name.startswith((".", "__MACOSX"))
