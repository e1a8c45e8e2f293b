"""From a passage to the token sequences in which its blanks are masks."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np

from tiankong.data.tokenization import TextTokenizer
from tiankong.tasks.cloze.data.readers import BLANK, Passage


@dataclass(slots=True)
class Window:
    ids: np.ndarray  # from [CLS] to [SEP]
    mask_starts: dict[int, int]  # from the index of each blank that is scored here to the position of its first mask
    width: int  # masks in each of those blanks


class _WindowCache(NamedTuple):
    splitter: WindowSplitter
    windows: list[Window]  # with the passage's blanks indexed from 0


@dataclass
class WindowSplitter:
    tokenizer: TextTokenizer
    max_length: int
    context_chars: int
    width: int

    def split_passages(self, passages: Sequence[Passage], blank_offsets: Iterable[int]) -> list[Window]:
        """Return windows that score each blank once. A passage's blanks are indexed from its offset.

        Each passage keeps its windows, so that later epochs don't tokenize it again.
        """
        missing = [passage for passage in passages if self._get_cached_windows(passage) is None]
        for passage, windows in zip(missing, self.split_texts([p.split_parts() for p in missing]), strict=True):
            passage.window_cache = _WindowCache(self, windows)
        return [
            Window(window.ids, {offset + index: start for index, start in window.mask_starts.items()}, window.width)
            for passage, offset in zip(passages, blank_offsets, strict=True)
            for window in self._get_cached_windows(passage) or ()
        ]

    def split_texts(self, passages: Sequence[Sequence[str]]) -> Iterator[list[Window]]:
        """Yield the windows of each passage, given as the texts that the encoder reads separately."""
        segments = [[chunks for text in texts for chunks in self._split_segments(text)] for texts in passages]
        all_chunks = [chunks for group in segments for chunks in group]
        head_ids = iter(self.tokenizer.encode([chunks[0] for chunks in all_chunks]))
        chunk_ids = iter(self.tokenizer.encode_continuations([chunk for chunks in all_chunks for chunk in chunks[1:]]))
        for group in segments:
            windows, blank_count = [], 0
            for chunks in group:
                ids, mask_starts = [self.tokenizer.cls, *next(head_ids)], {}
                for index, following_ids in enumerate(islice(chunk_ids, len(chunks) - 1), blank_count):
                    mask_starts[index] = len(ids)
                    ids += [self.tokenizer.mask] * self.width + following_ids
                blank_count += len(mask_starts)
                whole = Window(np.array([*ids, self.tokenizer.sep], dtype=np.int32), mask_starts, self.width)
                fits = len(whole.ids) <= self.max_length
                windows += [whole] if fits else [self.extract_centered(whole, i, self.width) for i in mask_starts]
            yield windows

    def extract_centered(self, window: Window, blank_index: int, width: int) -> Window:
        """Return the part of `window` around one blank, with `width` masks. Either side may use the other's slack."""
        start = window.mask_starts[blank_index]
        end, max_context = start + window.width, self.max_length - 2 - width
        before, after = start - 1, len(window.ids) - 1 - end
        left = min(before, max(max_context // 2, max_context - after))
        right = min(after, max_context - left)
        ids, masks = window.ids, np.full(width, self.tokenizer.mask, dtype=np.int32)
        parts = ids[:1], ids[start - left : start], masks, ids[end : end + right], ids[-1:]
        return Window(np.concatenate(parts), {blank_index: 1 + left}, width)

    def _get_cached_windows(self, passage: Passage) -> list[Window] | None:
        cache = passage.window_cache
        return cache.windows if isinstance(cache, _WindowCache) and cache.splitter is self else None

    def _split_segments(self, text: str) -> Iterator[list[str]]:
        """Yield each run of blanks whose contexts overlap, as the chunks of text around them."""
        head, *rest = text.split(BLANK)
        context_length = self.context_chars or len(text)
        chunks = [head[-context_length:]]
        for count, chunk in enumerate(rest, 1):
            if count == len(rest) or len(chunk) > 2 * context_length:
                yield [*chunks, chunk[:context_length]]
                chunks = [chunk[-context_length:]]
            else:
                chunks.append(chunk)
