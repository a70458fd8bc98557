"""Convert chat-style records, such as LLaVA's, to question and answer rows."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from zsvqa_hf.io.arrow import concatenate_strings, dictionary_encode, flatten_lists, take, to_numpy, to_string_array
from zsvqa_hf.sources.rows import RowBuffer

_USER_ROLES = ("human", "user")
_ASSISTANT_ROLES = ("gpt", "assistant")
# LLaVA adds an image placeholder and an answer format instruction to each question.
_PROMPT_MARKUP = re.compile(r"\s*<image>\s*|\s*Answer the question using a single word or phrase\.")


def expand_conversations(rows: RowBuffer, *, needs_images: bool) -> None:
    """Replace each conversation with one row per user turn. Its answer is the next assistant turn, or null."""
    if needs_images and "image" in rows.columns:
        rows.exclude(to_numpy(rows.columns["image"].is_null()), "no image")
    speaker_counts, speakers = flatten_lists(rows.columns.pop("speaker"))
    turn_counts, turns = flatten_lists(rows.columns.pop("answer"))
    rows.reject(speaker_counts != turn_counts, "a turn is not one text", "Give each turn a speaker and a text.")
    roles, role_codes = dictionary_encode(pc.utf8_lower(speakers))
    row_indices = np.repeat(np.arange(len(turn_counts)), turn_counts)
    question_indices = np.flatnonzero(np.array([role in _USER_ROLES for role in roles], bool)[role_codes])
    is_assistant = np.array([role in _ASSISTANT_ROLES for role in roles], bool)[role_codes]
    is_answer = is_assistant & (row_indices == np.roll(row_indices, 1))
    answer_indices = np.where(np.append(is_answer, False)[question_indices + 1], question_indices + 1, len(turns))
    rows.select(row_indices[question_indices])
    questions = [_PROMPT_MARKUP.sub(" ", text or "").strip() for text in take(turns, question_indices).to_pylist()]
    rows.columns["question"] = to_string_array(questions)
    rows.columns["answer"] = take(concatenate_strings([turns, pa.nulls(1, pa.string())]), answer_indices)
