"""Reading labeled texts: a class, a list of names or of 0 and 1, or a column for each label."""

from collections.abc import Iterator
from typing import Any

from tiankong.data.examples import Source, get_source_name
from tiankong.io.records import Records
from tiankong.io.text_file import TextFile
from tiankong.tasks.classification.examples import LabeledText
from tiankong.tasks.classification.label_cells import read_label_cells
from tiankong.tasks.classification.label_columns import (
    LABEL_FIELDS,
    OTHER_LABEL_FIELDS,
    read_binary_columns,
    select_label_columns,
)
from tiankong.tasks.classification.rows import Row, Table
from tiankong.tasks.common.reader_options import ReaderOptions
from tiankong.tasks.common.text_records import find_key, find_text_key, parse_text_records, validate_text
from tiankong.tasks.common.text_tables import read_text_rows


def stream_labeled(source: Source, *, labeled: bool, options: ReaderOptions | None = None) -> Iterator[LabeledText]:
    """Yield the examples of `source`. With `labeled`, all of it is read first."""
    options, table = options or ReaderOptions(), Table(get_source_name(source))

    def read_non_json(file: TextFile) -> Records:
        table.is_json = False
        return read_text_rows(file, options, (*LABEL_FIELDS, *OTHER_LABEL_FIELDS), labeled=labeled)

    def parse_text(record: dict[str, Any], file: str, line: int) -> Iterator[LabeledText]:
        yield LabeledText(validate_text(record[find_text_key(record, options)]), file, line)

    def parse_row(record: dict[str, Any], file: str, line: int) -> Iterator[Row]:
        fields = dict(record)
        text = validate_text(fields.pop(find_text_key(record, options)))
        if table.is_json and (key := find_key(fields, *LABEL_FIELDS)):  # the records of one file may use either
            fields.setdefault(LABEL_FIELDS[0], fields[key])
        yield table.build_row(text, file, line, fields)

    if not labeled:
        yield from parse_text_records(source, parse_text, read_non_json, labeled=False)
        return
    table.rows = list(parse_text_records(source, parse_row, read_non_json, labeled=True))
    if table.rows:
        columns, ambiguity = select_label_columns(table, options)
        if isinstance(columns, str):
            yield from read_label_cells(table, columns, options)
        else:
            yield from read_binary_columns(table, columns, ambiguity)
