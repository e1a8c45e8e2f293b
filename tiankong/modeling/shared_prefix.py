"""The log-likelihood of token sequences under a causal LM, computing a prefix that they share once."""

import inspect
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tiankong.modeling.encoder import Backbone

MAX_LOGITS = 2**28  # elements per forward pass: 1 GiB in fp32, or 1,766 tokens with Qwen's vocabulary
MAX_SOFTMAX_LOGITS = 2**24  # elements that are copied to fp32 at a time
# Padding tokens per microbatch. A GPU loses more by launching another forward pass than by computing these.
CPU_MAX_PADDING, GPU_MAX_PADDING = 16, 1024
PADDING = -1


@dataclass
class PrefixGroup:
    """Sequences that start with `prefix`. The first token of each suffix is shared too, and is not scored."""

    prefix: np.ndarray
    suffixes: list[np.ndarray]
    sequence_indices: list[int]  # the caller's index of each suffix

    @property
    def suffix_width(self) -> int:
        return max(map(len, self.suffixes))


@dataclass
class PrefixBatch:
    prefixes: Tensor  # [groups, width] padded on the left, so that each is adjacent to its suffixes
    suffixes: Tensor  # [sequences, width] padded on the right
    group_indices: Tensor  # [sequences] rows of `prefixes`
    sequence_indices: list[int]


def count_common_tokens(sequences: Sequence[np.ndarray]) -> int:
    """Return the length of the longest common prefix."""
    min_length = min(map(len, sequences))
    tokens = np.stack([sequence[:min_length] for sequence in sequences])
    return int((tokens == tokens[0]).all(0).cumprod().sum())


def split_common_prefix(sequences: Sequence[np.ndarray], first_index: int, max_tokens: int) -> Iterator[PrefixGroup]:
    """Yield `sequences`, indexed from `first_index`, in groups of at most `max_tokens` that have the same prefix."""
    prefix_length = max(0, min(count_common_tokens(sequences) - 1, min(map(len, sequences)) - 2))
    group_size = max(1, max_tokens // max(map(len, sequences)))
    for start in range(0, len(sequences), group_size):
        suffixes = [sequence[prefix_length:] for sequence in sequences[start : start + group_size]]
        indices = [first_index + start + offset for offset in range(len(suffixes))]
        yield PrefixGroup(sequences[0][:prefix_length], suffixes, indices)


def build_prefix_batches(groups: Iterable[PrefixGroup], max_tokens: int, device: torch.device) -> list[PrefixBatch]:
    """Batch groups of similar length. `max_tokens` bounds the key-value cache, where each suffix has its prefix."""
    max_padding = CPU_MAX_PADDING if device.type == "cpu" else GPU_MAX_PADDING

    def is_within_limits(members: list[PrefixGroup]) -> bool:
        prefix_width, suffix_width = max(len(group.prefix) for group in members), members[0].suffix_width
        sequence_count = sum(len(group.suffixes) for group in members)
        padding = sum(
            prefix_width - len(group.prefix) + len(group.suffixes) * (suffix_width - group.suffix_width)
            for group in members
        )
        return sequence_count * (prefix_width + suffix_width) <= max_tokens and padding <= max_padding

    batches: list[list[PrefixGroup]] = []
    for group in sorted(groups, key=lambda group: (group.suffix_width, len(group.prefix)), reverse=True):
        if batches and is_within_limits([*batches[-1], group]):
            batches[-1].append(group)
        else:
            batches.append([group])
    return list(map(_collate_groups, batches))


def compute_log_likelihoods(backbone: Backbone, batch: PrefixBatch) -> Tensor:
    """Return log P(suffix after its first token | prefix, first token): [sequences], in fp32.

    The logits come from the model's own `forward`, since some architectures scale or cap the LM head's output.
    """
    cache_name, cache = get_cache_parameter(type(backbone)), None
    prefix_mask, prefix_width = (batch.prefixes != PADDING).long(), batch.prefixes.shape[1]
    if prefix_width:
        output = backbone(
            input_ids=batch.prefixes.clamp(min=0),
            attention_mask=prefix_mask,
            position_ids=(prefix_mask.cumsum(1) - 1).clamp(min=0),
            use_cache=True,
            logits_to_keep=1,
        )
        cache = output[cache_name]
        cache.reorder_cache(batch.group_indices)

    inputs, targets = batch.suffixes[:, :-1].clamp(min=0), batch.suffixes[:, 1:]
    prefix_mask, is_scored = prefix_mask[batch.group_indices], targets != PADDING
    attention_mask = torch.cat([prefix_mask, torch.ones_like(inputs)], 1)  # causality hides the right padding
    position_ids = (attention_mask.cumsum(1) - 1)[:, prefix_width:] * is_scored
    scores = torch.zeros(targets.shape, dtype=torch.float32, device=targets.device)
    chunk_width = max(1, MAX_LOGITS // (len(inputs) * backbone.config.get_text_config().vocab_size))
    for start in range(0, inputs.shape[1], chunk_width):
        columns = slice(start, start + chunk_width)
        output = backbone(
            input_ids=inputs[:, columns],
            attention_mask=attention_mask[:, : prefix_width + columns.stop],
            position_ids=position_ids[:, columns],
            use_cache=True,
            **{cache_name: cache},
        )
        scores[:, columns] = _gather_log_probabilities(output.logits, targets[:, columns].clamp(min=0))
        cache = output[cache_name]
        del output  # or its logits would stay allocated during the next forward pass
    return scores.masked_fill(~is_scored, 0).sum(1)


def get_cache_parameter(model_class: type[Backbone]) -> str:
    """Return the name of the key-value cache in `forward`, which depends on the release of transformers."""
    return "cache" if "cache" in inspect.signature(model_class.forward).parameters else "past_key_values"


def _gather_log_probabilities(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the log-softmax of `logits` [sequences, width, vocabulary] at `targets` [sequences, width]."""
    row_count = max(1, MAX_SOFTMAX_LOGITS // logits.shape[2])
    chunks = zip(logits.flatten(0, 1).split(row_count), targets.reshape(-1, 1).split(row_count), strict=True)
    scores = [rows.log_softmax(1, dtype=torch.float32).gather(1, indices) for rows, indices in chunks]
    return torch.cat(scores).view(targets.shape)


def _collate_groups(groups: list[PrefixGroup]) -> PrefixBatch:
    def pad_tokens(sequences: Iterable[np.ndarray], side: str) -> Tensor:
        tensors = list(map(torch.from_numpy, sequences))
        return pad_sequence(tensors, batch_first=True, padding_value=PADDING, padding_side=side)

    return PrefixBatch(
        pad_tokens((group.prefix for group in groups), "left"),
        pad_tokens((suffix for group in groups for suffix in group.suffixes), "right"),
        torch.tensor([index for index, group in enumerate(groups) for _ in group.suffixes]),
        [index for group in groups for index in group.sequence_indices],
    )
