"""A frozen image encoder, and the pipeline from image files to its features."""

import io
import logging
import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image, JpegImagePlugin
from torch import Tensor, nn

from zsvqa_hf.errors import describe_cause
from zsvqa_hf.io.digests import read_verified_file
from zsvqa_hf.io.images import ImageInput, open_rgb
from zsvqa_hf.io.progress import split_batches
from zsvqa_hf.runtime.devices import get_frozen_dtype

logger = logging.getLogger(__name__)

_CPU_BATCH_SIZE, _GPU_BATCH_SIZE = 16, 128
_PREFETCH_BATCHES = 4  # decoded ahead of the network, each on its own thread
_RESAMPLING = {Image.Resampling.BILINEAR: "bilinear", Image.Resampling.BICUBIC: "bicubic"}  # supported by torch
_MAX_GPU_PIXELS = 1_500_000  # Pillow decodes larger images at a reduced scale, with far less memory
_PIXELS_PER_RESIZE = 1 << 25  # 400 MB as floats
_JPEG_END = b"\xff\xd9"
# nvJPEG falls back to software for files that the hardware decoder does not support, and can then corrupt images:
# TorchCodec reuses the previous image's buffers without synchronizing.
_GPUS_WITH_JPEG_ENGINE = {(8, 0), (9, 0), (10, 0)}  # compute capabilities of the A100, H100 and B200 families
_ENGINE_SUBSAMPLING = {0, 1, 2}  # 4:4:4, 4:2:2 and 4:2:0


@dataclass(frozen=True, kw_only=True)
class ImageEncoder:
    """A frozen network with its preprocessing. Images are resized to a square without cropping.

    Attributes:
        name: The model's repository or directory.
        fingerprint: The result of `compute_fingerprint`, which keys the feature cache.
        build: Creates the network, on the first cache miss. It maps uint8 pixels of shape [batch, 3, size, size] to
            features of any fixed shape, [batch, ...].
        size: The width and height of the input.
        resample: The resizing filter.
        files: The files that a run must bundle, because another machine cannot download them.
    """

    name: str
    fingerprint: str
    build: Callable[[torch.device], nn.Module]
    size: int
    resample: Image.Resampling = Image.Resampling.BILINEAR
    files: tuple[Path, ...] = ()
    _networks: dict[torch.device, nn.Module] = field(default_factory=dict, init=False, repr=False)

    def get_network(self, device: torch.device) -> nn.Module:
        """Return the network on `device`, building it on first use."""
        if device not in self._networks:
            self._networks[device] = self.build(device)
        return self._networks[device]

    def load_pixels(self, source: ImageInput) -> Tensor:
        """Return [size, size, 3]. A JPEG is decoded at a reduced scale only if that is at least twice `size`."""
        image = open_rgb(source, min_size=2 * self.size).resize((self.size, self.size), self.resample)
        return torch.from_numpy(np.array(image))

    @torch.no_grad()
    def encode(self, pixels: Tensor, device: torch.device) -> Tensor:
        """Return the float16 features on `device` of `pixels`, which are [batch, size, size, 3]."""
        dtype = get_frozen_dtype(device)
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            return self.get_network(device)(pixels.to(device).permute(0, 3, 1, 2)).half()

    @property
    def resizes_on_gpu(self) -> bool:
        return self.resample in _RESAMPLING

    def encode_files(self, files: dict[bytes, str], device: torch.device, *, nvjpeg: bool) -> Tensor:
        """Return the features of `files`, a path for each digest. Threads decode while the network computes."""
        return torch.cat([self.encode(pixels, device) for pixels in self._iter_pixel_batches(files, device, nvjpeg)])

    def _iter_pixel_batches(self, files: dict[bytes, str], device: torch.device, nvjpeg: bool) -> Iterator[Tensor]:
        on_cpu = device.type == "cpu"
        pillow_threads = torch.get_num_threads() if on_cpu else None
        network_stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        with ThreadPoolExecutor(pillow_threads) as pillow_pool, ThreadPoolExecutor(_PREFETCH_BATCHES) as loaders:

            def load(batch: list[tuple[bytes, str]]) -> Tensor:
                contents = [read_verified_file(path, digest) for digest, path in batch]
                decoded = self._decode_jpegs(contents, device) if nvjpeg else []
                decoded_indices = {index for indices, _ in decoded for index in indices}
                if remaining := [index for index in range(len(batch)) if index not in decoded_indices]:
                    pixels = pillow_pool.map(lambda index: self.load_pixels(io.BytesIO(contents[index])), remaining)
                    decoded.append((remaining, torch.stack(list(pixels)).to(device)))
                order = np.argsort([index for indices, _ in decoded for index in indices])
                return torch.cat([part for _, part in decoded])[torch.from_numpy(order).to(device)]

            def load_on_side_stream(batch: list[tuple[bytes, str]]) -> Tensor:
                """Load the batch on an idle CUDA stream, so that it does not queue behind the network.

                The hardware decoder writes immediately, even to memory that queued kernels have yet to read.
                """
                if network_stream is None:
                    return load(batch)
                with torch.cuda.device(device), torch.cuda.stream(stream := torch.cuda.Stream(device)):
                    pixels = load(batch)
                stream.synchronize()
                pixels.record_stream(network_stream)
                return pixels

            pending: deque[Future[Tensor]] = deque()
            for batch in split_batches(list(files.items()), _CPU_BATCH_SIZE if on_cpu else _GPU_BATCH_SIZE):
                pending.append(loaders.submit(load_on_side_stream, batch))
                if len(pending) > _PREFETCH_BATCHES:
                    yield pending.popleft().result()
            yield from (future.result() for future in pending)

    def _decode_jpegs(self, contents: Sequence[bytes], device: torch.device) -> list[tuple[list[int], Tensor]]:
        """Decode and resize the supported JPEGs on `device`. Return groups of indices into `contents` and pixels."""
        from torchcodec.decoders import decode_jpeg

        supported = [index for index, content in enumerate(contents) if _is_gpu_decodable(content)]
        try:
            images = (
                dict(zip(supported, decode_jpeg([contents[i] for i in supported], device=device), strict=True))
                if supported
                else {}
            )
        except RuntimeError:  # one damaged file fails the batch; Pillow then identifies it
            return []
        by_shape = defaultdict(list)
        for index, image in images.items():
            by_shape[image.shape[1:]].append(index)
        return [
            (group, self._resize(torch.stack([images[index] for index in group])))
            for shape, indices in by_shape.items()
            for group in split_batches(indices, _PIXELS_PER_RESIZE // math.prod(shape))
        ]

    def _resize(self, images: Tensor) -> Tensor:
        size, mode = (self.size, self.size), _RESAMPLING[self.resample]
        resized = nn.functional.interpolate(images.float(), size, mode=mode, antialias=True)
        return resized.round_().clamp_(0, 255).byte().permute(0, 2, 3, 1).contiguous()


def supports_gpu_decoding(device: torch.device) -> bool:
    """Return whether `device` has a hardware JPEG decoder and TorchCodec can be imported."""
    is_nvidia = device.type == "cuda" and torch.version.cuda is not None
    has_engine = is_nvidia and torch.cuda.get_device_capability(device) in _GPUS_WITH_JPEG_ENGINE
    return has_engine and _can_import_torchcodec()


@cache
def _can_import_torchcodec() -> bool:
    try:
        import_module("torchcodec.decoders")
    except (ImportError, OSError, RuntimeError) as error:  # such as a wheel for CUDA 13 with a torch for CUDA 12
        logger.warning(
            "TorchCodec cannot be imported (%s), so only Pillow can decode images. To decode them on the GPU, install "
            "the TorchCodec build for this torch and CUDA %s.",
            describe_cause(error),
            torch.version.cuda,
        )
        return False
    return True


def _is_gpu_decodable(content: bytes) -> bool:
    """Return whether `content` is a complete, upright, baseline RGB JPEG within `_MAX_GPU_PIXELS`."""
    try:
        with Image.open(io.BytesIO(content), formats=["JPEG"]) as image:
            upright = "exif" not in image.info and "xmp" not in image.info
            upright = upright or image.getexif().get(ExifTags.Base.Orientation, 1) == 1
            is_small = image.width * image.height <= _MAX_GPU_PIXELS
            is_baseline = "progressive" not in image.info and JpegImagePlugin.get_sampling(image) in _ENGINE_SUBSAMPLING
            return image.mode == "RGB" and upright and is_small and is_baseline and content.endswith(_JPEG_END)
    except Exception:  # Pillow's decoder handles or reports the file
        return False
