"""The backend of a trained run."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from zsvqa_hf.encoders.pretrained import compute_fingerprint
from zsvqa_hf.errors import ZsvqaError
from zsvqa_hf.inference.backends.local import LocalBackend, is_run_directory
from zsvqa_hf.inference.requests import Requests
from zsvqa_hf.io.progress import split_batches
from zsvqa_hf.models import find_run_recipe
from zsvqa_hf.models.trained import TrainedModel, predict_distributed
from zsvqa_hf.models.vlm import VlmRecipe
from zsvqa_hf.runs import VOCABULARY_NAME, WEIGHTS_NAME, Run
from zsvqa_hf.specs.inference import PredictSpec
from zsvqa_hf.specs.training import GenerationOptions
from zsvqa_hf.vlm.prompting import Completion

_ROWS_PER_STEP = 65_536  # a few seconds for a classifier. Image encoding is slower, but resumes from the feature cache


class RunBackend(LocalBackend):
    """A classifier or a fine-tuned VLM in a run directory."""

    run: Run

    def __init__(self, spec: PredictSpec) -> None:
        super().__init__(spec)
        self.run = Run.open(spec.model)
        if spec.generation or spec.get_overrides(GenerationOptions):
            raise ZsvqaError(f"{spec.model} is a trained run, which takes no prompt. Leave out the generation options.")
        if spec.fp32:
            raise ZsvqaError("A run predicts in the precision that it was trained in. Leave out `fp32=True`.")
        record = self.run.record
        recipe_class = find_run_recipe(record.spec, spec.code)  # rejects a missing or superfluous `code=`
        if spec.no_images and not issubclass(recipe_class, VlmRecipe):
            raise ZsvqaError(
                f"{spec.model} is a classifier, and `no_images=True` applies only to a vision-language model. "
                "For a blind classifier, train `model='bow'`."
            )
        self.name, self.matching = self.run.model, record.matching
        self.uses_images = record.data.images is not None and not spec.no_images

    @classmethod
    def accepts(cls, spec: PredictSpec) -> bool:
        return spec.server is None and is_run_directory(spec.model)

    def get_settings(self) -> dict[str, Any]:
        files = [self.run.get_file(WEIGHTS_NAME), self.run.get_file(VOCABULARY_NAME)]
        return {"weights": compute_fingerprint(files, "")}

    def generate(self, requests: Requests) -> Iterator[dict[int, Completion]]:
        model = TrainedModel.load(self.run.root, code=self.spec.code)
        if isinstance(model.recipe, VlmRecipe):
            return self._generate_with_vlm(model.recipe.vlm, requests)
        return self._classify(model, requests)

    def _classify(self, model: TrainedModel, requests: Requests) -> Iterator[dict[int, Completion]]:
        recipe, device = model.recipe, self._accelerator.device
        features = recipe.encode_images(requests.image_paths, device) if recipe.uses_images else None
        # Examples carry a training target, which prediction ignores.
        rows = requests.questions.append_column("answer", pa.repeat("", len(requests)))
        examples = recipe.make_examples(rows, features, requests.image_indices, device)
        completed_rows = requests.completed_rows
        pending_rows = [row for row in range(len(requests)) if row not in completed_rows]
        for step_rows in split_batches(pending_rows, _ROWS_PER_STEP):
            answers = predict_distributed(recipe, model.network, examples, self._accelerator, step_rows)
            yield dict(zip(step_rows, map(Completion, answers.texts), strict=True))
