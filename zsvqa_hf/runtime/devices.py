"""Selecting the device and the floating-point precision."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from accelerate.state import PartialState, is_initialized

PRECISION_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}


def get_default_device() -> torch.device:
    """Return this process's GPU, or the CPU if there is none."""
    if is_initialized():
        return PartialState().device
    if not torch.accelerator.is_available() or os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true"):
        return torch.device("cpu")
    return torch.device(torch.accelerator.current_accelerator() or "cpu")


def get_half_dtype(device: torch.device) -> torch.dtype | None:
    """Return the device's native 16-bit dtype, if any. An emulated one would be slower than fp32."""
    if device.type == "cuda":
        native_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        return (
            torch.bfloat16 if native_bf16 and os.environ.get("ACCELERATE_MIXED_PRECISION") != "fp16" else torch.float16
        )
    if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported():
        return torch.bfloat16
    return None


def get_frozen_dtype(device: torch.device) -> torch.dtype:
    """Return the dtype in which frozen models run on `device`."""
    return get_half_dtype(device) or torch.float32


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` reports a failed allocation, on a device or on the host."""
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)


def is_cpu_lstm_autocast_unsupported() -> bool:
    """Return whether CPU autocast is on with a dtype for which oneDNN has no LSTM kernel on this CPU."""
    if not (torch.is_autocast_enabled("cpu") and torch.backends.mkldnn.is_available()):
        return False
    return torch.get_autocast_dtype("cpu") != torch.bfloat16 or not torch.ops.mkldnn._is_mkldnn_bf16_supported()


def disable_unsupported_onednn() -> AbstractContextManager[None]:
    """Select torch's own kernels where autocast would pass an `nn.LSTM` to oneDNN in an unsupported dtype."""
    if not is_cpu_lstm_autocast_unsupported():
        return nullcontext()
    return torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)


@contextmanager
def disable_tf32() -> Iterator[None]:
    """Keep cuDNN from rounding float32 to TF32, as it does by default in an LSTM."""
    cudnn = torch.backends.cudnn
    with cudnn.flags(cudnn.enabled, cudnn.benchmark, deterministic=cudnn.deterministic, allow_tf32=False):
        yield
