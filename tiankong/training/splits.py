"""Reading a run's training, dev and test sets."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from tiankong.config.settings import TrainSettings
from tiankong.core.task import Task
from tiankong.data.examples import Example
from tiankong.data.store import TextStore
from tiankong.data.store_views import ChainedSequence, count_texts
from tiankong.errors import TiankongError
from tiankong.io.log import logger
from tiankong.io.paths import get_cache_directory


@dataclass
class Splits[ExampleT: Example]:
    train: Sequence[ExampleT]  # it may be on disk
    dev: list[ExampleT]
    tests: dict[str, list[ExampleT]]

    @property
    def evaluation(self) -> list[ExampleT]:
        return list(chain(self.dev, *self.tests.values()))

    @property
    def all_examples(self) -> Sequence[ExampleT]:
        return ChainedSequence(self.train, self.evaluation)

    def count_leaked_examples(self) -> int:
        """Count the training examples whose text also occurs in the dev or test set."""
        return count_texts(self.train, {example.text for example in self.evaluation}).total()


def read_splits[ExampleT: Example](task: Task[ExampleT, Any], settings: TrainSettings) -> Splits[ExampleT]:
    files = settings.list_data_files()
    if not settings.train_file and not files.get("raw_text_file"):
        raise TiankongError(f"--train_file{' or --raw_text_file' * ('raw_text_file' in files)} is required")
    for name, paths in files.items():
        for path in paths:
            if name in task.corpus_flags and Path(path).is_dir():
                _validate_corpus_directory(name, path, settings)
            else:
                validate_regular_files([path])
    task = task.configure_reader(settings)
    train, dev = task.read_train_dev(settings)
    if settings.early_stopping_rounds and not dev and settings.train_file:  # raw text alone has a held-out dev set
        raise TiankongError(f"--early_stopping_rounds {settings.early_stopping_rounds} requires --validation_file")
    tests = {name: task.read_examples(path, labeled=True) for name, path in label_files(settings.test_file).items()}
    if isinstance(train, TextStore):  # it has no empty example
        return Splits(train, dev, tests)
    usable = [example for example in train if task.count_items(example)]
    if len(usable) < len(train):
        logger.info(f"{len(train) - len(usable):,} training examples have no {task.item_name} and are skipped")
    return Splits(usable, dev, tests)


def select_training_examples[ExampleT: Example](
    task: Task[ExampleT, Any], train: Sequence[ExampleT], settings: TrainSettings
) -> Sequence[ExampleT]:
    """Apply the task's filter and --max_train_samples. `settings` must include a legacy run's implicit ones."""
    train = task.filter_training_examples(train, settings)
    max_count = settings.max_train_samples or len(train)
    return train.truncate(max_count) if isinstance(train, TextStore) else train[:max_count]


def _validate_corpus_directory(flag_name: str, path: str, settings: TrainSettings) -> None:
    """Reject a corpus that contains the run's own output, which a resumed run would read as text."""
    cache_directory = get_cache_directory(getattr(settings, "cache_dir", ""))
    for name, output in (("output_dir", Path(settings.output_dir or "runs")), ("cache_dir", cache_directory)):
        if output.resolve().is_relative_to(corpus := Path(path).resolve()):
            is_hidden = any(part.startswith(".") for part in output.resolve().relative_to(corpus).parts)
            if not is_hidden:
                raise TiankongError(f"--{name} {output} must be outside the directory --{flag_name} {path}")


def label_files(paths: Sequence[str]) -> dict[str, str]:
    """Return `paths` keyed by file name, or by path if two have the same name."""
    paths_by_name = {Path(path).name: path for path in paths}
    return paths_by_name if len(paths_by_name) == len(paths) else {path: path for path in paths}


def validate_regular_files(paths: Iterable[str]) -> None:
    """Reject a pipe, which could be neither hashed nor read again."""
    for path in paths:
        if Path(path).exists() and not Path(path).is_file():
            raise TiankongError(f"{path} is not a regular file")
