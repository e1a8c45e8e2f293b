"""What a task is apart from any network: its file formats, metrics and submissions. Imports no torch."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self, cast

from tiankong.config.settings import TrainSettings
from tiankong.data.examples import Example, Source, get_source_name
from tiankong.errors import TiankongError

type Metrics = dict[str, Any]  # JSON: `count`, and each score as a percentage
type Outcome = dict[str, Any]  # JSON: one scored item, with at least `right`


class Task[ExampleT: Example, PredictionT](ABC):
    metric: str  # the main key of the metrics
    item_name: ClassVar[str]  # what the log calls the items that are counted
    corpus_flags: ClassVar[tuple[str, ...]] = ("raw_text_file",)  # the flags that accept directories of text

    @abstractmethod
    def stream_examples(self, source: Source, *, labeled: bool) -> Iterator[ExampleT]:
        """Yield the validated examples of a file or of records."""

    @abstractmethod
    def compute_metrics(self, examples: Sequence[ExampleT], predictions: Sequence[PredictionT]) -> Metrics: ...

    @abstractmethod
    def iter_outcomes(
        self, examples: Sequence[ExampleT], predictions: Sequence[PredictionT], train: Sequence[ExampleT]
    ) -> Iterator[Outcome]:
        """Yield a record for each scored item, which the run directory keeps. `train` is empty if it is unknown."""

    def configure_reader(self, settings: Any) -> Self:
        """Return the task that reads files as the flags in `settings` specify."""
        return self

    def read_examples(self, source: Source, *, labeled: bool) -> list[ExampleT]:
        examples = list(self.stream_examples(source, labeled=labeled))
        if labeled and not any(map(self.count_items, examples)):
            raise TiankongError(f"{get_source_name(source)}: there are no {self.item_name} to train on or to score")
        return examples

    def count_items(self, example: ExampleT) -> int:
        """Return the number of scored items in `example`."""
        return 1

    def count_total_items(self, examples: Sequence[ExampleT]) -> int:
        return sum(map(self.count_items, examples))

    def read_train_dev(self, settings: TrainSettings) -> tuple[Sequence[ExampleT], list[ExampleT]]:
        """Return the training and the dev examples. By default there are no dev examples without --validation_file."""
        train = [example for path in settings.train_file for example in self.read_examples(path, labeled=True)]
        return train, self.read_examples(settings.validation_file, labeled=True) if settings.validation_file else []

    def filter_training_examples(self, examples: Sequence[ExampleT], settings: Any) -> Sequence[ExampleT]:
        """Return the examples that `settings` train on. --max_train_samples counts these."""
        return examples

    def get_selection_score(self, metrics: Metrics) -> float:
        """Return the score that selects the best model. Higher is better."""
        return metrics[self.metric]

    def reduce_prediction(self, example: ExampleT, prediction: PredictionT) -> PredictionT:
        """Return the part of `prediction` that metrics and outcomes need, since evaluation keeps all of them."""
        return prediction

    def add_record_id(self, example: ExampleT, prediction: PredictionT) -> PredictionT:
        """Return `prediction` with the "id" of the example's record, unless the task has set its own."""
        if example.record_id is None or not isinstance(prediction, dict) or "id" in prediction:
            return prediction
        return cast(PredictionT, {"id": example.record_id, **prediction})

    def validate_submission(self, examples: Sequence[ExampleT]) -> None:
        raise TiankongError("this model's task has no --submission format")

    def write_submission(self, path: Path, examples: Sequence[ExampleT], predictions: Sequence[PredictionT]) -> None:
        """Write the answers in the format of the task's competition."""
        raise NotImplementedError
