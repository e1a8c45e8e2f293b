"""Finding the idioms of a text, and flagging those that fit badly."""

import re
from collections.abc import Iterable, Iterator
from itertools import batched
from typing import Any, TypedDict

from ahocorasick_rs import AhoCorasick, MatchKind
from torch import Tensor

from tiankong.errors import TiankongError
from tiankong.io.log import logger
from tiankong.io.records import enumerate_lines
from tiankong.tasks.cloze.fit import BATCH_SIZE, FitCalibration, Occurrence, iter_raw_scores
from tiankong.tasks.cloze.models.base import ClozeModel
from tiankong.tasks.cloze.models.fusion_base import FusionModel
from tiankong.tasks.cloze.suggest import Suggester, VocabularyModel

SURROGATE = re.compile(r"[\ud800-\udfff]")  # each is replaced by one character, so that offsets hold
MIN_CONTEXT_CHARS = 2  # letters or digits; an idiom with fewer around it is unjudged


class Finding(TypedDict):
    line: int  # from 1
    start: int  # in the line
    end: int  # exclusive
    idiom: str
    score: float | None  # higher is a better fit; None if the idiom is unjudged
    flagged: bool
    alternatives: list[str]  # of a flagged idiom, the most probable first


class Checker:
    """Scores each idiom of the model's dictionary that occurs in a text. `threshold` overrides the model's own."""

    def __init__(self, model: ClozeModel[Any, Any], threshold: float | None = None, top: int = 3) -> None:
        if not isinstance(model, ClozeModel) or not isinstance(model, VocabularyModel):
            raise TiankongError(f"expected a Fusion, CoM or CoMEK run, got {type(model).__name__}")
        if top < 1:
            raise TiankongError(f"--top must be at least 1, got {top}")
        self.model, self.top, self.suggester = model, top, Suggester(model)
        self.calibration = model.fit_calibration if isinstance(model, FusionModel) else FitCalibration()
        threshold = self.calibration.threshold if threshold is None else threshold
        if threshold is None:
            logger.warning("the model has no threshold, so idioms are scored but none is flagged; pass --threshold")
        self.threshold, self.words = threshold, tuple(model.vocabulary.index)
        self.matcher = AhoCorasick(self.suggester.words, matchkind=MatchKind.LeftmostLongest)

    def check(self, text: str) -> list[Finding]:
        """Return a finding for each idiom of `text`, in order."""
        return list(self.iter_check(enumerate_lines(text)))

    def iter_check(self, lines: Iterable[tuple[int, str]]) -> Iterator[Finding]:
        """Stream `check` over (line number, line) pairs, batching the idioms of many lines."""
        table = None if isinstance(self.model, FusionModel) else self.suggester.scoring_table
        for batch in batched(self._iter_matches(lines), BATCH_SIZE, strict=False):
            judged = [(finding, occurrence) for finding, occurrence in batch if self._is_judged(occurrence)]
            rows = iter_raw_scores(self.model, self.words, [occurrence for _, occurrence in judged], table)
            for (finding, occurrence), raw_scores in zip(judged, rows, strict=True):
                self._judge_occurrence(finding, occurrence, raw_scores)
            yield from (finding for finding, _ in batch)

    def _iter_matches(self, lines: Iterable[tuple[int, str]]) -> Iterator[tuple[Finding, Occurrence]]:
        for line_number, line in lines:
            text = SURROGATE.sub("\ufffd", line).rstrip("\r\n")
            for _, start, end in self.matcher.find_matches_as_indexes(text):
                finding = Finding(
                    line=line_number,
                    start=start,
                    end=end,
                    idiom=text[start:end],
                    score=None,
                    flagged=False,
                    alternatives=[],
                )
                yield finding, Occurrence.extract(text, start, end)

    def _is_judged(self, occurrence: Occurrence) -> bool:
        before, idiom, after = occurrence
        return self._is_known(idiom) and sum(map(str.isalnum, before + after)) >= MIN_CONTEXT_CHARS

    def _is_known(self, idiom: str) -> bool:
        has_counts = bool(self.calibration.answer_counts)
        return self.calibration.is_judged(idiom) if has_counts else idiom in self.model.vocabulary.index

    def _judge_occurrence(self, finding: Finding, occurrence: Occurrence, raw_scores: Tensor) -> None:
        raw_score = raw_scores[self.model.vocabulary.index[occurrence.idiom]].item()
        score = self.calibration.compute_score(occurrence.idiom, raw_score)
        finding["score"], finding["flagged"] = round(score, 4), self.threshold is not None and score < self.threshold
        if not finding["flagged"]:
            return
        values, indices = raw_scores.sort(descending=True)
        for value, index in zip(values.tolist(), indices.tolist(), strict=True):
            if value <= raw_score or len(finding["alternatives"]) == self.top:
                break
            word = self.words[index]
            is_visible = word in occurrence.before or word in occurrence.after
            if self._is_known(word) and not is_visible and self.calibration.compute_score(word, value) > score:
                finding["alternatives"].append(word)
