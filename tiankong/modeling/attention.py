"""Self-attention over packed sequences, with FlashAttention or in padded buckets."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from tiankong.data.packing import BucketLayout, PadIndices
from tiankong.modeling.dropout import draw_keep_mask

# Not cuDNN's, which builds a plan for each new shape, and nearly every bucket has one.
SDPA_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def attend_varlen(
    query: Tensor, key: Tensor, value: Tensor, cu_seqlens: Tensor, max_length: int, head_count: int, dropout_p: float
) -> Tensor:
    """Run variable-length FlashAttention. Inputs and output are [tokens, hidden]."""
    query, key, value = (tensor.unflatten(1, (head_count, -1)) for tensor in (query, key, value))
    # The public `varlen_attn` wraps this operator but has no dropout.
    return torch.ops.aten._flash_attention_forward(
        query, key, value, cu_seqlens, cu_seqlens, max_length, max_length, dropout_p, False, False
    )[0].flatten(1)


def attend_buckets(
    query: Tensor,  # [queries, hidden]
    key: Tensor,  # [tokens, hidden]
    value: Tensor,  # [tokens, hidden]
    layout: BucketLayout,
    query_indices: PadIndices,
    head_count: int,
    dropout_p: float,
) -> Tensor:  # [queries, hidden]
    """Pad by bucket, attend, and unpad."""
    outputs = []
    buckets = zip(pad(query, query_indices), pad(key, layout.tokens), pad(value, layout.tokens), strict=True)
    with sdpa_kernel(SDPA_BACKENDS):
        for tensors, mask in zip(buckets, layout.key_masks, strict=True):
            q, k, v = (tensor.unflatten(2, (head_count, -1)).transpose(1, 2) for tensor in tensors)
            outputs.append(attend_padded(q, k, v, mask, dropout_p).transpose(1, 2).flatten(0, 1).flatten(1))
    return torch.cat(outputs).index_select(0, query_indices.unpad_indices)


def attend_padded(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout_p: float) -> Tensor:
    """Attend over [sequences, heads, width, head size]."""
    if not query.is_cpu or (query.dtype == torch.float32 and not dropout_p):
        return F.scaled_dot_product_attention(query, key, value, mask, dropout_p)
    # torch's fused CPU kernel has no dropout, and in half precision takes up to twice as long as this.
    # baddbmm applies the mask and both scale factors inside the matrix products.
    zero, batch_shape = query.new_zeros(()), query.shape[:2]
    bias = zero if mask is None else torch.where(mask, zero, -torch.inf).expand(*batch_shape, 1, -1).flatten(0, 1)
    query, key, value = (tensor.flatten(0, 1) for tensor in (query, key, value))
    probabilities = torch.baddbmm(bias, query, key.mT, alpha=query.shape[2] ** -0.5).softmax(2)
    if dropout_p:
        probabilities = probabilities * draw_keep_mask(probabilities, dropout_p)
    return torch.baddbmm(zero, probabilities, value, beta=0, alpha=1 / (1 - dropout_p)).unflatten(0, batch_shape)


def pad(rows: Tensor, indices: PadIndices) -> list[Tensor]:
    """Convert [rows, hidden] to one [sequences, width, hidden] per bucket. The padding must not affect the loss."""
    buckets = _Pad.apply(rows, indices).split([height * width for height, width in indices.shapes])
    return [bucket.unflatten(0, shape) for bucket, shape in zip(buckets, indices.shapes, strict=True)]


class _Pad(torch.autograd.Function):
    """Padding cells get no gradient, so the backward pass is a gather too, and not a slow scatter-add."""

    @staticmethod
    def forward(context: Any, rows: Tensor, indices: PadIndices) -> Tensor:
        context.unpad_indices = indices.unpad_indices
        return rows.index_select(0, indices.pad_indices)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient.index_select(0, context.unpad_indices), None
