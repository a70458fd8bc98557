"""The files of one prediction job: its journal while it runs, and then its predictions."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pyarrow as pa

from zsvqa_hf.errors import ZsvqaError
from zsvqa_hf.inference.journal import Batch, Journal, compare_jobs, get_journal_path, open_journal, read_journal_job
from zsvqa_hf.scoring.predictions import read_metadata, write_predictions
from zsvqa_hf.vlm.prompting import Completion

logger = logging.getLogger(__name__)


def read_stored_job(path: Path) -> dict[str, Any]:
    """Return the finished or interrupted job of the predictions file `path`, or {} if there is none."""
    if path.exists() and (metadata := read_metadata(path)):
        return metadata.details
    return read_journal_job(journal_path) if (journal_path := get_journal_path(path)).exists() else {}


class JobOutput(ExitStack):
    """A context manager that releases the journal and the lock on `path` at exit.

    Only the main process calls the methods, so other machines need no access to the files.

    Args:
        path: The predictions file.
        job: Everything that determines the predictions. Files of a different job are never reused or replaced.
        allow_server_change: Accept the files of a job that differs only in its server's address.
        metadata: The keywords of `write_predictions` that describe the model and the rows.
    """

    _journal: Journal

    def __init__(self, path: Path, job: dict[str, Any], *, allow_server_change: bool, **metadata: Any) -> None:
        super().__init__()
        self._path, self._job, self._metadata = path, job, metadata
        self._allow_server_change = allow_server_change

    def start(self) -> set[int] | None:
        """Lock the output and return the indices of the completed rows, or None if the job has already finished."""
        self._journal = self.enter_context(
            open_journal(self._path, self._job, allow_server_change=self._allow_server_change)
        )
        return None if self._is_finished() else set(self._journal.completions)

    def append(self, completions: Batch) -> None:
        """Add a batch of completions to the journal."""
        self._journal.append(completions)

    def finish(self, question_ids: pa.ChunkedArray, notes: Sequence[str]) -> None:
        """Write the predictions file from the journal, which must contain every row."""
        results = [self._journal.completions[row] for row in range(len(question_ids))]
        if refused_count := results.count(None):
            refusal_note = (
                f"{self._metadata['model']} refused {refused_count:,} of {len(results):,} questions. "
                "Their predictions are empty, and count as wrong."
            )
            logger.warning(refusal_note)
            notes = [*notes, refusal_note]
        completions = [result or Completion("") for result in results]
        write_predictions(
            self._path,
            question_ids,
            [completion.text for completion in completions],
            cut_off=sum(completion.truncated for completion in completions),
            notes=notes,
            details=self._job,
            **self._metadata,
        )

    def _is_finished(self) -> bool:
        if not self._path.exists() or (metadata := read_metadata(self._path)) is None:
            return False
        if differing_keys := compare_jobs(self._path, metadata.details, self._job, self._allow_server_change):
            raise ZsvqaError(
                f"{self._path} contains other predictions of {metadata.model}: they differ in "
                f"{', '.join(differing_keys)}. Pass another `output=`, or remove the file."
            )
        logger.info("%s already contains these predictions.", self._path)
        return True
