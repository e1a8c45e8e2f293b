"""The base of the tasks whose reader has flags."""

import copy
from typing import Any, Self

from tiankong.core.task import Task
from tiankong.data.examples import Example
from tiankong.tasks.common.reader_options import ReaderOptions


class LabelTask[ExampleT: Example, PredictionT](Task[ExampleT, PredictionT]):
    options = ReaderOptions()

    def configure_reader(self, settings: Any) -> Self:
        options = ReaderOptions.create(settings.text_column, settings.label_column, settings.label_file)
        return self.replace_options(options)

    def replace_options(self, options: ReaderOptions) -> Self:
        task = copy.copy(self)
        task.options = options
        return task
