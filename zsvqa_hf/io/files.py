"""Safe writes: atomic replacement, inter-process locks and ownership of output directories."""

import errno
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from zsvqa_hf.errors import ZsvqaError

if TYPE_CHECKING:
    from filelock import BaseFileLock

StrPath = str | os.PathLike[str]

PARTIAL_SUFFIX = ".zsvqa-partial"
UNREADABLE_ERRNOS = (
    errno.ENOENT,
    errno.EACCES,
    errno.EPERM,
    errno.EISDIR,
    errno.ENOTDIR,
    errno.ELOOP,
    errno.ENAMETOOLONG,
)


class LockedError(ZsvqaError):
    """Another process holds the lock."""


def to_path(path: StrPath) -> Path:
    """Expand `~` as a shell does. `Path.expanduser` would raise on an unknown user, as in `~data/x.csv`."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def to_paths(paths: StrPath | Iterable[StrPath] | None) -> list[Path]:
    """Normalize None, one path or several paths to a list."""
    return [to_path(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths or ())]


def read_bytes(path: Path) -> bytes:
    """Return the content of an input file; raise `ZsvqaError` if it is missing or unreadable."""
    try:
        return path.read_bytes()
    except OSError as error:
        raise make_unreadable_error(path, error) from None


def make_unreadable_error(path: object, error: OSError) -> ZsvqaError:
    reason = os.strerror(error.errno) if error.errno else error
    return ZsvqaError(f"{path} cannot be read ({reason}). Check the path and its permissions.")


def get_cache_directory(*parts: str) -> Path:
    """Create and return a subdirectory of `$ZSVQA_CACHE`, or of the user's cache directory if that is unset."""
    from platformdirs import user_cache_path

    directory = to_path(os.environ.get("ZSVQA_CACHE") or user_cache_path("zsvqa")).absolute().joinpath(*parts)
    directory.mkdir(parents=True, exist_ok=True)
    return directory


@contextmanager
def lock_path(target: Path, *, wait: bool = True, lock_file: Path | None = None) -> Iterator[None]:
    """Hold an exclusive inter-process lock on `target`.

    Args:
        target: The file or directory to lock.
        wait: Whether to block until the lock is free.
        lock_file: The lock file, which is removed on release. Defaults to a hidden sibling of `target`.

    Raises:
        LockedError: If another process holds the lock and `wait` is false.
    """
    from filelock import FileLock, Timeout

    lock_file = lock_file or target.with_name(f".{target.name}.zsvqa-lock")
    lock = FileLock(lock_file)
    try:
        while not _acquire_current_file(lock, lock_file, wait=wait):
            pass
    except Timeout:
        raise LockedError(f"Another process is writing to {target}. Wait for it, or name another output.") from None
    try:
        yield
    finally:
        with suppress(OSError):  # Windows removes it on release
            lock_file.unlink()
        lock.release()


def _acquire_current_file(lock: "BaseFileLock", lock_file: Path, *, wait: bool) -> bool:
    """Acquire `lock`, unless its previous holder unlinks `lock_file` meanwhile, which old filelock does not detect."""
    lock_file.parent.mkdir(parents=True, exist_ok=True)
    # While this descriptor is open, its inode number is not reused, so an equal inode proves that the file is the same.
    with lock_file.open("ab") as file, suppress(FileNotFoundError):
        lock.acquire(blocking=wait)
        if os.path.samestat(os.fstat(file.fileno()), lock_file.stat()):
            return True
    lock.release()
    return False


@contextmanager
def write_atomically(path: Path, *, sync: bool = True) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block exits without an exception.

    Args:
        path: The destination. Its parent directories are created.
        sync: Whether to `fsync` first. Skipping it is much faster for many small files, and is safe against a killed
            process but not against power loss.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid.uuid4().hex[:12]}{PARTIAL_SUFFIX}")
    try:
        with annotate_os_errors(path):
            yield temporary_path
            if sync:
                with temporary_path.open("rb+") as file:
                    os.fsync(file.fileno())
            temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def create_directory_atomically(directory: Path) -> Iterator[Path]:
    """Yield a temporary directory that is renamed to `directory` if the block exits without an exception.

    Raises:
        ZsvqaError: If `directory` exists and is not empty, or another process is creating it.
    """
    if _is_occupied(directory):
        raise ZsvqaError(f"{directory} already exists. Name a new or empty directory.")
    target = directory.resolve()
    temporary_path = target.with_name(f".{target.name}{PARTIAL_SUFFIX}")
    with lock_path(target, wait=False), annotate_os_errors(directory):
        shutil.rmtree(temporary_path, ignore_errors=True)  # left by a killed writer
        temporary_path.mkdir()
        try:
            yield temporary_path
            if target.exists():
                target.rmdir()  # Windows cannot rename onto a directory, even an empty one
            temporary_path.rename(target)
        finally:
            shutil.rmtree(temporary_path, ignore_errors=True)


@contextmanager
def annotate_os_errors(path: Path) -> Iterator[None]:
    """Set `path` as the filename of an `OSError` that has none (as for a full disk) or a temporary one."""
    try:
        yield
    except OSError as error:
        if error.errno and (error.filename is None or PARTIAL_SUFFIX in str(error.filename)):
            raise OSError(error.errno, os.strerror(error.errno), str(path)) from None
        raise


def write_bytes(path: Path, data: bytes, *, sync: bool = True) -> None:
    with write_atomically(path, sync=sync) as temporary_path:
        temporary_path.write_bytes(data)


def copy_files(paths: Iterable[Path], directory: Path) -> None:
    for path in paths:
        with write_atomically(directory / path.name) as temporary_path:
            shutil.copyfile(path, temporary_path)


def check_output_directory(directory: Path, output_type: str) -> None:
    """Raise `ZsvqaError` unless `directory` is missing, empty or marked as an output of `output_type`."""
    if _is_occupied(directory) and not (directory / f".zsvqa-{output_type}").exists():
        raise ZsvqaError(
            f"{directory} already exists and is not a zsvqa {output_type} directory. Name a new or empty directory."
        )


@contextmanager
def lock_output_directory(
    directory: Path, output_type: str, *, wait: bool = False, is_verified: bool = False
) -> Iterator[None]:
    """Create an output directory, mark it as written by zsvqa, lock it and remove stale temporary files.

    Args:
        directory: The output directory.
        output_type: The type in the marker file's name, such as "dataset" or "run".
        wait: Whether to block until the lock is free.
        is_verified: Whether the caller has verified that zsvqa wrote `directory`, so that it needs no marker.

    Raises:
        ZsvqaError: If `directory` has other content, or is locked and `wait` is false.
    """
    marker, is_new = directory / f".zsvqa-{output_type}", not directory.exists()
    if not is_verified:
        check_output_directory(directory, output_type)
    directory.mkdir(parents=True, exist_ok=True)
    marker.touch()
    try:
        with lock_path(directory, wait=wait, lock_file=directory / ".zsvqa-lock"):
            for stale_file in directory.glob(f".*{PARTIAL_SUFFIX}"):
                stale_file.unlink()
            yield
    finally:
        if not wait and list(directory.iterdir()) == [marker]:  # nothing was written
            marker.unlink()
            if is_new:
                directory.rmdir()


def reject_foreign_file(path: Path, signature: bytes) -> None:
    """Raise `ZsvqaError` if `path` exists and its first kilobyte does not contain `signature`."""
    if not path.exists():
        return
    with path.open("rb") as file:
        if signature not in file.read(1024):
            raise ZsvqaError(f"{path} already exists and zsvqa did not write it. Name another file, or remove it.")


def _is_occupied(directory: Path) -> bool:
    return directory.exists() and (directory.is_file() or any(directory.iterdir()))
