"""Fixtures with tiny random models. They import torch only when a test requests them."""

from functools import cache

import numpy as np
import pytest
from PIL import Image, ImageFont


@pytest.fixture(scope="session")
def tiny_encoder(tmp_path_factory):
    """The directory of a very small ResNet with random weights."""
    from support.reference_models import save_random_encoder

    directory = tmp_path_factory.mktemp("encoder")
    save_random_encoder(directory, "test_resnet", size=64)
    return str(directory)


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    import torch

    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
    return torch.device(request.param)


@pytest.fixture(scope="session")
def encoders(tmp_path_factory):
    from support.tiny_encoders import save_encoder

    directory = tmp_path_factory.mktemp("encoders")
    return {
        "image_encoder": save_encoder(directory / "siglip", "siglip"),
        "text_encoder": save_encoder(directory / "bert", "bert"),
        "language_model": save_encoder(directory / "t5", "t5"),
    }


@pytest.fixture(scope="session")
def tiny_vlm(tmp_path_factory):
    """A function from an architecture in `tiny_vlms` to its saved directory."""
    from support.tiny_vlms import save_vlm

    return cache(lambda architecture: save_vlm(tmp_path_factory.mktemp("models") / architecture, architecture))


@pytest.fixture(scope="session")
def image_paths(tmp_path_factory):
    """Three image files of different shapes."""
    directory, rng = tmp_path_factory.mktemp("images"), np.random.default_rng(0)
    for index, size in enumerate([(64, 32), (48, 48), (30, 70)]):
        Image.fromarray(rng.integers(0, 256, (2, 2, 3), np.uint8)).resize(size).save(directory / f"{index}.png")
    return sorted(map(str, directory.iterdir()))


@pytest.fixture
def small_pix2struct(monkeypatch):
    """Stop Pix2Struct's processor from downloading a font and splitting each image into 2,048 patches."""
    monkeypatch.setattr("transformers.Pix2StructProcessor.images_kwargs", {"max_patches": 16}, raising=False)
    default = ImageFont.load_default(12)
    monkeypatch.setattr("huggingface_hub.HfApi.hf_hub_download", lambda *args, **options: "")
    monkeypatch.setattr(ImageFont, "truetype", lambda *args, **options: default)
