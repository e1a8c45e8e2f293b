"""A stage of training."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from tiankong.core.batches import Step
from tiankong.data.examples import Example
from tiankong.runtime.distributed import DistributedContext

LENGTH_SAMPLE_SIZE = 1000


class CachedFeatures[ExampleT: Example](Protocol):
    """The steps of a stage whose backbone is frozen, so that each example is encoded once."""

    def fill_cache(self, examples: Sequence[ExampleT], context: DistributedContext) -> None: ...

    def build_step(self, examples: Sequence[ExampleT], context: DistributedContext, step_index: int) -> Step[Any]: ...


@dataclass(eq=False)
class Stage[ExampleT: Example]:
    """Some epochs over one set of examples, with its own warm-up and decay."""

    examples: Sequence[ExampleT]
    batch_size: int
    epochs: float
    max_steps: int = 0  # overrides `epochs`
    learning_rate_multiplier: float = 1.0
    name: str = ""  # for the log, if a run has several stages
    probabilities: np.ndarray | None = None  # of each example to be in an epoch, if not all are
    features: CachedFeatures[ExampleT] | None = None  # only the first stage may have them
    interpolation_ratio: float = 1.0  # of the stage's updates that best/ keeps; below 1 only after cached features

    @cached_property
    def epoch_size(self) -> int:
        return len(self.examples) if self.probabilities is None else round(self.probabilities.sum())

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.epoch_size / self.batch_size)

    @property
    def step_count(self) -> int:
        return self.max_steps or math.ceil(round(self.epochs * self.steps_per_epoch, 6))

    @cached_property
    def characters_per_step(self) -> float:
        """The measure of a step's work. An example with cached features costs about as much as one character."""
        if self.features:
            return min(self.batch_size, len(self.examples))
        sample = self.examples[:: math.ceil(len(self.examples) / LENGTH_SAMPLE_SIZE)]
        return min(self.batch_size, len(self.examples)) * sum(1 + len(row.text) for row in sample) / len(sample)
