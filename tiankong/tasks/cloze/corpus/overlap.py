"""Detecting evaluation text in mined blanks."""

import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import chain, pairwise

import numpy as np

from tiankong.data.ngrams import compute_ngram_keys, encode_code_points
from tiankong.data.store import KeySet
from tiankong.tasks.cloze.data.readers import BLANK

type Occurrence = tuple[str, str, str]  # the text before, the idiom and the text after

NON_ALPHANUMERIC = re.compile(r"[\W_]+")
BLANK_CONTEXT_CHARS = 4
# Every NGRAM_STRIDE-th n-gram is indexed, so any NGRAM_LENGTH + NGRAM_STRIDE - 1 shared characters contain one.
NGRAM_LENGTH, NGRAM_STRIDE = 12, 4
HASH_BASE = 0x1E3779B97F4A7C15  # odd and large, so that products overflow into the top bits


class OverlapDetector:
    """Detects evaluation text, ignoring punctuation and whitespace.

    A match is the same four characters on each side of a blank, or any 15 consecutive characters.
    """

    def __init__(self, texts: Iterable[str]) -> None:
        self.ngrams: set[str] = set()
        self.blank_contexts: set[tuple[str, str]] = set()
        for text in texts:
            self.blank_contexts.update(iter_blank_contexts(text))
            for chunk in _split_alphanumeric_chunks(text):
                self.ngrams.update(_iter_ngrams(chunk, NGRAM_STRIDE))
        self._ngram_keys = KeySet(_hash_rows(encode_code_points("".join(self.ngrams)).reshape(-1, NGRAM_LENGTH)))
        contexts = [(before, "", after) for before, after in self.blank_contexts]
        self._context_keys = KeySet(_hash_blank_contexts(*_encode_alphanumerics(contexts)))

    def has_overlap(self, before: str, idiom: str, after: str) -> bool:
        before, idiom, after = (NON_ALPHANUMERIC.sub("", part) for part in (before, idiom, after))
        if _truncate_context(before, after) in self.blank_contexts:
            return True
        return not self.ngrams.isdisjoint(_iter_ngrams(before + idiom + after, 1))

    def find_overlaps(self, occurrences: Sequence[Occurrence]) -> np.ndarray:
        """Return `has_overlap` of each occurrence. It is called only where a vectorized hash matches."""
        has_overlap = np.zeros(len(occurrences), bool)
        if not self.blank_contexts and not self.ngrams:
            return has_overlap
        code_points, boundaries = _encode_alphanumerics(occurrences)
        ngram_starts = self._ngram_keys.find_members(compute_ngram_keys(code_points, NGRAM_LENGTH, HASH_BASE))
        has_overlap[boundaries[::3].searchsorted(ngram_starts, "right") - 1] = True
        has_overlap[self._context_keys.find_members(_hash_blank_contexts(code_points, boundaries))] = True
        for index in np.flatnonzero(has_overlap).tolist():
            has_overlap[index] = self.has_overlap(*occurrences[index])
        return has_overlap


def iter_blank_contexts(text: str) -> Iterator[tuple[str, str]]:
    return (_truncate_context(before, after) for before, after in pairwise(_split_alphanumeric_chunks(text)))


def _split_alphanumeric_chunks(text: str) -> list[str]:
    return [NON_ALPHANUMERIC.sub("", chunk) for chunk in text.split(BLANK)]


def _encode_alphanumerics(occurrences: Sequence[Occurrence]) -> tuple[np.ndarray, np.ndarray]:
    """Return the alphanumeric code points of all parts, and the parts' [3 * occurrences + 1] boundaries in them."""
    parts = list(chain.from_iterable(occurrences))
    code_points = encode_code_points("".join(parts))
    positions = np.flatnonzero(_build_alphanumeric_table().take(code_points))
    return code_points.take(positions), positions.searchsorted(np.cumsum([0, *map(len, parts)]))


@cache
def _build_alphanumeric_table() -> np.ndarray:
    return np.fromiter(map(str.isalnum, map(chr, range(sys.maxunicode + 1))), bool)


def _hash_blank_contexts(code_points: np.ndarray, boundaries: np.ndarray) -> np.ndarray:
    """Hash the BLANK_CONTEXT_CHARS code points on each side of each idiom, with zeros beyond a shorter context."""
    offsets = np.arange(BLANK_CONTEXT_CHARS)
    before, after = boundaries[1::3, None] - 1 - offsets, boundaries[2::3, None] + offsets
    is_inside = np.hstack([before >= boundaries[:-1:3, None], after < boundaries[3::3, None]])
    return _hash_rows(np.append(code_points, 0)[np.where(is_inside, np.hstack([before, after]), -1)]) * HASH_BASE


def _hash_rows(rows: np.ndarray) -> np.ndarray:
    width = rows.shape[1]
    return compute_ngram_keys(rows.ravel(), width, HASH_BASE)[::width]


def _truncate_context(before: str, after: str) -> tuple[str, str]:
    return before[-BLANK_CONTEXT_CHARS:], after[:BLANK_CONTEXT_CHARS]


def _iter_ngrams(text: str, stride: int) -> Iterator[str]:
    return (text[start : start + NGRAM_LENGTH] for start in range(0, len(text) - NGRAM_LENGTH + 1, stride))
