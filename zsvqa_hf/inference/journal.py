"""The completions of an unfinished `predict`, stored in `FILE.progress` so that it can resume."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from zsvqa_hf.errors import ZsvqaError
from zsvqa_hf.io.files import annotate_os_errors, lock_path, reject_foreign_file, write_bytes
from zsvqa_hf.io.records import check_version, decode_json
from zsvqa_hf.vlm.prompting import Completion

FORMAT_VERSION = 2
SERVER_KEY = "server"  # in a job: the digest of its server's address
_SIGNATURE = b'{"zsvqa_journal":'

Batch = Mapping[int, Completion | None]  # by row index. None is a row that a server refused


class _Header(msgspec.Struct):
    zsvqa_journal: int  # the format's version
    job: dict[str, Any] = {}


class Journal:
    """JSON Lines: a header that identifies the job, then one object per batch with its completions by row index.

    Only newline-terminated lines are read, so a partial write is ignored. In format 1, a batch is a list of texts,
    and the batches are in row order.
    """

    def __init__(self, path: Path, job: Mapping[str, Any], *, allow_server_change: bool = False) -> None:
        self.path = path
        self.completions: dict[int, Completion | None] = {}
        header = msgspec.json.encode(_Header(FORMAT_VERSION, dict(job)))
        if path.exists():
            self._read(msgspec.json.decode(header, type=_Header).job, allow_server_change)
        lines = [header, msgspec.json.encode(self.completions)] if self.completions else [header]
        write_bytes(path, b"\n".join(lines) + b"\n")

    def append(self, completions: Batch) -> None:
        """Append one batch and flush it to disk."""
        with annotate_os_errors(self.path), self.path.open("ab") as file:
            file.write(msgspec.json.encode(completions) + b"\n")
            file.flush()
            os.fsync(file.fileno())
        self.completions.update(completions)

    def _read(self, job: Mapping[str, Any], allow_server_change: bool) -> None:
        """Load the stored completions. Raise if they belong to another job, so they are neither reused nor lost."""
        stored_job = read_journal_job(self.path)
        for line in self.path.read_bytes().split(b"\n")[1:-1]:
            try:
                batch: Any = msgspec.json.decode(line, type=dict[int, Completion | None] | list[str])
            except (msgspec.DecodeError, UnicodeDecodeError):
                break
            self.completions.update(
                batch if isinstance(batch, dict) else enumerate(map(Completion, batch), len(self.completions))
            )
        if self.completions and compare_jobs(self.path, stored_job, job, allow_server_change):
            raise ZsvqaError(
                f"{self.path} contains unfinished predictions of another model, split or settings. "
                "Repeat that command to finish them, pass another `output=`, or remove the file."
            )


def get_journal_path(output: Path) -> Path:
    return output.with_name(f"{output.name}.progress")


def read_journal_job(path: Path) -> dict[str, Any]:
    """Return the job in the header of the journal at `path`."""
    reject_foreign_file(path, _SIGNATURE)
    with annotate_os_errors(path), path.open("rb") as file:
        header = decode_json(file.readline(), _Header, origin=path, hint="Remove the file.")
    check_version(path, header.zsvqa_journal, FORMAT_VERSION)
    return header.job


def compare_jobs(
    path: Path, stored_job: Mapping[str, Any], job: Mapping[str, Any], allow_server_change: bool
) -> list[str]:
    """Return the keys in which `job` differs from the one stored in `path`. Raise if only the server differs."""
    differing_keys = [key for key in {**job, **stored_job} if stored_job.get(key) != job.get(key)]
    if differing_keys != [SERVER_KEY]:
        return differing_keys
    if SERVER_KEY in stored_job and not allow_server_change:  # release 0.2.0 stored no digest
        raise ZsvqaError(
            f"{path} contains predictions from a server at another address. If this server has the same model, pass "
            "`allow_server_change=True`. Otherwise pass another `output=`."
        )
    return []


@contextmanager
def open_journal(output: Path, job: Mapping[str, Any], *, allow_server_change: bool = False) -> Iterator[Journal]:
    """Lock `output` and open its journal, which is deleted at exit unless the block fails with stored completions."""
    with lock_path(output, wait=False):
        journal = Journal(get_journal_path(output), job, allow_server_change=allow_server_change)
        try:
            yield journal
        except BaseException:
            if not journal.completions:
                journal.path.unlink()
            raise
        journal.path.unlink()
