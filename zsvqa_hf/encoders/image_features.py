"""Image features as the models read them, backed by the feature cache."""

import logging
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from zsvqa_hf.encoders.cache import CachedArrays, hash_images
from zsvqa_hf.encoders.image_encoder import ImageEncoder, supports_gpu_decoding
from zsvqa_hf.errors import ZsvqaError
from zsvqa_hf.io.images import require_decodable_images
from zsvqa_hf.runtime.devices import PRECISION_NAMES, get_frozen_dtype

logger = logging.getLogger(__name__)

_CPU_CHUNK, _GPU_CHUNK = 256, 8192  # in images. An interruption loses one chunk, or 1/256 of a large set
_BYTES_PER_COPY = 1 << 26


class ImageFeatures:
    """The features of a list of images: resident on the device if they fit, else streamed from the cache file."""

    def __init__(self, read: Callable[[np.ndarray], np.ndarray], count: int, device: torch.device) -> None:
        first_row = read(np.zeros(1, int))[0]
        self.shape: tuple[int, ...] = first_row.shape
        self.device, self._read_rows, self._count = device, read, count
        self._rows_per_copy = max(1, _BYTES_PER_COPY // first_row.nbytes)
        self._resident: Tensor | None = None
        if count * first_row.nbytes > get_feature_capacity(device):
            logger.info("The image features are large, so they stream from the cache.")
            return
        self._resident = torch.empty((count, *self.shape), dtype=torch.float16, device=device)
        for image_indices in torch.arange(count).split(self._rows_per_copy):
            self._resident[image_indices] = self._read(image_indices).to(device)

    def __len__(self) -> int:
        return self._count

    @property
    def is_resident(self) -> bool:
        return self._resident is not None

    def take(self, image_indices: Tensor) -> Tensor:
        """Return [len(image_indices), *shape], in float32 and on the device."""
        if self._resident is None:
            return self._read(image_indices).to(self.device).float()
        return self._resident.index_select(0, image_indices.to(self.device)).float()

    def compute_moments(self, image_indices: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and the standard deviation of each feature over these images."""
        total, squares = torch.zeros((2, *self.shape), dtype=torch.float64)
        for indices in image_indices.split(self._rows_per_copy):
            features = self._read(indices).double()
            total += features.sum(0)
            squares += features.square_().sum(0)
        mean = total / len(image_indices)
        return mean.float(), (squares / len(image_indices) - mean.square()).clamp_min(0).sqrt().float()

    def _read(self, image_indices: Tensor) -> Tensor:
        return torch.from_numpy(self._read_rows(image_indices.cpu().numpy()))


def get_feature_capacity(device: torch.device) -> int:
    """Return the limit in bytes for resident features. A CPU reads a memory-mapped file almost as fast."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] // 2  # the rest is for the model, optimizer and activations
    return 1 << 30


def encode_images(
    encoder: ImageEncoder, paths: Sequence[str], device: torch.device, *, gpu_decoding: bool | None = None
) -> ImageFeatures:
    """Return the features of image files, encoding those that are not cached.

    Args:
        encoder: The frozen encoder.
        paths: The image files.
        device: The device that encodes the images and receives the features.
        gpu_decoding: Whether to decode JPEGs on the GPU. Default: where that is supported.

    Returns:
        The features, in the order of `paths`.

    Raises:
        ZsvqaError: An image is missing or damaged, or the features overflow float16.
    """
    nvjpeg = encoder.resizes_on_gpu and (supports_gpu_decoding(device) if gpu_decoding is None else gpu_decoding)
    settings = {"precision": PRECISION_NAMES[get_frozen_dtype(device)], "decoder": "nvjpeg" if nvjpeg else "pillow"}
    cache, digests = CachedArrays("features", encoder.fingerprint, settings), hash_images(paths)
    paths_by_digest = dict(zip(digests, paths, strict=True))

    def encode(requested: list[bytes]) -> np.ndarray:
        try:
            features = encoder.encode_files(
                {digest: paths_by_digest[digest] for digest in requested}, device, nvjpeg=nvjpeg
            )
        except (ZsvqaError, OSError):
            require_decodable_images(paths)  # reports all unusable files, not only the first
            raise
        if not features.isfinite().all():
            raise ZsvqaError(
                f"{encoder.name} produces features that overflow 16 bits. Choose another `image_encoder=`."
            )
        return features.cpu().numpy()

    chunk_size = _CPU_CHUNK if device.type == "cpu" else _GPU_CHUNK
    if encoded_count := cache.fill(sorted(paths_by_digest), encode, chunk_size=chunk_size, label="Encoding images"):
        logger.info("Encoded %s images with %s", f"{encoded_count:,}", encoder.name)
    return ImageFeatures(cache.make_reader(digests), len(digests), device)
