"""Packing sequences end to end, so that linear layers see no padding."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

type Sequences = Sequence[Sequence[int] | np.ndarray]

MIN_TOKEN_MULTIPLE = 128
SIZES_PER_OCTAVE = 16  # filler is then at most 6% of a large batch


@dataclass
class PadIndices:
    """The mapping between packed rows and buckets padded to [sequences, width], flattened and concatenated."""

    shapes: list[tuple[int, int]]
    pad_indices: Tensor  # [cells] the row in each cell; a padding cell repeats row 0
    unpad_indices: Tensor  # [rows] the cell of each row


@dataclass
class BucketLayout:
    """For attention kernels that need rectangles: sequences of similar length are padded together."""

    tokens: PadIndices
    outputs: PadIndices
    key_masks: list[Tensor | None]  # per bucket [sequences, 1, 1, width], False at padding; None without padding


@dataclass
class PackedBatch:
    tokens: Tensor  # [3, tokens]: input ids, position ids and token type ids
    layout: BucketLayout | Tensor  # a tensor is FlashAttention's cu_seqlens
    output_indices: Tensor  # the tokens whose hidden states the encoder returns, then filler
    token_count: int  # without filler
    output_count: int  # without filler


def pack_buckets(
    sequences: Sequences, output_positions: Sequences, second_starts: Sequence[int] | None = None, *, bucket_cost: int
) -> PackedBatch:
    """Pack `sequences` with a `BucketLayout`.

    `output_positions[i]` are positions in sequence i, and `second_starts[i]` is where its second text starts.
    Padding adds at most `bucket_cost` token pairs to a bucket's attention: beyond that, another bucket is cheaper.
    """
    lengths, output_counts = _get_lengths(sequences), _get_lengths(output_positions)
    buckets = _assign_buckets(lengths, bucket_cost)
    key_masks: list[Tensor | None] = []
    for bucket in buckets:
        is_token = np.arange(lengths[bucket[0]]) < lengths[bucket, None]
        key_masks.append(None if is_token.all() else torch.from_numpy(is_token[:, None, None, :]))
    layout = BucketLayout(_build_pad_indices(lengths, buckets), _build_pad_indices(output_counts, buckets), key_masks)
    tokens = _build_tokens(sequences, lengths, second_starts)
    output_indices = _index_outputs(output_positions, lengths)
    return PackedBatch(
        torch.from_numpy(tokens), layout, torch.from_numpy(output_indices), tokens.shape[1], len(output_indices)
    )


def pack_varlen(
    sequences: Sequences,
    output_positions: Sequences,
    second_starts: Sequence[int] | None = None,
    *,
    filler_length: int = 0,
) -> PackedBatch:
    """Pack `sequences` with cu_seqlens. The first three arguments are those of `pack_buckets`.

    With a `filler_length`, all shapes are rounded up to one of a few sizes, as CUDA graphs need: filler sequences of
    at most that length add tokens, and empty sequences extend cu_seqlens.
    """
    lengths = _get_lengths(sequences)
    output_indices = _index_outputs(output_positions, lengths)
    token_count, output_count = int(lengths.sum()), len(output_indices)
    cu_seqlens_size = len(lengths) + 1
    if filler_length:
        size = round_up_size(token_count, MIN_TOKEN_MULTIPLE)
        fillers = [min(filler_length, size - start) for start in range(token_count, size, filler_length)]
        lengths = np.array([*lengths.tolist(), *fillers])
        # The lower bounds make the other two shapes a function of `size` for typical text.
        cu_seqlens_size = _round_up_to_power_of_two(max(len(lengths), size // 64)) + 1
        output_size = min(_round_up_to_power_of_two(max(output_count, size // 16)), max(size, output_count))
        output_indices = np.concatenate([output_indices, np.arange(output_size - output_count)])
    tokens = _build_tokens(sequences, lengths, second_starts)
    cu_seqlens = np.full(cu_seqlens_size, tokens.shape[1], dtype=np.int32)
    cu_seqlens[: len(lengths)] = _compute_starts(lengths)
    return PackedBatch(
        torch.from_numpy(tokens),
        torch.from_numpy(cu_seqlens),
        torch.from_numpy(output_indices),
        token_count,
        output_count,
    )


def round_up_size(size: int, min_multiple: int) -> int:
    multiple = max(min_multiple, _round_up_to_power_of_two(size) // (2 * SIZES_PER_OCTAVE))
    return size + -size % multiple


def _round_up_to_power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def _build_tokens(sequences: Sequences, lengths: np.ndarray, second_starts: Sequence[int] | None) -> np.ndarray:
    """Return [3, tokens]. `lengths` may continue with filler sequences, whose input ids are 0."""
    input_ids, position_ids = np.concatenate(sequences), _compute_positions(lengths)
    tokens = np.zeros((3, len(position_ids)), dtype=np.int64)
    tokens[0, : len(input_ids)], tokens[1] = input_ids, position_ids
    if second_starts is not None:
        boundaries = np.repeat(second_starts, lengths[: len(sequences)])
        tokens[2, : len(input_ids)] = position_ids[: len(input_ids)] >= boundaries
    return tokens


def _index_outputs(output_positions: Sequences, lengths: np.ndarray) -> np.ndarray:
    offsets = _compute_starts(lengths).repeat(_get_lengths(output_positions))
    return np.concatenate(output_positions).astype(np.int64) + offsets


def _assign_buckets(lengths: np.ndarray, bucket_cost: int) -> list[list[int]]:
    buckets: list[list[int]] = []
    padding, squares = 0, (lengths**2).tolist()
    for index in np.argsort(-lengths, kind="stable").tolist():
        if buckets:
            padding += squares[buckets[-1][0]] - squares[index]
        if not buckets or padding > bucket_cost:
            buckets.append([])
            padding = 0
        buckets[-1].append(index)
    return buckets


def _build_pad_indices(row_counts: np.ndarray, buckets: list[list[int]]) -> PadIndices:
    counts, first_cells, cell_count = row_counts.tolist(), [0] * len(row_counts), 0
    shapes = [(len(bucket), max(1, *(counts[index] for index in bucket))) for bucket in buckets]
    for bucket, (_, width) in zip(buckets, shapes, strict=True):
        for index in bucket:
            first_cells[index] = cell_count
            cell_count += width
    unpad_indices = np.repeat(first_cells, row_counts) + _compute_positions(row_counts)
    pad_indices = np.zeros(cell_count, dtype=np.int64)
    pad_indices[unpad_indices] = np.arange(len(unpad_indices))
    return PadIndices(shapes, torch.from_numpy(pad_indices), torch.from_numpy(unpad_indices))


def _get_lengths(sequences: Sequences) -> np.ndarray:
    return np.fromiter(map(len, sequences), np.int64, len(sequences))


def _compute_starts(lengths: np.ndarray) -> np.ndarray:
    return lengths.cumsum() - lengths


def _compute_positions(lengths: np.ndarray) -> np.ndarray:
    """Count from 0 within each sequence: [2, 3] gives [0, 1, 0, 1, 2]."""
    offsets = _compute_starts(lengths).repeat(lengths)
    return np.arange(len(offsets)) - offsets
