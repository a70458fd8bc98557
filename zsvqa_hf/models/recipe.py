"""The interface between a model and the training and inference code."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from zsvqa_hf.dataset.prepared import Prepared
from zsvqa_hf.errors import ZsvqaError
from zsvqa_hf.runs import RunSpec
from zsvqa_hf.specs.training import ModelOptions

PAPER_BATCH_SIZE = 500


class Answers(NamedTuple):
    """A model's predictions for some rows."""

    texts: list[str]
    truncated_count: int = 0  # of predictions that reached `max_new_tokens`


class Batches(Protocol):
    """A split's rows in a recipe's own representation."""

    @property
    def lengths(self) -> np.ndarray:
        """Each row's length, on the host, so that a batch's width is known without waiting for the device."""

    def get_batch(self, rows: Tensor, width: int) -> Any:
        """Return the batch of `rows` for `Recipe.compute_loss`. No row is longer than `width`."""


class Recipe(ABC):
    """Defines how one model type is built, batched, trained and stored. It contains no trainable weights.

    Training calls `read_dataset` and `prepare`, and inference calls `load`. Both then call `encode_images`,
    `make_examples` and `build`. Tables have the columns of a prepared split.
    """

    model_type: ClassVar[str | None] = None  # see `RunSpec.model_type`
    image_encoder: ClassVar[str | None] = None  # the default; None where the user cannot choose one
    uses_images: ClassVar[bool] = True
    epochs: ClassVar[int]
    learning_rate: ClassVar[float]
    relative_cost: ClassVar[float] = 30  # of training on one row, roughly; an experiment starts its longest runs first
    gains_from_data_parallelism: ClassVar[bool] = False  # computing a step takes longer than exchanging its gradients
    options: ClassVar[tuple[str, ...]] = ()  # the `ModelOptions` fields that are specific to this model

    matching: ClassVar[str | None] = None  # "lenient" for free text
    train_columns: ClassVar[tuple[str, ...]] = ("question", "question_words", "answer")  # the columns that it reads
    steps_between_saves: int = 50  # also the interval of host synchronization
    supports_cuda_graphs: ClassVar[bool] = False  # requires static shapes and no host synchronization
    builds_batches_on_host: ClassVar[bool] = False  # a CUDA graph then reads the result of `collate_static_batch`

    def __init__(self, spec: RunSpec, run_directory: Path | None = None, *, fp32: bool = False) -> None:
        """Locate the files of every frozen model, so that a missing one fails before any long computation.

        Args:
            spec: The run's resolved settings.
            run_directory: A finished run, which bundles a copy of each model that was passed as a directory.
            fp32: Also run in fp32 a frozen model that is part of every step.
        """
        self.spec, self.run_directory, self.fp32 = spec, run_directory, fp32

    @classmethod
    def resolve_options(cls, options: ModelOptions) -> dict[str, Any]:
        """Return `RunSpec.options`: the fields that `cls.options` names, with their defaults filled in."""
        return {}

    @classmethod
    def get_default_epochs(cls, row_count: int) -> int:
        return cls.epochs

    @classmethod
    def get_default_batch_size(cls, row_count: int) -> int:
        """Return `PAPER_BATCH_SIZE`, reduced if an epoch would have fewer than 50 steps."""
        return min(PAPER_BATCH_SIZE, max(32, row_count // 50))

    @property
    def supports_more_epochs(self) -> bool:
        """Whether the first epochs of a longer run equal a shorter run, so that a finished run can continue."""
        return True

    def execute_user_code(self) -> AbstractContextManager[None]:
        """Return a context in which the state that the model's code changes does not alter its fingerprint."""
        return nullcontext()

    def resolve_defaults(self, prepared: Prepared, options: ModelOptions, stored: list[RunSpec]) -> None:  # noqa: B027
        """Complete `spec` with the defaults that depend on the data. `stored` lists the runs that may resume."""

    def shuffle_rows(self, examples: Any, rng: np.random.Generator) -> np.ndarray:
        """Return the order of the training rows in one epoch."""
        return rng.permutation(len(examples.lengths))

    def get_fingerprints(self) -> dict[str, str]:
        """Return the fingerprint of each frozen model, by option name."""
        return {}

    def locate_frozen_model(self, option: str, name: str) -> str:
        """Return the run's bundled copy of the frozen model of `option`, or else `name`."""
        if self.run_directory and (self.run_directory / option).is_dir():
            return str(self.run_directory / option)
        if self.run_directory and name.startswith("./"):
            raise ZsvqaError(f"{self.run_directory / option} is missing. Put a copy of the model {name[2:]} there.")
        return name

    def read_dataset(self, prepared: Prepared) -> None:  # noqa: B027
        """Read what training needs of the dataset besides the config's rows."""

    @abstractmethod
    def prepare(self, train: pa.Table) -> None:
        """Build the vocabulary from the training rows. It must be deterministic: a resumed run repeats it."""

    def count_capped_answers(self, train: pa.Table, rows: pa.Table) -> int:
        """Count the `rows` whose answer occurs in `train`, but is too rare for the vocabulary."""
        return 0

    @abstractmethod
    def load(self, directory: Path) -> None:
        """Read what `save` wrote, instead of calling `prepare`."""

    @abstractmethod
    def save(self, directory: Path, network: nn.Module) -> None:
        """Write the files that the run needs besides its record and its weights."""

    @abstractmethod
    def encode_images(self, paths: Sequence[str], device: torch.device, gpu_decoding: bool | None = None) -> Any:
        """Return the cached features of `paths`, for `make_examples`. Their `shape` is passed to `build`."""

    @abstractmethod
    def make_examples(
        self, rows: pa.Table, image_features: Any, image_indices: np.ndarray, device: torch.device
    ) -> Batches:
        """Encode `rows`. `image_indices` index `image_features`, which is None for a text-only model."""

    def add_training_targets(self, examples: Any, rows: pa.Table) -> Batches:
        """Return the examples of the training `rows`, with any further targets that the loss needs."""
        return examples

    @abstractmethod
    def build(self, image_shape: tuple[int, ...] | None) -> nn.Module: ...

    def initialize(self, network: Any, train: Any) -> None:  # noqa: B027
        """Set the parameters and buffers that depend on the training examples, before the first step."""

    def get_weights(self, network: nn.Module) -> dict[str, Tensor]:
        """Return the tensors that training changes."""
        return network.state_dict()

    def load_weights(self, network: nn.Module, weights: dict[str, Tensor]) -> None:
        network.load_state_dict(weights)

    def collate_static_batch(self, batch: Any) -> dict[str, Tensor] | None:
        """Return a host `batch` as device tensors with few distinct shapes, or None if its step should run eagerly."""
        return None

    @abstractmethod
    def compute_loss(self, network: Any, batch: Any) -> Tensor:
        """Return the loss, summed over the rows."""

    def compute_loss_terms(self, network: Any, batch: Any) -> Tensor | dict[str, Tensor]:
        """Return `compute_loss`, or named terms whose sum is the loss. Each is summed over the rows."""
        return self.compute_loss(network, batch)

    def get_word_weights(self, network: Any) -> nn.Parameter | None:
        """Return a classifier's parameter whose gradient is zero outside the rows of a batch's word ids, if any."""
        return None

    @abstractmethod
    def create_optimizer(self, network: Any) -> torch.optim.Optimizer: ...

    def get_learning_rate_factor(self, step: int, steps_per_epoch: int) -> float:
        """Return the schedule's factor. It may depend on `epochs` only if `supports_more_epochs` is false."""
        return 1.0

    @abstractmethod
    def predict(self, network: Any, examples: Any, rows: np.ndarray) -> Answers:
        """Return the predictions for the indices `rows` of `examples`, in that order."""

    def enable_gradient_checkpointing(self, network: Any) -> bool:
        """Recompute activations in the backward pass. Return False if the model does not support it."""
        return False
