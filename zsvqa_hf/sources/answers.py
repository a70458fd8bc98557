"""Parse the reference answers of each question, and select the majority answer."""

import ast
import re
import warnings
from contextlib import suppress
from itertools import chain
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from zsvqa_hf import metrics
from zsvqa_hf.io.arrow import (
    Array,
    build_list_array,
    dictionary_encode,
    flatten_lists,
    from_numpy,
    is_list,
    take,
    to_numpy,
    to_string_array,
)
from zsvqa_hf.metrics import ReferenceType

# "votes" are annotators' answers, which repeat within a row. "alternatives" are accepted spellings, which do not.

# The text fields of a reference record, in order of precedence. OK-VQA's `answer` is only a stem.
ANSWER_KEYS = ("raw_answer", "answer", "text")
_STRING_LITERAL = r"""'[^'\\]*(?:\\.[^'\\]*)*'|"[^"\\]*(?:\\.[^"\\]*)*\""""
_ITEM_END = re.compile(rf"""({_STRING_LITERAL}|\}})(\s+(?=['"{{]))?""")
_UNESCAPED_STRING_LIST = re.compile(r"\[\s*(?:'[^'\\]*',?\s*)+\]")


def infer_reference_type(references: Array) -> ReferenceType:
    """Classify a column of references, or of lists of them, as `metrics.infer_reference_type` does."""
    if not is_list(references.type):
        return "single"
    lengths, items = flatten_lists(references)
    return metrics.infer_reference_type(dictionary_encode(items)[1], lengths)


def find_majority_answers(references: Array, preferred: Array | None = None) -> pa.Array:
    """Return the most frequent string of each list, or null for an empty list.

    Ties are broken by the row's `preferred` value, then alphabetically.
    """
    lengths, items = flatten_lists(references)
    if not is_list(references.type) or (lengths == 1).all():
        return items
    values, codes = dictionary_encode(items)
    sorted_values = sorted(values)
    rank = {value: index for index, value in enumerate(sorted_values)}
    rank_count = len(values) + 1
    votes = (
        np.repeat(np.arange(len(lengths)) * rank_count, lengths) + np.array([rank[v] for v in values], np.int64)[codes]
    )
    votes, counts = np.unique(votes, return_counts=True)
    rows, ranks = np.divmod(votes, rank_count)
    scores = 2 * counts  # doubled, so that the preferred value's bonus of 1 only breaks ties
    if preferred is not None:
        preferred_values, preferred_codes = dictionary_encode(preferred)
        scores += (
            np.array([rank.get(value, -1) for value in preferred_values], np.int64)[preferred_codes][rows] == ranks
        )
    best_keys = np.zeros(len(lengths), np.int64)
    np.maximum.at(best_keys, rows, scores * rank_count + rank_count - 1 - ranks)
    return take(
        pa.concat_arrays([to_string_array(sorted_values), pa.nulls(1, pa.string())]),
        rank_count - 1 - best_keys % rank_count,
    )


def drop_blank_references(references: Array) -> pa.ListArray:
    """Return `references` as lists without null or blank strings."""
    lengths, items = flatten_lists(references)
    is_nonblank = has_text(items)
    if is_nonblank.all():
        return build_list_array(lengths, items)
    return build_list_array(_sum_segments(is_nonblank, lengths), take(items, is_nonblank))


def has_text(texts: Array) -> np.ndarray:
    """Return a mask of the strings that contain a non-whitespace character."""
    return (to_numpy(pc.binary_length(texts)) > 0) & ~to_numpy(pc.utf8_is_space(texts))


def is_among_references(references: Array, answers: Array) -> np.ndarray:
    """Return a mask of the `answers` that occur in their row's `references`, ignoring case."""
    lengths, items = flatten_lists(references)
    repeated = take(pc.utf8_lower(answers), np.repeat(np.arange(len(lengths)), lengths))
    return _sum_segments(to_numpy(pc.equal(pc.utf8_lower(items), repeated)), lengths) > 0


def parse_list_cells(cells: Array, *, allow_numeric: bool) -> Array:
    """Parse the cells that contain a serialized list.

    Unless `allow_numeric` is set, `[1, 2]` remains a single answer, because it may denote a range.
    """
    lengths, items = flatten_lists(cells)
    if not to_numpy(pc.starts_with(items, "[")).any():
        return cells
    values, codes = dictionary_encode(items)
    parsed = [[] if value is None else _parse_list(value, allow_numeric) for value in values]
    lists = build_list_array(
        np.fromiter(map(len, parsed), np.int32), to_string_array(list(chain.from_iterable(parsed)))
    )
    parsed_lengths, texts = flatten_lists(lists.take(from_numpy(codes)))
    return build_list_array(_sum_segments(parsed_lengths, lengths), texts)


def _sum_segments(values: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Sum the consecutive segments of `values` that have the given `lengths`."""
    return np.diff(np.append(0, values.cumsum())[np.append(0, lengths.cumsum())])


def _parse_list(text: str, allow_numeric: bool) -> list[str]:
    """Parse a list serialized by JSON, Python or NumPy. Any other `text` is returned as the only item."""
    if not (text.startswith("[") and text.endswith("]")):
        return [text]
    if _UNESCAPED_STRING_LIST.fullmatch(text):
        return [item.strip() for item in text.split("'")[1::2]]
    items: Any = None
    try:
        items = msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        # NumPy omits the commas. Insert them, or Python would concatenate adjacent string literals.
        with warnings.catch_warnings(action="ignore"), suppress(ValueError, SyntaxError, TypeError, RecursionError):
            items = ast.literal_eval(_ITEM_END.sub(lambda match: match[1] + "," * bool(match[2]), text))
    if not isinstance(items, list):
        return [text]
    items = [
        next((item[k] for k in ANSWER_KEYS if k in item), item) if isinstance(item, dict) else item for item in items
    ]
    item_types = set(map(type, items)) - {type(None)}
    if item_types <= {str, int, float} and (allow_numeric or str in item_types or not item_types):
        return [str(item).strip() for item in items if item is not None]
    return [text]
