"""The run directory: its records, the fingerprint of a run, and reading a finished run. Needs no torch."""

from dataclasses import dataclass
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import TYPE_CHECKING, Any, Self, cast

import msgspec

from zsvqa_hf.errors import ZsvqaError, format_count
from zsvqa_hf.io.files import StrPath, to_path
from zsvqa_hf.io.hashing import hash_json
from zsvqa_hf.io.records import read_json, read_versioned
from zsvqa_hf.result_warnings import ResultWarning
from zsvqa_hf.splits import WORD_FOLD, find_spec

if TYPE_CHECKING:
    from zsvqa_hf.scoring import Result

FORMAT_VERSION = 2  # in format 1, the last checkpoint repeats the best weights, and local paths are absolute
RECORD_NAME = "run.json"
METRICS_NAME = "metrics.json"
PREDICTIONS_NAME = "predictions.json"
VALIDATION_PREDICTIONS_NAME = "validation_predictions.json"
VOCABULARY_NAME = "vocabulary.json"
WEIGHTS_NAME = "model.safetensors"
CHECKPOINT_NAME = "checkpoint.safetensors"
ENCODER_DIRECTORY = "image_encoder"
LEXICON_NAME = "lexicon.safetensors"
# Everything that any model writes into a run directory. The record is first: without it, the rest is no run.
FILE_NAMES = (
    *(RECORD_NAME, METRICS_NAME, PREDICTIONS_NAME, VALIDATION_PREDICTIONS_NAME, VOCABULARY_NAME, WEIGHTS_NAME),
    *(CHECKPOINT_NAME, LEXICON_NAME, "adapter_config.json", "adapter_model.safetensors"),
)
SUBDIRECTORY_NAMES = (ENCODER_DIRECTORY, "text_encoder", "language_model", "base_model", "logs")
MAX_ANSWERS = 3000  # above TDIUC's whole set; with free-form answers, a weight for each word and answer would not fit
ALL_ANSWERS = "all"  # the value of the option `answers` that selects every answer of the dataset
GROUP_SIZE = "questions_per_image"  # a VLM's entry in `RunSpec.options`, which only determines the order of the rows

_VERBATIM_OPTIONS = ("prompt", "model_options")  # the model needs these unchanged, even if they contain a path
_HINT = "Restore the file, or train again into a new directory."


class RunSpec(msgspec.Struct, kw_only=True, frozen=True):
    """Every choice of the user that changes a trained model, with the defaults resolved.

    This class alone decides whether two runs are the same run, or seeds of the same model.
    """

    model: str
    config: str
    seed: int
    epochs: int
    batch_size: int  # global, over all processes
    learning_rate: float
    image_encoder: str | None
    options: dict[str, Any] = {}  # specific to the model
    model_type: str | None = msgspec.field(default=None, name="kind")  # "custom" or "vlm"; None if built in

    @property
    def random_seed(self) -> int:
        """The seed of the random state. Each word fold has its own, so that their training noise is independent."""
        split = find_spec(self.config)
        return int(hash_json(int(self.seed), self.config), 16) if split and split.family == WORD_FOLD else self.seed

    def strip_paths(self) -> "RunSpec":
        """Return the spec as it is stored. Runs are shared, so a local path is reduced to ./NAME."""
        return msgspec.convert(_strip_paths(msgspec.to_builtins(self)), RunSpec)

    def to_dict(self) -> dict[str, Any]:
        """Return the stored spec as one flat mapping, with the model's options beside the others."""
        values = _strip_paths(msgspec.to_builtins(self))
        options = values.pop("options")
        return values | options

    @property
    def model_settings(self) -> dict[str, Any]:
        """The part of `to_dict` that the seeds and conditions of one model share."""
        return {name: value for name, value in self.to_dict().items() if name not in ("seed", "config", GROUP_SIZE)}

    @property
    def fingerprint(self) -> str:
        """Equal for two specs of the same run."""
        return hash_json(self.to_dict())

    def list_differences(self, other: "RunSpec") -> list[str]:
        """Return the keys of `to_dict` whose values differ in `other`."""
        values, other_values = self.to_dict(), other.to_dict()
        for mapping in values, other_values:  # to a constructor, 1 differs from 1.0 and from True
            mapping["model_options"] = hash_json(mapping.get("model_options"))
        return [name for name in values | other_values if values.get(name) != other_values.get(name)]

    def get_directory(self, model_name: str) -> Path:
        """Return the run's directory below an experiment's `runs/`. Seed 0, the default, has no suffix."""
        return Path(self.config, f"{model_name}-seed{self.seed}" if self.seed else model_name)


def _strip_paths(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: item if name in _VERBATIM_OPTIONS else _strip_paths(item) for name, item in value.items()}
    is_path = isinstance(value, str) and (PurePosixPath(value).is_absolute() or PureWindowsPath(value).is_absolute())
    return f"./{PureWindowsPath(value).name}" if is_path else value


class Vocabulary(msgspec.Struct, kw_only=True):
    """The words and answers of the training rows, each in descending order of frequency.

    Attributes:
        words: The words of the training questions.
        answers: The answers of the training rows.
        extra_answers: Answers that the model can predict although no training row has them.
    """

    words: list[str]
    answers: list[str]
    extra_answers: list[str] = []

    @property
    def candidates(self) -> list[str]:
        """The answer of each logit."""
        return self.answers + self.extra_answers


class DataRecord(msgspec.Struct, kw_only=True, frozen=True):
    fingerprint: str  # of the config, from the manifest
    split: str  # the reported split
    language: str  # of the spaCy tokenizer
    images: str | None = None  # a digest of the image files


class EncoderRecord(msgspec.Struct, kw_only=True, frozen=True):
    fingerprint: str = msgspec.field(name="identity")  # of the weights and the preprocessing
    shape: tuple[int, ...]  # of one image's features


class Epoch(msgspec.Struct, kw_only=True, omit_defaults=True):
    """One point of the learning curve. The metrics are percentages on the dev set."""

    epoch: int  # from 1
    loss: float  # the mean over the training rows
    accuracy: float
    arithmetic_mpt: float
    loss_terms: dict[str, float] = {}  # the named terms of `loss`, if the user's class returns any


class RunRecord(msgspec.Struct, kw_only=True):
    """The content of `run.json`."""

    format_version: int = FORMAT_VERSION
    spec: RunSpec = msgspec.field(name="settings")
    data: DataRecord
    encoder: EncoderRecord | None = None
    frozen_models: dict[str, str] = {}  # the fingerprint of each other frozen model, by option name
    has_complete_code_digest: bool = False  # if false, the digest of a user's class covers only its own file
    name: str | None = None  # for display; not part of the fingerprint
    versions: dict[str, str] = {}
    curve: list[Epoch] = []
    best_epoch: int = 0
    matching: str | None = None  # "lenient" if the predictions are free text
    truncated_counts: dict[str, int] = msgspec.field(default_factory=dict, name="cut_off")  # predictions, by split
    capped_answer_counts: dict[str, int] = {}  # by split: rows whose reference is a training answer beyond the cap
    device: str | None = None  # this and the next two describe the last call that trained the run
    precision: str | None = None
    processes: int | None = None
    finished: bool = False  # set last, after every other file is written

    @property
    def frozen_fingerprints(self) -> dict[str, str]:
        """The fingerprint of every frozen model, by option name."""
        return self.frozen_models | ({"image_encoder": self.encoder.fingerprint} if self.encoder else {})

    @property
    def model_fingerprint(self) -> str:
        """Equal for the seeds and conditions of one model: the same settings and the same frozen weights."""
        return hash_json(self.spec.model_settings, self.frozen_fingerprints)

    def list_warnings(self, split: str) -> list[ResultWarning]:
        """Return the warnings that accompany the run's results on `split`, which may be "validation+test"."""
        warnings = []
        if self.spec.options.get("answers") == ALL_ANSWERS:
            message = (
                "The candidates are all answers of the dataset, including those of the evaluation splits (generalized "
                "zero-shot learning). Compare this result only with others under that protocol."
            )
            warnings.append(ResultWarning("answer_candidates", message))
        if row_count := sum(self.capped_answer_counts.get(part, 0) for part in split.split("+")):
            message = (
                f"The model predicts only the {MAX_ANSWERS:,} most frequent training answers, which excludes the "
                f"reference of {format_count(row_count, 'question')} although it occurs in training."
            )
            warnings.append(ResultWarning("answer_cap", message))
        return warnings

    def find_changed_model(self, fingerprints: dict[str, str]) -> str | None:
        """Return the option name of a frozen model whose entry in `fingerprints` is not the recorded one."""
        recorded = self.frozen_fingerprints
        return next((option for option in recorded if fingerprints.get(option) != recorded[option]), None)


class Prediction(msgspec.Struct, gc=False):
    question_id: int | str
    answer: str


def read_record(directory: Path) -> RunRecord:
    """Read the `run.json` of a finished or unfinished run."""
    return read_versioned(directory / RECORD_NAME, RunRecord, max_version=FORMAT_VERSION, hint=_HINT)


@dataclass(frozen=True)
class Run:
    """A finished run.

    Attributes:
        root: The run directory.
        record: The content of its `run.json`.
    """

    root: Path
    record: RunRecord

    @classmethod
    def open(cls, root: StrPath) -> Self:
        """Open a run directory.

        Args:
            root: The directory that `train` wrote.

        Raises:
            ZsvqaError: `root` is not a run, or its training has not finished.
        """
        root = to_path(root)
        if not (root / RECORD_NAME).is_file():
            raise ZsvqaError(f"{root} is not a run: it has no {RECORD_NAME}. Create one with `zsvqa train`.")
        record = read_record(root)
        if not record.finished:
            raise ZsvqaError(f"The run in {root} has not finished. Repeat its `zsvqa train` command to resume.")
        return cls(root, record)

    @property
    def model(self) -> str:
        """The model's name, without the owner of a Hub repository."""
        return self.record.spec.model.rpartition("/")[2]

    @property
    def label(self) -> str:
        """The name under which results show the run: the one that the user gave, or the model's with its options."""
        options = self.record.spec.options.get("model_options") or {}
        return self.record.name or ", ".join([self.model, *(f"{name}={value}" for name, value in options.items())])

    @property
    def config(self) -> str:
        return self.record.spec.config

    @property
    def split(self) -> str:
        """The reported split."""
        return self.record.data.split

    def get_file(self, name: str) -> Path:
        """Return the path of a file that the run must contain."""
        if not (path := self.root / name).is_file():
            raise ZsvqaError(f"{path} is missing. {_HINT}")
        return path

    def metrics(self) -> "Result":
        """Return the stored result on the reported split, as `score` returns it."""
        return cast("Result", read_json(self.get_file(METRICS_NAME), dict, hint=_HINT))

    def read_vocabulary(self) -> Vocabulary:
        return read_json(self.get_file(VOCABULARY_NAME), Vocabulary, hint=_HINT)

    def get_predictions_path(self, split: str | None = None) -> Path:
        """Return the file of the best epoch's predictions on the reported split, or on `validation`."""
        if split not in (None, self.split, "validation"):
            raise ZsvqaError(f"{self.root} has no predictions on {split}. Create them with `zsvqa predict`.")
        return self.get_file(PREDICTIONS_NAME if split in (None, self.split) else VALIDATION_PREDICTIONS_NAME)

    def read_predictions(self, split: str | None = None) -> list[Prediction]:
        """Return the predictions of `get_predictions_path(split)`, in row order."""
        return read_json(self.get_predictions_path(split), list[Prediction], hint=_HINT)
