"""Gradients in one persistent buffer: CUDA graphs add into it, and ranks all-reduce it a bucket at a time.

DistributedDataParallel finds finished gradients through per-parameter autograd hooks, which a CUDA graph doesn't run.
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from tiankong.errors import TiankongError
from tiankong.runtime.distributed import DistributedContext

ALIGNMENT = 64  # elements; fused kernels vectorize only aligned tensors


class GradientBuffer:
    """Bucket i holds the trainable parameters that encoder segment i uses first, and the last one holds the rest.

    Of `sparse_parameter`, only the rows that a step reads are all-reduced.
    """

    def __init__(
        self,
        parameters: Sequence[nn.Parameter],
        segments: Sequence[Sequence[nn.Parameter]],
        sparse_parameter: nn.Parameter | None,
        context: DistributedContext,
    ) -> None:
        self.context, self.sparse_parameter = context, sparse_parameter
        sizes = {parameter: parameter.numel() + -parameter.numel() % ALIGNMENT for parameter in parameters}
        self.flat = torch.zeros(sum(sizes.values()), device=parameters[0].device)
        self.buckets: list[Tensor] = []
        offset, dense = 0, [parameter for parameter in parameters if parameter is not sparse_parameter]
        for group in [*segments, dense, parameters]:
            start = offset
            for parameter in group:
                if parameter in sizes:
                    parameter.grad = self.flat[offset : offset + parameter.numel()].view_as(parameter)
                    offset += sizes.pop(parameter)
            self.buckets.append(self.flat[start:offset])
        self._sparse_bucket = self.buckets.pop()
        self._is_sparse: bool | None = None  # decided by the first step
        self._has_stray_rows = torch.zeros((), dtype=torch.bool, device=self.flat.device)
        self._pending: list[dist.Work] = []
        self._sparse_rows: tuple[Tensor, Tensor] | None = None

    def reduce_bucket(self, index: int) -> None:
        """Start summing a bucket over the ranks. All ranks must start the same buckets in the same order."""
        self._start_all_reduce(self.buckets[index])

    def reduce_sparse_rows(self, row_ids: Tensor) -> None:
        if not len(self._sparse_bucket) or self.sparse_parameter is None or self.sparse_parameter.grad is None:
            return
        gradient = self.sparse_parameter.grad
        rows = gradient.index_select(0, row_ids)
        has_stray_rows = gradient.any(1).index_fill_(0, row_ids, False).any()  # a user's loss may read other rows
        if self._is_sparse is None:
            self._is_sparse = not any(self.context.gather(bool(has_stray_rows)))
        if self._is_sparse:
            self._has_stray_rows |= has_stray_rows
            self._sparse_rows = row_ids, rows
        self._start_all_reduce(rows if self._is_sparse else self._sparse_bucket)

    def wait_for_reductions(self) -> None:
        """With NCCL this blocks the GPU's stream and not the host."""
        for work in self._pending:
            work.wait()
        if self._sparse_rows and self.sparse_parameter is not None and self.sparse_parameter.grad is not None:
            self.sparse_parameter.grad.index_copy_(0, *self._sparse_rows)
        self._pending, self._sparse_rows = [], None

    def validate_sparsity(self) -> None:
        """Fail if a gradient was left out of the all-reduce. This waits for the device."""
        if self._is_sparse and any(self.context.gather(bool(self._has_stray_rows))):
            raise TiankongError(
                "a loss reads idiom embeddings outside the step's table in some steps but not in the first, "
                "so their gradient wasn't all-reduced; read them in every step, or use --extra_negatives"
            )

    def _start_all_reduce(self, tensor: Tensor) -> None:
        if tensor.numel():
            self._pending.append(dist.all_reduce(tensor, async_op=True))
