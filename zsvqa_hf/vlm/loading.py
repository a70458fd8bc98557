"""The files of a vision-language checkpoint or PEFT adapter, and the settings that they imply."""

import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import msgspec

from zsvqa_hf.encoders.pretrained import (
    Pretrained,
    compute_fingerprint,
    locate_model_files,
    resolve_model_name,
    translate_load_errors,
)
from zsvqa_hf.errors import ZsvqaError
from zsvqa_hf.io.records import read_json
from zsvqa_hf.vlm.prompting import DEFAULT_PROMPT, PLACEHOLDER, Generation

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
VLM_HINT = "Name an image-text-to-text model with safetensors weights, on the Hub or in a directory."
BLIP_VQA = "BlipForQuestionAnswering"

_ADAPTER_HINT = "Name a PEFT adapter with safetensors weights, whose base model is on the Hub or in a directory."
_TOKEN_SETTINGS = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id", "forced_bos_token_id")


class _ModelConfig(msgspec.Struct):
    architectures: list[str] | None = None
    model_type: str = ""


class _AdapterConfig(msgspec.Struct):
    base_model_name_or_path: str


@dataclass(frozen=True)
class Adapter:
    """The files of a PEFT adapter, from any trainer."""

    directory: Path
    base_model: str

    @classmethod
    def open(cls, name: str) -> Self:
        """Locate the adapter `name` in a directory or on the Hub."""
        config, _ = locate_model_files(name, [ADAPTER_CONFIG, ADAPTER_WEIGHTS], hint=_ADAPTER_HINT)
        base = read_json(config, _AdapterConfig, hint=_ADAPTER_HINT).base_model_name_or_path
        return cls(config.parent, resolve_model_name(config.parent / base if (config.parent / base).is_dir() else base))

    @property
    def fingerprint(self) -> str:
        return compute_fingerprint([self.directory / ADAPTER_CONFIG, self.directory / ADAPTER_WEIGHTS], "peft")

    @property
    def has_processor(self) -> bool:
        """Whether the adapter has its own processor, as `Trainer` saves it. Its chat template may differ."""
        return (self.directory / "processor_config.json").is_file() and (
            self.directory / "tokenizer_config.json"
        ).is_file()

    def apply_to(self, model: Any) -> Any:
        """Return `model` wrapped with this adapter."""
        from peft import PeftModel

        with translate_load_errors(str(self.directory), _ADAPTER_HINT), warnings.catch_warnings():
            warnings.filterwarnings("error", ".*missing adapter keys")  # PEFT only warns about these
            return PeftModel.from_pretrained(model, self.directory, torch_device=str(model.device))


def resolve_generation(generation: Generation, pretrained: Pretrained) -> Generation:
    """Replace the default prompt by the raw question for a model that is not instruction-tuned."""
    config = read_json(pretrained.files[0], _ModelConfig, hint=pretrained.hint)
    takes_raw_question = config.model_type == "pix2struct" or config.architectures == [BLIP_VQA]
    return (
        replace(generation, prompt=PLACEHOLDER)
        if takes_raw_question and generation.prompt == DEFAULT_PROMPT
        else generation
    )


def resolve_model_class(pretrained: Pretrained) -> Any:
    """Return the class that the checkpoint names. By `model_type` alone, BLIP for VQA would load as a captioner."""
    import transformers

    [name, *_] = read_json(pretrained.files[0], _ModelConfig, hint=pretrained.hint).architectures or [""]
    if not hasattr(transformers, name):
        return transformers.AutoModelForImageTextToText
    if not hasattr(model_class := getattr(transformers, name), "generate"):
        raise ZsvqaError(f"{pretrained.name} is a {name}, which does not generate text. {pretrained.hint}")
    return model_class


def reset_generation_config(model: Any) -> None:
    """Retain only the checkpoint's token ids. Its penalties and constraints would apply even to greedy decoding."""
    from transformers import GenerationConfig

    for module in model.modules():  # BLIP delegates generation to a submodule
        if config := getattr(module, "generation_config", None):
            module.generation_config = GenerationConfig(**{name: getattr(config, name) for name in _TOKEN_SETTINGS})
