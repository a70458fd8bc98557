"""Cached features for a user's own training loop."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

from zsvqa_hf.dataset.image_files import index_images, list_image_files
from zsvqa_hf.dataset.prepared import Prepared
from zsvqa_hf.encoders.image_features import encode_images
from zsvqa_hf.encoders.pretrained import Pretrained, resolve_model_name
from zsvqa_hf.encoders.text_encoder import MINILM, TextEncoder
from zsvqa_hf.encoders.timm_encoder import open_timm_encoder
from zsvqa_hf.io.files import StrPath
from zsvqa_hf.runtime.devices import get_default_device

_USED_TEXT_ENCODERS: ContextVar[set[Pretrained] | None] = ContextVar("used_text_encoders", default=None)


def image_features(
    data: StrPath | Prepared, config: str, split: str, *, image_encoder: StrPath = "resnet18", per_image: bool = False
) -> Tensor:
    """Return the image features of a split, encoding those that are not cached.

    Args:
        data: A prepared dataset or its directory.
        config: The config's name.
        split: The split's name.
        image_encoder: A timm model on the Hub or in a directory, or "resnet18" or "vgg19".
        per_image: Return one row per distinct `image_id`, in ascending order, instead of one per question.

    Returns:
        A float32 CPU tensor of shape [rows, features].

    Raises:
        ZsvqaError: The encoder cannot be loaded, or an image is missing or damaged.
    """
    prepared = Prepared.open(data)
    rows = prepared.read(config, split, ["image_id"])
    image_ids, paths = list_image_files(prepared, [rows])
    features = encode_images(open_timm_encoder(resolve_model_name(image_encoder)), paths, get_default_device())
    per_image_features = torch.cat(
        [features.take(indices).cpu() for indices in torch.arange(len(image_ids)).split(4096)]
    )
    return per_image_features if per_image else per_image_features[torch.from_numpy(index_images(rows, image_ids))]


def text_features(texts: Sequence[str], *, text_encoder: StrPath = MINILM) -> Tensor:
    """Return the embedding of each text by a frozen `transformers` model, encoding those that are not cached.

    Args:
        texts: The texts to embed.
        text_encoder: A text model on the Hub or in a directory.

    Returns:
        A float32 CPU tensor of shape [texts, features], whose rows have unit norm.

    Raises:
        ZsvqaError: The model cannot be loaded, or does not embed text.
    """
    hint = "Pass `text_encoder=` a transformers text model with safetensors weights, on the Hub or in a directory."
    pretrained = Pretrained.open(resolve_model_name(text_encoder), hint=hint)
    if (used_encoders := _USED_TEXT_ENCODERS.get()) is not None:
        used_encoders.add(pretrained)
    return TextEncoder(pretrained).embed(list(texts)).float()


@contextmanager
def record_text_encoders(encoders: set[Pretrained]) -> Iterator[None]:
    """Add to `encoders` each model that `text_features` uses within the block."""
    token = _USED_TEXT_ENCODERS.set(encoders)
    try:
        yield
    finally:
        _USED_TEXT_ENCODERS.reset(token)
