"""Collectives over Python objects, which also propagate errors between ranks."""

import atexit
from collections.abc import Callable
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch.distributed as dist
import torch.distributed.nn  # noqa: F401  # if imported later, its default arguments keep the process group alive
from accelerate import Accelerator, PartialState

from zsvqa_hf.errors import ZsvqaError

T = TypeVar("T")


_TIMEOUT = timedelta(days=7)  # one machine may have a full cache while another encodes every image


def is_distributed() -> bool:
    """Return whether this process shares its current job with other ranks."""
    return dist.is_initialized() and PartialState().use_distributed


def gather_objects(value: T) -> list[T]:
    """Return every process's `value`, in rank order."""
    if not is_distributed():
        return [value]
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value, group=get_object_group())
    return values


def run_on_all_ranks(function: Callable[[], T]) -> list[T]:
    """Call `function` on every rank. Each returns all results, or raises the first `ZsvqaError` or `OSError`."""
    outcome: tuple[Any, Exception | None]
    try:
        outcome = function(), None
    except (ZsvqaError, OSError) as error:
        outcome = None, error
    results, failures = zip(*gather_objects(outcome), strict=True)
    if failure := next(filter(None, failures), None):
        raise failure
    return list(results)


def run_on_main_rank(accelerator: Accelerator, function: Callable[[], T]) -> T:
    """Call `function` on the main rank. Every rank returns its result, or raises its error."""
    results: list[Any] = run_on_all_ranks(lambda: function() if accelerator.is_main_process else None)
    return results[0]


@cache
def get_object_group() -> Any:
    """Return a Gloo group. NCCL times out after ten minutes; Gloo can wait, and still detects a dead peer."""
    group = dist.new_group(backend="gloo", timeout=_TIMEOUT)
    atexit.register(_close_object_group)
    return group


def _close_object_group() -> None:
    """Stop the group's threads, also after an error. This does not wait for other processes.

    The threads live until the group's last reference is dropped, and one that frees a tensor at exit aborts Python.
    """
    if dist.is_initialized():
        dist.destroy_process_group(get_object_group())
    get_object_group.cache_clear()
