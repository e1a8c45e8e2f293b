"""What a model gives the trainer and the inference loop: microbatches, and the plan of a step."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol, runtime_checkable

import numpy as np
from torch import Tensor, nn

from tiankong.data.packing import PackedBatch


@dataclass
class Batch:
    """The base of every microbatch."""

    text: PackedBatch
    output_owners: np.ndarray  # [outputs] the blank or example of each encoder output, as an index into the step


@dataclass
class SharedTable[ChunkT]:
    """Embeddings that all microbatches of a step read. Each row is computed on one rank, in a chunk."""

    shape: tuple[int, ...]
    chunks: list[ChunkT]  # this rank's; the first keeps its activations, and the others are computed twice
    chunk_rows: list[Tensor]  # the rows of the table that each chunk gives
    embedding_ids: Tensor  # the rows of `GradCacheModel.get_shared_embedding` that the step reads, on any rank
    token_count: int  # encoded in this rank's chunks


@dataclass
class Step[BatchT: Batch]:
    microbatches: list[BatchT]  # this rank's
    item_count: int  # over all ranks; the summed losses are divided by it
    owner_count: int  # the step's blanks or examples, over all ranks
    shared: SharedTable[object] | None = None
    gold: Tensor | None = None  # [owners] each answer's row of the shared table

    @property
    def token_count(self) -> int:
        return sum(batch.text.token_count for batch in self.microbatches) + (
            self.shared.token_count if self.shared else 0
        )


@runtime_checkable
class GradCacheModel[ChunkT](Protocol):
    """A model whose steps have a `SharedTable`."""

    def compute_shared_rows(self, chunk: ChunkT) -> Tensor: ...

    def get_shared_embedding(self) -> nn.Parameter: ...


class WholeBatch:
    """The argument of `TaskModel.batch_losses`: all blanks or examples of a step, in order, on every rank."""

    def __init__(self, compute_hidden_states: Callable[[], Tensor], gold: Tensor | None) -> None:
        self._compute_hidden_states = compute_hidden_states
        self.gold = gold  # [blanks] each answer's row of the shared table, if the model has one

    @cached_property
    def hidden_states(self) -> Tensor:
        """[blanks or examples, hidden]: the mean encoder output of each. Reading it costs one more forward pass."""
        return self._compute_hidden_states()


@dataclass
class ScoringPlan[BatchT: Batch, PredictionT]:
    microbatches: list[BatchT]
    decode: Callable[[list[Tensor]], Iterable[PredictionT]]  # from each microbatch's `forward` output, on the CPU


@dataclass
class Scorer[BatchT: Batch, PredictionT]:
    """How to predict a list of examples."""

    build_plan: Callable[[range], ScoringPlan[BatchT, PredictionT]]  # for some of them; runs in a thread
    shared: Tensor | None = None  # the second argument of `forward`
