"""Reads TDIUC's answer key."""

import csv
import re
from pathlib import Path

from zsvqa_hf.errors import ZsvqaError

_CLASS_ID = re.compile(r"-?[0-9]{1,15}(\.0+)?")
_CLASS_ID_HEADER = re.compile("id|class|index|label|key|number|code", re.IGNORECASE)


def read_answer_key(path: Path) -> dict[str, int]:
    """Read CSV rows of an answer and its class id. Lines before the first such row are a title or a header."""
    hint = "Each row must be an answer and its class id, such as: yellow,13"
    try:
        text = path.read_text(encoding="utf-8-sig")
        delimiters = [delimiter for delimiter in ";\t|" if delimiter in text]
        parses = [
            list(csv.reader(text.split("\n"), delimiter=delimiter, skipinitialspace=True))
            for delimiter in [",", *delimiters]
        ]
    except OSError as error:
        raise ZsvqaError(f"{path}: {error.strerror}. Pass a readable file as `answerkey=`.") from None
    except (UnicodeDecodeError, csv.Error) as error:
        raise ZsvqaError(f"{path} is not CSV in UTF-8 ({error}). {hint}") from None

    def is_entry(row: list[str]) -> bool:
        return len(row) > 1 and bool(_CLASS_ID.fullmatch(row[1].strip()))

    rows = max(parses, key=lambda rows: sum(map(is_entry, rows)))
    if (start := next((number for number, row in enumerate(rows) if is_entry(row)), None)) is None:
        raise ZsvqaError(f"{path} is not an answer key. {hint}")
    if start and len(previous_row := rows[start - 1]) > 1 and not _CLASS_ID_HEADER.search(previous_row[1]):
        start -= 1  # that row is an entry with an invalid id, not a header
    for line, row in enumerate(rows[start:], start + 1):
        if "".join(row).strip() and not is_entry(row):
            raise ZsvqaError(f"{path}, line {line}: {','.join(row)[:80]!r} is not an entry. {hint}")
    return {row[0].strip(): int(float(row[1])) for row in rows[start:] if is_entry(row)}
