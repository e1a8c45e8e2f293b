"""The masked language modeling task: splits of a corpus, predictions and metrics."""

import math
from collections.abc import Iterator, Sequence
from typing import NotRequired, TypedDict

from tiankong.config.settings import TrainSettings
from tiankong.core.task import Metrics, Outcome, Task
from tiankong.data.examples import Example, Source, parse_records
from tiankong.data.store import TextStore
from tiankong.io.log import logger
from tiankong.io.paths import get_cache_directory
from tiankong.io.records import iter_plain_lines
from tiankong.tasks.mlm.corpus import MIN_DEV_CHARS, exclude_sentences, read_corpus
from tiankong.tasks.mlm.sentences import parse_lines
from tiankong.tasks.mlm.settings import MaskedLMSettings

OUTCOME_CONTEXT_CHARS = 20  # on each side of a masked token


class MaskedToken(TypedDict):
    start: int
    end: int  # exclusive
    gold: str
    answer: str
    loss: float  # in nats


class MaskedLMPrediction(TypedDict):
    id: NotRequired[object]
    text: str
    masked: list[MaskedToken]


class MaskedLMTask(Task[Example, MaskedLMPrediction]):
    metric = "accuracy"  # for reports; `get_selection_score` selects best/
    item_name = "characters"
    corpus_flags = ("train_file",)

    def stream_examples(self, source: Source, *, labeled: bool) -> Iterator[Example]:
        """Yield each line of plain text, or of a record's "text"."""
        return parse_records(source, parse_lines, iter_plain_lines)

    def count_items(self, example: Example) -> int:
        return len(example.text)

    def count_total_items(self, examples: Sequence[Example]) -> int:
        return examples.count_characters() if isinstance(examples, TextStore) else super().count_total_items(examples)

    def read_train_dev(self, settings: TrainSettings) -> tuple[Sequence[Example], list[Example]]:
        """Train on distinct sentences. The lines of a dev file stay whole, as `evaluate` reads them."""
        assert isinstance(settings, MaskedLMSettings)
        dev = self.read_examples(settings.validation_file, labeled=True) if settings.validation_file else []
        corpus = read_corpus(settings.train_file, get_cache_directory(settings.cache_dir))
        dev = dev or corpus.default_dev
        remaining = exclude_sentences(corpus.sentences, dev)
        logger.info(
            f"{corpus.duplicate_count:,} duplicate sentences are dropped, "
            f"and {len(corpus.sentences) - len(remaining):,} sentences of the dev set are excluded from training"
        )
        if (dev_chars := sum(map(self.count_items, dev))) < MIN_DEV_CHARS:
            logger.info(f"the dev loss is noisy: dev has {dev_chars:,} characters, fewer than {MIN_DEV_CHARS:,}")
        return remaining, dev

    def compute_metrics(self, examples: Sequence[Example], predictions: Sequence[MaskedLMPrediction]) -> Metrics:
        """Return the mean loss and accuracy over the masked tokens."""
        masked = [token for prediction in predictions for token in prediction["masked"]]
        return {
            "loss": math.fsum(token["loss"] for token in masked) / max(1, len(masked)),
            "accuracy": 100 * sum(token["gold"] == token["answer"] for token in masked) / max(1, len(masked)),
            "masked_tokens": len(masked),
            "count": sum(map(self.count_items, examples)),
        }

    def get_selection_score(self, metrics: Metrics) -> float:
        """Return the negative loss, which has less variance than the accuracy."""
        return -metrics["loss"]

    def iter_outcomes(
        self, examples: Sequence[Example], predictions: Sequence[MaskedLMPrediction], train: Sequence[Example]
    ) -> Iterator[Outcome]:
        for example, prediction in zip(examples, predictions, strict=True):
            for token in prediction["masked"]:
                yield {
                    "line": example.line,
                    "before": example.text[max(0, token["start"] - OUTCOME_CONTEXT_CHARS) : token["start"]],
                    "after": example.text[token["end"] : token["end"] + OUTCOME_CONTEXT_CHARS],
                    "gold": token["gold"],
                    "answer": token["answer"],
                    "right": token["gold"] == token["answer"],
                }
