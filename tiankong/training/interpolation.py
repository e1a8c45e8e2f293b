"""Evaluating and saving a model that lies between a stage's start and its current parameters (WiSE-FT)."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor


def copy_to_cpu(parameters: Sequence[Tensor]) -> list[Tensor]:
    return [parameter.detach().to("cpu", copy=True) for parameter in parameters]


@contextmanager
def interpolate_parameters(
    parameters: Sequence[Tensor], initial_values: Sequence[Tensor], ratio: float
) -> Iterator[None]:
    """Scale the change of each parameter from its initial value by `ratio`, and restore it exactly on exit.

    The updates are in place, since the optimizer and CUDA graphs hold the parameters' addresses.
    """
    current_values = copy_to_cpu(parameters)
    _assign_values(
        parameters, [start.lerp(end, ratio) for start, end in zip(initial_values, current_values, strict=True)]
    )
    try:
        yield
    finally:
        _assign_values(parameters, current_values)


@torch.no_grad()
def _assign_values(parameters: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    for parameter, value in zip(parameters, values, strict=True):
        parameter.copy_(value)
