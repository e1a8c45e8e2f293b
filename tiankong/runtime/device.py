"""Select the device and the precision."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from tiankong.errors import TiankongError, get_first_line
from tiankong.runtime.torch_build import format_install_advice, query_gpus

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def select_device() -> torch.device:
    """Return this process's GPU, or the CPU if there is none."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    index, gpu_count = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())), torch.cuda.device_count()
    if index >= gpu_count:
        raise TiankongError(f"more processes than the {gpu_count} visible GPUs (LOCAL_RANK is {index}); lower NPROC")
    torch.cuda.set_device(index)
    try:
        torch.ones(1, device=index).add_(1).item()
    except RuntimeError as error:
        raise TiankongError(
            f"torch can't run on GPU {index}: {get_first_line(error)}. {format_install_advice()}"
        ) from None
    return torch.device("cuda", index)


def reject_unusable_gpus() -> None:
    """Raise if the machine has GPUs that torch can't use: a silent fallback to the CPU would train for weeks."""
    if not torch.cuda.is_available() and query_gpus("driver_version"):
        raise TiankongError(
            f"this machine has GPUs that torch {torch.__version__} can't use. {format_install_advice()}"
        )


def select_precision(requested: str, device: torch.device) -> str:
    if requested != "auto":
        return requested
    if device.type == "cuda":
        # torch.cuda.is_bf16_supported() would count slow emulation.
        major, _ = torch.cuda.get_device_capability(device)
        return "bf16" if major >= 8 else "fp16" if major == 7 else "fp32"
    return "bf16" if torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported() else "fp32"


def configure_allocator() -> None:
    """Stop glibc from returning each large tensor's memory to the kernel, only to fault its pages in again."""
    # oneDNN compiles a kernel for each shape. The layers of a microbatch share kernels, but microbatches seldom do,
    # and cache entries that outlive a microbatch fragment the heap without bound.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "64")
    os.environ.setdefault("LRU_CACHE_CAPACITY", "1")
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**30)


@contextmanager
def translate_out_of_memory(max_microbatch_tokens: int) -> Iterator[None]:
    """Turn an out-of-memory error into a `TiankongError` that names the flag to lower."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not isinstance(error, torch.OutOfMemoryError | MemoryError) and "can't allocate memory" not in str(error):
            raise
        raise TiankongError(
            f"out of memory: lower --max_tokens_per_pass (now {max_microbatch_tokens}), "
            "which changes only speed and rounding"
        ) from None
