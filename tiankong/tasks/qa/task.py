"""The question answering task: predictions, metrics and submissions."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress
from pathlib import Path
from typing import NotRequired, TypedDict

from tiankong.core.task import Metrics, Outcome, Task
from tiankong.data.examples import Source
from tiankong.errors import TiankongError
from tiankong.io.files import write_json, write_text
from tiankong.io.log import logger
from tiankong.io.tables import format_csv
from tiankong.tasks.qa.metrics import is_exact_match, score_answer
from tiankong.tasks.qa.readers import Question, stream_questions
from tiankong.tasks.qa.settings import QASettings


class Answer(TypedDict):
    answer: str
    start: int  # in characters of the passage
    end: int  # exclusive
    score: float


class QAPrediction(Answer):
    id: str | int
    best: NotRequired[list[Answer]]  # with --n_best_size above 1; an abstention lists them too
    no_answer_score: NotRequired[float]  # from 0 to 1, if the reader can abstain


class QATask(Task[Question, QAPrediction]):
    metric = "exact_match"
    item_name = "questions"

    def stream_examples(self, source: Source, *, labeled: bool) -> Iterator[Question]:
        return stream_questions(source, labeled=labeled)

    def filter_training_examples(self, examples: Sequence[Question], settings: QASettings) -> Sequence[Question]:
        questions = [example for example in examples if example.references or settings.abstain]
        if skipped_count := len(examples) - len(questions):
            logger.warning(f"{skipped_count:,} unanswerable training questions are skipped, by --no-abstain")
        return questions

    def compute_metrics(self, examples: Sequence[Question], predictions: Sequence[QAPrediction]) -> Metrics:
        rows = [
            score_answer(prediction["answer"], example.references)
            for example, prediction in zip(examples, predictions, strict=True)
        ]
        metrics = _average_scores(rows, rows[0])
        is_unanswerable = [not example.references for example in examples]
        if any(is_unanswerable):
            answerable_rows = [row for row, example in zip(rows, examples, strict=True) if example.references]
            metrics |= _average_scores(answerable_rows, ["exact_match", "f1"], "answerable_")
            metrics |= _average_scores(list(compress(rows, is_unanswerable)), ["exact_match"], "unanswerable_")
            if answerable_rows and "no_answer_score" in predictions[0]:
                from sklearn.metrics import roc_auc_score  # slow to import

                scores = [prediction["no_answer_score"] for prediction in predictions]
                metrics["no_answer_auc"] = 100 * float(roc_auc_score(is_unanswerable, scores))
        return metrics

    def iter_outcomes(
        self, examples: Sequence[Question], predictions: Sequence[QAPrediction], train: Sequence[Question]
    ) -> Iterator[Outcome]:
        for example, prediction in zip(examples, predictions, strict=True):
            yield {
                "line": example.line,
                "id": example.id,
                "text": example.question,
                "passage": example.checksum,
                "gold": example.references[0] if example.references else "",
                "answer": prediction["answer"],
                "right": is_exact_match(prediction["answer"], example.references),
                "probability": prediction["score"] if prediction["answer"] else prediction.get("no_answer_score", 0.0),
            }

    def validate_submission(self, examples: Sequence[Question]) -> None:
        id_counts = Counter(str(example.id) for example in examples)
        for example in examples:
            if id_counts[str(example.id)] > 1:
                raise TiankongError(f"{example.origin}: two questions have the id {example.id!r}")

    def write_submission(self, path: Path, examples: Sequence[Question], predictions: Sequence[QAPrediction]) -> None:
        """Write CMRC's JSON if `path` ends in .json, and otherwise the NTU course's CSV."""
        answers = {str(prediction["id"]): prediction["answer"] for prediction in predictions}
        if path.suffix.lower() == ".json":
            write_json(path, answers)
        else:
            # The course's references have no commas.
            rows = [(question_id, answer.replace(",", "")) for question_id, answer in answers.items()]
            write_text(path, format_csv([("ID", "Answer"), *rows]))


def _average_scores(rows: Sequence[dict[str, float]], names: Iterable[str], prefix: str = "") -> Metrics:
    """Return the mean of each score in `names`, unless `rows` is empty, and the count."""
    means = {prefix + name: math.fsum(row[name] for row in rows) / len(rows) for name in names if rows}
    return means | {f"{prefix}count": len(rows)}
