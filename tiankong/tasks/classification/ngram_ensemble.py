"""The n-gram regressions of a classifier: one for each run in its chain of warm starts."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from tiankong.io.log import logger
from tiankong.tasks.classification.ngrams import NgramModel


@dataclass
class NgramEnsemble:
    members: list[NgramModel]

    def __len__(self) -> int:
        return len(self.members)

    @cached_property
    def weights(self) -> np.ndarray:
        """[members, labels]: each member's ratio of the training texts, among the members fitted for the label."""
        text_counts = np.stack([member.estimate_text_count() * member.fitted for member in self.members])
        return text_counts / text_counts.sum(0).clip(min=1)

    @property
    def fitted(self) -> np.ndarray:
        """[labels]: whether any member is fitted for the label."""
        return self.weights.any(0)

    def compute_logits(self, text: str) -> np.ndarray:
        return (self.weights * [member.compute_logits(text) for member in self.members]).sum(0)

    def fit_member(self, texts: Sequence[str], gold: np.ndarray) -> NgramEnsemble:
        """Return a copy with one more member, if one can be fitted. `gold` is [texts, labels]."""
        if member := NgramModel.fit(texts, gold):
            return NgramEnsemble([*self.members, member])
        logger.info("no n-gram regression is fitted: the data exceeds its size limit, or no n-gram occurs twice")
        return self

    def reindex_labels(self, indices: Sequence[int], label_count: int) -> NgramEnsemble:
        return NgramEnsemble([member.reindex_labels(indices, label_count) for member in self.members])

    def save(self, directory: Path) -> None:
        for index, member in enumerate(self.members):
            member.save(_get_path(directory, index))

    @classmethod
    def load(cls, directory: Path, member_count: int) -> NgramEnsemble:
        return cls([NgramModel.load(_get_path(directory, index)) for index in range(member_count)])


def _get_path(directory: Path, index: int) -> Path:
    return directory / (f"ngrams-{index}.safetensors" if index else "ngrams.safetensors")
