"""The location of a row's held-out word: its answer, only its question, or neither."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from zsvqa_hf.io.arrow import take, to_numpy
from zsvqa_hf.text import matching

WORD_LOCATIONS = ("answer", "question", "control")


def locate_held_out_words(rows: pa.Table, training_answers: pa.ChunkedArray) -> np.ndarray:
    """Classify each row by the location of its held-out words.

    Args:
        rows: A table with `held_out_words`, `question_words`, `answer_words` and either `answer` or `answers`.
        training_answers: The training references. An answer is unseen only if it matches none of them, as `5` does
            `five`. A single reference's identical spelling is ignored, since it can only be of another question type.

    Returns:
        One of `WORD_LOCATIONS` for each row.
    """
    in_answer = _mask_rows_with_shared_word(rows["held_out_words"], rows["answer_words"])
    in_question = _mask_rows_with_shared_word(rows["held_out_words"], rows["question_words"])
    answer_rows = np.flatnonzero(in_answer)
    answers = take(rows["answers" if "answers" in rows.column_names else "answer"], answer_rows)
    if "answers" not in rows.column_names:
        distinct = training_answers.unique()
        training_answers = pa.chunked_array([distinct.filter(pc.invert(pc.is_in(distinct, answers.unique())))])
    in_answer[answer_rows] = ~has_training_answer(answers, training_answers)
    return np.array(WORD_LOCATIONS)[np.select([in_answer, in_question], [0, 1], 2)]


def has_training_answer(answers: pa.ChunkedArray, training_answers: pa.ChunkedArray) -> np.ndarray:
    """Mask the rows with a reference that matches a training answer. Columns contain strings or lists of strings."""
    multiple_references = pa.types.is_list(answers.type)
    references, training_references = flatten_references(answers), flatten_references(training_answers)
    normalize = matching.normalize_vqa if multiple_references else matching.normalize_default
    normalized_training, texts = set(map(normalize, training_references.unique().to_pylist())), references.unique()
    in_training = np.array([normalize(text) in normalized_training for text in texts.to_pylist()], bool)
    matches = in_training[to_numpy(pc.index_in(references, texts))]
    return (
        np.bincount(get_parent_rows(answers)[matches], minlength=len(answers)) > 0 if multiple_references else matches
    )


def flatten_references(answers: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return all strings of a column of strings or of lists of strings."""
    return pc.list_flatten(answers) if pa.types.is_list(answers.type) else answers


def get_parent_rows(lists: pa.ChunkedArray | pa.ListArray) -> np.ndarray:
    """Return the row index of each element of a list column."""
    return np.repeat(np.arange(len(lists), dtype=np.int32), to_numpy(pc.list_value_length(lists)))


def _mask_rows_with_shared_word(held_out_lists: pa.ChunkedArray, word_lists: pa.ChunkedArray) -> np.ndarray:
    vocabulary = pc.list_flatten(held_out_lists).unique()

    def encode_pairs(lists: pa.ChunkedArray) -> np.ndarray:
        words = pc.index_in(pc.list_flatten(lists), vocabulary)
        return (get_parent_rows(lists).astype(np.int64) * len(vocabulary) + to_numpy(words))[to_numpy(words.is_valid())]

    shared = np.intersect1d(encode_pairs(held_out_lists), encode_pairs(word_lists))
    return np.bincount(shared // max(len(vocabulary), 1), minlength=len(held_out_lists)) > 0
