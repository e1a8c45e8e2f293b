"""Select a table's label columns, and read a column of 0 and 1 for each label."""

import re
import reprlib
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from tiankong.errors import TiankongError
from tiankong.io.log import logger
from tiankong.tasks.classification.examples import LabeledText
from tiankong.tasks.classification.rows import Row, Table
from tiankong.tasks.common.label_studio import IDENTITY_FIELDS, METADATA_FIELDS, is_annotation
from tiankong.tasks.common.reader_options import ReaderOptions
from tiankong.tasks.common.text_records import INDEX_COLUMN_PATTERN, find_key, format_names
from tiankong.tasks.common.text_tables import parse_boolean

LABEL_FIELDS = ("labels", "label")
# These name the class only if no column is in LABEL_FIELDS, and no other column could hold labels.
OTHER_LABEL_FIELDS = (
    *("class", "classes", "category", "categories", "cat", "cats", "tag", "tags", "target", "y"),
    *("sentiment", "intent", "topic", "标签", "类别", "分类", "情感"),
)
FLAG_NAME = re.compile(r"(is|has)[_ ].+|.+_id|verified|checked|reviewed|是否.+|已.+", re.IGNORECASE)


class LabelColumns(NamedTuple):
    names: str | list[str]  # the column that holds names or lists, or else the columns of 0 and 1
    ambiguity: str = ""  # see `LabeledText.ambiguity`


def select_label_columns(table: Table, options: ReaderOptions) -> LabelColumns:
    if columns := _find_flag_columns(table, options):
        return LabelColumns(columns if len(columns) > 1 else columns[0])
    has_annotations = is_annotation(table.columns)
    candidates = {
        column: table.count_cells(column)
        for column in table.columns
        if column not in (METADATA_FIELDS if has_annotations else IDENTITY_FIELDS)
        and not INDEX_COLUMN_PATTERN.fullmatch(column)
    }
    filled = [column for column, cells in candidates.items() if any(cells)]
    named = [column for column in filled if column.lower() in OTHER_LABEL_FIELDS]
    boolean = [column for column in filled if is_boolean(candidates[column])]
    if table.is_json:
        binary = boolean if boolean == filled else []
    else:
        binary = [column for column in filled if is_mostly_boolean(candidates[column])]
    hint = f"pass --label_column with one or more of {format_names(candidates)}"
    ambiguity = f"the columns of 0 and 1 may be labels or metadata; {hint}"

    if column := find_key(filled if has_annotations and filled else candidates, *LABEL_FIELDS):
        if not table.is_json and column in boolean and len(boolean) > 1:
            return LabelColumns(boolean, ambiguity)
        return LabelColumns(column)
    if has_annotations:
        if len(filled) == 1 or len(named) == 1:
            return LabelColumns((named or filled)[0])
    elif len(binary) == 1 and binary[0] in named:
        return LabelColumns(binary[0])
    elif binary:
        is_flag = len(binary) == 1 and named and FLAG_NAME.fullmatch(binary[0])
        is_constant = len(table.rows) > 1 and all(all(map(parse_boolean, candidates[column])) for column in binary)
        if is_flag or (is_constant and len(filled) > len(binary)):
            return LabelColumns(binary, ambiguity)
        if ignored := [column for column in table.columns if column not in binary and any(table.count_cells(column))]:
            logger.warning(f"{table.name}: these columns are not read as labels: {', '.join(ignored)}")
        return LabelColumns(binary)
    elif len(named) == 1:
        return LabelColumns(named[0])
    elif candidates and not filled and not table.is_json:  # it writes only its ones, and has no positive
        return LabelColumns([])
    raise TiankongError(
        f'{table.rows[0].origin}: expected a column of 0 and 1 for each label, or one named "labels"'
        + f"; {hint}" * bool(candidates)
    )


def is_mostly_boolean(cell_counts: Counter[str]) -> bool:
    boolean_count = sum(count for cell, count in cell_counts.items() if parse_boolean(cell) is not None)
    return 2 * boolean_count > cell_counts.total() - cell_counts[""]


def is_boolean(cell_counts: Counter[str]) -> bool:
    return any(cell_counts) and all(parse_boolean(cell) is not None for cell in cell_counts if cell)


def read_binary_columns(table: Table, columns: Sequence[str], ambiguity: str = "") -> list[LabeledText]:
    choices = tuple(columns)
    has_zeros = any(parse_boolean(cell) is False for column in columns for cell in table.count_cells(column))
    other_columns = () if has_zeros else (column for column in table.columns if column not in columns)
    empty_columns = tuple(column for column in other_columns if not any(table.count_cells(column)))

    def parse_row(row: Row) -> LabeledText | None:
        values = {column: parse_boolean(cell) for column in columns if (cell := row.get_cell(column))}
        for column in (column for column, value in values.items() if value is None):
            raise TiankongError(
                f"{reprlib.repr(column)} must be 0 or 1, got {reprlib.repr(row.get_cell(column))}; "
                "if it is not a label, pass --label_column"
            )
        if has_zeros and not values:
            return None
        labels = tuple(column for column, value in values.items() if value)
        return LabeledText(row.text, row.file, row.line, labels, choices, empty_columns, ambiguity=ambiguity)

    return table.parse_rows(parse_row)


def _find_flag_columns(table: Table, options: ReaderOptions) -> list[str]:
    """Return the columns of --label_column: one name, or several with commas between them."""
    value, columns = options.label_column, table.columns
    if not value or value.isdecimal():
        return []
    keys = [find_key(columns, name.strip()) for name in ([value] if find_key(columns, value) else value.split(","))]
    if all(keys):
        return list(dict.fromkeys(filter(None, keys)))
    if "label_column" in options.optional_flags:
        return []
    raise TiankongError(f"{table.name}: --label_column must be among {format_names(columns)}, got {value!r}")
