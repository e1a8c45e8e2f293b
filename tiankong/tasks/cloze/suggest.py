"""Querying a trained cloze model: the best idioms for a blank, and an idiom's nearest neighbors."""

import os
import re
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import torch
import torch.nn.functional as F
from torch import Tensor

from tiankong.artifacts.protected import validate_output_path
from tiankong.errors import TiankongError
from tiankong.io.files import open_atomic_file
from tiankong.tasks.cloze.data.blanks import VocabularyBlanks
from tiankong.tasks.cloze.data.readers import BLANK
from tiankong.tasks.cloze.data.vocabulary import IdiomVocabulary
from tiankong.tasks.cloze.models.base import ClozeModel
from tiankong.tasks.cloze.models.fusion_base import FusionModel

type Suggestion = dict[str, Any]  # JSON: `idiom`, `probability` or `cosine`, `pinyin` and `explanation`

UNDERSCORES = re.compile(r"[_＿]{2,}")


@runtime_checkable
class VocabularyModel(Protocol):
    """A model with a vector for each idiom of its vocabulary."""

    vocabulary: IdiomVocabulary

    def compute_idiom_vectors(self) -> Tensor: ...


class Suggester:
    """Ranks the model's idioms, which for Fusion are its whole dictionary, or those of `idiom_dir`."""

    def __init__(self, model: ClozeModel[Any, Any], idiom_dir: str | os.PathLike[str] = "") -> None:
        if not isinstance(model, ClozeModel):
            raise TiankongError(f"expected a cloze model with an encoder, got {type(model).__name__}")
        self.model, self.idiom_dir = model.eval(), idiom_dir
        if idiom_dir:
            self.vocabulary = IdiomVocabulary.load(os.fspath(idiom_dir))
        elif isinstance(model, FusionModel):
            self.vocabulary = model.dictionary
        elif isinstance(model, VocabularyModel):
            self.vocabulary = model.vocabulary
        else:
            raise TiankongError("the baseline has no idiom vocabulary: pass --idiom_dir (see `tiankong prepare`)")
        unscorable = model.find_unscorable(VocabularyBlanks([BLANK], tuple(self.vocabulary.index)).passages)
        self.words = tuple(word for word in self.vocabulary.index if word not in unscorable)
        if not self.words:
            raise TiankongError(f"{type(model).__name__} can score no idiom of --idiom_dir {idiom_dir}")

    def suggest(self, text: str, top: int = 5) -> list[list[Suggestion]]:
        """Return the `top` idioms for each blank, written `#idiom#` or `__`. The softmax is over all idioms."""
        if BLANK not in text:
            text = UNDERSCORES.sub(BLANK, text)
        if BLANK not in text:
            raise TiankongError(f"the text has no blank: mark one with {BLANK} or __")
        logits = self.model.compute_candidate_logits(VocabularyBlanks([text], self.words), self.scoring_table)
        return [self._select_top(row, "probability", top) for row in logits.softmax(1)]

    def nearest(self, idiom: str, top: int = 5) -> list[Suggestion]:
        """Return the `top` other idioms by cosine similarity with `idiom`."""
        vectors, index = self._unit_vectors, self.vocabulary.index.get(idiom.strip())
        if index is None or index >= len(vectors):
            raise TiankongError(f"{idiom!r} is not in the model's idiom vocabulary")
        cosines = vectors @ vectors[index]
        cosines[index] = -torch.inf
        return self._select_top(cosines, "cosine", top)[: len(vectors) - 1]

    def export_vectors(self, path: str | os.PathLike[str]) -> None:
        """Write word2vec's text format, in which a space inside an idiom must become `_`."""
        validate_output_path(Path(path))
        vectors = self._unit_vectors
        with open_atomic_file(Path(path)) as file:
            file.write(f"{len(vectors)} {vectors.shape[1]}\n".encode())
            for word, vector in zip(self.words[: len(vectors)], vectors, strict=True):
                values = " ".join(f"{value:.5f}" for value in vector.tolist())
                file.write(f"{'_'.join(word.split())} {values}\n".encode(errors="replace"))

    @cached_property
    def scoring_table(self) -> Tensor | None:
        blanks = VocabularyBlanks([BLANK], self.words)
        self.model.validate_examples(blanks.passages)
        with torch.no_grad(), self.model.autocast():
            return self.model.load_scoring_table(blanks)

    @cached_property
    def _unit_vectors(self) -> Tensor:
        if not isinstance(self.model, VocabularyModel) or self.idiom_dir:
            raise TiankongError("only the idioms in the vocabulary of a Fusion, CoM or CoMEK run have vectors")
        with torch.no_grad(), self.model.autocast():
            return F.normalize(self.model.compute_idiom_vectors().float()).cpu()

    def _select_top(self, scores: Tensor, score_name: str, top: int) -> list[Suggestion]:
        if top < 1:
            raise TiankongError(f"--top must be at least 1, got {top}")
        values, indices = scores.topk(min(top, len(scores)))
        idioms = [self.vocabulary.idioms[self.vocabulary.index[self.words[index]]] for index in indices.tolist()]
        rounded = [float(f"{value:.7g}") for value in values.tolist()]  # the precision of fp32
        return [
            {"idiom": idiom.word, score_name: value, "pinyin": idiom.pinyin, "explanation": idiom.explanation}
            for idiom, value in zip(idioms, rounded, strict=True)
        ]
