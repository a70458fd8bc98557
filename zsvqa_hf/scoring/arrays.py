"""Converts in-memory columns, validated by `zsvqa_hf.metrics`, to references and aligned predictions."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from zsvqa_hf.io.columns import Column, ListColumn
from zsvqa_hf.metrics import (
    Encoded,
    Evaluation,
    ReferenceType,
    encode_predictions,
    encode_references,
    infer_reference_type,
)
from zsvqa_hf.scoring.references import References
from zsvqa_hf.scoring.results import AlignedPredictions


def build_references(
    references: Any, question_types: Any, image_ids: Any, reference_type: ReferenceType | None = None
) -> References:
    """Validate in-memory columns. Each question's id is its row index."""
    arrays = encode_references(references, question_types, image_ids)
    answers, types = ListColumn(_to_column(arrays.answers), arrays.answer_counts), _to_column(arrays.types)
    question_ids = np.arange(len(answers))
    reference_type = reference_type or infer_reference_type(arrays.answers.codes, arrays.answer_counts)
    return References(question_ids, answers, types, arrays.images, "references", reference_type=reference_type)


def align_in_order(
    predictions: Any, references: References, matching: str | None, answer_key: Mapping[str, int] | None
) -> AlignedPredictions:
    """Validate predictions that are in the order of `references`."""
    evaluation = Evaluation.from_columns(
        predictions, references.to_arrays(), matching, answer_key, references.reference_type
    )
    return AlignedPredictions(_to_column(evaluation.predictions), references, evaluation.spec)


def to_prediction_column(answers: Any, references: References, row_count: int, name: str, length_source: str) -> Column:
    """Validate `row_count` predictions. Errors call them `name`, and cite `length_source` for the count."""
    return _to_column(encode_predictions(answers, references.answers.items, row_count, name, length_source))


def _to_column(encoded: Encoded) -> Column:
    return Column(encoded.values, encoded.codes)
