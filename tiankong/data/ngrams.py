"""Integer keys for the n-grams of characters or tokens."""

from collections.abc import Sequence

import numpy as np

COLLISION_FREE_BASE = 1 << 21  # exceeds every code point and token id; a trigram's key still fits int64


def encode_code_points(text: str) -> np.ndarray:
    """Return the code point of each character, lone surrogates included."""
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32).astype(np.int64)


def compute_ngram_keys(symbols: Sequence[int] | np.ndarray, length: int, base: int = COLLISION_FREE_BASE) -> np.ndarray:
    """Return each n-gram of `length` symbols, in order, as a number whose digits in `base` are those symbols."""
    keys = digits = np.asarray(symbols, dtype=np.int64)
    for offset in range(1, length):
        keys = keys[:-1] * base + digits[offset:]
    return keys
