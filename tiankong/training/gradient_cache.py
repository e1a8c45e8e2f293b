"""Gradient caching (Gao et al. 2021): embeddings that span microbatches and ranks, in bounded memory.

The losses read a leaf tensor and add to its gradient, which then goes back through the network once.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tiankong.core.batches import Batch, GradCacheModel, SharedTable
from tiankong.core.model import AnyModel
from tiankong.runtime.distributed import DistributedContext

type SeedFunction = Callable[[int], None]  # seeds dropout for a chunk, so that its recomputation has the same masks


class SharedTableCache:
    """The `SharedTable` of a step."""

    def __init__(
        self, model: AnyModel, table: SharedTable[object], context: DistributedContext, seed_chunk: SeedFunction
    ) -> None:
        self.model, self.table, self.context, self.seed_chunk = model, table, context, seed_chunk
        self.values = torch.zeros(table.shape, device=model.device)
        self._rows: Tensor | None = None
        # With gradients on, since compiled kernels without them may draw other dropout masks. Chunk 0 stays alive.
        for index in reversed(range(len(table.chunks))):
            self._rows = None
            self._rows = self._compute_chunk(index)
            self.values.index_copy_(0, table.chunk_rows[index], self._rows.detach())
        context.sum_across_ranks(self.values).requires_grad_()

    def backward(self) -> None:
        gradient = _sum_gradient(self.values, self.context)
        for index, row_indices in enumerate(self.table.chunk_rows):
            rows, self._rows = self._compute_chunk(index) if self._rows is None else self._rows, None
            rows.backward(gradient.index_select(0, row_indices))

    def _compute_chunk(self, index: int) -> Tensor:
        self.seed_chunk(index)
        model: GradCacheModel[object] = self.model  # type: ignore[assignment]
        with self.model.autocast():
            return model.compute_shared_rows(self.table.chunks[index]).float()


class HiddenStateCache:
    """The mean encoder output of each blank or example of a step, computed only if a loss reads it."""

    def __init__(
        self,
        model: AnyModel,
        microbatches: Sequence[Batch],
        owner_count: int,
        context: DistributedContext,
        seed_microbatch: SeedFunction,
    ) -> None:
        self.model, self.microbatches, self.owner_count = model, microbatches, owner_count
        self.context, self.seed_microbatch = context, seed_microbatch
        self._sums: Tensor | None = None
        self._gradient: Tensor | None = None

    def compute_means(self) -> Tensor:
        device = self.model.device
        totals = torch.zeros(self.owner_count, self.model.backbone.config.hidden_size + 1, device=device)
        with torch.random.fork_rng([device] if device.type == "cuda" else []):  # the caller's draws match on all ranks
            for index, batch in enumerate(self.microbatches):
                self.seed_microbatch(index)
                with self.model.autocast():
                    hidden_states = self.model.encode(batch.text).detach().float()
                # The last column counts each owner's outputs.
                totals.index_add_(0, self._get_owners(batch), torch.nn.functional.pad(hidden_states, (0, 1), value=1.0))
        self.context.sum_across_ranks(totals)
        self._sums = totals[:, :-1].clone().requires_grad_()
        return self._sums / totals[:, -1:].clamp(min=1)

    def reduce_gradient(self) -> None:
        if self._sums is not None:
            self._gradient = _sum_gradient(self._sums, self.context)

    def compute_surrogate(self, batch: Batch) -> Tensor | None:
        """Return a scalar that passes the cached gradient into the encoder, whose output `losses` then reuses."""
        if self._gradient is None:
            return None
        hidden_states = self.model.precomputed_states[id(batch.text)] = self.model.encode(batch.text)
        return (hidden_states * self._gradient.index_select(0, self._get_owners(batch))).sum()

    def _get_owners(self, batch: Batch) -> Tensor:
        return torch.from_numpy(batch.output_owners).to(self.model.device, non_blocking=True)


def _sum_gradient(leaf: Tensor, context: DistributedContext) -> Tensor:
    return context.sum_across_ranks(torch.zeros_like(leaf) if leaf.grad is None else leaf.grad)
