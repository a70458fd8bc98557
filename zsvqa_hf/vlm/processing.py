"""Configuring and calling the processor of a vision-language model."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from zsvqa_hf.encoders.pretrained import Pretrained
from zsvqa_hf.errors import ZsvqaError
from zsvqa_hf.io.images import ImageInput

Tensors = dict[str, Tensor]

TILE_GRIDS = "image_grid_pinpoints"  # LLaVA-NeXT's and LLaVA-OneVision's option, which the model's config repeats
_CROP_TO_PATCHES = "crop_to_patches"  # InternVL's option
_THINKING_START, _THINKING_END = "<think>", "\n</think>\n\n"


def load_processor(pretrained: Pretrained, options: dict[str, Any]) -> Any:
    """Load the processor with `options`, and with thinking disabled in its chat template.

    Raises:
        ZsvqaError: The processor does not take both images and text, or an option is unknown.
    """
    from transformers import AutoProcessor

    processor = pretrained.load(AutoProcessor, **options)
    if not hasattr(processor, "image_processor") or not hasattr(processor, "tokenizer"):
        raise ZsvqaError(f"{pretrained.name} has no processor for both images and text. {pretrained.hint}")
    if unknown := sorted(set(options) - {*dir(processor), *processor.image_processor.valid_kwargs.__annotations__}):
        raise ZsvqaError(
            f"The processor of {pretrained.name} has no option {unknown[0]}. "
            "Its preprocessor_config.json lists its options."
        )
    if _CROP_TO_PATCHES in options:  # the processor's own default would override the image processor's setting
        processor.images_kwargs = getattr(processor, "images_kwargs", {}) | {
            _CROP_TO_PATCHES: options[_CROP_TO_PATCHES]
        }
    if isinstance(processor.chat_template, str):
        _disable_thinking(processor)
    return processor


def get_untiled_options(processor: Any) -> dict[str, Any]:
    """Return the processor options that minimize the number of tiles, apart from `do_image_splitting`."""
    if grids := getattr(processor.image_processor, TILE_GRIDS, None):
        tile_size = min(map(min, grids))
        return {TILE_GRIDS: [[tile_size, tile_size]]}
    return {_CROP_TO_PATCHES: False} if hasattr(processor.image_processor, _CROP_TO_PATCHES) else {}


def _disable_thinking(processor: Any) -> None:
    """Make the generation prompt end where the chat template puts the text of an answer."""
    if "enable_thinking" in processor.chat_template:
        processor.chat_template = "{% set enable_thinking = false %}{{ '' }}" + processor.chat_template
    prompt, before_answer, _ = render_answer_context(processor)
    if before_answer.startswith(prompt) and before_answer[len(prompt) :].strip():
        suffix = before_answer[len(prompt) :]
    elif prompt.rstrip().endswith(_THINKING_START):  # the template omits the block from finished turns
        suffix = _THINKING_END
    else:
        return
    literal = json.dumps(suffix, ensure_ascii=False)
    processor.chat_template = (
        processor.chat_template.removesuffix("\n") + "{{ " + literal + " if add_generation_prompt else '' }}"
    )


def render_answer_context(processor: Any) -> tuple[str, str, str]:
    """Return a generation prompt, and the text before and after the answer in the finished conversation."""
    before, _, after = processor.apply_chat_template(build_conversation("?", answer="\0")).partition("\0")
    return processor.apply_chat_template(build_conversation("?"), add_generation_prompt=True), before, after


def build_conversation(text: str, image: Image.Image | None = None, answer: str | None = None) -> list[Any]:
    """Return a user turn with an image and a text, followed by an assistant turn if `answer` is given."""
    turns = [{"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": text}]}]
    return turns if answer is None else [*turns, {"role": "assistant", "content": [{"type": "text", "text": answer}]}]


def process_chat_batch(processor: Any, texts: Sequence[str], images: Sequence[Image.Image]) -> Tensors:
    """Build model inputs from texts and images with the processor's own chat template."""
    conversations = [build_conversation(text, image) for text, image in zip(texts, images, strict=True)]
    return dict(
        processor.apply_chat_template(
            conversations,
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            processor_kwargs={"padding": len(texts) > 1},
        )
    )


def tokenize_conversations(processor: Any, conversations: list[Any], **options: Any) -> Any:
    """Tokenize the generation prompts of `conversations`, without expanding their image tokens."""
    tokenizer = processor.tokenizer
    prompts = processor.apply_chat_template(conversations, add_generation_prompt=True)
    has_bos = bool(tokenizer.bos_token) and prompts[0].startswith(tokenizer.bos_token)
    return tokenizer(prompts, add_special_tokens=not has_bos, **options)


def process_text_batch(processor: Any, texts: Sequence[str]) -> Tensors:
    """Build model inputs from user turns that have no image."""
    conversations = [[{"role": "user", "content": [{"type": "text", "text": text}]}] for text in texts]
    inputs = tokenize_conversations(processor, conversations, padding=True, return_tensors="pt")
    return {name: inputs[name] for name in ("input_ids", "attention_mask")}


@contextmanager
def translate_processor_errors(image: ImageInput) -> Iterator[None]:
    """Name `image` in the error of a processor that rejects it, for example for its aspect ratio."""
    try:
        yield
    except (ValueError, ArithmeticError) as error:
        name = "the image" if isinstance(image, Image.Image) else image
        raise ZsvqaError(
            f"The model's processor rejects {name}: {error}. Resize the image, or change `processor_options=`."
        ) from error


def list_per_token_inputs(inputs: Tensors) -> list[str]:
    """Return the names of the inputs that have one value per token."""
    integer_inputs = {
        name: value for name, value in inputs.items() if isinstance(value, Tensor) and not value.is_floating_point()
    }
    return [name for name, value in integer_inputs.items() if value.shape[:2] == inputs["input_ids"].shape]


def move_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy `tensor` to `device`. A copy to a GPU does not wait for the kernels that are queued there."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def move_to_model(inputs: dict[str, Any], model: Any) -> dict[str, Any]:
    """Move the inputs to the model's device, and cast floating-point inputs to its dtype."""
    device, dtype = model.device, model.dtype
    return {
        name: move_to_device(value, device).to(dtype if value.is_floating_point() else value.dtype)
        if isinstance(value, Tensor)
        else value
        for name, value in inputs.items()
    }
