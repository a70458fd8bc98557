"""The public scoring functions."""

from collections.abc import Iterable, Mapping
from typing import Any, cast

from zsvqa_hf.dataset.prepared import Prepared
from zsvqa_hf.errors import ZsvqaError
from zsvqa_hf.io.files import to_path, to_paths
from zsvqa_hf.io.ids import normalize_ids
from zsvqa_hf.scoring.answer_key import read_answer_key
from zsvqa_hf.scoring.arrays import align_in_order, build_references, to_prediction_column
from zsvqa_hf.scoring.comparisons import Comparison, compare_models
from zsvqa_hf.scoring.files import FileScorer
from zsvqa_hf.scoring.per_example import build_per_example_table, write_per_example_table
from zsvqa_hf.scoring.predictions import Predictions
from zsvqa_hf.scoring.references import References, Sample
from zsvqa_hf.scoring.results import Result
from zsvqa_hf.specs.base import accept_fields
from zsvqa_hf.specs.dataset import Paths
from zsvqa_hf.specs.scoring import CompareSpec, Items, ReferenceOptions, ScoreSpec


@accept_fields(ScoreSpec)
def score(spec: ScoreSpec) -> Result:
    """Compute simple accuracy, the six mean-per-type accuracies and each question type's accuracy.

    Pass one item per question in `predictions`, `references`, `question_types` and, for 95% intervals, `image_ids`.
    Or pass a run or prediction files, positionally or as `pred_ann`, with the references in `gt_ann` or `data`.

    Args:
        spec: The fields of `ScoreSpec`.

    Returns:
        The metrics in percent, with their intervals, the signature and any warnings.

    Raises:
        ZsvqaError: An input is invalid, or the predictions do not match the questions.
    """
    answer_key = _resolve_answer_key(spec)
    _validate_reference_options(spec)
    if spec.references is not None:
        references = build_references(spec.references, spec.question_types, spec.image_ids, spec.reference_type)
        aligned = align_in_order(spec.predictions, references, spec.matching, answer_key)
    else:
        scorer = FileScorer(spec, spec, answer_key)
        ((aligned,),) = scorer.align([scorer.read(to_paths(spec.pred_ann or cast(Paths, spec.predictions)))])
    if spec.per_example:
        write_per_example_table(to_path(spec.per_example), build_per_example_table(aligned))
    return aligned.build_result()


@accept_fields(CompareSpec)
def compare(spec: CompareSpec) -> Comparison:
    """Test whether two models differ on the same questions.

    Each model is given as for `score` (one prediction per question, a run or a file), or as a list with one per seed.

    Args:
        spec: The fields of `CompareSpec`.

    Returns:
        Both results, `second` minus `first` with 95% intervals, and the p-values of a paired test.

    Raises:
        ZsvqaError: An input is invalid, the models answered different questions, or there are no image ids.
    """
    answer_key, models = _resolve_answer_key(spec), (spec.first, spec.second)
    _validate_reference_options(spec)
    if spec.references is not None:
        references = build_references(spec.references, spec.question_types, spec.image_ids, spec.reference_type)
        first, second = (
            [align_in_order(seed, references, spec.matching, answer_key) for seed in _list_seeds(model)]
            for model in models
        )
        return compare_models(first, second)
    scorer = FileScorer(spec, spec, answer_key)
    return compare_models(*scorer.align(*(scorer.read_seeds(to_paths(cast(Paths, model))) for model in models)))


def score_split(
    prepared: Prepared,
    config: str,
    split: str,
    question_ids: Items,
    answers: Items,
    *,
    matching: str | None = None,
    sample: Sample | None = None,
    missing_as_wrong: bool = False,
) -> Result:
    """Score in-memory predictions on a prepared split.

    Args:
        prepared: The dataset.
        config: The config's name.
        split: The split's name, or "validation+test" for both pooled.
        question_ids: The ids of the answered questions, in any order.
        answers: The prediction for each of `question_ids`.
        matching: The matching mode. Default: vqa for votes, else default.
        sample: The sample to score, instead of the full split.
        missing_as_wrong: Count questions without a prediction as wrong.

    Returns:
        The same result as `score`.

    Raises:
        ZsvqaError: `question_ids` has repeated, unknown or missing ids.
    """
    references = References.from_split(prepared, config, split, sample)
    ids = normalize_ids(question_ids)
    column = to_prediction_column(answers, references, len(ids), "answers", "question_ids")
    predictions = Predictions("question_ids", ids, column)
    return predictions.align(references, matching=matching, missing_as_wrong=missing_as_wrong).build_result()


def _validate_reference_options(spec: ScoreSpec | CompareSpec) -> None:
    if sum(source is not None for source in (spec.references, spec.gt_ann, spec.data)) != 1:
        raise ZsvqaError("Pass the references as either `gt_ann=` or `data=`, or in Python as references.")
    if spec.references is not None:
        for name in ("pred_ann", "config", "split", "per_type"):
            if getattr(spec, name, None) is not None:
                raise ZsvqaError(f"`{name}=` requires `gt_ann=` or `data=`. Omit it with in-memory references.")


def _resolve_answer_key(options: ReferenceOptions) -> Mapping[str, int] | None:
    return read_answer_key(*to_paths(options.answerkey)) if options.answerkey else options.answer_key


def _list_seeds(predictions: Any) -> list[Items]:
    """Return one column of predictions per seed. A flat column is a single seed."""
    first = predictions[0] if isinstance(predictions, list | tuple) and predictions else None
    is_nested = isinstance(first, Iterable) and not isinstance(first, str) and getattr(first, "ndim", None) != 0
    return list(predictions) if is_nested or getattr(predictions, "ndim", 1) == 2 else [predictions]
