"""Negative sampling for data in which few examples have a label."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import lsqr

from tiankong.data.ngrams import compute_ngram_keys, encode_code_points

FEATURE_COUNT = 1 << 18
HASH_BASE = 40503


def compute_epoch_probabilities(
    texts: Sequence[str], is_positive: Sequence[bool], negative_ratio: float
) -> np.ndarray | None:
    """Return each example's probability to be in an epoch, or None if an epoch has all of them.

    An epoch has all positives and `negative_ratio` times as many negatives. Half of those are always the hard
    negatives, which are most similar to the positives; the other half is sampled for each epoch.
    """
    negatives = np.flatnonzero(np.logical_not(is_positive))
    sample_size = round(negative_ratio * sum(is_positive))
    if not 0 < sample_size < len(negatives):
        return None
    hard_count = sample_size // 2
    similarities = _compute_similarities(texts, is_positive)[negatives]
    easy_negatives = negatives[np.argsort(-similarities, kind="stable")[hard_count:]]
    probabilities = np.ones(len(texts))
    probabilities[easy_negatives] = (sample_size - hard_count) / len(easy_negatives)
    return probabilities


def _compute_similarities(texts: Sequence[str], is_positive: Sequence[bool]) -> np.ndarray:
    """Fit a ridge regression on hashed character bigrams. Rounding gives every machine the same ranking."""
    rows = [np.unique(compute_ngram_keys(encode_code_points(text), 2, HASH_BASE) % FEATURE_COUNT) for text in texts]
    sizes = np.array([len(row) for row in rows])
    values, row_starts = np.repeat(np.maximum(sizes, 1) ** -0.5, sizes), np.append(0, np.cumsum(sizes))
    matrix = sparse.csr_array((values, np.concatenate(rows), row_starts), (len(rows), FEATURE_COUNT))
    return (matrix @ lsqr(matrix, np.array(is_positive, dtype=float), damp=1.5, iter_lim=30)[0]).round(4)
