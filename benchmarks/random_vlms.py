"""Models with SmolVLM's architecture and random weights, for benchmarks on a machine that cannot download."""

from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from zsvqa_hf.runtime.devices import get_default_device

_SIZE_FIELDS = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
# The text model's sizes and key-value heads, the tower's sizes, its image and patch size, and the pixel shuffle factor.
_SIZES = {
    "tiny": ((32, 64, 2, 2), 2, (32, 64, 2, 2), 64, 16, 2),
    "256M": ((576, 1536, 30, 9), 3, (768, 3072, 12, 12), 512, 16, 4),
    "2B": ((2048, 8192, 24, 32), 32, (1152, 4304, 27, 16), 384, 14, 3),
}
_VOCABULARY_SIZE = 49_280
_TEMPLATE = (
    "{% for turn in messages %}{{ turn.role }}: {% for part in turn.content %}"
    "{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}<end>\n"
    "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


def save_random_vlm(directory: Path, size: str, texts: list[str]) -> str:
    """Save a model of `size`, whose tokenizer has one token for each word of `texts`, and return its name."""
    text_sizes, key_value_heads, vision_sizes, image_size, patch_size, scale_factor = _SIZES[size]
    backend = Tokenizer(models.WordLevel(unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.train_from_iterator([*texts, "user: assistant:"], trainers.WordLevelTrainer(special_tokens=["<unk>"]))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token="<end>")
    tokenizer.add_tokens(["<image>", "<fake_token_around_image>", "<global-img>"], special_tokens=True)
    image_processor = transformers.Idefics3ImageProcessor(
        size={"longest_edge": 4 * image_size}, max_image_size={"longest_edge": image_size}
    )
    image_token_count = (image_size // patch_size // scale_factor) ** 2
    transformers.Idefics3Processor(image_processor, tokenizer, image_token_count, _TEMPLATE).save_pretrained(directory)

    token_ids = {"pad_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.eos_token_id}
    text_config = dict(zip(_SIZE_FIELDS, text_sizes, strict=True)) | token_ids
    vision_config = dict(zip(_SIZE_FIELDS, vision_sizes, strict=True))
    config = transformers.Idefics3Config(
        text_config=text_config | {"num_key_value_heads": key_value_heads, "vocab_size": _VOCABULARY_SIZE},
        vision_config=vision_config | {"image_size": image_size, "patch_size": patch_size},
        scale_factor=scale_factor,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=tokenizer.pad_token_id,
    )
    with get_default_device():
        transformers.Idefics3ForConditionalGeneration(config).to(torch.bfloat16).save_pretrained(directory)
    return str(directory)
