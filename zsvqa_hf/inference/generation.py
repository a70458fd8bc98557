"""The generation settings that a `PredictSpec` selects."""

from dataclasses import replace

from zsvqa_hf.specs.inference import PredictSpec
from zsvqa_hf.specs.training import GenerationOptions
from zsvqa_hf.vlm.prompting import DEFAULT_PROMPT, Generation

__all__ = ["Generation", "apply_default_prompt", "build_generation"]


def build_generation(spec: PredictSpec) -> Generation:
    """Return `spec.generation`, or the defaults, overridden by the individual generation options."""
    return replace(spec.generation or Generation(), **spec.get_overrides(GenerationOptions))


def apply_default_prompt(generation: Generation, prompt: str) -> Generation:
    """Return `generation` with `prompt`, unless it has a prompt of its own."""
    return replace(generation, prompt=prompt) if generation.prompt == DEFAULT_PROMPT else generation
