"""Recognize a tagging or classification file that has nothing but texts."""

from pathlib import Path
from typing import Any

from tiankong.data.examples import parse_records
from tiankong.io.records import Records, is_json_file
from tiankong.io.tables import is_plain_text
from tiankong.io.text_file import TextFile
from tiankong.tasks.common.reader_options import ReaderOptions
from tiankong.tasks.common.text_records import INDEX_COLUMN_PATTERN, find_text_key
from tiankong.tasks.common.text_tables import has_table_shape, read_text_rows


def is_unlabeled_file(path: str | Path, text_column: str = "") -> bool:
    """Return whether the file is prose, or has no value other than texts and IDs."""
    file, options = TextFile(path), ReaderOptions(text_column)
    if not is_json_file(file) and is_plain_text(file) and not text_column:
        return not has_table_shape(file)

    def read_table(file: TextFile) -> Records:
        return read_text_rows(file, options, (), labeled=False)

    def has_other_value(record: Any) -> bool:
        if not isinstance(record, dict):
            return not isinstance(record, str)
        keys = record.keys() - {find_text_key(record, options)}
        return any(record[key] not in (None, "") and not INDEX_COLUMN_PATTERN.fullmatch(key) for key in keys)

    return not any(parse_records(path, lambda record, *_: [has_other_value(record)], read_table))
