"""The search for the highest-scoring answer spans."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

START_BLOCK_SIZE = 4096  # bounds the memory use on a long passage


def find_best_spans(
    start_scores: np.ndarray,  # [tokens] each token's log-probability as the first of the answer
    end_scores: np.ndarray,  # [tokens] and as the last
    end_limits: np.ndarray,  # [tokens] the exclusive limit of a span that starts at the token
    count: int,
    length_penalty: float,
) -> list[tuple[float, int, int]]:
    """Return (log score, first token, last token) of the `count` best valid spans, in descending order of score.

    Two independent softmaxes have no prior on length, so a span's probability is divided by its
    length ** `length_penalty`. The valid spans are then rescaled to their previous total probability.
    """
    max_lengths = end_limits - np.arange(len(start_scores))
    width = int(max_lengths.max())
    penalties = length_penalty * np.log(np.arange(1, width + 1))
    end_windows = sliding_window_view(np.append(end_scores, np.full(width, -np.inf)), width)  # [tokens + 1, width]
    spans: list[tuple[float, int, int]] = []
    totals = np.full(width, -np.inf)  # of the spans of each length
    for offset in range(0, len(start_scores), START_BLOCK_SIZE):
        block = slice(offset, min(offset + START_BLOCK_SIZE, len(start_scores)))
        is_valid = np.arange(width) < max_lengths[block, None]
        raw_scores = np.where(is_valid, start_scores[block, None] + end_windows[block], -np.inf)  # [starts, width]
        totals = np.logaddexp(totals, np.logaddexp.reduce(raw_scores))
        scores = (raw_scores - penalties).ravel()
        for index in np.argpartition(-scores, min(count, len(scores)) - 1)[:count].tolist():
            first = offset + index // width
            if scores[index] > -np.inf:
                spans.append((float(scores[index]), first, first + index % width))
    log_scale = float(np.logaddexp.reduce(totals) - np.logaddexp.reduce(totals - penalties))
    spans.sort(key=lambda span: (-span[0], *span[1:]))
    return [(score + log_scale, first, last) for score, first, last in spans[:count]]
