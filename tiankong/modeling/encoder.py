"""The forward pass of a stock transformers backbone on packed sequences."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tiankong.data.packing import BucketLayout, PackedBatch, Sequences, pack_buckets, pack_varlen
from tiankong.errors import TiankongError
from tiankong.modeling.architectures import ARCHITECTURES, get_final_norms, get_layers
from tiankong.modeling.attention import pad
from tiankong.modeling.cuda_graphs import GraphRunner
from tiankong.modeling.layer import run_compiled_layer, run_layer

type Backbone = Any  # transformers' model classes are untyped
type BackboneConfig = Any

LAYERS_PER_SEGMENT = 4
# A GPU loses more by launching a kernel for another bucket than by attending over some padding.
CPU_BUCKET_COST, GPU_BUCKET_COST = 20_000, 250_000
MAX_GRAPHED_TOKENS = 16_384  # beyond this the kernels outlast their launches, and a graph would only hold memory


class DeferredBackward(NamedTuple):
    """A cut in the autograd graph: `output.backward(leaf.grad)` continues through the segment."""

    segment_index: int
    output: Tensor
    leaf: Tensor


class PackedEncoder:
    """Runs `base_model` with the given optimizations. It isn't a module, so the parameters stay the backbone's.

    With `segmented`, it runs in segments of a few layers, whose gradients can be all-reduced one after another.
    """

    def __init__(
        self, base_model: Backbone, max_length: int, optimizations: Collection[str] = (), *, segmented: bool = False
    ) -> None:
        self.base_model, self.config, self.max_length = base_model, base_model.config, max_length
        self.optimizations, self.segmented = frozenset(optimizations), segmented
        self.deferred: list[DeferredBackward] | None = None  # if a list, the graph is cut after each segment
        self._graph_runners: dict[int, GraphRunner] = {}

    def pack(
        self, sequences: Sequences, output_positions: Sequences, second_starts: Sequence[int] | None = None
    ) -> PackedBatch:
        """Pack token ids in the layout that this encoder's attention needs; see `pack_buckets`."""
        if "flash_attention" in self.optimizations:
            filler_length = self.max_length if self._uses_graphs(sum(map(len, sequences))) else 0
            return pack_varlen(sequences, output_positions, second_starts, filler_length=filler_length)
        bucket_cost = CPU_BUCKET_COST if self.base_model.device.type == "cpu" else GPU_BUCKET_COST
        return pack_buckets(sequences, output_positions, second_starts, bucket_cost=bucket_cost)

    def encode(self, batch: PackedBatch) -> Tensor:
        """Return the last hidden states at the batch's output positions: [outputs, hidden]."""
        if not is_packable(self.config):
            return self._encode_padded(batch)
        hidden_states = batch.tokens
        for index, layers in enumerate(self._split_layers()):
            run_segment: Callable[..., Tensor] = partial(self._run_segment, layers)
            if self._uses_graphs(batch.token_count):
                if index not in self._graph_runners:
                    self._graph_runners[index] = GraphRunner(run_segment, self._get_modules(layers))
                run_segment = self._graph_runners[index]
            hidden_states = run_segment(hidden_states, batch.layout, batch.output_indices)
            if self.deferred is not None and hidden_states.requires_grad:
                self.deferred.append(DeferredBackward(index, hidden_states, hidden_states.detach().requires_grad_()))
                hidden_states = self.deferred[-1].leaf.clone()
        return hidden_states if len(hidden_states) == batch.output_count else hidden_states[: batch.output_count]

    def get_segment_parameters(self) -> list[list[nn.Parameter]]:
        """Return the parameters that each segment uses, from the lowest segment to the highest."""
        segments = self._split_layers() if is_packable(self.config) else []
        return [list(nn.ModuleList(self._get_modules(layers)).parameters()) for layers in segments]

    def clear_graphs(self) -> None:
        """Drop the CUDA graphs, which are specific to the parameters that required a gradient."""
        self._graph_runners.clear()

    def _uses_graphs(self, token_count: int) -> bool:
        return "cuda_graphs" in self.optimizations and token_count <= MAX_GRAPHED_TOKENS

    def _split_layers(self) -> list[range]:
        layer_count = len(self.base_model.encoder.layer)
        # The lowest segment is small, since no backward pass is left to overlap its all-reduce.
        cuts = {1, *range(LAYERS_PER_SEGMENT, layer_count, LAYERS_PER_SEGMENT)} if self.segmented else set()
        return [range(start, stop) for start, stop in pairwise(sorted({0, layer_count} | cuts))]

    def _get_modules(self, layers: range) -> list[nn.Module]:
        names = ("embeddings", "embeddings_project") if layers.start == 0 else ()
        embeddings = [getattr(self.base_model, name) for name in names if hasattr(self.base_model, name)]
        return [*embeddings, *(self.base_model.encoder.layer[index] for index in layers), *self._get_norms(layers)]

    def _get_norms(self, layers: range) -> list[nn.Module]:
        return get_final_norms(self.base_model) if layers.stop == len(self.base_model.encoder.layer) else []

    def _run_segment(
        self, layers: range, inputs: Tensor, layout: BucketLayout | Tensor, output_indices: Tensor
    ) -> Tensor:
        hidden_states = self._embed(inputs) if layers.start == 0 else inputs
        modules, options = self.base_model.encoder.layer, (self.max_length, "fused_qkv" in self.optimizations)
        for index in layers:
            is_last = index == len(modules) - 1
            # The last layer skips the tokens that aren't outputs, which gains more than compilation if they are many.
            skips_tokens = is_last and 2 * len(output_indices) < len(hidden_states)
            if "compile" in self.optimizations and isinstance(layout, Tensor) and not skips_tokens:
                hidden_states = run_compiled_layer(modules[index], hidden_states, layout, *options)
                hidden_states = hidden_states.index_select(0, output_indices) if is_last else hidden_states
            else:
                selected = output_indices if is_last else None
                hidden_states = run_layer(modules[index], hidden_states, layout, *options, selected)
        for norm in self._get_norms(layers):
            hidden_states = norm(hidden_states)
        return hidden_states

    def _embed(self, tokens: Tensor) -> Tensor:
        input_ids, position_ids, token_type_ids = tokens.split(1)
        hidden_states = self.base_model.embeddings(
            input_ids,
            position_ids=position_ids + _get_first_position(self.config),
            token_type_ids=self._clamp_token_types(token_type_ids),
        )
        if hasattr(self.base_model, "embeddings_project"):  # ELECTRA's embeddings may be narrower than its layers
            hidden_states = self.base_model.embeddings_project(hidden_states)
        return hidden_states[0].to(self.base_model.dtype, copy=True)  # a view would be compiled as a separate case

    def _clamp_token_types(self, token_type_ids: Tensor) -> Tensor:
        """RoBERTa has one token type for both texts of a pair."""
        return token_type_ids if getattr(self.config, "type_vocab_size", 0) > 1 else torch.zeros_like(token_type_ids)

    def _encode_padded(self, batch: PackedBatch) -> Tensor:
        """Run any other architecture's own forward pass, one bucket at a time."""
        layout, outputs = batch.layout, []
        assert isinstance(layout, BucketLayout)
        for bucket, mask in zip(pad(batch.tokens.T, layout.tokens), layout.key_masks, strict=True):
            input_ids, _, token_type_ids = bucket.unbind(2)
            is_token = torch.ones_like(input_ids, dtype=torch.bool) if mask is None else mask[:, 0, 0]
            output = self.base_model(
                input_ids=input_ids.masked_fill(~is_token, self.config.pad_token_id),
                attention_mask=is_token.long(),
                token_type_ids=self._clamp_token_types(token_type_ids),
            )
            outputs.append(output.last_hidden_state.flatten(0, 1))
        return torch.cat(outputs).index_select(0, layout.tokens.unpad_indices.index_select(0, batch.output_indices))


def is_packable(config: BackboneConfig) -> bool:
    return config.model_type in ARCHITECTURES and ARCHITECTURES[config.model_type].is_packable and not config.is_decoder


def get_max_sequence_length(config: BackboneConfig) -> int:
    return config.max_position_embeddings - _get_first_position(config)


def freeze_lowest_layers(base_model: Backbone, layer_count: int) -> None:
    """Freeze the embeddings and the lowest `layer_count` layers."""
    if base_model.config.model_type not in ARCHITECTURES:
        raise TiankongError(f"--frozen_layers must be 0 for {base_model.config.model_type} models, got {layer_count}")
    layers = get_layers(base_model)
    if layer_count >= len(layers):
        raise TiankongError(f"--frozen_layers must be less than num_hidden_layers ({len(layers)}), got {layer_count}")
    base_model.requires_grad_(False)
    nn.ModuleList([*layers[layer_count:], *get_final_norms(base_model)]).requires_grad_(True)


def _get_first_position(config: BackboneConfig) -> int:
    return config.pad_token_id + 1 if "roberta" in config.model_type else 0
