"""Convert raw text to the records that pretraining reads."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tiankong.data.examples import get_field, parse_records
from tiankong.io.records import Records, replace_surrogates
from tiankong.io.tables import build_header_error, read_table_records
from tiankong.io.text_file import TextFile
from tiankong.tasks.mlm.task import MaskedLMTask


def iter_converted_records(
    path: str | Path, *, labeled: bool = True, text_column: str = ""
) -> Iterator[dict[str, Any]]:
    """Yield each non-blank line of the text, or of the column or JSON field `text_column`."""
    source = _read_column(path, text_column) if text_column else path
    for example in MaskedLMTask().stream_examples(source, labeled=labeled):
        yield {"text": replace_surrogates(example.text)}


def is_unlabeled(path: str | Path, text_column: str = "") -> bool:
    """Return False: raw text is its own label."""
    return False


def _read_column(path: str | Path, column: str) -> Iterator[str]:
    def read_table(file: TextFile) -> Records:
        rows = read_table_records(file, [column.lower()])
        if rows is None:
            raise build_header_error(file, [column])
        return ((line, {column: row["text"]}) for line, row in rows)

    return parse_records(path, lambda record, *_: [get_field(record, str, column)], read_table)
