"""The image features of `open_vocab`: one embedding of the full image, and one per region of a coarse grid."""

import math
from functools import partial
from typing import Any

import msgspec
import torch
from PIL import Image
from torch import Tensor, nn

from zsvqa_hf.encoders.image_encoder import ImageEncoder
from zsvqa_hf.encoders.pretrained import Pretrained, compute_fingerprint, locate_model_files
from zsvqa_hf.errors import ZsvqaError
from zsvqa_hf.io.records import read_json

# 77 kB per image with SigLIP. A grid of 4 takes a third of that, and loses about 5 points on color questions.
GRID = 7

ENCODER_HINT = (
    "Pass open_vocab's `image_encoder=` a transformers model with safetensors weights, on the Hub or in a directory: "
    "a SigLIP or CLIP, or a vision-only model."
)


class _Preprocessing(msgspec.Struct):
    image_mean: tuple[float, float, float]
    image_std: tuple[float, float, float]
    size: int | dict[str, int | None]
    crop_size: int | dict[str, int | None] | None = None
    resample: Image.Resampling = Image.Resampling.BICUBIC

    @property
    def side_length(self) -> int:
        size = self.crop_size or self.size
        return size if isinstance(size, int) else min(filter(None, size.values()))


class _RegionNetwork(nn.Module):
    """Pools each region's patches as the model pools a full image, so a dual encoder's text embeddings apply."""

    mean: Tensor
    std: Tensor

    def __init__(self, pretrained: Pretrained, preprocessing: _Preprocessing, device: torch.device) -> None:
        from transformers import AutoModel

        super().__init__()
        model = pretrained.load_frozen(AutoModel, device=device)
        self.tower = getattr(model, "vision_model", model) if pretrained.is_dual_encoder else model
        self.head = getattr(self.tower, "head", None)  # SigLIP's attention pooling
        self.projection = getattr(model, "visual_projection", None)  # CLIP's
        has_pooling = self.head is not None or (self.projection is not None and hasattr(self.tower, "post_layernorm"))
        if self.tower.main_input_name != "pixel_values" or (pretrained.is_dual_encoder and not has_pooling):
            raise ZsvqaError(f"{pretrained.name} is not an image encoder that open_vocab can use. {ENCODER_HINT}")
        self.mean, self.std = (
            255 * torch.tensor(values, device=device).view(3, 1, 1)
            for values in (preprocessing.image_mean, preprocessing.image_std)
        )

    def forward(self, pixels: Tensor) -> Tensor:
        """Map [batch, 3, size, size] to [batch, 1 + regions, features], with unit norm."""
        output = self.tower(pixel_values=((pixels - self.mean) / self.std).to(self.tower.dtype))
        tokens = output.last_hidden_state
        if tokens.dim() == 4:  # the feature map of a convolutional network
            tokens = tokens.flatten(2).transpose(1, 2)
        return nn.functional.normalize(self._pool(output, tokens, _extract_windows(tokens)).float(), dim=2)

    def _pool(self, output: Any, tokens: Tensor, windows: Tensor) -> Tensor:
        if self.head is not None:
            regions = self.head(windows.flatten(0, 1)).unflatten(0, windows.shape[:2])
            return torch.cat([output.pooler_output[:, None], regions], 1)
        if self.projection is not None:
            regions = self.tower.post_layernorm(windows.mean(2))
            return self.projection(torch.cat([output.pooler_output[:, None], regions], 1))
        return torch.cat([tokens.mean(1, keepdim=True), windows.mean(2)], 1)


def _extract_windows(tokens: Tensor) -> Tensor:
    """Return [batch, regions, patches per region, features]. Regions overlap if `GRID` does not divide the side."""
    side_length = math.isqrt(tokens.shape[1])
    patches = tokens[:, -side_length * side_length :]  # class and register tokens come first
    width = math.ceil(side_length / GRID)
    coordinates = torch.linspace(0, side_length - width, min(GRID, side_length)).round().long()[:, None] + torch.arange(
        width
    )
    patch_indices = (
        coordinates[:, None, :, None] * side_length + coordinates[None, :, None, :]
    )  # [grid, grid, width, width]
    return patches[:, patch_indices.flatten(2).flatten(0, 1).to(tokens.device)]


def open_region_encoder(name: str) -> ImageEncoder:
    """Open the `transformers` model `name`, on the Hub or in a directory, as an encoder of regions."""
    pretrained = Pretrained.open(name, hint=ENCODER_HINT)
    [settings_path] = locate_model_files(name, ["preprocessor_config.json"], hint=ENCODER_HINT)
    preprocessing = read_json(settings_path, _Preprocessing, hint=ENCODER_HINT)
    return ImageEncoder(
        name=name,
        fingerprint=compute_fingerprint(
            [*pretrained.files, settings_path], f"transformers, squashed, whole and {GRID}×{GRID}, unit"
        ),
        build=partial(_RegionNetwork, pretrained, preprocessing),
        size=preprocessing.side_length,
        resample=preprocessing.resample,
        files=pretrained.local_files,
    )
