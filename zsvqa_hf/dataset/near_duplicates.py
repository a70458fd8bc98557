"""Grouping the files that show the same image with other metadata, another encoding or another size.

A perceptual hash proposes a few candidates for each image. If the cached thumbnail of one of them matches, the two
files are compared at a higher resolution, which distinguishes charts or forms that share a template.
"""

from collections.abc import Mapping
from functools import lru_cache

import numpy as np
from PIL import Image

from zsvqa_hf.dataset.thumbnails import LUMA_SIZE, load_thumbnails
from zsvqa_hf.errors import ZsvqaError
from zsvqa_hf.io.images import open_rgb

_HASH_FREQUENCIES = 5  # per axis
_NEIGHBOR_COUNT = 8  # per image and round, which keeps the number of comparisons linear
_BATCH_SIZE = 4096
_DETAIL_SIZE = 256

# In 8-bit levels. benchmarks/near_duplicates.py measures the recall and the false matches that these give.
_MAX_HASH_DISTANCE = 5
_MAX_THUMBNAIL_DIFFERENCE = 24
_MAX_DETAIL_DIFFERENCE = 56
_MIN_CONTRAST = 4  # a uniform image has no content that could leak, and would match every other one of its color
_MAX_RELATIVE_DIFFERENCE = 0.25  # of the contrast, so that faint images do not all match


def group_near_duplicates(paths_by_digest: Mapping[str, str]) -> np.ndarray:
    """Group image files by their pixels.

    Args:
        paths_by_digest: The path of an image file for each content digest.

    Returns:
        A label for each file, which near-duplicates share, or -1 if it does not decode.
    """
    from scipy.cluster.hierarchy import DisjointSet

    thumbnails, indices = load_thumbnails(paths_by_digest)
    paths, decodable = list(paths_by_digest.values()), np.flatnonzero(indices >= 0)
    hashes, contrasts = np.zeros((len(paths), _HASH_FREQUENCIES**2 + 3)), np.zeros(len(paths))
    for start in range(0, len(decodable), _BATCH_SIZE):
        batch = decodable[start : start + _BATCH_SIZE]
        hashes[batch], contrasts[batch] = _compute_hashes(thumbnails[indices[batch]])

    open_detail = lru_cache(256)(lambda index: _open_detail(paths[index]))
    representatives = np.flatnonzero(contrasts >= _MIN_CONTRAST)
    groups, labels = DisjointSet(), np.where(indices >= 0, np.arange(len(paths)), -1)
    compared: set[tuple[int, int]] = set()
    # Each round joins every group to its closest match, and the next searches among one image of each group.
    while len(representatives) > 1:
        pairs = representatives[_find_candidate_pairs(hashes[representatives])]
        differences = _compute_max_differences(thumbnails, indices[pairs])
        tolerances = np.minimum(_MAX_THUMBNAIL_DIFFERENCE, _MAX_RELATIVE_DIFFERENCE * contrasts[pairs].max(axis=1))
        order = np.argsort(differences, kind="stable")
        pairs = pairs[order[(differences <= tolerances)[order]]]
        closest = np.unique(np.unique(pairs, return_index=True)[1] // 2)  # the first pair in which each image occurs
        for first, second in sorted(set(map(tuple, pairs[closest].tolist())) - compared):
            compared.add((first, second))
            if _has_same_detail(open_detail(first), open_detail(second)):
                groups.add(first)
                groups.add(second)
                groups.merge(first, second)
        for members in groups.subsets():
            labels[list(members)] = min(members)
        if (is_representative := labels[representatives] == representatives).all():
            break
        representatives = representatives[is_representative]
    return labels


def _compute_hashes(thumbnails: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each thumbnail's perceptual hash and contrast.

    The hash is pHash's low-frequency DCT coefficients, and the mean color. They are not binarized, because the bits
    of a mostly blank image are noise. The Euclidean distance is about the RMS difference of the blurred images.
    """
    basis = np.cos(np.pi * np.outer(np.arange(_HASH_FREQUENCIES), np.arange(LUMA_SIZE) + 0.5) / LUMA_SIZE)
    basis /= np.linalg.norm(basis, axis=1, keepdims=True)
    luma, color = thumbnails["luma"], thumbnails["color"]
    coefficients = (basis @ luma @ basis.T).reshape(len(luma), -1) / LUMA_SIZE
    contrasts = np.maximum(np.ptp(luma, axis=(1, 2)), np.ptp(color, axis=(1, 2)).max(axis=1))
    return np.hstack([coefficients, color.mean(axis=(1, 2)) / 3]), contrasts


def _find_candidate_pairs(hashes: np.ndarray) -> np.ndarray:
    """Return the sorted index pairs of each hash and its nearest neighbors within `_MAX_HASH_DISTANCE`."""
    from scipy.spatial import KDTree

    _, neighbors = KDTree(hashes).query(hashes, _NEIGHBOR_COUNT + 1, eps=0.5, distance_upper_bound=_MAX_HASH_DISTANCE)
    rows, columns = np.nonzero((neighbors < len(hashes)) & (neighbors != np.arange(len(hashes))[:, None]))
    return np.unique(np.sort(np.column_stack([rows, neighbors[rows, columns]])), axis=0)


def _compute_max_differences(thumbnails: np.ndarray, index_pairs: np.ndarray) -> np.ndarray:
    """Return the largest pixel difference of each pair of thumbnails."""
    differences = np.zeros(len(index_pairs), np.int16)
    for start in range(0, len(index_pairs), _BATCH_SIZE):
        first, second = thumbnails[index_pairs[start : start + _BATCH_SIZE].T]
        luma, color = (np.abs(first[name].astype(np.int16) - second[name]) for name in ("luma", "color"))
        differences[start : start + _BATCH_SIZE] = np.maximum(luma.max(axis=(1, 2)), color.max(axis=(1, 2, 3)))
    return differences


def _open_detail(path: str) -> Image.Image | None:
    """Return a file's luma, with at most `2 * _DETAIL_SIZE` pixels per side, or None if the file no longer decodes."""
    try:
        image = open_rgb(path).convert("L")
    except ZsvqaError:
        return None
    size = min(image.width, 2 * _DETAIL_SIZE), min(image.height, 2 * _DETAIL_SIZE)
    return image.resize(size, Image.Resampling.BILINEAR, reducing_gap=3)


def _has_same_detail(first: Image.Image | None, second: Image.Image | None) -> bool:
    """Compare two images at half the resolution of the smaller one, where resampling filters hardly differ."""
    if first is None or second is None:
        return False
    size = (min(first.width, second.width) + 1) // 2, (min(first.height, second.height) + 1) // 2
    pixels = [np.asarray(image.resize(size, Image.Resampling.BILINEAR), np.int16) for image in (first, second)]
    return bool(np.abs(pixels[0] - pixels[1]).max() <= _MAX_DETAIL_DIFFERENCE)
