"""The state from which an interrupted run resumes, stored as one safetensors file."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import safetensors.torch
import torch
from torch import Tensor, nn

from zsvqa_hf.errors import ZsvqaError
from zsvqa_hf.io.files import write_atomically
from zsvqa_hf.io.records import decode_json
from zsvqa_hf.models.recipe import Recipe
from zsvqa_hf.runs import CHECKPOINT_NAME, WEIGHTS_NAME, Epoch

_HINT = "Delete the run directory to train it from the start."


class TrainingProgress(msgspec.Struct):
    """The epoch and step of a run. With the seed, they determine the data order and the random numbers."""

    curve: list[Epoch] = []
    best_epoch: int = 0
    step: int = 0  # within the current epoch
    loss_sum: float = 0.0  # over those steps
    term_sums: dict[str, float] = {}  # the same for each named term of the loss
    scaler: dict[str, Any] = {}  # the gradient scaler's state, under fp16
    best_in_model_file: bool = msgspec.field(default=False, name="beside_model")  # and not in the checkpoint

    @property
    def epoch(self) -> int:
        """The current epoch, from 1."""
        return len(self.curve) + 1

    def finish_epoch(self, epoch: Epoch) -> None:
        self.curve.append(epoch)
        self.step, self.loss_sum, self.term_sums = 0, 0.0, {}


@dataclass
class TrainingState:
    recipe: Recipe
    network: nn.Module
    optimizer: Any  # as Accelerate prepared it
    progress: TrainingProgress = field(default_factory=TrainingProgress)
    best_weights: dict[str, Tensor] | None = None  # None while the network has the best weights

    def snapshot_best_weights(self) -> None:
        """Copy the best epoch's weights if the next step would overwrite them."""
        if self.best_weights is None and self.progress.best_epoch:
            self.best_weights = self.copy_weights()

    def copy_weights(self) -> dict[str, Tensor]:
        return {name: tensor.clone() for name, tensor in self.recipe.get_weights(self.network).items()}

    def save(self, directory: Path, *, best_in_model_file: bool = False) -> None:
        """Write the checkpoint. With `best_in_model_file`, omit the weights that the model file contains."""
        if self.optimizer.scaler is not None:
            self.progress.scaler = self.optimizer.scaler.state_dict()
        self.progress.best_in_model_file = best_in_model_file
        sections = {str(parameter): state for parameter, state in self.optimizer.state_dict()["state"].items()}
        if not best_in_model_file or self.best_weights is not None:
            sections["network"] = self.recipe.get_weights(self.network)
        if not best_in_model_file and self.best_weights is not None:
            sections["best"] = self.best_weights
        tensors = {f"{section}/{name}": value for section, part in sections.items() for name, value in part.items()}
        # As a tensor, because safetensors reads its metadata only from files, and other processes get bytes.
        tensors["run/position"] = torch.frombuffer(bytearray(msgspec.json.encode(self.progress)), dtype=torch.uint8)
        save_tensors(directory / CHECKPOINT_NAME, tensors)

    def restore(self, checkpoint: bytes, model: bytes | None, origin: Path) -> None:
        """Restore the state from the contents of the checkpoint at `origin` and of the model file, if any."""
        sections: dict[str, dict[str, Tensor]] = defaultdict(dict)
        try:
            for key, tensor in safetensors.torch.load(checkpoint).items():
                section, name = key.split("/", 1)
                sections[section][name] = tensor
            progress = decode_json(
                sections.pop("run")["position"].numpy().tobytes(), TrainingProgress, origin=origin, hint=_HINT
            )
            last, best = sections.pop("network", None), sections.pop("best", None)
            if progress.best_in_model_file:
                best = safetensors.torch.load(model or b"")
            self.recipe.load_weights(self.network, last or best or {})
            state = {int(parameter): part for parameter, part in sections.items()}
            self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state})
        except ZsvqaError:
            raise
        except (safetensors.SafetensorError, KeyError, ValueError, RuntimeError):
            raise ZsvqaError(f"{origin} is damaged, or does not match this run's {WEIGHTS_NAME}. {_HINT}") from None
        self.progress, self.best_weights = progress, best if last else None
        if self.optimizer.scaler is not None and progress.scaler:
            self.optimizer.scaler.load_state_dict(progress.scaler)


def save_tensors(path: Path, tensors: dict[str, Any]) -> None:
    """Write `tensors` atomically. A user's network may tie weights, and its optimizer may store Python numbers."""
    stored, storage_pointers = {}, set()
    for name, value in tensors.items():
        if value is not None:
            tensor = torch.as_tensor(value).detach().cpu().contiguous()
            storage = tensor.untyped_storage().data_ptr()
            stored[name] = tensor.clone() if storage in storage_pointers else tensor
            storage_pointers.add(storage)
    with write_atomically(path) as temporary_path:
        try:
            safetensors.torch.save_file(stored, temporary_path)
        except safetensors.SafetensorError as error:
            raise ZsvqaError(f"{path} cannot be written ({error}). Free some disk space, and resume.") from None
        temporary_path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors leaves it readable by its owner alone
