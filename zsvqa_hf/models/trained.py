"""Loading a trained model from its run directory, and predicting with it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import torch
from accelerate import Accelerator
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

from zsvqa_hf.errors import ZsvqaError
from zsvqa_hf.io.files import StrPath
from zsvqa_hf.io.images import ImageInput
from zsvqa_hf.models import find_run_recipe
from zsvqa_hf.models.classifier import Classifier
from zsvqa_hf.models.recipe import Answers, Batches, Recipe
from zsvqa_hf.runs import WEIGHTS_NAME, Run
from zsvqa_hf.runtime.collectives import run_on_all_ranks
from zsvqa_hf.runtime.devices import get_default_device
from zsvqa_hf.specs.training import Model


@dataclass(frozen=True)
class TrainedModel:
    """A run's best epoch, in evaluation mode and on this process's device."""

    run: Run
    recipe: Recipe
    network: nn.Module

    @classmethod
    def load(cls, directory: StrPath, code: Model | None = None) -> Self:
        """Load a finished run.

        Args:
            directory: The run directory.
            code: The class, or FILE.py:Class, of a custom model.

        Raises:
            ZsvqaError: A file is missing or damaged, or a frozen model or `code` differs from the recorded one.
        """
        run = Run.open(directory)
        spec, encoder = run.record.spec, run.record.encoder
        recipe = find_run_recipe(spec, code)(spec, run.root, fp32=run.record.precision == "fp32")
        recipe.load(run.root)
        if changed := run.record.find_changed_model(recipe.get_fingerprints()):
            is_bundled = spec.model_type != "custom" or changed == "image_encoder"
            hint = f"Put the original ones in {run.root / changed}" if is_bundled else "Restore them"
            raise ZsvqaError(
                f"This is not the {changed.replace('_', ' ')} that {run.root} was trained with: its files have "
                f"changed. {hint}, or train again."
            )
        network, path = recipe.build(encoder.shape if encoder else None), run.get_file(WEIGHTS_NAME)
        try:
            recipe.load_weights(network, load_file(path))
        except (SafetensorError, RuntimeError):
            raise ZsvqaError(f"{path} is damaged, or belongs to another run. Restore the file.") from None
        return cls(run, recipe, network.eval().to(get_default_device()))

    def compute_probabilities(self, image: ImageInput, question: str, question_words: list[str]) -> np.ndarray:
        """Return the probability of each candidate answer to one question. Requires a `Classifier`."""
        assert isinstance(self.recipe, Classifier)
        row = pa.table({"question": [question], "question_words": pa.array([question_words], pa.list_(pa.string()))})
        return self.recipe.compute_probabilities(self.network, image, row)


@torch.no_grad()
def predict_distributed(
    recipe: Recipe, network: nn.Module, examples: Batches, accelerator: Accelerator, rows: Sequence[int] | None = None
) -> Answers:
    """Return on every rank the predictions for `rows`, by default all. Each rank computes one shard."""
    network.eval()
    indices = np.arange(len(examples.lengths)) if rows is None else np.array(rows)
    shard = np.array_split(indices, accelerator.num_processes)[accelerator.process_index]
    parts = run_on_all_ranks(lambda: recipe.predict(network, examples, shard) if len(shard) else Answers([]))
    return Answers([text for part in parts for text in part.texts], sum(part.truncated_count for part in parts))
