"""TDIUC's mean-per-type accuracies as an `evaluate` metric. It does not need zsvqa-hf.

The modules beside this file are those of the package: symbolic links in a checkout, copies in a wheel or an export.
"""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import datasets
import evaluate
import numpy as np
import pyarrow as pa

# `evaluate.load` copies only the modules that this file imports, so the dependencies of .metrics are listed too.
# It parses a comment on an import line as a URL, hence the file-level directive.
# ruff: noqa: F401
from .errors import ZsvqaError
from .matching import NORMALIZERS
from .metrics import Evaluation, ReferenceType, encode_predictions, encode_references
from .result_warnings import ResultWarning
from .text import matching as _matching
from .version import __version__

_COLUMNS = ("predictions", "references", "question_types")
_IMAGE_IDS_CONFIG = "with_image_ids"

_DESCRIPTION = """\
Simple accuracy, and the arithmetic, geometric and harmonic means of the accuracy for each question type, unnormalized
and normalized over each type's answers.
"""

_INPUTS = """
Args:
    predictions: the predicted answers, as strings or as class ids.
    references: the reference answers, in the same form; or a list for each question.
    question_types: each question's type, as strings or as ids.
    image_ids (optional): each question's image. With them the result has 95% bootstrap intervals.
        For `add` and `add_batch` of `evaluate.combine`, load the metric with the config "with_image_ids".
    matching (optional, for `load` or `compute`): "default", "exact", "lenient" or "vqa".
    reference_type (optional, likewise): "votes", for VQA's soft accuracy, or "alternatives". Default: inferred.
    answer_key (optional, likewise): a mapping from answers to class ids, to score as TDIUC's scorer does.
Returns:
    In percent: accuracy, arithmetic_mpt, geometric_mpt, harmonic_mpt, normalized_arithmetic_mpt,
    normalized_geometric_mpt, normalized_harmonic_mpt, and per_type[TYPE] with accuracy, normalized_accuracy and count.
"""

_CITATION = """\
@inproceedings{kafle2017analysis,
  title={An Analysis of Visual Question Answering Algorithms},
  author={Kafle, Kushal and Kanan, Christopher},
  booktitle={ICCV},
  year={2017}
}
"""

_FEATURES = [
    datasets.Features(
        predictions=datasets.Value(answers),
        references=datasets.Sequence(datasets.Value(answers)),
        question_types=datasets.Value(types),
    )
    for answers in ("string", "int64")
    for types in ("string", "int64")
]


class MeanPerType(evaluate.Metric):
    """Writes and reads `evaluate`'s cache as Arrow: the default conversions are slow, and check only the first row."""

    def __init__(
        self,
        *args: Any,
        matching: str | None = None,
        answer_key: Any = None,
        reference_type: str | None = None,
        **settings: Any,
    ) -> None:
        if unknown := set(settings) - set(inspect.signature(evaluate.Metric).parameters):
            raise ZsvqaError(
                f"The metric has no option {min(unknown)!r}. It takes `matching=`, `reference_type=` and `answer_key=`."
            )
        super().__init__(*args, **settings)
        self._options = _validate_options(
            {"matching": matching, "answer_key": answer_key, "reference_type": reference_type}
        )

    def _info(self) -> evaluate.MetricInfo:
        info = evaluate.MetricInfo(_DESCRIPTION, _CITATION, _FEATURES, _INPUTS)
        info.format = "arrow"  # the constructor takes a format only with a single form
        return info

    def _feature_names(self) -> list[str]:
        # `evaluate.combine` passes exactly these columns to `add` and `add_batch`, and requires each.
        return [*_COLUMNS, "image_ids"] if self.config_name == _IMAGE_IDS_CONFIG else list(_COLUMNS)

    def add(self, *, prediction: Any = None, reference: Any = None, **fields: Any) -> None:
        """Add one question: `prediction`, `reference`, `question_type` and, optionally, `image_id`."""
        question = {"prediction": prediction, "reference": reference, **fields}
        self.add_batch(**{f"{key.removesuffix('s')}s": [item] for key, item in question.items() if item is not None})

    def add_batch(
        self, *, predictions: Any = None, references: Any = None, question_types: Any = None, image_ids: Any = None
    ) -> None:
        """Add several questions."""
        batch = _to_arrow_batch(predictions, references, question_types, image_ids)
        if not len(batch):
            return
        if self.writer is None:
            self._open_writer(datasets.Features.from_arrow_schema(batch.schema))
        elif batch.schema != self._schema:
            raise ZsvqaError(
                "This batch differs from the first in its schema: strings or ids, image_ids or none. Use one schema."
            )
        self.writer.write_table(batch)

    def compute(self, *, predictions: Any = None, references: Any = None, **options: Any) -> Any:
        """Score these questions, with any that were added before."""
        batch = {name: options.pop(name, None) for name in ("question_types", "image_ids")}
        batch |= {"predictions": predictions, "references": references}
        options = _validate_options(self._options | options)
        if self.writer is None and self.num_process == 1 and predictions is not None:
            return _compute_result(**batch, **options)  # there are no cached rows to gather
        if any(column is not None for column in batch.values()):
            self.add_batch(**batch)
        if self.writer is None:
            if self.num_process == 1:
                raise ZsvqaError("There is nothing to score. Pass predictions, references and question_types.")
            self._open_writer(
                _FEATURES[0]
            )  # the other processes wait for this process's cache file, even if it is empty
        self.selected_feature_format = None  # the non-empty cache files determine the schema
        if isinstance(outcome := super().compute(**options), ZsvqaError):
            raise outcome
        return outcome

    def _open_writer(self, features: datasets.Features) -> None:
        self.selected_feature_format, self._schema = features, features.arrow_schema
        self._init_writer()

    def _compute(self, **inputs: Any) -> Any:
        table = self.data[:]
        inputs["image_ids"] = table["image_ids"] if "image_ids" in table.column_names else None
        try:
            return _compute_result(**inputs)
        except ZsvqaError as error:  # raised once `evaluate` has released its locks
            return error


def _compute_result(
    predictions: Any,
    references: Any,
    question_types: Any,
    image_ids: Any,
    matching: str | None = None,
    answer_key: Mapping[str, int] | None = None,
    reference_type: ReferenceType | None = None,
) -> dict[str, Any]:
    reference_arrays = encode_references(references, question_types, image_ids)
    return Evaluation.from_columns(predictions, reference_arrays, matching, answer_key, reference_type).build_result()


def _validate_options(options: dict[str, Any]) -> dict[str, Any]:
    """Return `options`. An invalid one must fail before `evaluate` finalizes its cache."""
    _compute_result([0], [0], [0], None, **options)
    return options


def _to_arrow_batch(predictions: Any, references: Any, question_types: Any, image_ids: Any) -> pa.Table:
    """Validate a batch and convert it to string or int64 columns, with a list of references per question."""
    if image_ids is None and (table := _convert_string_lists(predictions, references, question_types)):
        return table
    arrays = encode_references(references, question_types, image_ids)
    encoded_predictions = encode_predictions(predictions, arrays.answers, len(arrays.answer_counts))
    columns = [
        pa.array(column.values).take(column.codes) for column in (encoded_predictions, arrays.answers, arrays.types)
    ]
    columns[1] = pa.ListArray.from_arrays(np.append(0, np.cumsum(arrays.answer_counts)).astype(np.int32), columns[1])
    table = pa.table(columns, names=_COLUMNS)
    if arrays.images is None:
        return table
    return table.append_column("image_ids", pa.array(arrays.images).cast(pa.string()))


def _convert_string_lists(*columns: Any) -> pa.Table | None:
    """Convert equally long lists of strings, for which Arrow's validation suffices. Return None for other input."""
    if all(isinstance(column, list) for column in columns):
        with suppress(pa.ArrowException):
            predictions, answers, types = arrays = [pa.array(column, pa.string()) for column in columns]
            if not any(array.null_count for array in arrays):
                references = pa.ListArray.from_arrays(np.arange(len(answers) + 1, dtype=np.int32), answers)
                return pa.table([predictions, references, types], names=_COLUMNS)
    return None
