"""CPU stand-ins for FlashAttention and CUDA graphs, so that the GPU path can be tested and counted anywhere.

They show that the code around the kernels is right. They say nothing about the kernels or about speed.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from unittest.mock import patch

import torch
from torch import Tensor

from tiankong.config.settings import OPTIMIZATIONS
from tiankong.core import acceleration
from tiankong.modeling import cuda_graphs
from tiankong.modeling.cuda_graphs import Action


@contextmanager
def simulate_gpu(wrap_replay: Callable[[Action], Action] = lambda action: action) -> Iterator[None]:
    """Make all optimizations available on the CPU. A graph's replay reruns its function on the static tensors."""
    library = torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", _run_attention_forward, "CPU")
    library.impl("_flash_attention_backward", _run_attention_backward, "CPU")
    with ExitStack() as stack:
        stack.callback(library._destroy)
        stack.enter_context(patch.object(acceleration, "list_supported_optimizations", lambda *_: list(OPTIMIZATIONS)))
        stack.enter_context(patch.object(cuda_graphs, "create_pool_handle", object))
        stack.enter_context(patch.object(cuda_graphs, "run_on_capture_stream", lambda action: action()))
        stack.enter_context(patch.object(cuda_graphs, "capture_graph", lambda action, _: wrap_replay(action)))
        yield


def _run_attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens: Tensor,
    _: Tensor,
    max_length: int,
    __: int,
    dropout_p: float,
    *flags: bool,
) -> tuple[Tensor, ...]:
    assert 0 < cu_seqlens.diff().max() <= max_length and cu_seqlens[-1] == len(query)
    seed, output = torch.randint(2**62, (2,)).to(torch.uint64), torch.empty_like(query)
    with torch.autocast("cpu", enabled=False):
        for rows, probabilities, mask in _iter_probabilities(query, key, cu_seqlens, dropout_p, seed):
            output[rows] = torch.einsum("hqk,khd->qhd", probabilities * mask, value[rows].float())
    return (
        output,
        torch.zeros(query.shape[1], len(query)),
        seed,
        torch.zeros((), dtype=torch.uint64),
        query.new_empty(0),
    )


def _run_attention_backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    logsumexp: Tensor,
    cu_seqlens: Tensor,
    _: Tensor,
    max_query_length: int,
    max_key_length: int,
    dropout_p: float,
    is_causal: bool,
    seed: Tensor,
    unused: Tensor,
) -> tuple[Tensor, ...]:
    query_gradient, key_gradient, value_gradient = map(torch.empty_like, (query, key, value))
    with torch.autocast("cpu", enabled=False):
        for rows, probabilities, mask in _iter_probabilities(query, key, cu_seqlens, dropout_p, seed):
            value_gradient[rows] = torch.einsum("hqk,qhd->khd", probabilities * mask, gradient[rows].float())
            weighted = probabilities * mask * torch.einsum("qhd,khd->hqk", gradient[rows].float(), value[rows].float())
            score_gradient = (weighted - probabilities * weighted.sum(2, keepdim=True)) * query.shape[2] ** -0.5
            query_gradient[rows] = torch.einsum("hqk,khd->qhd", score_gradient, key[rows].float())
            key_gradient[rows] = torch.einsum("hqk,qhd->khd", score_gradient, query[rows].float())
    return query_gradient, key_gradient, value_gradient


def _iter_probabilities(
    query: Tensor, key: Tensor, cu_seqlens: Tensor, dropout_p: float, seed: Tensor
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Yield each sequence's rows, attention probabilities and scaled dropout mask."""
    generator = torch.Generator().manual_seed(int(seed[0]))
    for rows in (slice(start, stop) for start, stop in pairwise(cu_seqlens.tolist()) if start < stop):
        scores = torch.einsum("qhd,khd->hqk", query[rows].float(), key[rows].float()) * query.shape[2] ** -0.5
        yield rows, scores.softmax(2), (torch.rand(scores.shape, generator=generator) >= dropout_p) / (1 - dropout_p)
