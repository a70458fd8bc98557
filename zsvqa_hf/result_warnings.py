"""Warnings that accompany a result. Programs select them by code, never by their wording."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypedDict


class WarningRecord(TypedDict):
    """A `ResultWarning` as it appears in JSON."""

    code: str
    message: str


class WarningFields(TypedDict):
    """The keys under which a result lists its warnings."""

    notes: list[str]  # the messages alone
    warnings: list[WarningRecord]


@dataclass(frozen=True)
class ResultWarning:
    """A caveat that a reader of a result must see.

    Attributes:
        code: The cause, in snake case, such as `synthetic_data`. It is stable between releases.
        message: The explanation, in complete sentences.
        subjects: The models or seeds that it concerns, if it does not concern the whole result.
    """

    code: str
    message: str
    subjects: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{', '.join(self.subjects)}: {self.message}" if self.subjects else self.message


def merge_warnings(warnings_by_subject: Mapping[str, Sequence[ResultWarning]]) -> list[ResultWarning]:
    """List each warning once: first those that all subjects share, then the others with their subjects' names."""
    subjects: dict[ResultWarning, dict[str, None]] = {}
    for subject, warnings in warnings_by_subject.items():
        for warning in warnings:
            subjects.setdefault(warning, {})[subject] = None
    shared = [warning for warning, names in subjects.items() if len(names) == len(warnings_by_subject)]
    return shared + [
        replace(warning, subjects=(*names, *warning.subjects))
        for warning, names in subjects.items()
        if warning not in shared
    ]


def serialize_warnings(warnings: Iterable[ResultWarning]) -> WarningFields:
    """Convert warnings to the `notes` and `warnings` keys of a result."""
    records = [WarningRecord(code=warning.code, message=str(warning)) for warning in warnings]
    return WarningFields(notes=[record["message"] for record in records], warnings=records)
