"""The idiom cloze task: passages, predictions and accuracy."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence, Set
from pathlib import Path
from typing import NotRequired, TypedDict

from tiankong.core.task import Metrics, Outcome, Task
from tiankong.data.examples import Source
from tiankong.io.log import logger
from tiankong.tasks.cloze import fewclue
from tiankong.tasks.cloze.data import competition
from tiankong.tasks.cloze.data.readers import BLANK, Passage, stream_passages

OUTCOME_CONTEXT_CHARS = 40  # on each side of a blank


class ClozePrediction(TypedDict):
    id: NotRequired[object]
    answers: list[str | None]  # None for a blank with no scorable candidate
    probabilities: list[list[float]]
    blanks: NotRequired[list[str]]  # their tags, in the competition format
    unscorable: NotRequired[list[list[str]]]  # each blank's candidates outside the idiom vocabulary


class ClozeTask(Task[Passage, ClozePrediction]):
    metric = "accuracy"
    item_name = "blanks"

    def stream_examples(self, source: Source, *, labeled: bool) -> Iterator[Passage]:
        return stream_passages(source, labeled=labeled)

    def count_items(self, example: Passage) -> int:
        return len(example.candidates)

    def compute_metrics(self, examples: Sequence[Passage], predictions: Sequence[ClozePrediction]) -> Metrics:
        is_correct = [
            gold == answer
            for passage, prediction in zip(examples, predictions, strict=True)
            for gold, answer in zip(passage.gold, prediction["answers"], strict=True)
        ]
        metrics = {"accuracy": 100 * sum(is_correct) / len(is_correct), "count": len(is_correct)}
        unscorable_count = _count_unscorable_blanks(predictions)
        _warn_unscorable_blanks(unscorable_count)
        return metrics | ({"unscorable_blanks": unscorable_count} if unscorable_count else {})

    def iter_outcomes(
        self, examples: Sequence[Passage], predictions: Sequence[ClozePrediction], train: Sequence[Passage]
    ) -> Iterator[Outcome]:
        train_counts = Counter(idiom for passage in train for idiom in passage.gold)
        for passage, prediction in zip(examples, predictions, strict=True):
            text = passage.text
            for index, (gold, match) in enumerate(zip(passage.gold, re.finditer(BLANK, text), strict=True)):
                answer, probabilities = prediction["answers"][index], prediction["probabilities"][index]
                yield {
                    "line": passage.line,
                    "before": text[max(0, match.start() - OUTCOME_CONTEXT_CHARS) : match.start()],
                    "after": text[match.end() : match.end() + OUTCOME_CONTEXT_CHARS],
                    "gold": gold,
                    "answer": answer or "",
                    "right": answer == gold,
                    "probability": probabilities[passage.candidates[index].index(answer)] if answer else 0.0,
                    **({"times_in_train": train_counts[gold]} if train else {}),
                }

    def validate_submission(self, examples: Sequence[Passage]) -> None:
        (fewclue if fewclue.is_used_for(examples) else competition).validate_submission(examples)

    def write_submission(self, path: Path, examples: Sequence[Passage], predictions: Sequence[ClozePrediction]) -> None:
        _warn_unscorable_blanks(_count_unscorable_blanks(predictions))
        (fewclue if fewclue.is_used_for(examples) else competition).write_submission(path, examples, predictions)


def build_prediction(passage: Passage, padded_rows: Sequence[list[float]], unscorable: Set[str]) -> ClozePrediction:
    """Decode one passage from each blank's probabilities, which may be padded past its candidates."""
    pairs = [(options, row[: len(options)]) for options, row in zip(passage.candidates, padded_rows, strict=True)]
    if passage.tags:
        answers = competition.decode_jointly([row for _, row in pairs], passage.candidates[0], unscorable)
    else:
        answers = [options[row.index(max(row))] if any(row) else None for options, row in pairs]
    rounded = [[float(f"{probability:.7g}") for probability in row] for _, row in pairs]
    prediction: ClozePrediction = {"answers": answers, "probabilities": rounded}
    if passage.tags:
        prediction["blanks"] = [*passage.tags]
    if unscorable and not all(map(unscorable.isdisjoint, passage.candidates)):
        prediction["unscorable"] = [[idiom for idiom in options if idiom in unscorable] for options, _ in pairs]
    return prediction


def track_unscorable_blanks(predictions: Iterable[ClozePrediction]) -> Iterator[ClozePrediction]:
    """Yield `predictions`, then log their count of blanks with an unscorable candidate."""
    blank_count = 0
    for prediction in predictions:
        blank_count += _count_unscorable_blanks([prediction])
        yield prediction
    _warn_unscorable_blanks(blank_count)


def _count_unscorable_blanks(predictions: Iterable[ClozePrediction]) -> int:
    return sum(bool(idioms) for prediction in predictions for idioms in prediction.get("unscorable", ()))


def _warn_unscorable_blanks(blank_count: int) -> None:
    if blank_count:  # a warning reaches stderr in `eval` and `predict` too, where the logger has no handler
        logger.warning(
            f"{blank_count:,} blank(s) have a candidate outside the model's idiom vocabulary, which gets probability 0"
        )
