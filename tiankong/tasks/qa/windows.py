"""Selecting the windows of a passage that a question trains on. All ranges are in tokens."""

from collections.abc import Sequence

import numpy as np

from tiankong.data.ngrams import compute_ngram_keys

MATCH_RADIUS = 16  # about the length of a question


def select_matching_token(
    passage_ids: np.ndarray, question_ids: Sequence[int], generator: np.random.Generator
) -> range:
    """Return the token whose context shares the most unigrams and bigrams with the question. Ties are random.

    An unanswerable question trains on a window around it, so that word overlap alone doesn't reveal answerability.
    """
    matches = np.isin(passage_ids, question_ids).astype(np.int64)
    matches[:-1] += 2 * np.isin(compute_ngram_keys(passage_ids, 2), compute_ngram_keys(question_ids, 2))
    kernel = MATCH_RADIUS + 1 - np.abs(np.arange(-MATCH_RADIUS, MATCH_RADIUS + 1))
    overlaps = np.convolve(matches, kernel)[MATCH_RADIUS:-MATCH_RADIUS]
    index = int(generator.choice(np.flatnonzero(overlaps == overlaps.max())))
    return range(index, index + 1)


def select_answer_window(answer: range, token_count: int, size: int, generator: np.random.Generator | None) -> range:
    """Return a window with `answer` at a random offset, or centered without a `generator`. A long answer widens it."""
    size = min(max(size, len(answer)), token_count)
    if generator:
        start = int(generator.integers(answer.stop - size, answer.start + 1))
    else:
        start = (answer.start + answer.stop - size) // 2
    start = min(max(start, 0), token_count - size)
    return range(start, start + size)


def select_negative_windows(
    passage_ids: np.ndarray,
    question_ids: Sequence[int],
    answer_window: range,
    size: int,
    mean_count: float,
    generator: np.random.Generator,
) -> list[range]:
    """Sample windows outside `answer_window`, weighted by the number of bigrams that they share with the question."""
    token_count = len(passage_ids)
    windows = [range(max(0, stop - size), stop) for stop in range(answer_window.start, 0, -size)]
    windows += [range(start, min(start + size, token_count)) for start in range(answer_window.stop, token_count, size)]
    count = int(mean_count + generator.random())
    if not 0 < count < len(windows):
        return windows[:count]
    question_bigrams = set(compute_ngram_keys(question_ids, 2).tolist())
    passage_bigrams = compute_ngram_keys(passage_ids, 2).tolist()
    overlaps = [len(question_bigrams.intersection(passage_bigrams[w.start : w.stop - 1])) for w in windows]
    weights = (1 + np.array(overlaps)) ** 2 * list(map(len, windows))
    return [windows[i] for i in generator.choice(len(windows), count, replace=False, p=weights / weights.sum())]
