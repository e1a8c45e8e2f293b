"""Dividing the visible GPUs among concurrent runs."""

import os
from itertools import batched

from tiankong.errors import TiankongError
from tiankong.runtime.torch_build import query_gpus

type GpuGroup = tuple[str, ...]  # values for CUDA_VISIBLE_DEVICES; empty leaves the environment unchanged


def build_gpu_groups(gpus_per_run: int) -> list[GpuGroup]:
    """Return a group for each concurrent run. There is one empty group if `gpus_per_run` is 0 or there is no GPU."""
    if gpus_per_run < 0:
        raise TiankongError(f"--gpus_per_run must be at least 0, got {gpus_per_run}")
    gpus = _list_visible_gpus()
    if not gpus or not gpus_per_run:
        return [()]
    if gpus_per_run > len(gpus):
        raise TiankongError(f"--gpus_per_run must be at most the {len(gpus)} visible GPUs, got {gpus_per_run}")
    return [group for group in batched(gpus, gpus_per_run, strict=False) if len(group) == gpus_per_run]


def _list_visible_gpus() -> list[str]:
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return query_gpus("index")
    return [gpu for gpu in map(str.strip, visible.split(",")) if gpu not in ("", "-1")]
