"""Dropout that is fast on a CPU too."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor


def apply_dropout(values: Tensor, probability: float) -> Tensor:
    """Apply dropout as `F.dropout` does, with a mask that torch's seed determines."""
    if not _needs_cpu_mask(values, probability):
        return F.dropout(values, probability)
    return (values * draw_keep_mask(values, probability)).mul_(1 / (1 - probability))


def add_with_dropout(residual: Tensor, values: Tensor, probability: float) -> Tensor:
    """Return `residual + apply_dropout(values, probability)`, on a CPU in one pass over the memory."""
    if not _needs_cpu_mask(values, probability):
        return residual + F.dropout(values, probability)
    return torch.addcmul(residual, values, draw_keep_mask(values, probability), value=1 / (1 - probability))


def draw_keep_mask(values: Tensor, probability: float) -> Tensor:
    """Return a CPU tensor like `values` that is 0 with `probability`, and otherwise 1."""
    # torch's CPU generator draws once per value. One 64-bit draw of numpy's serves four, exact to 2^-16.
    generator = np.random.SFC64(int(torch.randint(2**62, ())))
    draws = generator.random_raw((values.numel() + 3) // 4).view(np.uint16)[: values.numel()]
    is_kept = torch.from_numpy((draws >= round(probability * 2**16)).view(np.uint8))
    return is_kept.view(values.shape).to(values.dtype)


def _needs_cpu_mask(values: Tensor, probability: float) -> bool:
    return values.is_cpu and not torch.compiler.is_compiling() and 0 < probability < 1
