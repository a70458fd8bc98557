"""The options of `score`, `compare`, `effect` and `write_report`."""

from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeAlias

from zsvqa_hf.io.files import StrPath
from zsvqa_hf.specs.base import COUNT, Option, Spec
from zsvqa_hf.specs.dataset import COLUMNS, DATA_HELP, Data, Paths

if TYPE_CHECKING:
    from zsvqa_hf.io.columns import Column

# One item per question: a list, a NumPy, torch, pandas or Arrow array, or a `datasets` column.
Items: TypeAlias = "Iterable[Any] | Column"

_REFERENCES = Option("Each question's reference: a string, a class id, or a list of these.", python_only=True)
_QUESTION_TYPES = Option("Each question's type.", python_only=True)
_PER_EXAMPLE = Option("Write each question's prediction, score and group to a .parquet or .csv file.", "FILE")
_IMAGE_IDS = Option("Each question's image id. Intervals and tests need them.", python_only=True)


@dataclass(frozen=True, kw_only=True)
class SampleOptions(Spec):
    """A seeded sample of each question type."""

    per_type: Annotated[int | None, Option("Use a sample of at most N questions per type.", "N", COUNT)] = None
    seed: Annotated[int, Option("The seed of that sample.", "N")] = 0


@dataclass(frozen=True, kw_only=True)
class MatchingOptions(Spec):
    """When a prediction counts as correct."""

    matching: Annotated[
        str | None,
        Option(
            "How answers are compared. Default: vqa for votes, else lenient for recorded free text.",
            "default|exact|lenient|vqa",
        ),
    ] = None
    missing_as_wrong: Annotated[bool, Option("Count questions without a prediction as wrong.")] = False


@dataclass(frozen=True, kw_only=True)
class PredictionOptions(MatchingOptions, SampleOptions):
    """How prediction files are read and scored."""

    ignore_extra: Annotated[bool, Option("Ignore predictions for questions that the split does not contain.")] = False
    id_column: Annotated[str | None, Option("The predictions' column of question ids.", "NAME")] = None
    answer_column: Annotated[str | None, Option("The predictions' column of answers.", "NAME")] = None


@dataclass(frozen=True, kw_only=True)
class ReferenceOptions(Spec):
    """Where the references are stored."""

    gt_ann: Annotated[
        Any,
        Option(
            "The references: TDIUC's or VQA's annotation file, or any other source.",
            "SOURCE",
            flags=("--gt_ann", "--gt-ann"),
        ),
    ] = None
    columns: Annotated[Mapping[str, str | None] | None, COLUMNS] = None
    reference_type: Annotated[
        Literal["single", "votes", "alternatives"] | None,
        Option("Whether a question's references are annotators' votes or accepted alternatives. Default: inferred."),
    ] = None
    data: Annotated["Data | None", Option("A prepared dataset or an export, instead of `gt_ann=`.", "PREPARED")] = None
    config: Annotated[
        str | None, Option("The config of `data=`, or of a Hub-style `gt_ann=`. Default: the predictions'.", "NAME")
    ] = None
    split: Annotated[
        str | None,
        Option("validation, test, validation+test, or a split of `gt_ann=`. Default: the predictions'.", "NAME"),
    ] = None
    answerkey: Annotated[StrPath | None, Option("TDIUC's answer key, to score as TDIUC's scorer does.", "FILE")] = None
    answer_key: Annotated[
        Mapping[str, int] | None, Option("That key as a mapping from answers to class ids.", python_only=True)
    ] = None


@dataclass(frozen=True)
class ScoreSpec(PredictionOptions, ReferenceOptions):
    """The parameters of `score`."""

    predictions: Annotated[
        "Items | Paths | None", Option("Each question's prediction, or a run or files.", python_only=True)
    ] = None
    references: Annotated["Items | None", _REFERENCES] = None
    question_types: Annotated["Items | None", _QUESTION_TYPES] = None
    image_ids: Annotated["Items | None", _IMAGE_IDS] = None
    _: KW_ONLY
    pred_ann: Annotated[
        Paths | None,
        Option(
            "A run, or one model's prediction files, which are pooled.",
            "RUN_OR_FILE",
            flags=("--pred_ann", "--pred-ann"),
            required=True,
        ),
    ] = None
    per_example: Annotated[StrPath | None, _PER_EXAMPLE] = None


@dataclass(frozen=True)
class CompareSpec(PredictionOptions, ReferenceOptions):
    """The parameters of `compare`."""

    first: Annotated[Paths | Iterable[Any], Option("Model A: one run or file per seed.", "RUN_OR_FILE")] = ()
    second: Annotated[Paths | Iterable[Any], Option("Model B: one run or file per seed.", "RUN_OR_FILE")] = ()
    references: Annotated["Items | None", _REFERENCES] = None
    question_types: Annotated["Items | None", _QUESTION_TYPES] = None
    image_ids: Annotated["Items | None", _IMAGE_IDS] = None


@dataclass(frozen=True)
class EffectSpec(PredictionOptions):
    """The parameters of `effect`."""

    data: Annotated[Data, Option(DATA_HELP, "PREPARED")]
    seen: Annotated[
        Paths | None,
        Option(
            "A model trained on the paired config with the held-out words: one run or file per seed.", "RUN_OR_FILE"
        ),
    ] = None
    unseen: Annotated[Paths | None, Option("The same model trained on the one without them.", "RUN_OR_FILE")] = None
    _: KW_ONLY
    runs: Annotated[
        Paths | None,
        Option(
            "Instead: runs, directories of runs, or files of the word folds or paired configs, of one or more models. "
            "A file without its config in its name is given as [MODEL:]CONFIG=FILE.",
            "RUN_OR_FILE",
        ),
    ] = None
    split: Annotated[
        Literal["validation", "test"], Option("The split. Tune a method on the folds' validation split.")
    ] = "test"
    per_example: Annotated[StrPath | None, _PER_EXAMPLE] = None


@dataclass(frozen=True)
class ReportSpec(MatchingOptions):
    """The parameters of `write_report`."""

    prepared: Annotated[Data, Option(DATA_HELP, positional=True)]
    runs: Annotated[Paths, Option("Run directories and prediction files.", "RUN", positional=True)]
    output: Annotated[StrPath, Option("The HTML page to write.", "FILE")] = "report.html"
    _: KW_ONLY
    tables: Annotated[StrPath | None, Option("A directory for the tables as Markdown, LaTeX and CSV.", "DIR")] = None
