"""Collins and Duffy's subset-tree kernel, for all pairs of many trees.

The fragments that two nodes share depend only on the subtrees under them, and sentences share most of their
subtrees. So a tree is compared once with each distinct subtree of the forest, and its kernel with another tree is
then a sum of look-ups.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numba
import numpy as np
from threadpoolctl import threadpool_limits

from zsvqa_hf.profiling.trees import Forest

RESAMPLE_COUNT = 1000
_BLOCK_ROWS = 128
_MAX_CONCURRENT_BLOCKS = 8


@dataclass(frozen=True)
class Similarity:
    """Statistics of the normalized kernel over all pairs of distinct trees."""

    mean: float
    deviation: float
    pair_count: int
    resampled_means: np.ndarray  # the mean of each bootstrap resample of the trees


def compute_kernel_matrix(forest: Forest, *, decay: float = 1) -> np.ndarray:
    """Compute the unnormalized kernel of every pair of trees."""
    lower = _compute_kernel_rows(forest, 0, forest.size, float(decay))
    return lower + np.tril(lower, -1).T


def compute_similarity(forest: Forest, *, decay: float = 1, seed: int = 0) -> Similarity:
    """Summarize the normalized kernel over all pairs, in memory that is linear in the number of trees."""
    size = forest.size
    pair_count = size * (size - 1) // 2
    bootstrap_weights = _draw_bootstrap_weights(size, seed)
    scale = np.zeros(size)

    def compute_block(start: int) -> np.ndarray:
        rows = _compute_kernel_rows(forest, start, min(start + _BLOCK_ROWS, size), float(decay))
        self_kernels = rows.diagonal(start)
        # A tree that is a single leaf has no fragments, and similarity 0 to every tree.
        np.divide(1, np.sqrt(self_kernels), out=scale[start : start + len(rows)], where=self_kernels > 0)
        return rows

    def sum_block(start: int, rows: np.ndarray) -> np.ndarray:
        """Sum the similarities, their squares and each resample. `scale` must be set for all earlier blocks."""
        end = start + len(rows)
        np.fill_diagonal(rows[:, start:], 0)
        rows *= scale[:end]
        rows *= scale[start:end, None]
        resampled = (bootstrap_weights[start:end] * (rows.astype(np.float32) @ bootstrap_weights[:end])).sum(
            0, dtype=np.float64
        )
        return np.append([rows.sum(), np.einsum("ij,ij->", rows, rows)], resampled)

    sums = np.zeros(2 + RESAMPLE_COUNT)
    starts = range(0, size, _BLOCK_ROWS)
    # BLAS threads would busy-wait and compete with the pool.
    with threadpool_limits(1, "blas"), ThreadPoolExecutor(min(_MAX_CONCURRENT_BLOCKS, os.cpu_count() or 1)) as pool:
        for first in range(0, len(starts), _MAX_CONCURRENT_BLOCKS):
            group = starts[first : first + _MAX_CONCURRENT_BLOCKS]
            sums += sum(pool.map(sum_block, group, list(pool.map(compute_block, group))))
    total, squares, resampled = sums[0], sums[1], sums[2:]

    # Exclude the pairs of a tree with its own duplicates in a resample.
    resampled_pair_counts = (
        size**2 - np.einsum("ij,ij->j", bootstrap_weights, bootstrap_weights, dtype=np.float64)
    ) / 2
    mean = total / pair_count
    variance = max(0.0, squares - pair_count * mean**2) / max(1, pair_count - 1)
    means = resampled[resampled_pair_counts > 0] / resampled_pair_counts[resampled_pair_counts > 0]
    return Similarity(float(mean), float(variance**0.5), pair_count, means)


def _draw_bootstrap_weights(size: int, seed: int) -> np.ndarray:
    """Return how often each tree is drawn in each resample, with shape [trees, resamples]."""
    rng = np.random.default_rng(seed)
    bootstrap_weights = np.empty((size, RESAMPLE_COUNT), np.float32)
    for column in bootstrap_weights.T:
        column[:] = np.bincount(rng.integers(size, size=size), minlength=size)
    return bootstrap_weights


@numba.njit(nogil=True, cache=True)
def _compute_kernel_rows(forest: Forest, start: int, end: int, decay: float) -> np.ndarray:
    """Compute rows `start` to `end` of the kernel matrix's lower triangle, including the diagonal."""
    nodes, tree_starts, children, child_starts, production_starts, production_ends, first_tree = forest
    rows = np.zeros((end - start, end))
    # For each subtree of the forest, the weighted count of fragments at its root that occur in the current tree.
    fragment_counts = np.zeros(len(production_starts))
    # One segment per node of the current tree: the fragments that it shares with each subtree of its production.
    segments = np.empty(0)
    offset = np.zeros(len(production_starts), np.int64)  # of a node's segment in `shared`
    width = np.zeros(len(production_starts), np.int64)  # of that segment, which omits the subtrees of later trees

    for tree in range(start, end):
        tree_nodes = nodes[tree_starts[tree] : tree_starts[tree + 1]]
        capacity = 0
        for node in tree_nodes:
            width[node] = np.searchsorted(first_tree[production_starts[node] : production_ends[node]], tree + 1)
            offset[node] = capacity
            capacity += int(width[node])
        if capacity > len(segments):
            segments = np.empty(capacity)

        for node in tree_nodes:
            first, arity = production_starts[node], child_starts[node + 1] - child_starts[node]
            segment = segments[offset[node] : offset[node] + width[node]]
            segment[:] = decay
            for position in range(arity):
                child = children[child_starts[node] + position]
                if child < 0:
                    continue
                child_first, child_segment = (
                    production_starts[child],
                    segments[offset[child] : offset[child] + width[child]],
                )
                other_children = children[child_starts[first] + position :]
                for index in range(len(segment)):
                    # With an unsigned index, one comparison checks both bounds.
                    child_index = np.uint64(other_children[np.uint64(index * arity)] - child_first)
                    if child_index < np.uint64(len(child_segment)):
                        segment[index] *= 1 + child_segment[child_index]
            sums = fragment_counts[first : first + len(segment)]
            for index in range(len(segment)):
                sums[index] += segment[index]

        for other in range(tree + 1):
            kernel = 0.0
            for position in range(tree_starts[other], tree_starts[other + 1]):
                kernel += fragment_counts[np.uint32(nodes[np.uint64(position)])]
            rows[tree - start, other] = kernel
        for node in tree_nodes:
            fragment_counts[production_starts[node] : production_starts[node] + width[node]] = 0
    return rows
