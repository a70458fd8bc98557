"""Creating the `Accelerator` of a job."""

import atexit
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch.distributed as dist
from accelerate import Accelerator
from accelerate.state import AcceleratorState, PartialState, is_initialized
from accelerate.utils import DistributedDataParallelKwargs, DistributedType, GradScalerKwargs

from zsvqa_hf.errors import ZsvqaError
from zsvqa_hf.runtime.collectives import get_object_group
from zsvqa_hf.runtime.devices import PRECISION_NAMES, get_default_device, get_half_dtype, is_out_of_memory

_INITIAL_LOSS_SCALE = 256.0  # for fp16; torch's default of 65,536 overflows, which skips a run's first steps


def start_accelerator(
    *, fp32: bool = False, log_with: list[str] | None = None, logs: Path | None = None
) -> Accelerator:
    """Create an accelerator on the default device, with mixed precision where it is native.

    Args:
        fp32: Disable mixed precision.
        log_with: The names of Accelerate trackers.
        logs: The directory to which the trackers write.
    """
    device, precision = get_default_device(), None
    # Accelerate fixes the precision once per process. Its launcher sets "no" by default.
    if not is_initialized() and os.environ.get("ACCELERATE_MIXED_PRECISION", "no") == "no":
        precision = PRECISION_NAMES[half_dtype] if (half_dtype := get_half_dtype(device)) else "no"
    # Buffers never change in training, and some are large. Accelerate knows only the option's older name.
    warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated", FutureWarning)
    ddp_options = DistributedDataParallelKwargs(broadcast_buffers=False, gradient_as_bucket_view=True)
    accelerator = Accelerator(
        cpu=device.type == "cpu",
        mixed_precision=precision,
        kwargs_handlers=[ddp_options, GradScalerKwargs(init_scale=_INITIAL_LOSS_SCALE)],
        log_with=log_with,
        project_dir=logs and str(logs),
    )
    if accelerator.use_distributed:
        get_object_group()  # a collective call, so every rank must make it here
    if fp32:
        accelerator.native_amp, accelerator.scaler = False, None
    return accelerator


@contextmanager
def open_accelerator(**options: Any) -> Iterator[Accelerator]:
    """Wrap `start_accelerator(**options)` for one job, and convert out-of-memory errors to `ZsvqaError`.

    The process group is destroyed at exit only on success; after an error that would deadlock.
    """
    accelerator = start_accelerator(**options)
    atexit.unregister(_destroy_process_group)
    try:
        yield accelerator
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise ZsvqaError(
            f"The {accelerator.device.type} ran out of memory. Pass a smaller `batch_size=`, or in training a larger "
            "`gradient_accumulation=`, or `gradient_checkpointing=True` for a generative model."
        ) from None
    atexit.register(_destroy_process_group)


@contextmanager
def detach_from_ranks() -> Iterator[None]:
    """Make Accelerate treat this rank as a single process on its device, so that it can train a run alone."""
    single_process = {"distributed_type": DistributedType.NO, "num_processes": 1, "process_index": 0}
    states = [PartialState(), AcceleratorState()]  # each is a view of state that the whole process shares
    originals = [{name: getattr(state, name) for name in single_process} for state in states]
    try:
        for state in states:
            vars(state).update(single_process)
        yield
    finally:
        for state, original in zip(states, originals, strict=True):
            vars(state).update(original)


def _destroy_process_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
