"""One BERT layer on packed sequences: the one definition that every device and optimization runs.

It calls the modules of a stock transformers layer and changes nothing in them.
"""

import os
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tiankong.data.packing import BucketLayout
from tiankong.io.paths import get_cache_directory
from tiankong.modeling.attention import attend_buckets, attend_varlen
from tiankong.modeling.dropout import add_with_dropout

type BertLayer = Any  # of any packable model type; transformers gives them no common base class

MAX_COMPILED_VARIANTS = 64  # one per precision, mode and set of frozen parameters; dynamo's default is 8


def run_layer(
    layer: BertLayer,
    hidden_states: Tensor,  # [tokens, hidden]
    layout: BucketLayout | Tensor,
    max_length: int,
    fused_qkv: bool,
    output_indices: Tensor | None = None,
) -> Tensor:
    """Return the layer's output at `output_indices`, or at all tokens."""
    attention = layer.attention.self
    head_count, dropout_p = attention.num_attention_heads, attention.dropout.p if layer.training else 0.0
    # Cast once, where autocast would keep a copy for each projection.
    inputs = _cast_for_matmul(_apply_pre_norm(layer.attention, hidden_states))
    if isinstance(layout, Tensor):
        query, key, value = _project_qkv(attention, inputs, fused_qkv)
        context = attend_varlen(query, key, value, layout, max_length, head_count, dropout_p)
        context = _select_rows(context, output_indices)
    elif output_indices is None:
        query, key, value = _project_qkv(attention, inputs, fused_qkv)
        context = attend_buckets(query, key, value, layout, layout.tokens, head_count, dropout_p)
    else:
        key, value = attention.key(inputs), attention.value(inputs)
        query = attention.query(_select_rows(inputs, output_indices))
        context = attend_buckets(query, key, value, layout, layout.outputs, head_count, dropout_p)
    hidden_states = _add_and_normalize(layer.attention.output, context, _select_rows(hidden_states, output_indices))
    return _add_and_normalize(layer.output, layer.intermediate(_apply_pre_norm(layer, hidden_states)), hidden_states)


def run_compiled_layer(
    layer: BertLayer, hidden_states: Tensor, cu_seqlens: Tensor, max_length: int, fused_qkv: bool
) -> Tensor:
    """Run `run_layer` compiled. One compilation serves all layers, token counts and sequence counts."""
    torch._dynamo.maybe_mark_dynamic(hidden_states, 0)
    torch._dynamo.maybe_mark_dynamic(cu_seqlens, 0)
    was_caching = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)  # as in a CUDA graph, or dynamo would compile both cases
    try:
        with torch._dynamo.config.patch(recompile_limit=MAX_COMPILED_VARIANTS):
            return compile_layer()(layer, hidden_states, cu_seqlens, max_length, fused_qkv)
    finally:
        torch.set_autocast_cache_enabled(was_caching)


@cache
def compile_layer() -> Callable[..., Tensor]:
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(get_cache_directory() / "inductor"))  # /tmp is often purged
    return torch.compile(run_layer, fullgraph=True, dynamic=False)


def _project_qkv(attention: Any, inputs: Tensor, fused: bool) -> tuple[Tensor, ...]:
    if not fused:
        key, value = attention.key(inputs), attention.value(inputs)
        return attention.query(inputs), key, value
    projections = attention.query, attention.key, attention.value
    weight = torch.cat([projection.weight for projection in projections])
    return F.linear(inputs, weight, torch.cat([projection.bias for projection in projections])).chunk(3, dim=1)


def _apply_pre_norm(block: Any, hidden_states: Tensor) -> Tensor:
    """Apply MegatronBERT's `ln` to a sublayer's input. The other model types have a `LayerNorm` after the residual."""
    return block.ln(hidden_states) if hasattr(block, "ln") else hidden_states


def _add_and_normalize(block: Any, inputs: Tensor, residual: Tensor) -> Tensor:
    output = add_with_dropout(residual, block.dense(inputs), block.dropout.p if block.training else 0.0)
    return block.LayerNorm(output) if hasattr(block, "LayerNorm") else output


def _select_rows(rows: Tensor, indices: Tensor | None) -> Tensor:
    return rows if indices is None else rows.index_select(0, indices)


def _cast_for_matmul(hidden_states: Tensor) -> Tensor:
    device_type = "cpu" if hidden_states.is_cpu else "cuda"
    is_autocast = torch.is_autocast_enabled(device_type)
    return hidden_states.to(torch.get_autocast_dtype(device_type)) if is_autocast else hidden_states
