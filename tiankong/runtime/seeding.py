"""Seed the random generators that dropout uses."""

import numpy as np
import torch


def seed_device(device: torch.device, seed: int) -> None:
    """Seed the CPU and `device`. `torch.manual_seed` visits every backend, which is too slow for each microbatch."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


def seed_dropout(device: torch.device, *key: int) -> None:
    """Seed `device` from a hash of the integers in `key`."""
    seed_device(device, int(np.random.SeedSequence(key).generate_state(1)[0]))
