"""Download TDIUC and the image archives that it references into the cache."""

import logging
import os
import shutil
import zipfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from zsvqa_hf.errors import ZsvqaError, describe_cause, format_count, format_examples
from zsvqa_hf.io.files import get_cache_directory, lock_path
from zsvqa_hf.sources.images import COCO, VISUAL_GENOME, ImageId, get_image_origin

TDIUC_URL = "https://kushalkafle.com/data/TDIUC.zip"
# The archives of each image collection, with their approximate sizes in bytes.
IMAGE_URLS = {
    COCO: {
        "http://images.cocodataset.org/zips/train2014.zip": 13_600_000_000,
        "http://images.cocodataset.org/zips/val2014.zip": 6_700_000_000,
    },
    VISUAL_GENOME: {
        "https://cs.stanford.edu/people/rak248/VG_100K_2/images.zip": 9_800_000_000,
        "https://cs.stanford.edu/people/rak248/VG_100K_2/images2.zip": 5_500_000_000,
    },
}
_MEAN_IMAGE_BYTES = 165_000  # COCO's mean; Visual Genome's is smaller

logger = logging.getLogger(__name__)


def download_tdiuc() -> Path:
    """Return the path of TDIUC's archive in the cache, downloading it on first use."""
    return download_archive(TDIUC_URL)


def download_images(image_ids: Iterable[ImageId], source_format: str, *, skip_unavailable: bool = False) -> list[Path]:
    """Download the archives that contain the given images.

    Args:
        image_ids: The ids of the missing images.
        source_format: `Corpus.source_format`, which determines the collection of each id.
        skip_unavailable: Whether to ignore images that are in no downloadable archive.

    Returns:
        The paths of the archives in the cache.

    Raises:
        ZsvqaError: If a download fails or, before any starts, if an image is unavailable or disk space is insufficient.
    """
    origins = {image_id: get_image_origin(image_id, source_format) for image_id in image_ids}
    unavailable = [image_id for image_id, origin in origins.items() if origin not in IMAGE_URLS]
    if unavailable and not skip_unavailable:
        raise ZsvqaError(
            f"Nothing was downloaded, since {format_count(len(unavailable), 'image')} ({origins[unavailable[0]]}) "
            f"would still be missing: {format_examples(unavailable)}. Pass their directory as `images=`, or exclude "
            "their questions with `skip_bad_images=True`."
        )
    sizes = {url: size for origin in sorted(set(origins.values())) for url, size in IMAGE_URLS.get(origin, {}).items()}
    required_bytes = sum(_estimate_remaining_bytes(url, size) for url, size in sizes.items())
    if required_bytes:
        required_bytes += (len(origins) - len(unavailable)) * _MEAN_IMAGE_BYTES
        if required_bytes > (free_bytes := shutil.disk_usage(get_cache_directory()).free):
            raise ZsvqaError(
                f"Downloading and extracting the images requires about {required_bytes / 1e9:,.1f} GB, and "
                f"{get_cache_directory()} has {free_bytes / 1e9:,.1f} GB free. "
                "Free disk space, or set ZSVQA_CACHE to a directory on a larger disk."
            )
    return list(map(download_archive, sizes))


def _estimate_remaining_bytes(url: str, size: int) -> int:
    """Estimate the bytes left to download. For a mirror, a HEAD request replaces the default `size`."""
    import requests

    resolved_url, path = _resolve_archive(url)
    if path.exists():
        return 0
    if resolved_url != url:
        size = 0
        with suppress(requests.RequestException, KeyError, ValueError):
            size = int(requests.head(resolved_url, allow_redirects=True, timeout=30).headers["Content-Length"])
    partial_path = path.with_suffix(".incomplete")
    return max(1, size - (partial_path.stat().st_size if partial_path.exists() else 0))


def _resolve_archive(url: str) -> tuple[str, Path]:
    """Return an archive's download URL and cache path. `$ZSVQA_MIRROR` replaces the base URL."""
    base_url, _, name = url.rpartition("/")
    return f"{(os.environ.get('ZSVQA_MIRROR') or base_url).rstrip('/')}/{name}", get_cache_directory("downloads") / name


def download_archive(url: str) -> Path:
    """Download a zip archive unless it is cached, and return its path. An interrupted download is resumed."""
    url, path = _resolve_archive(url)
    partial_path = path.with_suffix(".incomplete")
    with lock_path(path):
        if path.exists():
            return path
        if not _is_valid_zip(partial_path):
            _resume_download(url, partial_path, path)
            if not _is_valid_zip(partial_path):
                partial_path.unlink()
                raise ZsvqaError(f"{url} did not return a valid zip archive. Retry, or save the file as {path}.")
        return partial_path.replace(path)


def _resume_download(url: str, partial_path: Path, path: Path) -> None:
    from huggingface_hub.file_download import http_get

    logger.info("Downloading %s", url)
    try:
        with partial_path.open("ab") as file:
            http_get(url, file, resume_size=file.tell(), displayed_filename=path.name)
    except Exception as error:  # the exceptions depend on the HTTP client of huggingface_hub's release
        # 416 Range Not Satisfiable: the partial file is at least as long as the server's file.
        if getattr(getattr(error, "response", None), "status_code", None) == 416:
            partial_path.unlink()
        raise ZsvqaError(
            f"Could not download {url}: {describe_cause(error)}. "
            f"Run the command again to resume, or save the file as {path}."
        ) from None


def _is_valid_zip(path: Path) -> bool:
    """Verify the CRC of every member, which detects a download resumed from a different version of the file."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except Exception:  # zipfile and zlib raise several unrelated exception types
        return False
