"""Time the feature extraction of 640 by 480 JPEGs into an empty cache, against Pillow and torchvision in fp32.

The weights are random, which does not affect the timing.
"""

import io
import os
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from harness import ROOT, Throughput, check_throughputs, time_call
from PIL import Image

from zsvqa_hf.encoders.image_encoder import ImageEncoder
from zsvqa_hf.encoders.image_features import encode_images
from zsvqa_hf.encoders.timm_encoder import open_timm_encoder
from zsvqa_hf.runtime.devices import get_default_device

sys.path.append(str(ROOT / "tests"))
from support.reference_models import compute_reference_features, save_random_encoder

DISPLAY_NAMES = {"resnet18": "ResNet-18", "vgg19": "VGG-19"}
TARGETS = {"cpu": {"resnet18": 2, "vgg19": 2}, "cuda": {"resnet18": 4, "vgg19": 2.2}}
IMAGE_COUNTS = {"cpu": {"resnet18": 512, "vgg19": 64}, "cuda": {"resnet18": 20_000, "vgg19": 20_000}}
DISTINCT_IMAGE_COUNT = 64


def write_jpegs(directory: Path, count: int) -> list[str]:
    """Write noisy color gradients of about COCO's file size. A JPEG comment gives each file a distinct digest."""
    rng, encoded_images = np.random.default_rng(0), []
    for _ in range(min(count, DISTINCT_IMAGE_COUNT)):
        colors = Image.fromarray(rng.integers(256, size=(24, 32, 3), dtype=np.uint8)).resize((640, 480))
        noisy = (np.asarray(colors) + rng.normal(0, 8, (480, 640, 1))).clip(0, 255).astype(np.uint8)
        Image.fromarray(noisy).save(file := io.BytesIO(), "JPEG", quality=92, comment="########")
        encoded_images.append(file.getvalue())
    paths = [directory / f"{index}.jpg" for index in range(count)]
    for index, path in enumerate(paths):
        path.write_bytes(encoded_images[index % DISTINCT_IMAGE_COUNT].replace(b"########", b"%08d" % index, 1))
    return [str(path) for path in paths]


def fill_empty_cache(encoder: ImageEncoder, paths: list[str], device: torch.device) -> None:
    with tempfile.TemporaryDirectory() as os.environ["ZSVQA_CACHE"]:
        encode_images(encoder, paths, device)


def measure_throughputs(scale: float = 1) -> Iterator[Throughput]:
    device = get_default_device()
    counts = {name: max(2, round(scale * count)) for name, count in IMAGE_COUNTS[device.type].items()}
    workers, batch_size = min(15, (os.cpu_count() or 1) - 1), 32 if device.type == "cpu" else 256
    with tempfile.TemporaryDirectory() as directory:
        jpegs = write_jpegs(Path(directory), max(counts.values()))
        for name, count in counts.items():
            os.environ["ZSVQA_CACHE"] = directory
            network, paths = save_random_encoder(Path(directory, name), name), jpegs[:count]
            encoder = open_timm_encoder(str(Path(directory, name)))
            run_baseline = partial(
                compute_reference_features, network, paths, device=device, workers=workers, batch_size=batch_size
            )
            optimized, baseline = (
                time_call(partial(fill_empty_cache, encoder, paths, device), 2),
                time_call(run_baseline, 2),
            )
            workload = f"{DISPLAY_NAMES[name]} features, images per second"
            yield Throughput(workload, count / optimized, count / baseline, TARGETS[device.type][name])


if __name__ == "__main__":
    check_throughputs(measure_throughputs())
