"""The records of `tiankong convert tag`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tiankong.io.text_file import TextFile
from tiankong.tasks.common.reader_options import ReaderOptions
from tiankong.tasks.common.unlabeled import is_unlabeled_file
from tiankong.tasks.tagging.conll import has_tag_column
from tiankong.tasks.tagging.readers import stream_tagged


def iter_converted_records(
    path: str | Path, *, labeled: bool = True, **reader_options: str
) -> Iterator[dict[str, Any]]:
    """Yield {"text", "spans"}. `reader_options` are `text_column`, `label_column` and `label_file`."""
    for example in stream_tagged(path, labeled=labeled, options=ReaderOptions.create(**reader_options)):
        spans = [span._asdict() | {"text": example.text[span.start : span.end]} for span in example.labels]
        yield {"text": example.text, "spans": spans} if labeled else {"text": example.text}


def is_unlabeled(path: str | Path, text_column: str = "") -> bool:
    return not has_tag_column(TextFile(path)) and is_unlabeled_file(path, text_column)
