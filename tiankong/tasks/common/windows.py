"""Windows over a tokenized text, and merging their outputs."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from tiankong.data.tokenization import TextTokenizer


@dataclass
class Window:
    ids: np.ndarray  # the whole sequence, special tokens included
    output_positions: np.ndarray  # the positions in `ids` that the head reads
    start: int = 0  # the index of the window's first text token among the text's tokens
    targets: np.ndarray = field(default_factory=lambda: np.empty(0))  # [outputs, ...] where the task needs them
    second_start: int = 0  # the position in `ids` where a pair's second text starts
    example_index: int = 0  # in its step


def build_window(
    tokenizer: TextTokenizer, ids: np.ndarray, start: int, first_text: Sequence[int] | None = None
) -> Window:
    """Build [CLS] ids [SEP], or for a pair [CLS] first_text [SEP] ids [SEP], with an output at each of `ids`."""
    prefix = [tokenizer.cls] if first_text is None else [tokenizer.cls, *first_text, *tokenizer.pair_separator]
    return Window(
        np.concatenate([prefix, ids, [tokenizer.sep]]),
        np.arange(len(prefix), len(prefix) + len(ids)),
        start,
        second_start=0 if first_text is None else len(prefix),
    )


def split_windows(tokenizer: TextTokenizer, ids: np.ndarray, max_length: int, overlap: float) -> list[Window]:
    """Split a single text into windows of at most `max_length` tokens."""
    size = max_length - 2
    starts = get_window_starts(len(ids), size, size - int(overlap * size))
    return [build_window(tokenizer, ids[start : start + size], start) for start in starts]


def get_window_starts(length: int, size: int, stride: int) -> range:
    """Return the starts of windows that cover all tokens. The last may be short, and an empty text has none."""
    return range(0, min(length, max(1, length - size + stride)), stride)


def merge_windows(windows: Sequence[Window], outputs: Sequence[Tensor]) -> np.ndarray:
    """Return [tokens, columns]: the mean over a token's windows, weighted by its distance from their edges."""
    total = np.zeros((windows[-1].start + len(outputs[-1]), outputs[0].shape[1]))
    total_weights = np.zeros((len(total), 1))
    for window, rows in zip(windows, outputs, strict=True):
        ramp = np.arange(1, len(rows) + 1)[:, None]
        weights = np.minimum(ramp, ramp[::-1])
        total[window.start : window.start + len(rows)] += weights * rows.numpy()
        total_weights[window.start : window.start + len(rows)] += weights
    return total / total_weights


def count_tokens(windows: Sequence[Window]) -> int:
    return sum(len(window.ids) for window in windows)
