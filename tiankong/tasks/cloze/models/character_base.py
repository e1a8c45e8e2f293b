"""Batches for models that read a candidate's characters at a blank's masks, as the baseline in model.py does."""

import reprlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Self

import numpy as np
import torch
from torch import Tensor

from tiankong.errors import TiankongError
from tiankong.tasks.cloze.data.blanks import Blanks, collect_candidates
from tiankong.tasks.cloze.data.readers import Passage
from tiankong.tasks.cloze.data.windows import Window
from tiankong.tasks.cloze.models.base import ClozeBatch, ClozeModel
from tiankong.tasks.cloze.settings import ClozeSettings


@dataclass
class CharacterBatch(ClozeBatch):
    characters: Tensor  # [blanks, candidates, max length] token ids
    masks: Tensor  # [blanks, candidates, max length] the row of the encoder's output at which each one is read
    lengths: Tensor  # [blanks, candidates] 0 where there is no candidate
    answers: Tensor  # [blanks] columns of the candidates


class CharacterModel(ClozeModel[ClozeSettings, CharacterBatch]):
    Settings = ClozeSettings

    @classmethod
    def create_zero_shot(cls, settings: ClozeSettings) -> Self:
        return cls.create(settings, [])

    def validate_examples(self, examples: Sequence[Passage]) -> None:
        candidates = collect_candidates(examples)
        if too_long := [idiom for idiom in candidates if len(self.tokenize_idiom(idiom)) > self.max_length - 2]:
            idiom = min(too_long)
            origin = next(passage.origin for passage in examples if idiom in chain(*passage.candidates))
            raise TiankongError(
                f"{origin}: the candidate {reprlib.repr(idiom)} doesn't fit in a sequence of {self.max_length} tokens"
            )

    def group_windows(self, windows: Iterable[Window], blanks: Blanks) -> Iterator[list[Window]]:
        """Give a blank whose candidates don't all match the mask count a separate window for each length."""
        for window in windows:
            regular_starts = {}
            for index, start in window.mask_starts.items():
                lengths = set(map(len, map(self.tokenize_idiom, blanks.options[index])))
                if lengths == {window.width}:
                    regular_starts[index] = start
                else:
                    yield [self.splitter.extract_centered(window, index, length) for length in sorted(lengths)]
            if regular_starts:
                yield [Window(window.ids, regular_starts, window.width)]

    def collate(self, windows: list[Window], blanks: Blanks) -> CharacterBatch:
        text, owners, blank_indices = self.pack_windows(windows)
        rows = {index: row for row, index in enumerate(blank_indices)}
        max_length = max(self.masks_per_blank, *(window.width for window in windows))
        first_masks, mask_count = np.zeros((len(rows), max_length + 1), dtype=np.int64), 0  # by blank and length
        for window in windows:
            for index in window.mask_starts:
                first_masks[rows[index], window.width] = mask_count
                mask_count += window.width

        candidates = blanks.candidates[blank_indices]
        is_candidate = candidates >= 0
        tokens = [self.tokenize_idiom(blanks.idioms[index]) for index in candidates[is_candidate].tolist()]
        lengths = np.zeros_like(candidates)
        lengths[is_candidate] = list(map(len, tokens))
        characters = np.zeros((*candidates.shape, max_length), dtype=np.int64)
        characters[np.arange(max_length) < lengths[..., None]] = list(chain(*tokens))
        starts = first_masks[np.arange(len(rows))[:, None], lengths]
        masks = np.minimum(starts[..., None] + np.arange(max_length), mask_count - 1)
        arrays = characters, masks, lengths, blanks.answers[blank_indices]
        return CharacterBatch(text, owners, blank_indices, *map(torch.from_numpy, arrays))
