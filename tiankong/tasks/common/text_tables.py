"""Detect the text column of a table, with or without a header, or that an unlabeled file is plain text."""

import csv
import io
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from statistics import mode
from unicodedata import normalize

from tiankong.errors import TiankongError
from tiankong.io.records import Records, iter_plain_lines
from tiankong.io.tables import (
    MAX_TITLE_LINES,
    SUFFIXES,
    TEXT_COLUMNS,
    build_header_error,
    is_plain_text,
    iter_table_rows,
    read_table_records,
)
from tiankong.io.text_file import BLOCK_SIZE, TextFile
from tiankong.tasks.common.reader_options import ReaderOptions
from tiankong.tasks.common.text_records import INDEX_COLUMN_PATTERN, OTHER_TEXT_COLUMNS, format_names

TRUE_PATTERN = re.compile(r"1([.,]0*)?(e[+-]?0+)?|true|y|yes|是")
FALSE_PATTERN = re.compile(r"0([.,]0*)?(e[+-]?0+)?|false|n|no|否")
NUMBER_PATTERN = re.compile(r"\s*([+-]?\d{1,18})(?:\.0*)?(?:[eE][+-]0+)?\s*")  # an integer, in group 1
LIST_PATTERN = re.compile(r"\s*\[\s*(?:[!-~].*)?\]\s*", re.DOTALL)  # not a text such as [图]标题[图]
BINARY_LIST_ROW = re.compile(r'.*([\t,;])"?\[[01](?:, ?[01])*\]"?[\t,; ]*')
COLUMN_NAMES = re.compile(r'[\w",;]+', re.ASCII)
MAX_NAME_LENGTH = 40  # of a column or a class
MAX_HEADER_TEXT_LENGTH = 6  # a longer first cell in Chinese is a text, not a column name
MAX_DISTINCT_CLASSES = 20  # more numbers than this without a repeat are row IDs

type Rows = list[list[str]]


def read_text_rows(file: TextFile, options: ReaderOptions, label_columns: Sequence[str], *, labeled: bool) -> Records:
    """Return a table's rows or, unless `labeled`, the lines of plain text. `label_columns` identify a header."""
    text_column, is_optional = options.text_column.lower(), "text_column" in options.optional_flags
    if not is_optional and (text_column.isdecimal() or (labeled and options.label_column.isdecimal())):
        return _read_numbered_columns(file, options, labeled=labeled)
    if text_column and not text_column.isdecimal():
        may_be_table = labeled or not is_optional or _has_header(file, (text_column,))
        if may_be_table and (records := read_table_records(file, (text_column,), ("id",))):
            return ((line, {text_column: row.pop("text"), **row}) for line, row in records)
        if not is_optional:
            raise file.build_error(1, f"--text_column must name a column of the header, got {options.text_column!r}")
    if row := BINARY_LIST_ROW.fullmatch(file.head.strip().partition("\n")[0]):
        return iter_headerless_rows(file, row[1], 0, 1)
    if (labeled or _has_header(file, TEXT_COLUMNS)) and (records := read_table_records(file, TEXT_COLUMNS, ("id",))):
        return records
    delimiter, rows = _parse_head(file)
    is_table = labeled or file.suffix in SUFFIXES
    name = _find_other_text_column(file, rows, [*label_columns, options.label_column.lower()], is_table=is_table)
    if name and (records := read_table_records(file, (name,), ("id",))):
        return records
    if text_column.isdecimal() and (is_table or (delimiter == "\t" and min(map(len, rows)) > 1)):
        return _read_numbered_columns(file, options, labeled=labeled)
    for index in (1, 0):
        if _is_class_column(rows, index, delimiter) if is_table else _has_model_labels(rows, index, delimiter, options):
            return iter_headerless_rows(file, delimiter, 1 - index, index)
    if not is_table:
        return iter_plain_lines(file)
    hint = "; otherwise pass --text_column and --label_column, as names or, without a header, as numbers from 1"
    raise TiankongError(f"{build_header_error(file, TEXT_COLUMNS)}{hint * bool(rows)}")


def has_table_shape(file: TextFile) -> bool:
    """Return whether a file without a known header may be a table, as opposed to prose with delimiters in it."""
    delimiter, rows = _parse_head(file)
    width = mode(map(len, rows or [[]]))
    full_rows = [row for row in rows if len(row) == width]
    if width < 2 or 2 * len(full_rows) <= len(rows):
        return False
    if delimiter == "\t" or COLUMN_NAMES.fullmatch(file.head.strip().partition("\n")[0]):
        return True
    return any(
        all(map(_is_label_value, column)) or 2 * len(set(column)) <= len(column)
        for column in zip(*full_rows[1:], strict=True)
    )


def iter_headerless_rows(file: TextFile, delimiter: str, text_index: int, label_index: int) -> Records:
    """Yield {"text", "label"} for each row. Each must have as many cells as the first."""
    cell_count, has_lists = 0, False
    for line, row in iter_table_rows(file, delimiter):
        filled_count = max(position for position, cell in enumerate(row, 1) if cell.strip())
        if not cell_count:
            cell_count = max(filled_count, text_index + 1, label_index + 1)
            has_lists = label_index != text_index and bool(LIST_PATTERN.fullmatch("".join(row[label_index:][:1])))
        if len(row) < cell_count or filled_count > cell_count:
            file.report_error(line, f"expected {cell_count} cells with a text and its labels, got {len(row)}")
        elif has_lists and not LIST_PATTERN.fullmatch(row[label_index]):
            file.report_error(line, "expected a text and a list of labels, as in the first row")
        else:
            yield line, {"text": row[text_index], "label": row[label_index]}


@lru_cache(1024)
def parse_boolean(cell: str) -> bool | None:
    """Return the value of a cell such as 1, 0.0, yes or 否, and None for any other cell."""
    cell = normalize("NFKC", cell).strip().lower()
    return True if TRUE_PATTERN.fullmatch(cell) else False if FALSE_PATTERN.fullmatch(cell) else None


def _read_numbered_columns(file: TextFile, options: ReaderOptions, *, labeled: bool) -> Records:
    positions = options.text_column, options.label_column if labeled else options.text_column
    if not all(re.fullmatch("[1-9][0-9]{0,5}", position) for position in positions):
        raise TiankongError(
            f"without a header, --text_column and --label_column must both be numbers from 1, got {positions}"
        )
    return iter_headerless_rows(file, _parse_head(file)[0], int(positions[0]) - 1, int(positions[1]) - 1)


def _split_head(file: TextFile, delimiter: str) -> Rows:
    """Return the complete, non-empty rows of the file's head, without trailing empty cells."""
    quote = None if delimiter == "\t" else '"'  # a TSV's text may have a bare quote
    rows: Rows = []
    with suppress(csv.Error):  # the table's reader reports it with the line
        for row in csv.reader(io.StringIO(file.head), delimiter=delimiter, quotechar=quote, skipinitialspace=True):
            cells = [cell.strip().strip('"') for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            rows += [cells] if cells else []
    return rows[:-1] if len(file.head) >= BLOCK_SIZE and len(rows) > 1 else rows


def _parse_head(file: TextFile) -> tuple[str, Rows]:
    """Return the first delimiter that most rows have, and the rows of the head."""
    for delimiter in "," if file.rows else "\t,;":
        rows = _split_head(file, delimiter)
        if 2 * sum(len(row) > 1 for row in rows) > len(rows):
            return delimiter, rows
    return ",", _split_head(file, ",")


def _has_header(file: TextFile, text_columns: Sequence[str]) -> bool:
    """Return whether an unlabeled file is a table. A header that could be prose needs a column of label values."""
    if not is_plain_text(file, text_columns):
        return True
    rows = _parse_head(file)[1]
    for index, header in enumerate(rows[: MAX_TITLE_LINES + 1]):
        if len(header) > 1 and any(cell.lower() in text_columns for cell in header):
            return any(
                all(parse_boolean(cell) is not None or _is_label_value(cell) for cell in column)
                for column in zip(*(row for row in rows[index + 1 :] if len(row) == len(header)), strict=True)
            )
    return False


def _is_chinese_text(cell: str) -> bool:
    return len(cell) > MAX_HEADER_TEXT_LENGTH and not cell.isascii()


def _is_label_value(cell: str) -> bool:
    return bool(NUMBER_PATTERN.fullmatch(cell) or LIST_PATTERN.fullmatch(cell))


def _find_other_text_column(file: TextFile, rows: Rows, label_columns: Sequence[str], *, is_table: bool) -> str | None:
    """Return the text column of a header that has none of TEXT_COLUMNS, such as `label,review`."""
    for row in rows[: MAX_TITLE_LINES + 1 if is_table else 1]:
        if any(len(cell) > MAX_NAME_LENGTH or _is_label_value(cell) for cell in row):
            return None
        names = [cell.lower() for cell in row if cell and not INDEX_COLUMN_PATTERN.fullmatch(cell)]
        other_names = [name for name in names if name not in label_columns]
        text_names = [name for name in other_names if name in OTHER_TEXT_COLUMNS]
        has_label = len(other_names) < len(names)
        if len(row) == 2 and any(map(_is_chinese_text, row)):  # a class may have a column's name, such as 评论
            continue
        if len(text_names) == 1 and (is_table or has_label or len(names) < len(row)):
            return text_names[0]
        if is_table and has_label and len(other_names) == 1:
            return other_names[0]
        if is_table and len(row) > 1 and (has_label or text_names):
            raise TiankongError(
                f"{file.path}: the text column is unclear; pass --text_column with one of {format_names(row)}"
            )
    return None


def _is_class_column(rows: Rows, index: int, delimiter: str) -> bool:
    """Return whether `rows` have no header, a class at `index` and a text in their only other column."""
    pairs = [row for row in rows if len(row) == 2]
    if 2 * len(pairs) <= len(rows) or len(rows[0]) != 2:
        return False
    labels, texts = [row[index] for row in pairs], [row[1 - index] for row in pairs]
    if _is_label_value(texts[0]):
        return False
    if _is_label_value(labels[0]):
        is_counter = index == 0 and labels in ([str(start + n) for n in range(len(labels))] for start in (0, 1))
        is_distinct = len(set(labels)) == len(labels) > MAX_DISTINCT_CLASSES
        return all(map(_is_label_value, labels)) and not is_counter and not is_distinct
    if max(map(len, labels)) > MAX_NAME_LENGTH or any(map(_is_label_value, labels)):
        return False
    is_long_text = _is_chinese_text(texts[0])
    if len(set(labels)) <= len(set(texts)) / 2:
        return is_long_text or labels.count(labels[0]) > 1
    is_shorter = 2 * sum(map(len, labels)) <= sum(map(len, texts)) and len(labels) <= MAX_DISTINCT_CLASSES
    return is_shorter and (labels.count(labels[0]) > 1 or (is_long_text and delimiter == "\t"))


def _has_model_labels(rows: Rows, index: int, delimiter: str, options: ReaderOptions) -> bool:
    """Return whether each line of a file that may be plain text has a tab, and one of the model's labels."""
    names = options.known_names | options.label_names.keys()
    return delimiter == "\t" and all(len(row) == 2 and row[index].casefold() in names for row in rows)
