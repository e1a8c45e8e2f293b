"""How well an idiom fits its context, and the threshold below which `check` flags it.

    score = log P(idiom | context)  +  entropy(P) / 2  +  2.5 / sqrt(the idiom's training blanks)
            -  slope * log(1 + the idiom's count in jieba's dictionary)

P is over the model's idiom vocabulary. A correct idiom has a low probability in a vague context, if it had few training
blanks, and if it is rare in the language. The last three terms compensate, and `slope` is fitted to correct uses.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from itertools import batched
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from torch import Tensor
from torch.special import entr

from tiankong.artifacts.layout import FORMAT_VERSION
from tiankong.errors import TiankongError
from tiankong.io.files import read_versioned_json, write_json_lines
from tiankong.io.log import logger
from tiankong.runtime.distributed import DistributedContext
from tiankong.tasks.cloze.data.blanks import VocabularyBlanks
from tiankong.tasks.cloze.data.frequencies import get_jieba_count
from tiankong.tasks.cloze.data.readers import BLANK, Passage
from tiankong.tasks.cloze.data.vocabulary import IdiomVocabulary

if TYPE_CHECKING:
    from tiankong.tasks.cloze.models.base import ClozeModel

CALIBRATION_FILE = "check.json"
CONTEXT_CHARS = 48  # on each side of an idiom
ENTROPY_WEIGHT = 0.5
SPARSITY_WEIGHT = 2.5  # fixed, since a run's held-out blanks may have too few rare idioms to fit it
BATCH_SIZE = 256  # occurrences; each has a logit for every idiom
FALSE_ALARM_RATE = 0.05
MIN_CALIBRATION_SIZE, MAX_CALIBRATION_SIZE = 40, 1500


class Occurrence(NamedTuple):
    before: str
    idiom: str
    after: str

    @classmethod
    def extract(cls, text: str, start: int, end: int) -> Self:
        """Truncate the context at a repetition of the idiom, which the model would copy."""
        idiom = text[start:end]
        before = text[max(0, start - CONTEXT_CHARS) : start].rpartition(idiom)[2]
        return cls(before, idiom, text[end : end + CONTEXT_CHARS].partition(idiom)[0])

    @property
    def blanked_text(self) -> str:
        return BLANK.join(part.replace("#idiom", "# idiom") for part in (self.before, self.after))


@dataclass
class FitCalibration:
    """Its field names are saved in CALIBRATION_FILE."""

    answer_counts: dict[str, int] = field(default_factory=dict)  # each idiom's training blanks
    slope: float = 0.0
    threshold: float | None = None

    def is_judged(self, idiom: str) -> bool:
        return self.answer_counts.get(idiom, 0) > 0

    def compute_score(self, idiom: str, raw_score: float) -> float:
        return raw_score + self._compute_sparsity_term(idiom) - self.slope * math.log1p(get_jieba_count(idiom))

    def _compute_sparsity_term(self, idiom: str) -> float:
        return SPARSITY_WEIGHT / math.sqrt(self.answer_counts[idiom]) if self.is_judged(idiom) else 0.0

    def fit(
        self,
        model: ClozeModel[Any, Any],
        vocabulary: IdiomVocabulary,
        passages: Sequence[Passage],
        context: DistributedContext,
    ) -> None:
        """Fit `slope` and `threshold` to the answers of `passages`, which the model was not trained on."""
        occurrences = [row for passage in passages for row in iter_answers(passage) if self.is_judged(row.idiom)]
        if len(occurrences) < MIN_CALIBRATION_SIZE:
            self.threshold = None
            return
        own_occurrences = occurrences[:MAX_CALIBRATION_SIZE][context.rank :: context.size]
        rows = iter_raw_scores(model, tuple(vocabulary.index), own_occurrences, None)
        own_pairs = [
            (idiom, row[vocabulary.index[idiom]].item())
            for (_, idiom, _), row in zip(own_occurrences, rows, strict=True)
        ]
        pairs = [pair for part in context.gather(own_pairs) for pair in part]
        features = [[math.log1p(get_jieba_count(idiom)), 1] for idiom, _ in pairs]
        targets = [raw_score + self._compute_sparsity_term(idiom) for idiom, raw_score in pairs]
        self.slope = max(0.0, float(np.linalg.lstsq(features, targets)[0][0]))
        self.threshold = float(np.quantile([self.compute_score(*pair) for pair in pairs], FALSE_ALARM_RATE))
        logger.info(f"check's threshold is {self.threshold:.2f}, fitted on {len(pairs):,} held-out blanks")

    def save(self, directory: Path) -> None:
        write_json_lines(directory / CALIBRATION_FILE, [{"format_version": FORMAT_VERSION, **asdict(self)}])

    @classmethod
    def load(cls, directory: Path) -> Self:
        content = read_versioned_json(directory / CALIBRATION_FILE, FORMAT_VERSION)
        try:
            return cls(content["answer_counts"], content["slope"], content["threshold"])
        except KeyError as error:
            raise TiankongError(f"{directory / CALIBRATION_FILE} is corrupt: {error} is missing") from None


def iter_raw_scores(
    model: ClozeModel[Any, Any], words: tuple[str, ...], occurrences: Sequence[Occurrence], table: Tensor | None
) -> Iterator[Tensor]:
    """Yield the scores [words] of each occurrence, without the terms that depend on counts.

    `table` is the scoring table of `words`.
    """
    model.eval()
    for batch in batched(occurrences, BATCH_SIZE, strict=False):
        blanks = VocabularyBlanks([occurrence.blanked_text for occurrence in batch], words)
        yield from convert_logits(model.compute_candidate_logits(blanks, table))


def convert_logits(logits: Tensor) -> Tensor:
    """Map logits [..., idioms] to raw scores. A constant added to all logits cancels."""
    return logits.log_softmax(-1) + ENTROPY_WEIGHT * entr(logits.softmax(-1)).sum(-1, keepdim=True)


def iter_answers(passage: Passage) -> Iterator[Occurrence]:
    chunks = passage.text.split(BLANK)
    text, start = "".join(chunk + idiom for chunk, idiom in zip(chunks, [*passage.gold, ""], strict=True)), 0
    for chunk, idiom in zip(chunks, passage.gold, strict=False):
        start += len(chunk)
        yield Occurrence.extract(text, start, start + len(idiom))
        start += len(idiom)
