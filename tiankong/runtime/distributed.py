"""Collective operations over the processes that torchrun starts. With one process they are no-ops."""

import atexit
import ctypes
import os
import signal
import sys
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.nn  # imported later, its default arguments would keep the process group alive

from tiankong.errors import TiankongError

LAUNCHER_VARIABLE = "TIANKONG_LAUNCHER_PID"


@dataclass(frozen=True)
class DistributedContext:
    rank: int = 0
    size: int = 1

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def sum_across_ranks(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def reduce_min(self, value: int) -> int:
        """Return the minimum over the ranks. It goes over gloo, so it doesn't wait for a GPU."""
        tensor = torch.tensor(value)
        if self.size > 1:
            dist.all_reduce(tensor, dist.ReduceOp.MIN)
        return int(tensor)

    def gather[T](self, value: T) -> list[T]:
        """Return every rank's `value`, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def run_on_all_ranks[T](self, action: Callable[[], T]) -> T:
        """Run `action` on all ranks. If it fails on any, it fails on all, so that none is left waiting."""
        failure = None
        try:
            result = action()
        except (TiankongError, OSError) as error:
            failure = error
        for rank_failure in self.gather(failure):
            if rank_failure is not None:
                raise rank_failure
        return result

    def run_on_rank_zero[T](self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0 and give all ranks its result or its error, so that only rank 0 needs the disk."""
        result: list[Any] = [self.run_on_all_ranks(action if self.is_rank_zero else lambda: None)]
        if self.size > 1:
            dist.broadcast_object_list(result)
        return result[0]


def init_distributed(device: torch.device) -> DistributedContext:
    """Join the process group that torchrun's environment variables describe, if any."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        return DistributedContext()
    if not dist.is_initialized():
        if sys.platform == "linux" and "TORCHELASTIC_RUN_ID" in os.environ:
            set_parent_death_signal = 1  # or the workers would outlive a killed torchrun and hold their GPUs
            ctypes.CDLL(None).prctl(set_parent_death_signal, signal.SIGKILL)
            if os.environ.get(LAUNCHER_VARIABLE, str(os.getppid())) != str(os.getppid()):
                sys.exit(1)  # the launcher was killed before the prctl call
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, timeout=timedelta(hours=1))
        # Ends gloo's threads. One that still frees a tensor when Python shuts down aborts the process.
        atexit.register(dist.destroy_process_group)
    return DistributedContext(dist.get_rank(), dist.get_world_size())
