"""Distributing a step's examples over ranks and microbatches, and moving batches to the device."""

import copy
import dataclasses
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import cast

import torch
from torch import Tensor


def select_rank_indices(sizes: Sequence[int], rank: int = 0, world_size: int = 1) -> list[int]:
    """Return the items of `rank`. Each item, largest first, goes to the rank with the smallest load so far."""
    order = sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True)
    if world_size == 1:
        return order
    loads, indices = [0] * world_size, []
    for index in order:
        owner = loads.index(min(loads))
        loads[owner] += sizes[index]
        if owner == rank:
            indices.append(index)
    return indices


def split_by_tokens[T](items: Iterable[T], count_tokens: Callable[[T], int], max_tokens: int) -> Iterator[list[T]]:
    """Yield consecutive groups of at most `max_tokens`. A larger item forms a group by itself."""
    group: list[T] = []
    group_tokens = 0
    for item in items:
        item_tokens = count_tokens(item)
        if group and group_tokens + item_tokens > max_tokens:
            yield group
            group, group_tokens = [], 0
        group.append(item)
        group_tokens += item_tokens
    if group:
        yield group


def prefetch[T, R](prepare: Callable[[T], R], items: Iterable[T], depth: int = 1) -> Iterator[R]:
    """Map `prepare` over `items`, computing the next `depth` results in a thread."""
    with ThreadPoolExecutor(1) as pool:
        pending: deque[Future[R]] = deque()
        for item in items:
            pending.append(pool.submit(prepare, item))
            if len(pending) > depth:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def pin_memory[T](batch: T, device: torch.device) -> T:
    """Pin the tensors of `batch` if `device` is a GPU, so that copying them doesn't block."""
    if device.type != "cuda":
        return batch
    with torch.cuda.device(device):  # a new thread starts on GPU 0, and would create a context there
        return _map_tensors(batch, Tensor.pin_memory)


def move_to_device[T](batch: T, device: torch.device) -> T:
    return batch if device.type == "cpu" else _map_tensors(batch, lambda tensor: tensor.to(device, non_blocking=True))


def _map_tensors[T](value: T, convert: Callable[[Tensor], Tensor]) -> T:
    """Convert the tensors in nested lists and dataclasses."""
    if isinstance(value, Tensor):
        return cast(T, convert(value))
    if isinstance(value, list) and value and not isinstance(value[0], int):
        return cast(T, [_map_tensors(item, convert) for item in value])
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        result = copy.copy(value)
        vars(result).update({name: _map_tensors(item, convert) for name, item in vars(value).items()})
        return result
    return value
