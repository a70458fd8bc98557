"""The maximum count at which a word is rare, and so held out, in each question type."""

from collections.abc import Mapping

import numpy as np

from zsvqa_hf.errors import ZsvqaError, format_examples
from zsvqa_hf.io.files import StrPath, to_path
from zsvqa_hf.io.records import read_json
from zsvqa_hf.io.tables import ROW_NUMBER, get_table_suffix, read_table
from zsvqa_hf.splits.words import WordIndex

PAPER_THRESHOLDS = {  # Table 2
    "scene_recognition": 75,
    "sport_recognition": 30,
    "color": 65,
    "attribute": 30,
    "activity_recognition": 10,
    "positional_reasoning": 20,
    "object_recognition": 120,
    "absurd": 500,
    "utility_affordance": 1,
    "object_presence": 2000,
    "counting": 100,
    "sentiment_understanding": 3,
}
_TARGET_RARE_FRACTION = 0.16  # of the rows contain a rare word in the published split
_NO_WORD = np.iinfo(np.int32).max

Thresholds = str | dict[str, int]


def parse_thresholds(setting: StrPath | Mapping[str, int]) -> Thresholds:
    """Parse the `thresholds` option.

    Args:
        setting: "default", "paper", "auto", a mapping from question type to threshold, or a JSON or table file.

    Returns:
        The preset's name, or the thresholds by normalized type name.

    Raises:
        ZsvqaError: The file is unreadable, a threshold is not a positive integer, or a type has two thresholds.
    """
    if isinstance(setting, Mapping):
        return _validate_thresholds(
            {f"type {name!r}": (name, str(value)) for name, value in setting.items()}, "thresholds"
        )
    if setting in ("default", "paper", "auto"):
        return str(setting)
    path = to_path(setting)
    if not path.is_file():
        raise ZsvqaError(f"{path} does not exist. `thresholds=` takes paper, auto, or a JSON or CSV file.")
    if get_table_suffix(path) == ".json":
        numbers = read_json(path, dict[str, int | float | str], hint='Write it as {"color": 65, "counting": 100}.')
        return _validate_thresholds({f"type {name!r}": (name, str(value)) for name, value in numbers.items()}, path)
    rows = read_table(path, {"type": ["question_type", "type"], "threshold": ["threshold"]}).to_pylist()
    return _validate_thresholds(
        {f"row {row[ROW_NUMBER]}": (row["type"] or "", row["threshold"] or "") for row in rows}, path
    )


def _validate_thresholds(entries: dict[str, tuple[str, str]], origin: object) -> dict[str, int]:
    thresholds: dict[str, int] = {}
    for location, (name, value) in entries.items():
        digits = value.strip().removesuffix(".0")
        if not (digits.isdecimal() and len(digits) < 10 and int(digits)):
            raise ZsvqaError(
                f"{origin}, {location}: {value!r} is not a valid threshold. Use a positive integer, in digits only."
            )
        if thresholds.setdefault(_normalize_type_name(name), int(digits)) != int(digits):
            raise ZsvqaError(f"{origin}, {location}: {name!r} has two different thresholds. Remove one.")
    return thresholds


def _normalize_type_name(type_name: str) -> str:
    return "_".join(type_name.casefold().split())


def choose_thresholds(words: WordIndex, setting: Thresholds, excluded_mask: np.ndarray) -> np.ndarray:
    """Return each type's threshold: automatic unless `setting` has one, ignoring the words in `excluded_mask`."""
    names = [_normalize_type_name(name) for name in words.type_names]
    if setting == "paper" and (unknown := sorted(set(names) - set(PAPER_THRESHOLDS))):
        raise ZsvqaError(
            f"`thresholds='paper'` has no threshold for {format_examples(unknown)}. Use `thresholds='auto'`, or a file."
        )
    if isinstance(setting, dict) and (unknown := sorted(set(setting) - set(names))):
        raise ZsvqaError(
            f"The data has no type {format_examples(unknown)}. Set thresholds for {format_examples(names, 20)}."
        )
    provided = PAPER_THRESHOLDS if setting == "paper" else setting if isinstance(setting, dict) else {}
    if set(names) <= set(provided):
        return np.array([provided[name] for name in names])
    min_word_counts = words.compute_row_minima(
        np.where(excluded_mask[words.typed.word], _NO_WORD, words.typed.count), _NO_WORD
    )
    return np.array(
        [
            provided.get(name) or _compute_automatic_threshold(min_word_counts[rows])
            for name, rows in zip(names, words.rows_by_type, strict=True)
        ]
    )


def _compute_automatic_threshold(min_word_counts: np.ndarray) -> int:
    """Return the largest threshold at which the nonzero fraction of rows with a rare word is nearest to 16%."""
    counts, row_counts = np.unique(min_word_counts[min_word_counts < _NO_WORD], return_counts=True)
    fractions = np.cumsum(row_counts) / len(min_word_counts)
    usable = np.flatnonzero(fractions[:-1] < 1)  # the last step leaves no word to train on
    if not len(usable):
        return 1
    return int(counts[np.argmin(np.abs(fractions[usable] - _TARGET_RARE_FRACTION)) + 1]) - 1
