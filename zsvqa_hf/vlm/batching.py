"""Assigning rows to batches, so that the rows of a batch share images."""

from collections.abc import Callable, Hashable, Sequence
from itertools import chain
from typing import Any, Generic, TypeVar

import numpy as np
import torch

from zsvqa_hf.io.progress import split_batches
from zsvqa_hf.runtime.devices import is_out_of_memory
from zsvqa_hf.vlm.prompting import group_indices

T = TypeVar("T")

MAX_ROWS_PER_SEQUENCE = 32  # attention is quadratic in the length of a packed sequence

_DEFAULT_TOKEN_BUDGET = 2048  # where free memory is unknown; a CPU gains nothing from larger batches
_MAX_TOKEN_BUDGET = 65_536
_MEMORY_FRACTION = 0.5  # of free memory; the rest is for the vision tower, logits and masks


def get_free_memory(device: torch.device) -> int | None:
    """Return the bytes that this process can still allocate on a CUDA device, or None for another device."""
    if device.type != "cuda":
        return None
    cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached_bytes


def compute_token_budget(model: Any) -> int:
    """Return the tokens of one inference batch. It is a power of two, so that it rarely differs between runs."""
    if (free_bytes := get_free_memory(model.device)) is None:
        return _DEFAULT_TOKEN_BUDGET
    config = model.config.get_text_config()
    key_value_heads = getattr(config, "num_key_value_heads", None)
    key_value_fraction = key_value_heads / config.num_attention_heads if key_value_heads else 1
    # The keys and values of every layer, and the activations of one layer.
    values_per_token = config.hidden_size * (2 * getattr(config, "num_hidden_layers", 32) * key_value_fraction + 32)
    token_count = int(_MEMORY_FRACTION * free_bytes / (values_per_token * model.dtype.itemsize))
    return min(1 << max(token_count.bit_length() - 1, 0), _MAX_TOKEN_BUDGET)


def batch_by_tokens(
    images: Sequence[Hashable], row_lengths: Sequence[int], prefix_length: int, token_budget: int
) -> list[list[int]]:
    """Split the row indices into batches of at most `token_budget` tokens, including padding.

    Args:
        images: The image of each row.
        row_lengths: The tokens of each row that it does not share.
        prefix_length: The tokens that the rows of one image share, or 0 if each row is its own sequence.
        token_budget: The limit. A sequence that exceeds it is a batch of its own.
    """
    sequence_size = MAX_ROWS_PER_SEQUENCE if prefix_length else 1
    batches: list[list[int]] = []
    sequence_count = width = 0
    # Images with equally many rows are adjacent, which minimizes padding.
    for image_rows in sorted(group_indices(images).values(), key=len, reverse=True):
        for rows in split_batches(image_rows, sequence_size):
            length = prefix_length + sum(row_lengths[row] for row in rows)
            if not batches or (sequence_count + 1) * max(width, length) > token_budget:
                batches.append([])
                sequence_count = width = 0
            batches[-1] += rows
            sequence_count, width = sequence_count + 1, max(width, length)
    return batches


def shuffle_by_image(images: np.ndarray, group_size: int, batch_size: int, rng: np.random.Generator) -> np.ndarray:
    """Return a random order of the rows for one epoch, in groups of at most `group_size` rows of one image."""
    order = rng.permutation(len(images))
    groups = [
        group for rows in group_indices(images[order].tolist()).values() for group in split_batches(rows, group_size)
    ]
    # Full groups come first, so that batch boundaries do not split them. The batches are then shuffled.
    groups = sorted((groups[index] for index in rng.permutation(len(groups))), key=lambda rows: len(rows) < group_size)
    order = order[list(chain.from_iterable(groups))]
    full_length = len(order) - len(order) % batch_size
    return np.concatenate([rng.permutation(order[:full_length].reshape(-1, batch_size)).ravel(), order[full_length:]])


class MemoryBackoff(Generic[T]):
    """Applies a function to batches of rows, and halves its batch size whenever memory runs out."""

    def __init__(self, function: Callable[[list[int]], list[T]]) -> None:
        self._function = function
        self._max_row_count: int | None = None

    def __call__(self, rows: list[int]) -> list[T]:
        results: list[T] = []
        while pending_rows := rows[len(results) :][: self._max_row_count]:
            try:
                results += self._function(pending_rows)
            except (MemoryError, RuntimeError) as error:
                if len(pending_rows) == 1 or not is_out_of_memory(error):
                    raise
                self._max_row_count = len(pending_rows) // 2
        return results
