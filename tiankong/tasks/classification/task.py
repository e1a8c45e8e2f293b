"""The classification task: predictions, accuracy and F1 scores."""

from collections.abc import Iterator, Sequence
from typing import NotRequired, Self, TypedDict

from tiankong.core.task import Metrics, Outcome
from tiankong.data.examples import Source
from tiankong.tasks.classification.examples import LabeledText
from tiankong.tasks.classification.labels import LabelSet
from tiankong.tasks.classification.readers import stream_labeled
from tiankong.tasks.common import confusion
from tiankong.tasks.common.label_task import LabelTask
from tiankong.tasks.common.reader_options import ReaderOptions


class ClassificationPrediction(TypedDict):
    id: NotRequired[object]
    text: str
    labels: list[str]
    probabilities: dict[str, float]


class ClassificationTask(LabelTask[LabeledText, ClassificationPrediction]):
    metric = "macro_f1"
    item_name = "texts"
    label_set = LabelSet(())  # the model's labels, which metrics and outcomes need
    is_single_label = False

    def replace_options(self, options: ReaderOptions) -> Self:
        task = super().replace_options(options)
        task.label_set = LabelSet(options.model_labels, list(options.label_names.values()))
        return task

    def stream_examples(self, source: Source, *, labeled: bool) -> Iterator[LabeledText]:
        return stream_labeled(source, labeled=labeled, options=self.options)

    def compute_metrics(
        self, examples: Sequence[LabeledText], predictions: Sequence[ClassificationPrediction]
    ) -> Metrics:
        zero_counts = dict.fromkeys(self.label_set.names, (0, 0, 0))
        example_counts = map(self._count_confusion, examples, predictions, strict=True)
        totals = confusion.sum_confusion_counts([zero_counts, *example_counts])
        correct_count = sum(map(self._is_correct, examples, predictions, strict=True))
        return {
            **({"accuracy": 100 * correct_count / len(examples)} if self.is_single_label else {}),
            **confusion.compute_macro_scores(totals, "macro_"),
            **confusion.compute_micro_scores(totals, "micro_"),
            "count": len(examples),
            "labels": confusion.compute_label_scores(totals),
        }

    def iter_outcomes(
        self,
        examples: Sequence[LabeledText],
        predictions: Sequence[ClassificationPrediction],
        train: Sequence[LabeledText],
    ) -> Iterator[Outcome]:
        for example, prediction in zip(examples, predictions, strict=True):
            gold, predicted = self.label_set.get_gold_names(example), self._get_scored_labels(example, prediction)
            yield {
                "line": example.line,
                "text": example.text,
                "gold": ", ".join(gold),
                "answer": ", ".join(predicted),
                "right": predicted == gold,
                "probability": max(_compute_errors(prediction, gold).values()),
                # A report recomputes F1 from these counts, and accuracy from "right".
                **({} if self.is_single_label else {"tallies": self._count_confusion(example, prediction)}),
            }

    def reduce_prediction(self, example: LabeledText, prediction: ClassificationPrediction) -> ClassificationPrediction:
        """Keep only the probability with the largest error."""
        errors = _compute_errors(prediction, self.label_set.get_gold_names(example))
        name = max(errors, key=errors.__getitem__)
        return prediction | {"probabilities": {name: prediction["probabilities"][name]}}

    def _is_correct(self, example: LabeledText, prediction: ClassificationPrediction) -> bool:
        return self._get_scored_labels(example, prediction) == self.label_set.get_gold_names(example)

    def _get_scored_labels(self, example: LabeledText, prediction: ClassificationPrediction) -> list[str]:
        omitted = () if self.is_single_label else set(self.label_set.get_omitted_names(example))
        return [name for name in prediction["labels"] if name not in omitted]

    def _count_confusion(self, example: LabeledText, prediction: ClassificationPrediction) -> dict[str, list[int]]:
        predicted, gold = self._get_scored_labels(example, prediction), self.label_set.get_gold_names(example)
        predicted_set, gold_set = set(predicted), set(gold)
        return {name: confusion.count_confusion({name} & predicted_set, {name} & gold_set) for name in predicted + gold}


def _compute_errors(prediction: ClassificationPrediction, gold: list[str]) -> dict[str, float]:
    return {name: abs(probability - (name in gold)) for name, probability in prediction["probabilities"].items()}


class SingleLabelTask(ClassificationTask):
    metric = "accuracy"
    is_single_label = True
