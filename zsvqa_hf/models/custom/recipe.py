"""The recipe of the user's class, which calls its hooks."""

import copy
import inspect
import math
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor, nn

from zsvqa_hf.encoders.pretrained import RESNET18
from zsvqa_hf.errors import ZsvqaError
from zsvqa_hf.io.files import StrPath
from zsvqa_hf.io.hashing import hash_json
from zsvqa_hf.io.images import ImageInput
from zsvqa_hf.models.candidates import resolve_answers_option, select_new_answers
from zsvqa_hf.models.classifier import NO_ANSWER, Batch, Classifier, Examples, Questions
from zsvqa_hf.models.custom.fingerprint import CodeFingerprint, compute_code_fingerprint
from zsvqa_hf.models.custom.importing import import_class
from zsvqa_hf.models.custom.inputs import ExternalInputs
from zsvqa_hf.models.custom.object_graph import ObjectGraph
from zsvqa_hf.models.recipe import Answers
from zsvqa_hf.runs import RunRecord, RunSpec, read_record
from zsvqa_hf.runtime.devices import disable_unsupported_onednn
from zsvqa_hf.specs.training import ModelOptions

# What each model last read in this process. A model that caches its inputs reads them only in its first run.
_PREVIOUS_INPUTS: dict[str, ExternalInputs] = {}
# The classes with opaque values, whose equal digests do not prove that they are the same model.
_OPAQUE_CLASSES: list[type] = []


class TrainingBatch(NamedTuple):
    """The argument of a class's `compute_batch_loss`.

    Attributes:
        questions: The first argument of `forward`: word ids, or the rows of `read_questions`.
        images: The second argument of `forward`.
        answers: [batch]: each row's index into `vocabulary.answers`, or -100 if its answer is not there.
        targets: [batch, len(vocabulary.answers)]: the score that each answer would get, from 0 to 1.
    """

    questions: Tensor
    images: Tensor | None
    answers: Tensor
    targets: Tensor


@dataclass(frozen=True)
class _ExamplesWithTargets(Examples):
    references: Tensor  # [rows, most references]: indices into the answers, padded with `answer_count`
    reference_counts: Tensor  # [rows]; 1 where the references are not votes
    answer_count: int

    def get_batch(self, rows: Tensor, width: int) -> Any:
        (words, images, *encoded), answers = super().get_batch(rows, width)
        references, n = self.references[rows].long(), self.reference_counts[rows, None]
        votes = torch.zeros(len(rows), self.answer_count + 1, device=rows.device)
        votes = votes.scatter_add_(1, references, votes.new_ones(references.shape))[:, :-1]
        # VQA's accuracy: the mean of min(votes / 3, 1) over the n leave-one-out subsets, which needs n of at least 4.
        soft_scores = (votes * (votes - 1).clamp_max(3) + (n - votes) * votes.clamp_max(3)) / (3 * n)
        targets = torch.where(n < 4, votes.clamp_max(1), soft_scores)
        answers = answers.masked_fill(answers >= self.answer_count, NO_ANSWER)
        return TrainingBatch(encoded[0] if encoded else words, images, answers, targets)


class CustomRecipe(Classifier):
    model_type = "custom"
    options = ("model_options", "answers")
    supports_cuda_graphs = False  # the user's code may synchronize with the host, or use dynamic shapes
    network_class: ClassVar[Any]
    code: ClassVar[CodeFingerprint]
    opaque_index: ClassVar[int]  # tells apart the classes of `_OPAQUE_CLASSES`

    def __init__(self, spec: RunSpec, run_directory: Path | None = None, *, fp32: bool = False) -> None:
        if run_directory and not self._has_code_of(read_record(run_directory)):
            raise ZsvqaError(
                f"{run_directory} was trained with other code than this class. Pass the original as `code=`."
            )
        super().__init__(spec, run_directory, fp32=fp32)
        self._inputs, self._is_built, self._is_executing = ExternalInputs(), False, False
        self._schedule: Callable[[int, int, int], float] | None = None

    def _has_code_of(self, record: RunRecord) -> bool:
        digests = [self.code.digest, self.code.graph_digest]
        if not record.has_complete_code_digest:
            digests.append(self.code.source_digest)
        return record.spec.model == self.network_class.__name__ and record.spec.options["code"] in digests

    def accepts_partial_code_digest(self, record: RunRecord) -> bool:
        """Return whether a run that recorded only a file's source matches it. That tells nothing about a factory."""
        is_top_level = bool(self.code.source_digest) and "<locals>" not in self.network_class.__qualname__
        return is_top_level and not record.has_complete_code_digest and self._has_code_of(record)

    @classmethod
    def resolve_options(cls, options: ModelOptions) -> dict[str, Any]:
        """Options that were not given are omitted, so that they do not change the fingerprint of stored runs."""
        name, signature = cls.network_class.__name__, inspect.signature(cls.network_class)
        model_options = {key: _to_json(key, value) for key, value in sorted((options.model_options or {}).items())}
        for bind in signature.bind_partial, signature.bind:  # a misspelled option also leaves a required one missing
            try:
                bind("vocabulary", "image_size", **model_options)
            except TypeError as error:
                names = ", ".join(list(signature.parameters)[2:]) or "none"
                raise ZsvqaError(
                    f"`model_options=` does not fit the constructor of {name}: {error}. Its options: {names}."
                ) from None
        values = {
            "code": cls.code.digest,
            "unverified_class": cls.opaque_index,
            "model_options": model_options,
            "answers": resolve_answers_option(options.answers),
        }
        return {key: value for key, value in values.items() if value}

    @classmethod
    def get_default_batch_size(cls, row_count: int) -> int:
        return getattr(cls.network_class, "batch_size", None) or super().get_default_batch_size(row_count)

    @property
    def supports_more_epochs(self) -> bool:
        return not hasattr(self.network_class, "get_learning_rate_factor")

    def get_fingerprints(self) -> dict[str, str]:
        """After `build`, include the inputs that the class has read."""
        if not self._is_built:
            return super().get_fingerprints()
        key = hash_json(self.code.digest, self.spec.options.get("model_options"), str(Path.cwd()))
        previous = _PREVIOUS_INPUTS.get(key, self._inputs)
        inputs = ExternalInputs(
            self._inputs.text_encoders or previous.text_encoders, self._inputs.files or previous.files
        )
        _PREVIOUS_INPUTS[key] = inputs
        return super().get_fingerprints() | inputs.compute_fingerprints()

    def discover_inputs(self, record: RunRecord) -> None:
        """Construct the network and read one question, so that `get_fingerprints` can be compared with `record`."""
        with self.execute_user_code():
            self.encode_questions(pa.table({"question": ["What is this?"], "question_words": [["what", "is", "this"]]}))
            self.build(record.encoder.shape if record.encoder else None)

    @contextmanager
    def execute_user_code(self) -> Iterator[None]:
        was_executing, self._is_executing = self._is_executing, True
        try:
            with nullcontext() if was_executing else ObjectGraph(self.network_class).ignore_state_changes():
                yield
        finally:
            self._is_executing = was_executing

    def prepare(self, train: pa.Table) -> None:
        super().prepare(train)
        self.vocabulary.extra_answers = select_new_answers(self.listed_answers or (), self.vocabulary.answers)

    def load(self, directory: Path) -> None:
        super().load(directory)
        if (record := read_record(directory)).frozen_models:
            self.discover_inputs(record)

    def encode_questions(self, rows: pa.Table) -> Questions:
        if not hasattr(self.network_class, "read_questions"):
            return super().encode_questions(rows)
        with self.execute_user_code(), self._inputs.record():
            encoded = self.network_class.read_questions(rows["question"].to_pylist(), self.vocabulary)
        if not isinstance(encoded, Tensor) or len(encoded) != len(rows):
            raise ZsvqaError(f"{self.spec.model}.read_questions must return a tensor with one row for each question.")
        return Questions.from_ids(np.empty(0, np.int32), np.zeros(len(rows), np.int32), (encoded.detach(),))

    def add_training_targets(self, examples: Examples, rows: pa.Table) -> Examples:
        if not hasattr(self.network_class, "compute_batch_loss"):
            return examples
        answers, counts = rows["answer"], np.ones(len(rows), np.int64)
        if self.reference_type != "single":
            answers, counts = pc.list_flatten(rows["answers"]), pc.list_value_length(rows["answers"]).to_numpy()
        answer_count = len(self.vocabulary.answers)
        references = np.full((len(rows), counts.max()), answer_count, np.int16)
        indices = pc.index_in(answers, pa.array(self.vocabulary.answers, pa.string())).fill_null(answer_count)
        references[np.arange(counts.max()) < counts[:, None]] = indices.to_numpy()
        vote_counts = counts if self.reference_type == "votes" else np.ones_like(counts)
        return _ExamplesWithTargets(
            **vars(examples),
            references=torch.tensor(references, device=examples.answers.device),
            reference_counts=torch.tensor(vote_counts, device=examples.answers.device),
            answer_count=answer_count,
        )

    def build(self, image_shape: tuple[int, ...] | None) -> nn.Module:
        self._is_built = True
        options = copy.deepcopy(self.spec.options.get("model_options", {}))  # the constructor may modify a list
        with self.execute_user_code(), self._inputs.record():
            return self.network_class(self.vocabulary, image_shape[-1] if image_shape else 0, **options)

    def compute_logits(self, network: nn.Module, inputs: tuple[Any, ...]) -> Tensor:
        words, images, *encoded = inputs
        with disable_unsupported_onednn():
            logits = network(encoded[0] if encoded else words, images)
        if (shape := tuple(logits.shape)) != (expected := (len(words), len(self.vocabulary.candidates))):
            columns = "vocabulary.candidates" if self.vocabulary.extra_answers else "answers"
            raise ZsvqaError(
                f"{self.spec.model} returned logits of shape {shape}. Expected [rows, {columns}]: {expected}."
            )
        return logits

    def compute_loss(self, network: Any, batch: Batch) -> Tensor:
        """Only training answers compete. Otherwise the network would learn never to predict another candidate."""
        answer_count = len(self.vocabulary.answers)
        logits = self.compute_logits(network, batch.inputs)[:, :answer_count]
        answers = batch.answers.masked_fill(batch.answers >= answer_count, NO_ANSWER)
        if not hasattr(network, "loss"):
            return nn.functional.cross_entropy(logits, answers, ignore_index=NO_ANSWER, reduction="sum")
        if not (has_label := answers != NO_ANSWER).any():
            return 0 * logits.sum()
        return network.loss(logits[has_label], answers[has_label]) * has_label.sum()

    def compute_loss_terms(self, network: Any, batch: Any) -> Tensor | dict[str, Tensor]:
        if not isinstance(batch, TrainingBatch):
            return self.compute_loss(network, batch)
        with disable_unsupported_onednn():
            result = network.compute_batch_loss(batch)
        terms = result if isinstance(result, Mapping) else {"total": result}
        if not terms or not all(isinstance(term, Tensor) and term.dim() == 0 for term in terms.values()):
            raise ZsvqaError(
                f"{self.spec.model}.compute_batch_loss must return a scalar tensor, or a dict of them by name."
            )
        return {str(name): term.float() * len(batch.answers) for name, term in terms.items()}

    def create_optimizer(self, network: Any) -> torch.optim.Optimizer:
        self._schedule = getattr(network, "get_learning_rate_factor", None)
        if hasattr(network, "optimizer"):
            return network.optimizer(self.spec.learning_rate)
        return torch.optim.AdamW(network.parameters(), self.spec.learning_rate)

    def get_learning_rate_factor(self, step: int, steps_per_epoch: int) -> float:
        return float(self._schedule(step, steps_per_epoch, self.spec.epochs)) if self._schedule else 1.0

    def predict(self, network: nn.Module, examples: Examples, rows: np.ndarray) -> Answers:
        with self.execute_user_code():
            return super().predict(network, examples, rows)

    def compute_probabilities(self, network: nn.Module, image: ImageInput, row: pa.Table) -> np.ndarray:
        with self.execute_user_code():
            return super().compute_probabilities(network, image, row)


def create_custom_recipe(model: StrPath | type) -> type[CustomRecipe]:
    """Create the recipe of a class, FILE.py:Class or MODULE:Class. Class attributes override the defaults.

    Raises:
        ZsvqaError: The class cannot be imported, is not a `torch.nn.Module`, or has another constructor.
    """
    with nullcontext(model) if isinstance(model, type) else import_class(str(model)) as network:
        if not (isinstance(network, type) and issubclass(network, nn.Module)):
            raise ZsvqaError(f"{model} is not a subclass of torch.nn.Module. Name the network's class.")
        code = compute_code_fingerprint(network)
    try:
        inspect.signature(network).bind_partial("vocabulary", "image_size")
    except TypeError:
        raise ZsvqaError(f"{network.__name__} must be built as {network.__name__}(vocabulary, image_size).") from None
    if code.opaque_values and network is model and network not in _OPAQUE_CLASSES:
        _OPAQUE_CLASSES.append(network)
    defaults = {"image_encoder": RESNET18, "epochs": 20, "learning_rate": 1e-3}
    attributes = {name: getattr(network, name, default) for name, default in defaults.items()}
    attributes |= {"network_class": network, "code": code, "uses_images": bool(attributes["image_encoder"])}
    attributes["opaque_index"] = _OPAQUE_CLASSES.index(network) if network in _OPAQUE_CLASSES else 0
    return type(network.__name__, (CustomRecipe,), attributes)


def _to_json(option: str, value: Any) -> Any:
    """Return `value` as the run stores it, so that training and prediction pass the same to the constructor."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, os.PathLike):
        return str(Path(value).absolute())
    if isinstance(value, list | tuple):
        return [_to_json(option, item) for item in value]
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: _to_json(option, item) for key, item in value.items()}
    if value is None or type(value) in (str, int, bool) or (type(value) is float and math.isfinite(value)):
        return value
    raise ZsvqaError(
        f"The option {option} of `model_options=` contains {value!r}, which a run cannot store. Pass a finite number, "
        "a string, a boolean, None, or a list or string-keyed dict of them."
    )
