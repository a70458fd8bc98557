"""The candidate answers that the option `answers` adds to the training answers."""

import gzip
import re
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from zsvqa_hf.dataset.prepared import Prepared
from zsvqa_hf.errors import ZsvqaError
from zsvqa_hf.io.files import StrPath, to_path
from zsvqa_hf.io.hashing import hash_json
from zsvqa_hf.io.records import decode_json
from zsvqa_hf.io.tables import get_table_suffix, open_text, read_table
from zsvqa_hf.runs import ALL_ANSWERS, RunSpec
from zsvqa_hf.splits import STANDARD
from zsvqa_hf.text.matching import normalize_default

MAX_LISTED_ANSWERS = 200_000

_RECORDS = re.compile(r"[\s\[]*\{")
_HINT = "Pass as `answers=` a .txt file with one answer a line, a JSON list, or a table with an `answer` column."


def resolve_answers_option(answers: StrPath | None) -> str | dict[str, str] | None:
    """Return the entry of `RunSpec.options`: None, `ALL_ANSWERS`, or a file with the digest of its answers."""
    if answers is None:
        return None
    if answers == ALL_ANSWERS:
        return ALL_ANSWERS
    path = to_path(answers).resolve()
    return {"file": str(path), "digest": hash_json(read_answer_list(path))}


def read_listed_answers(spec: RunSpec, prepared: Prepared) -> list[str] | None:
    """Return the sorted answers that the run's option `answers` selects, or None if it was not given."""
    if (option := spec.options.get("answers")) != ALL_ANSWERS:
        return read_answer_list(Path(option["file"])) if option else None
    splits = [(config, split) for config in {STANDARD, spec.config} for split in prepared.get_config(config).rows]
    columns = (prepared.read(config, split, ["answer"])["answer"] for config, split in splits)
    return sorted({answer for column in columns for answer in column.unique().to_pylist()})


def read_answer_list(path: Path) -> list[str]:
    """Read a file's distinct answers, lowercased and sorted, so that its formatting has no effect."""
    answers = sorted({" ".join(answer.lower().split()) for answer in _read_entries(path) if answer} - {""})
    if not answers:
        raise ZsvqaError(f"{path} contains no answers. {_HINT}")
    if len(answers) > MAX_LISTED_ANSWERS:
        raise ZsvqaError(f"{path} contains {len(answers):,} answers. Keep it within {MAX_LISTED_ANSWERS:,}.")
    return answers


def _read_entries(path: Path) -> list[str]:
    suffix = get_table_suffix(path)
    if suffix in (".txt", ".lst", ""):
        return _read_text(path).splitlines()
    if suffix == ".json" and not _RECORDS.match(text := _read_text(path)):
        return list(map(str, decode_json(text.encode(), list[str | int], origin=path, hint=_HINT)))
    return read_table(path, {"answer": ["answer", "answers", "word", "label"]})["answer"].to_pylist()


def _read_text(path: Path) -> str:
    with suppress(UnicodeDecodeError, gzip.BadGzipFile, EOFError, zlib.error), open_text(path) as file:
        if "\0" not in (text := file.read()):  # as UTF-16 has
            return text
    raise ZsvqaError(f"{path} is not UTF-8 text. {_HINT}")


def select_new_answers(listed: Iterable[str], trained: Iterable[str]) -> list[str]:
    """Return the answers of `listed` that differ, after normalization, from `trained` and from each other."""
    first_spellings: dict[str, str | None] = dict.fromkeys(map(normalize_default, trained))
    for answer in listed:
        first_spellings.setdefault(normalize_default(answer), answer)
    return [answer for answer in first_spellings.values() if answer is not None]
