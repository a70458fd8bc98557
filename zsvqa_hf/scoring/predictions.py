"""A model's predictions: reading, writing and pooling their files, and finding the questions that they answer.

FILE is TDIUC's plain list, which any scorer reads. FILE.about.json contains its metadata: the model, split and sample.
"""

import hashlib
import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np

from zsvqa_hf.dataset.prepared import Prepared
from zsvqa_hf.errors import ZsvqaError, format_count, format_examples
from zsvqa_hf.io.columns import Column
from zsvqa_hf.io.files import reject_foreign_file, write_bytes
from zsvqa_hf.io.ids import find_duplicate_ids, locate_ids, normalize_ids
from zsvqa_hf.io.records import read_versioned, write_json
from zsvqa_hf.metrics import ScoringSpec
from zsvqa_hf.result_warnings import ResultWarning
from zsvqa_hf.runs import Prediction, Run
from zsvqa_hf.scoring.joins import resolve_ids_by_image, to_image_keys, verify_join
from zsvqa_hf.scoring.readers import PredictionsFile
from zsvqa_hf.scoring.references import POOLED, References, Sample
from zsvqa_hf.scoring.results import AlignedPredictions
from zsvqa_hf.splits import CONFIGS, PAIRED, get_conditions
from zsvqa_hf.text.matching import is_count

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
_SUFFIXES = (".json", ".jsonl")
_HINT = "Remove it, or run `zsvqa predict` again."
_MIN_CLASS_ID_FRACTION = 0.95  # below 1, because a script may write a word where it selected no class
_ROW_DETAIL_KEYS = ("rows", "sample", "pictures")  # the other details describe the model


class Metadata(msgspec.Struct, kw_only=True):
    zsvqa_predictions: int = FORMAT_VERSION
    model: str
    config: str
    split: str
    fingerprint: str
    trained_on: str | None = None  # the config, where it is known
    sample: Sample | None = None
    matching: str = "default"  # "lenient" for free text
    cut_off: int = 0  # the number of completions that reached `max_new_tokens`
    notes: list[str] = []  # warnings that accompany every result of these predictions
    details: dict[str, Any] = {}
    digest: str = ""  # of the predictions file


def get_metadata_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.about.json")


def read_metadata(path: Path) -> Metadata | None:
    """Read the metadata beside a predictions file. Return None if there is none or the file has changed since."""
    if not (record := get_metadata_path(path)).is_file():
        return None
    metadata = read_versioned(record, Metadata, max_version=FORMAT_VERSION, key="zsvqa_predictions", hint=_HINT)
    if metadata.digest != hashlib.sha256(path.read_bytes()).hexdigest():
        logger.warning("%s has changed since %s was written, so that record is ignored.", path, record.name)
        return None
    return metadata


def check_output(path: Path) -> None:
    """Raise `ZsvqaError` unless predictions can be written to `path` without overwriting a foreign file."""
    if path.suffix.lower() not in _SUFFIXES:
        raise ZsvqaError(f"{path} names no format. End the name in {' or '.join(_SUFFIXES)}.")
    reject_foreign_file(get_metadata_path(path), b'"zsvqa_predictions"')
    if path.exists() and read_metadata(path) is None:
        raise ZsvqaError(f"{path} already exists and zsvqa did not write it. Name another file, or remove it.")


def write_prediction_file(
    path: Path, question_ids: Sequence[int | str], answers: Sequence[str], metadata: Metadata | None = None
) -> None:
    """Write a predictions file, and `metadata` beside it. A run's files have none: `run.json` describes them."""
    records, encoder = list(map(Prediction, question_ids, answers)), msgspec.json.Encoder()
    data = encoder.encode_lines(records) if path.suffix.lower() == ".jsonl" else encoder.encode(records) + b"\n"
    if metadata:
        path.unlink(missing_ok=True)  # an interruption must not leave predictions without their metadata
        write_json(get_metadata_path(path), msgspec.structs.replace(metadata, digest=hashlib.sha256(data).hexdigest()))
    write_bytes(path, data)


def write_predictions(
    path: Path,
    question_ids: Any,
    answers: Any,
    *,
    prepared: Prepared,
    config: str,
    split: str,
    model: str,
    trained_on: str | None = None,
    sample: Sample | None = None,
    matching: str | None = None,
    cut_off: int = 0,
    notes: Sequence[str] = (),
    details: Mapping[str, Any] | None = None,
) -> None:
    """Write a model's predictions on a prepared split, with their metadata.

    Args:
        path: The output file, ending in .json or .jsonl.
        question_ids: The ids of the answered questions.
        answers: The prediction for each of `question_ids`.
        prepared: The dataset.
        config: The config's name.
        split: The split's name.
        model: The model's name.
        trained_on: The config that the model was trained on, if known.
        sample: The sample that was answered, if not the full split.
        matching: "lenient" if the predictions are free text.
        cut_off: The number of completions that reached `max_new_tokens`.
        notes: Warnings that accompany every result of these predictions.
        details: The settings that produced the predictions.

    Raises:
        ZsvqaError: `path` has another suffix, or is a file that zsvqa did not write.
    """
    metadata = Metadata(
        model=model,
        config=config,
        split=split,
        fingerprint=prepared.get_config(config).fingerprint,
        trained_on=trained_on,
        sample=sample,
        matching=matching or "default",
        cut_off=cut_off,
        notes=list(notes),
        details=dict(details or {}),
    )
    check_output(path)
    write_prediction_file(path, normalize_ids(question_ids).tolist(), Column.from_values(answers).tolist(), metadata)


@dataclass(frozen=True)
class Predictions:
    """One model's answers and their question ids."""

    origin: str  # for messages
    ids: np.ndarray
    answers: Column
    metadata: Metadata | None = None
    run: Run | None = None
    files: Sequence[PredictionsFile] = ()
    warnings: list[ResultWarning] = field(default_factory=list)  # in addition to the metadata's notes

    @classmethod
    def read(
        cls,
        paths: Sequence[Path],
        *,
        split: str | None = None,
        id_column: str | None = None,
        answer_column: str | None = None,
    ) -> Self:
        """Read a run's predictions on `split`, or pool one model's files, which must cover different questions."""
        run, paths = None, sorted(paths)
        if not paths:
            raise ZsvqaError("There are no predictions to score. Name a file or a run.")
        if missing := [path for path in paths if not path.exists()]:
            raise ZsvqaError(f"{missing[0]}: No such file or directory. Name a predictions file or a run.")
        if len(paths) == 1 and paths[0].is_dir():
            run, id_column, answer_column = Run.open(paths[0]), None, None
            split, fingerprint = split or run.split, run.record.data.fingerprint
            metadata: Metadata | None = Metadata(
                model=run.model,
                config=run.config,
                split=split,
                fingerprint=fingerprint,
                trained_on=run.config,
                matching=run.record.matching or "default",
                cut_off=sum(run.record.truncated_counts.get(part, 0) for part in split.split("+")),
            )
            origin, paths = str(run.root), [run.get_predictions_path(part) for part in split.split("+")]
        elif any(path.is_dir() for path in paths):
            raise ZsvqaError(
                f'A run must be the only input: {format_examples(paths)}. Pool its splits with `split="{POOLED}"`.'
            )
        else:
            origin, metadata = " with ".join(map(str, paths)), _pool_metadata(paths)
        files = [PredictionsFile.read(path, id_column, answer_column) for path in paths]
        if empty := [file.path for file in files if not len(file.ids)]:
            raise ZsvqaError(f"{empty[0]} contains no predictions. It needs each question's question_id and answer.")
        ids = np.concatenate([file.ids for file in files])
        answers = Column.concatenate([file.answers for file in files])
        warnings = run.record.list_warnings(split or run.split) if run else []
        return cls(origin, ids, answers, metadata, run, files, warnings)

    @property
    def sample(self) -> Sample | None:
        return self.metadata.sample if self.metadata else None

    @property
    def is_free_text(self) -> bool:
        return self.metadata is not None and self.metadata.matching == "lenient"

    @property
    def has_pretrained_text_encoder(self) -> bool:
        """Whether the model is recorded to be a VLM, or to use a frozen text encoder."""
        if self.run:
            return self.run.record.spec.model_type == "vlm" or "text_encoder" in self.run.record.frozen_models
        return self.is_free_text

    @property
    def config_from_path(self) -> str | None:
        """The paired config that the files' own names refer to."""
        return self.find_named_config(get_conditions(PAIRED).values())

    def find_named_config(self, configs: Iterable[str]) -> str | None:
        """Return the one of `configs` that every file's own name contains as whole words, or None.

        "seen" and "unseen" abbreviate the paired configs. Parent directories are ignored.
        """
        configs = list(configs)
        abbreviations = {word: config for word, config in get_conditions(PAIRED).items() if config in configs}
        matches = set()
        for file in self.files:
            name = _join_words(file.path.name)
            named = [config for config in configs if _join_words(config) in name]
            # zero_shot_strict contains zero_shot.
            named = [config for config in named if not any(other.startswith(f"{config}_") for other in named)]
            matches.update(named or [config for word, config in abbreviations.items() if f" {word} " in name] or [""])
        return (matches.pop() or None) if len(matches) == 1 else None

    def find_split(
        self, prepared: Prepared, config: str | None = None, split: str | None = None, sample: Sample | None = None
    ) -> tuple[str, str]:
        """Return the config and split: as passed, else as recorded, else those whose question ids match best."""
        if metadata := self.metadata:
            config = config or metadata.config
            if config == metadata.config:
                if prepared.get_config(config).fingerprint != metadata.fingerprint:
                    raise ZsvqaError(
                        f"{self.origin} was made on another {config} split ({metadata.fingerprint}) than that of "
                        f"{prepared.root} ({prepared.get_config(config).fingerprint}). Pass its own dataset."
                    )
                split = split or metadata.split
        if config and split:
            return config, split
        candidates = [
            (name, part)
            for name in ([config] if config else prepared.configs)
            for part in _list_evaluation_splits(prepared, name)
            if split in (None, part)
        ]
        overlaps = [self._compute_overlap(prepared, *candidate, sample) for candidate in candidates]
        best = [
            candidate for candidate, overlap in zip(candidates, overlaps, strict=True) if overlap == max(overlaps) > 0.5
        ]
        if len(best) > 1 and not config:  # the paired configs, or the word folds, test on the same rows
            descriptions = " and ".join(" ".join(candidate) for candidate in best[:2])
            named_config = self.find_named_config(prepared.configs)
            if not (best := [candidate for candidate in best if candidate[0] == named_config]):
                raise ZsvqaError(
                    f"{self.origin} fits both {descriptions}. Put the config's name in the file's name, or score "
                    "it with `config=`."
                )
        if len(best) == 1:
            return best[0]
        if config:
            return config, prepared.get_reported_split(config)
        raise ZsvqaError(
            f"The {len(self.ids):,} question ids of {self.origin} identify no split of {prepared.root}. Check that "
            "they were predicted on this data; scoring with `config=` and `split=` lists what is missing."
        )

    def align(
        self, references: References, *, matching: str | None = None, missing_as_wrong: bool = False
    ) -> AlignedPredictions:
        """Put the predictions in the order of `references`.

        Args:
            references: The questions to score.
            matching: The matching mode. Default: vqa for votes, else lenient for recorded free text.
            missing_as_wrong: Count questions without a prediction as wrong.

        Returns:
            The predictions with their references and the resolved `ScoringSpec`.

        Raises:
            ZsvqaError: A question id is repeated, unknown or missing, another column contradicts the join, or the
                answer column is implausible.
        """
        spec = resolve_scoring_spec([self], references, matching)
        return self.align_with_spec(references, spec, missing_as_wrong=missing_as_wrong)

    def align_with_spec(
        self, references: References, spec: ScoringSpec, *, missing_as_wrong: bool, ignore_extra: bool = False
    ) -> AlignedPredictions:
        """Align as `align` does, under a resolved `spec`. `ignore_extra` permits predictions for other questions."""
        file_ids = [
            resolve_ids_by_image(file, references) if file.is_keyed_by_image else file.ids for file in self.files
        ]
        keyed = self
        if any(file.is_keyed_by_image for file in self.files):
            keyed = replace(self, ids=np.concatenate(file_ids))
        rows = locate_ids(references.question_ids, keyed.ids)
        warnings = self._list_warnings(keyed._validate_ids(references, rows, missing_as_wrong, ignore_extra))
        for file, ids in zip(self.files, file_ids, strict=True):
            warnings += verify_join(file, ids, references)
            file.reject_copied_references(ids, references)
        if not self.metadata:  # zsvqa never writes class ids
            self._reject_class_ids(references.answers.items)
        codes = np.append(self.answers.codes, len(self.answers.values))[rows]
        answers = Column([*self.answers.values, None], codes)
        return AlignedPredictions(answers, references, replace(spec, sample=references.sample), warnings)

    def _list_warnings(self, ignored_count: int) -> list[ResultWarning]:
        notes = self.metadata.notes if self.metadata else []
        warnings = [*(ResultWarning("model", note) for note in notes), *self.warnings]
        if self.metadata and self.metadata.cut_off:
            message = f"{self.metadata.cut_off:,} of {len(self.ids):,} predictions were cut off by `max_new_tokens=`."
            warnings.append(ResultWarning("truncated_predictions", message))
        if ignored_count:
            message = f"{ignored_count:,} of {len(self.ids):,} predictions are for other questions, and were ignored."
            warnings.append(ResultWarning("extra_predictions", message))
        return warnings

    def _validate_ids(
        self, references: References, rows: np.ndarray, missing_as_wrong: bool, ignore_extra: bool
    ) -> int:
        """Reject repeated, unknown and missing ids, unless permitted. Return the number of ignored predictions."""
        problems: dict[str, np.ndarray] = {}
        hints, unknown = [], self.ids[:0]
        if (rows >= 0).sum() < len(self.ids):  # the questions' ids are distinct, so some prediction is unmatched
            unknown = self.ids[locate_ids(self.ids, (references.full_split or references).question_ids) < 0]
            unknown = unknown[locate_ids(unknown, normalize_ids(list(references.unlabelled))) < 0]
            duplicates = find_duplicate_ids(self.ids)
            if ignore_extra:
                duplicates = duplicates[locate_ids(duplicates, references.question_ids) >= 0]
            if len(duplicates):
                problems["repeated"] = duplicates
                hints.append("Give exactly one prediction for each question.")
            if len(unknown) and not (ignore_extra and (rows >= 0).any()):
                problems["unknown"] = unknown
                if references.images is not None and (locate_ids(unknown, references.images) >= 0).all():
                    hints.append(
                        "Every unknown id is an image id. Write the question ids instead, or select their column with "
                        "`id_column=`."
                    )
                hints.append("Check that this is the right split; `ignore_extra=True` ignores other questions.")
        if not missing_as_wrong and len(missing := references.question_ids[rows < 0]):
            problems["missing"] = missing
            hints.append("To count missing predictions as wrong, pass `missing_as_wrong=True`.")
        if problems:
            descriptions = [
                f"{format_count(len(ids), f'{problem} question id')}: {format_examples(ids)}"
                for problem, ids in problems.items()
            ]
            heading = f"{self.origin} does not match the {len(rows):,} questions of {references.name}:"
            raise ZsvqaError("\n  ".join([heading, *descriptions]) + "\n" + " ".join(hints))
        return len(unknown)

    def _compute_overlap(self, prepared: Prepared, config: str, split: str, sample: Sample | None) -> float:
        """Return the Jaccard index of these ids and the split's, or its sample's if that is higher."""
        if any(file.is_keyed_by_image for file in self.files):
            split_ids, ids = to_image_keys(prepared.read(config, split, ["image_id"])[0]), to_image_keys(self.ids)
            shared = int((locate_ids(ids, split_ids) >= 0).sum())
            return shared / (len(split_ids) + len(ids) - shared)
        rows = prepared.read(config, split, ["question_id", "question_type"] if sample else ["question_id"])
        split_ids = normalize_ids(rows["question_id"])
        overlaps = []
        for ids in (split_ids, split_ids[sample.rows(split_ids, rows["question_type"])]) if sample else (split_ids,):
            shared = int((locate_ids(ids, self.ids) >= 0).sum())
            overlaps.append(shared / (len(ids) + len(self.ids) - shared))
        return max(overlaps)

    def _reject_class_ids(self, references: Column) -> None:
        """Reject class ids, which would be read as counts and silently score near zero."""
        is_integer = np.array([str(answer).removeprefix("-").isdecimal() for answer in self.answers.values])
        if is_integer.sum() < 2 or not isinstance(references.values[0], str):
            return
        answered_count = self.answers.mask(bool).sum()
        if is_integer[self.answers.codes].sum() < _MIN_CLASS_ID_FRACTION * answered_count:
            return
        if references.mask(lambda text: is_count(text) or any(map(str.isdecimal, text))).mean() < 0.5:
            raise ZsvqaError(
                f"The answers in {self.origin} are integers, but most references are words or letters. If these are "
                "class ids or option indices, write the corresponding answers instead."
            )


def resolve_scoring_spec(
    predictions: Iterable[Predictions],
    references: References,
    matching: str | None = None,
    answer_key: Mapping[str, int] | None = None,
) -> ScoringSpec:
    """Resolve the one spec under which all of `predictions` are scored, so that their results are comparable.

    Args:
        predictions: Every run and file of a table.
        references: Any split of the dataset. It supplies the reference type and the sample.
        matching: The matching mode. Default: vqa for votes, else lenient if any of `predictions` is recorded as free
            text, else default.
        answer_key: A mapping from answers to class ids, to score as TDIUC's scorer does.

    Returns:
        The spec to pass to `Predictions.align_with_spec`.

    Raises:
        ZsvqaError: `matching` is unknown, or `answer_key` is combined with several references.
    """
    free_text = any(item.is_free_text for item in predictions)
    return ScoringSpec.resolve(matching, references.reference_type, references.sample, answer_key, free_text)


def _pool_metadata(paths: Sequence[Path]) -> Metadata | None:
    """Merge the metadata of several files, which must be full splits of one model on one config."""
    records = {path: metadata for path in paths if (metadata := read_metadata(path))}
    if len(paths) == 1 or not records:
        return records.get(paths[0])
    if len(records) < len(paths):
        raise ZsvqaError(
            f"Only some of {format_examples(paths)} have metadata that identifies the model. Pool one model's files."
        )

    def describe_model(record: Metadata) -> list[Any]:
        settings = {name: value for name, value in record.details.items() if name not in _ROW_DETAIL_KEYS}
        return [record.model, record.config, record.fingerprint, record.matching, settings]

    first, *_ = ordered = sorted(records.values(), key=lambda record: record.split)
    if any(describe_model(record) != describe_model(first) for record in ordered):
        descriptions = format_examples(
            f"{path} ({record.model} on {record.config})" for path, record in records.items()
        )
        raise ZsvqaError(
            f"These are not one model's predictions, with the same settings: {descriptions}. Score each alone."
        )
    if any(record.sample for record in ordered):
        raise ZsvqaError(f"Samples cannot be pooled: {format_examples(paths)}. Score each alone.")
    split = "+".join(part for part in CONFIGS[first.config].splits if any(part in record.split for record in ordered))
    notes = list(dict.fromkeys(note for record in ordered for note in record.notes))
    return msgspec.structs.replace(first, split=split, notes=notes, cut_off=sum(record.cut_off for record in ordered))


def _join_words(name: str) -> str:
    """Return the words and numbers of `name`, each surrounded by spaces."""
    return f" {' '.join(re.findall('[a-z]+|[0-9]+', name.lower()))} "


def _list_evaluation_splits(prepared: Prepared, config: str) -> list[str]:
    return ["validation", "test", POOLED] if prepared.get_reported_split(config) == "test" else ["validation"]
