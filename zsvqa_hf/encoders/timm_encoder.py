"""Image encoders from timm, such as the baselines' VGG-19 and ResNet-18. The features are the classifier's input."""

from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from zsvqa_hf.encoders.image_encoder import ImageEncoder
from zsvqa_hf.encoders.pretrained import compute_fingerprint, locate_model_files
from zsvqa_hf.errors import ZsvqaError
from zsvqa_hf.io.records import read_json
from zsvqa_hf.runtime.devices import get_frozen_dtype

_HINT = (
    "Pass `image_encoder=` a timm model on the Hub, or a directory with its config.json and model.safetensors. "
    '`image_encoder="resnet18"` is a small one.'
)


class _Preprocessing(msgspec.Struct):
    input_size: tuple[int, int, int]
    mean: tuple[float, float, float]
    std: tuple[float, float, float]


class _Config(msgspec.Struct):
    architecture: str
    num_classes: int
    pretrained_cfg: _Preprocessing
    model_args: dict = {}


class _Normalized(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, backbone: nn.Module, preprocessing: _Preprocessing) -> None:
        super().__init__()
        self.backbone = backbone
        self.register_buffer("mean", 255 * torch.tensor(preprocessing.mean).view(3, 1, 1))
        self.register_buffer("std", 255 * torch.tensor(preprocessing.std).view(3, 1, 1))

    def forward(self, pixels: Tensor) -> Tensor:
        return self.backbone(pixels.float().sub_(self.mean).div_(self.std))


class _ConvRelu(nn.Module):
    """Convolution, bias and ReLU as one cuDNN kernel. Unfused, the last two take a third of VGG's time."""

    def __init__(self, convolution: nn.Conv2d) -> None:
        super().__init__()
        self.convolution = convolution

    def forward(self, feature_maps: Tensor) -> Tensor:
        layer: Any = self.convolution
        feature_maps = feature_maps.to(layer.weight.dtype)
        return torch.cudnn_convolution_relu(
            feature_maps, layer.weight, layer.bias, layer.stride, layer.padding, layer.dilation, layer.groups
        )


def open_timm_encoder(name: str) -> ImageEncoder:
    """Open the timm model `name`, on the Hub or in a directory. VGG-19 yields fc7, ResNet-18 512 pooled features."""
    config_path, weights_path = files = locate_model_files(name, ["config.json", "model.safetensors"], hint=_HINT)
    config = read_json(config_path, _Config, hint=_HINT)
    return ImageEncoder(
        name=name,
        fingerprint=compute_fingerprint(files, "timm, squashed, before the classifier"),
        build=partial(_build_network, config, weights_path),
        size=config.pretrained_cfg.input_size[-1],
        files=tuple(files) if Path(name).is_dir() else (),
    )


def _build_network(config: _Config, weights_path: Path, device: torch.device) -> nn.Module:
    import timm  # slow to import, and not needed when all features are cached
    from torch.fx.experimental.optimization import fuse

    if not timm.is_model(config.architecture):
        raise ZsvqaError(f"timm has no model {config.architecture!r}, which {weights_path} needs. {_HINT}")
    try:
        backbone = timm.create_model(config.architecture, **{"num_classes": config.num_classes, **config.model_args})
        backbone.load_state_dict(load_file(weights_path))
    except (RuntimeError, TypeError, SafetensorError):
        raise ZsvqaError(f"{weights_path} is damaged, or is not a {config.architecture}. {_HINT}") from None
    backbone.reset_classifier(0)  # type: ignore[operator]
    backbone.eval()
    if isinstance(backbone, timm.models.ResNet):
        backbone = fuse(backbone, inplace=True)  # folds each batch norm into its convolution
    for layer in backbone.modules():  # cast once; autocast would cast these weights for every batch
        if isinstance(layer, nn.Conv2d | nn.Linear):
            layer.to(get_frozen_dtype(device))
    if isinstance(backbone, timm.models.VGG) and device.type == "cuda" and torch.version.cuda:
        _fuse_relus(backbone.features)
    network = _Normalized(backbone, config.pretrained_cfg).requires_grad_(False)
    return network.to(device=device, memory_format=torch.channels_last)  # type: ignore[call-overload]


def _fuse_relus(layers: nn.Sequential) -> None:
    for index in range(len(layers) - 1):
        if isinstance(convolution := layers[index], nn.Conv2d) and isinstance(layers[index + 1], nn.ReLU):
            layers[index], layers[index + 1] = _ConvRelu(convolution), nn.Identity()
