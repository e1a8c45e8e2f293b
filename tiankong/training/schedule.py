"""The examples and the learning rate of each step. Both follow from the step's index, so a run resumes anywhere."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from tiankong.core.stage import Stage
from tiankong.data.examples import Example

MAX_SHUFFLED_EXAMPLES = 1 << 21  # a larger epoch's order is computed for each step, with no array of all indices
FEISTEL_ROUNDS = 6
HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


@dataclass
class Schedule[ExampleT: Example]:
    """Stages one after another. Step indices count from 0 across them."""

    stages: Sequence[Stage[ExampleT]]
    warmup_ratio: float
    seed: int
    scheduler_type: str = "linear"
    is_legacy: bool = False  # a run that 0.4.0 began shuffles an array, whatever its size

    @property
    def step_count(self) -> int:
        return sum(stage.step_count for stage in self.stages)

    @property
    def character_count(self) -> float:
        return sum(stage.characters_per_step * stage.step_count for stage in self.stages)

    def get_work_fraction(self, step_count: int) -> float:
        """Return the fraction of the run's characters in its first `step_count` steps."""
        character_count = 0.0
        for stage in self.stages:
            character_count += stage.characters_per_step * min(max(step_count, 0), stage.step_count)
            step_count -= stage.step_count
        return character_count / self.character_count

    def locate_step(self, step_index: int) -> tuple[Stage[ExampleT], int]:
        """Return the step's stage and its index there."""
        for stage in self.stages:
            if step_index < stage.step_count:
                return stage, step_index
            step_index -= stage.step_count
        raise IndexError(step_index)

    def get_examples(self, step_index: int) -> list[ExampleT]:
        stage, step_index = self.locate_step(step_index)
        epoch, batch_index = divmod(step_index, stage.steps_per_epoch)
        start = batch_index * stage.batch_size
        if self.is_legacy or stage.probabilities is not None or stage.epoch_size <= MAX_SHUFFLED_EXAMPLES:
            indices = _shuffle_epoch(epoch, stage, self.seed)[start : start + stage.batch_size]
        else:
            positions = np.arange(start, min(start + stage.batch_size, stage.epoch_size))
            indices = _permute_indices(positions, stage.epoch_size, np.random.default_rng([self.seed, epoch]))
        return [stage.examples[index] for index in indices.tolist()]

    def get_learning_rate_multiplier(self, step_index: int) -> float:
        """Warm up linearly, then decay as `scheduler_type` specifies. No step has a multiplier of zero."""
        stage, step_index = self.locate_step(step_index)
        warmup_steps = round(stage.step_count * self.warmup_ratio)
        if step_index < warmup_steps:
            return stage.learning_rate_multiplier * ((step_index + 1) / warmup_steps)
        remaining = (stage.step_count - step_index) / (stage.step_count - warmup_steps)
        decays = {"linear": remaining, "cosine": math.sin(remaining * math.pi / 2) ** 2, "constant": 1}
        return stage.learning_rate_multiplier * decays[self.scheduler_type]


def _permute_indices(indices: np.ndarray, size: int, generator: np.random.Generator) -> np.ndarray:
    """Map `indices` through a random permutation of range(size): a Feistel network with cycle walking."""
    half_bits = max(1, math.ceil((size - 1).bit_length() / 2))
    keys = generator.integers(1 << 64, size=FEISTEL_ROUNDS, dtype=np.uint64)
    values, is_pending = indices.astype(np.uint64), np.ones(len(indices), bool)
    while is_pending.any():
        left, right = np.divmod(values[is_pending], np.uint64(1 << half_bits))
        for key in keys:
            mixed = (right + key) * HASH_MULTIPLIER
            left, right = right, left ^ ((mixed ^ (mixed >> 32)) * HASH_MULTIPLIER >> (64 - half_bits))
        values[is_pending] = left << half_bits | right
        is_pending = values >= size
    return values


@lru_cache(maxsize=1)
def _shuffle_epoch(epoch: int, stage: Stage[Example], seed: int) -> np.ndarray:
    generator = np.random.default_rng([seed, epoch])
    if stage.probabilities is None:
        return generator.permutation(len(stage.examples))
    priorities = np.where(stage.probabilities < 1, generator.random(len(stage.examples)) / stage.probabilities, -1)
    return generator.permutation(np.argsort(priorities, kind="stable")[: stage.epoch_size])
