"""The records of `tiankong convert classify`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tiankong.tasks.classification.labels import LabelSet, format_label
from tiankong.tasks.classification.readers import stream_labeled
from tiankong.tasks.common.reader_options import ReaderOptions
from tiankong.tasks.common.unlabeled import is_unlabeled_file


def iter_converted_records(
    path: str | Path, *, labeled: bool = True, **reader_options: str
) -> Iterator[dict[str, Any]]:
    """Yield {"text", "labels"}. `reader_options` are `text_column`, `label_column` and `label_file`."""
    options = ReaderOptions.create(**reader_options)
    names = list(options.label_names.values())
    label_set = LabelSet(names)
    for example in stream_labeled(path, labeled=labeled, options=options):
        label_set.validate_reading(example)
        labels = [format_label(label, names) for label in example.labels]
        yield {"text": example.text, "labels": labels} if labeled else {"text": example.text}


def is_unlabeled(path: str | Path, text_column: str = "") -> bool:
    return is_unlabeled_file(path, text_column)
