"""The tagging task: predictions, and scores of spans and of tags."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NotRequired, TypedDict

from tiankong.core.task import Metrics, Outcome
from tiankong.data.examples import Source
from tiankong.tasks.common import confusion
from tiankong.tasks.common.label_task import LabelTask
from tiankong.tasks.tagging.readers import TaggedText, stream_tagged
from tiankong.tasks.tagging.spans import Span, convert_to_bioe


class PredictedSpan(TypedDict):
    start: int
    end: int  # exclusive
    type: str
    text: str


class TaggingPrediction(TypedDict):
    id: NotRequired[object]
    text: str
    spans: list[PredictedSpan]


class TaggingTask(LabelTask[TaggedText, TaggingPrediction]):
    metric = "span_f1"
    item_name = "texts"

    def stream_examples(self, source: Source, *, labeled: bool) -> Iterator[TaggedText]:
        return stream_tagged(source, labeled=labeled, options=self.options)

    def compute_metrics(self, examples: Sequence[TaggedText], predictions: Sequence[TaggingPrediction]) -> Metrics:
        type_counts = confusion.sum_confusion_counts(map(_count_type_confusion, examples, predictions, strict=True))
        string_counts = confusion.sum_confusion_counts(map(_count_string_confusion, examples, predictions, strict=True))
        return {
            **confusion.compute_micro_scores(type_counts, "span_"),
            **confusion.compute_macro_scores(_count_tag_confusion(examples, predictions), "tag_macro_"),
            "cluener_f1": confusion.compute_macro_scores(string_counts, "")["f1"],
            "count": len(examples),
            "types": confusion.compute_label_scores(dict(sorted(type_counts.items()))),
        }

    def iter_outcomes(
        self, examples: Sequence[TaggedText], predictions: Sequence[TaggingPrediction], train: Sequence[TaggedText]
    ) -> Iterator[Outcome]:
        for example, prediction in zip(examples, predictions, strict=True):
            gold, predicted = set(example.labels), set(_get_spans(prediction))
            yield {
                "line": example.line,
                "text": example.text,
                "gold": _format_spans(gold - predicted, example.text),
                "answer": _format_spans(predicted - gold, example.text),
                "right": predicted == gold,
                "tallies": _count_type_confusion(example, prediction),
            }


def _get_spans(prediction: TaggingPrediction) -> list[Span]:
    return [Span(span["start"], span["end"], span["type"]) for span in prediction["spans"]]


def _count_type_confusion(example: TaggedText, prediction: TaggingPrediction) -> dict[str, list[int]]:
    predicted, gold = _get_spans(prediction), example.labels
    return {
        span_type: confusion.count_confusion(
            [span for span in predicted if span.type == span_type], [span for span in gold if span.type == span_type]
        )
        for span_type in sorted({span.type for span in (*predicted, *gold)})
    }


def _count_string_confusion(example: TaggedText, prediction: TaggingPrediction) -> dict[str, list[int]]:
    """Count as CLUENER does: the distinct entity strings of each type, whatever their offsets."""
    strings: defaultdict[str, tuple[set[str], set[str]]] = defaultdict(lambda: (set(), set()))
    for side, spans in enumerate((_get_spans(prediction), example.labels)):
        for start, end, span_type in spans:
            strings[span_type][side].add(example.text[start:end])
    return {span_type: confusion.count_confusion(*sides) for span_type, sides in strings.items()}


def _count_tag_confusion(
    examples: Sequence[TaggedText], predictions: Sequence[TaggingPrediction]
) -> dict[str, list[int]]:
    """Count by ComBERT's untyped tag, over all characters."""
    correct, predicted, gold = Counter[str](), Counter[str](), Counter[str]()
    for example, prediction in zip(examples, predictions, strict=True):
        predicted_tags = convert_to_bioe(_get_spans(prediction), len(example.text))
        gold_tags = convert_to_bioe(example.labels, len(example.text))
        correct.update(tag for tag, gold_tag in zip(predicted_tags, gold_tags, strict=True) if tag == gold_tag)
        predicted.update(predicted_tags)
        gold.update(gold_tags)
    return {tag: [correct[tag], predicted[tag], gold[tag]] for tag in "BIOE"}


def _format_spans(spans: set[Span], text: str) -> str:
    return ", ".join(f"{text[start:end]} ({span_type})" for start, end, span_type in sorted(spans))
