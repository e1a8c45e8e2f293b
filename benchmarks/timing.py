"""Clocks and memory for the benchmarks."""

import multiprocessing
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext

import torch


def run_in_new_process[T, R](function: Callable[[T], R], argument: T) -> R:
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, argument).result()


def measure_seconds(work: Callable[[], object], *, profile: bool = False) -> float:
    """Time `work` until the device is idle. With `profile`, print the most expensive operators to stderr."""

    def read_clock() -> float:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return time.perf_counter()

    with torch.profiler.profile() if profile else nullcontext() as profiler:
        start = read_clock()
        work()
        seconds = read_clock() - start
    if profiler:
        order = "self_device_time_total" if torch.cuda.is_available() else "self_cpu_time_total"
        print(profiler.key_averages().table(sort_by=order, row_limit=25), file=sys.stderr)
    return seconds


def get_peak_gigabytes() -> float:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_reserved() / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
