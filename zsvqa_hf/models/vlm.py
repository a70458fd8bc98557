"""Fine-tuning an image-text-to-text model: LoRA adapters on its text model, with the loss on the answer's tokens."""

import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import safetensors.torch
import torch
from torch import Tensor, nn

from zsvqa_hf.dataset.prepared import Prepared
from zsvqa_hf.encoders.pretrained import Pretrained
from zsvqa_hf.io.files import copy_files, write_bytes
from zsvqa_hf.io.images import ImageInput, require_decodable_images
from zsvqa_hf.io.progress import show_progress
from zsvqa_hf.io.records import write_json
from zsvqa_hf.models.classifier import sort_by_frequency
from zsvqa_hf.models.recipe import Answers, Recipe
from zsvqa_hf.runs import GROUP_SIZE, VOCABULARY_NAME, Run, RunSpec, Vocabulary
from zsvqa_hf.runtime.devices import get_default_device
from zsvqa_hf.specs.training import DEFAULT_LORA_RANK, GenerationOptions, ModelOptions
from zsvqa_hf.vlm.batching import shuffle_by_image
from zsvqa_hf.vlm.loading import ADAPTER_CONFIG, ADAPTER_WEIGHTS, VLM_HINT, resolve_generation
from zsvqa_hf.vlm.model import Vlm
from zsvqa_hf.vlm.processing import Tensors, get_untiled_options, load_processor
from zsvqa_hf.vlm.prompting import BATCH_SIZE, DEFAULT_PROMPT, Completion, Generation, derive_prompt

BASE_MODEL_DIRECTORY = "base_model"  # in a run: the copy of a model that was passed as a directory

MAX_QUESTIONS_PER_IMAGE = 8  # in one group of a training step; benchmarks/packing_accuracy.py checks this size
_WARMUP_FRACTION = 0.03  # of the first epoch
_MAX_GRADIENT_NORM = 1.0
_MAX_BEAMS = 20
_NOT_TEXT = re.compile("vision|visual|image|connector|projector|projection")


class Batch(NamedTuple):
    questions: list[str]
    paths: list[str]
    answers: list[str]


@dataclass(frozen=True)
class Examples:
    rows: pa.Table  # question, path, answer

    @property
    def lengths(self) -> np.ndarray:
        return np.ones(len(self.rows), np.int64)  # a batch's width is determined by tokenization

    def get_batch(self, rows: Tensor, width: int) -> Batch:
        return Batch(*self.rows.take(rows.tolist()).to_pydict().values())


class VlmRecipe(Recipe):
    model_type = "vlm"
    matching = "lenient"
    epochs = 1
    learning_rate = 3e-4
    relative_cost = 10_000
    gains_from_data_parallelism = True
    options = ("lora_rank", "prompt", "max_new_tokens", "processor_options")
    supports_cuda_graphs = True
    builds_batches_on_host = True
    vocabulary: Vocabulary  # only to flag unseen words; the model has its own tokenizer

    def __init__(self, spec: RunSpec, run_directory: Path | None = None, *, fp32: bool = False) -> None:
        super().__init__(spec, run_directory, fp32=fp32)
        self.pretrained = Pretrained.open(self.locate_frozen_model(BASE_MODEL_DIRECTORY, spec.model), hint=VLM_HINT)
        # A step takes seconds on a CPU. On a GPU, the host builds the next batch while the previous step runs.
        self.steps_between_saves = 10 if get_default_device().type == "cuda" else 1

    @classmethod
    def resolve_options(cls, options: ModelOptions) -> dict[str, Any]:
        generation = Generation(**options.get_overrides(GenerationOptions))
        return {"lora_rank": options.lora_rank or DEFAULT_LORA_RANK, **asdict(generation)}

    @classmethod
    def get_default_batch_size(cls, row_count: int) -> int:
        return BATCH_SIZE

    def resolve_defaults(self, prepared: Prepared, options: ModelOptions, stored: list[RunSpec]) -> None:
        """Record the derived prompt, the options that disable tiling, and the grouping of rows by image."""
        if any(set(spec.list_differences(self.spec)) <= {"epochs"} for spec in stored):
            return  # a run of release 0.2.0, which has none of them, continues as it began
        generation = self._build_generation()
        prompt = generation.prompt
        if options.prompt is None and resolve_generation(generation, self.pretrained).prompt == DEFAULT_PROMPT:
            prompt = derive_prompt(prepared.read(self.spec.config, "train", ["answer"])["answer"].to_pylist())
        untiled_options = get_untiled_options(load_processor(self.pretrained, {}))
        defaults = {
            "prompt": prompt,
            "processor_options": untiled_options | generation.processor_options,
            GROUP_SIZE: min(MAX_QUESTIONS_PER_IMAGE, self.spec.batch_size),
        }
        self.spec = msgspec.structs.replace(self.spec, options=self.spec.options | defaults)
        for spec in stored:  # the group size is not an option, so a stored run keeps its own
            if set(spec.list_differences(self.spec)) <= {"epochs", GROUP_SIZE} and GROUP_SIZE in spec.options:
                self.spec.options[GROUP_SIZE] = spec.options[GROUP_SIZE]

    def shuffle_rows(self, examples: Examples, rng: np.random.Generator) -> np.ndarray:
        if not (group_size := self.spec.options.get(GROUP_SIZE)):
            return super().shuffle_rows(examples, rng)
        image_indices = examples.rows["path"].combine_chunks().indices.to_numpy()
        return shuffle_by_image(image_indices, group_size, self.spec.batch_size, rng)

    def _build_generation(self) -> Generation:
        return Generation(**{field.name: self.spec.options[field.name] for field in fields(Generation)})

    def get_fingerprints(self) -> dict[str, str]:
        return {BASE_MODEL_DIRECTORY: self.pretrained.fingerprint}

    @cached_property
    def vlm(self) -> Vlm:
        """Tiles would multiply the time of every step, and the cache, by up to 17."""
        return Vlm(self.pretrained, self._build_generation(), tiles=False, fp32=self.fp32)

    def prepare(self, train: pa.Table) -> None:
        self.vlm.check_trainable()
        words = sort_by_frequency(pc.list_flatten(train["question_words"]))
        self.vocabulary = Vocabulary(words=words, answers=sort_by_frequency(train["answer"]))

    def load(self, directory: Path) -> None:
        self.vocabulary = Run.open(directory).read_vocabulary()

    def save(self, directory: Path, network: Any) -> None:
        """The adapter is in PEFT's own format."""
        base = BASE_MODEL_DIRECTORY if self.pretrained.local_files else self.pretrained.name
        config = replace(network.peft_config["default"], base_model_name_or_path=base, inference_mode=True).to_dict()
        write_json(directory / ADAPTER_CONFIG, config | {"target_modules": sorted(config["target_modules"])})
        weights = {name: tensor.cpu() for name, tensor in self.get_weights(network).items()}
        write_bytes(directory / ADAPTER_WEIGHTS, safetensors.torch.save(weights, {"format": "pt"}))
        write_json(directory / VOCABULARY_NAME, self.vocabulary)
        copy_files(self.pretrained.local_files, directory / BASE_MODEL_DIRECTORY)

    def encode_images(self, paths: Sequence[str], device: torch.device, gpu_decoding: bool | None = None) -> pa.Array:
        """Fill the feature cache and return the paths. Each batch reads its features from the cache."""
        if self.vlm.tower:
            self.vlm.tower.fill_cache(paths)
        else:
            require_decodable_images(paths)
        return pa.array(paths, pa.string())

    def make_examples(
        self, rows: pa.Table, image_features: pa.Array, image_indices: np.ndarray, device: torch.device
    ) -> Examples:
        paths = pa.DictionaryArray.from_arrays(image_indices, image_features)
        return Examples(pa.table({"question": rows["question"], "path": paths, "answer": rows["answer"]}))

    def build(self, image_shape: tuple[int, ...] | None) -> nn.Module:
        """Inject the adapters in place, so `self.vlm` also generates with them."""
        from peft import LoraConfig, get_peft_model

        model, rank = self.vlm.model, self.spec.options["lora_rank"]
        text_modules = set(model.get_decoder().modules()) - {model.get_output_embeddings()}
        layers = [
            name
            for name, layer in model.named_modules()
            if isinstance(layer, nn.Linear) and layer in text_modules and not _NOT_TEXT.search(name)
        ]
        return get_peft_model(model, LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=layers))

    def get_weights(self, network: nn.Module) -> dict[str, Tensor]:
        from peft import get_peft_model_state_dict

        return get_peft_model_state_dict(network, save_embedding_layers=False)

    def load_weights(self, network: nn.Module, weights: dict[str, Tensor]) -> None:
        from peft import set_peft_model_state_dict

        if weights.keys() != self.get_weights(network).keys():
            raise RuntimeError("the state-dict keys do not match the adapter")  # as `load_state_dict` would
        set_peft_model_state_dict(network, weights)

    def collate_static_batch(self, batch: Batch) -> Tensors | None:
        return self.vlm.collate_static_batch(*batch)

    def compute_loss(self, network: Any, batch: Batch | Tensors) -> Tensor:
        if isinstance(batch, dict):
            return self.vlm.compute_static_loss(batch)
        return -self.vlm.compute_log_likelihoods(*batch).sum()

    def create_optimizer(self, network: Any) -> torch.optim.Optimizer:
        trainable = [weight for weight in network.parameters() if weight.requires_grad]

        def clip_gradients(*_: object) -> None:
            nn.utils.clip_grad_norm_(trainable, _MAX_GRADIENT_NORM)

        # Under fp16 the fused kernel would unscale the gradients itself, after the hook has clipped them.
        is_fp16 = self.vlm.model.dtype == torch.float16
        optimizer = torch.optim.AdamW(
            trainable, self.spec.learning_rate, weight_decay=0, foreach=is_fp16, fused=not is_fp16
        )
        optimizer.register_step_pre_hook(clip_gradients)
        return optimizer

    def get_learning_rate_factor(self, step: int, steps_per_epoch: int) -> float:
        """Decay linearly to zero in each epoch, so that the model is always evaluated after annealing."""
        return min(1, (step + 1) / (_WARMUP_FRACTION * steps_per_epoch)) * (
            1 - step % steps_per_epoch / steps_per_epoch
        )

    def predict(self, network: Any, examples: Examples, rows: np.ndarray) -> Answers:
        questions, paths, _ = examples.get_batch(torch.from_numpy(rows), 0)
        by_row: dict[int, Completion] = {}
        with show_progress(label="Answering", total=len(rows)) as progress_bar:
            for batch in self.vlm.generate_batches(questions, paths):
                by_row |= batch
                progress_bar.update(len(batch))
        completions = [by_row[row] for row in range(len(rows))]
        return Answers([item.text for item in completions], sum(item.truncated for item in completions))

    def predict_top(self, image: ImageInput, question: str, top: int) -> list[tuple[str, float]]:
        """Return the greedy completion and then the most likely beams, each with its sequence probability."""
        completions = self.vlm.generate([question], [image])
        completions += self.vlm.generate_beams(question, image, min(top, _MAX_BEAMS)) if top > 1 else []
        texts = list(dict.fromkeys(completion.text for completion in completions))
        with torch.no_grad():
            likelihoods = self.vlm.compute_log_likelihoods([question] * len(texts), [image] * len(texts), texts)
        greedy, *others = zip(texts, likelihoods.exp().tolist(), strict=True)
        return [greedy, *sorted(others, key=lambda other: -other[1])][:top]

    def enable_gradient_checkpointing(self, network: Any) -> bool:
        if (model := self.vlm.model).supports_gradient_checkpointing:
            getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()  # its newer name
        return bool(model.supports_gradient_checkpointing)
