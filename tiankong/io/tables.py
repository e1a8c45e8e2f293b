"""Read and write delimited tables, in the dialects that spreadsheets use."""

import csv
import io
import re
import reprlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice, tee

from tiankong.errors import TiankongError
from tiankong.io.cells import MAX_CELL_CHARACTERS
from tiankong.io.records import MAX_TITLE_LINES, Records
from tiankong.io.text_file import BLOCK_SIZE, TextFile

SUFFIXES = (".csv", ".tsv")
TEXT_COLUMNS = ("text", "x", "sentence", "content")
DELIMITERS = ",\t;"
REDUNDANT_QUOTES = re.compile(r'"[^",;\s]+"')  # minimal quoting would write this cell unquoted
TOTALS_ROW = re.compile(
    r"\t*(?:[合总總小] ?[计計]|[总總]和|(?:grand |sub)?totals?|sum) ?[:：]?(?:\t+[\d.,]+%?)+\t*", re.IGNORECASE
)
UNCLOSED_TSV_CELL = re.compile(r'(?:^|\t)"(?:[^"]|"")*+$')
# A number that no operator, call, link or reference follows is harmless, and may be an answer to submit: -40度.
HARMLESS_NUMBER = r"(?>\.?\d[\d.,]*(?:[eE][+-]?\d+)?[%％\s]*)(?![-+*/^&<>:＋－＊／＾＆＜＞：＝])[^(|!=]*$"
FORMULA = re.compile(rf"\s*(?:[=@＝＠]|[-+－＋](?!{HARMLESS_NUMBER}))")


def read_table_records(
    file: TextFile, text_columns: Sequence[str], other_columns: Sequence[str] = ()
) -> Records | None:
    """Return the data rows, or None if the file is not a table. A header is a line with one of `text_columns`.

    `text_columns` and `other_columns` match case-insensitively. The text column gets the key "text".
    """
    header = _find_header(file, text_columns)
    if header is None:
        return None
    skip_count, line, delimiter = header
    rows = iter_table_rows(file, delimiter, skip_count, skip_initial_space=f"{delimiter} " in line)
    return _iter_keyed_rows(file, rows, text_columns, other_columns)


def _find_header(file: TextFile, text_columns: Sequence[str]) -> tuple[int, str, str] | None:
    """Return the index, the text and the delimiter of the first line with one of `text_columns`."""
    delimiters = "," if file.rows else sorted(DELIMITERS, key=lambda char: (char == "\t") != (file.suffix == ".tsv"))
    for index, line in enumerate(file.head.split("\n", MAX_TITLE_LINES + 1)[: MAX_TITLE_LINES + 1]):
        candidates = [
            delimiter
            for delimiter in delimiters
            if any(cell.strip().strip('"').lower() in text_columns for cell in line.split(delimiter))
            and (delimiter == "\t" or "\t" not in line.strip() or file.suffix == ".csv")  # else it is a TSV's text
        ]
        delimiter = max(candidates, key=line.count, default=None)
        if delimiter and (delimiter in line or file.suffix in SUFFIXES):  # a single word may be a line of plain text
            return index, line, delimiter
    return None


def is_plain_text(file: TextFile, text_columns: Sequence[str] = TEXT_COLUMNS) -> bool:
    """Return whether an unlabeled file that is not JSON has one text per line.

    Prose can contain a column's name between commas, so without a table's suffix a header must be tab-separated,
    or be the first line, have no space after its delimiters, and have no more cells than most other rows.
    """
    if file.suffix in SUFFIXES:
        return False
    header = _find_header(file, text_columns)
    if header is None:
        return True
    _, line, delimiter = header
    if delimiter == "\t":
        return False
    if f"{delimiter} " in line or not file.head.lstrip().startswith(line.strip()):
        return True
    names, *rows = filter(None, csv.reader(io.StringIO(file.head.strip()[:BLOCK_SIZE]), delimiter=delimiter))
    rows = rows[: -1 if len(file.head) >= BLOCK_SIZE else None]  # the last may be truncated
    return 2 * sum(len(row) < len(names) for row in rows) > len(rows)


def build_header_error(file: TextFile, text_columns: Sequence[str]) -> TiankongError:
    if not file.head.strip():
        return TiankongError(f"{file.path}: the file is empty")
    return file.build_error(1, f"expected JSON, or a table whose header has a column named {' or '.join(text_columns)}")


def iter_table_rows(
    file: TextFile, delimiter: str, skip_count: int = 0, *, skip_initial_space: bool = False
) -> Records:
    """Yield the non-empty rows after the first `skip_count` lines."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS))
    lines = tee(islice(file.iter_lines(keep_newlines=True), skip_count, None), 1)[0]  # a tee allows lookahead
    line_number, cell_count = skip_count + 1, 0
    last_line_number, last_row = 0, list[str]()
    unquoted_columns = _find_unquoted_columns(file, skip_count) if delimiter == "\t" else set()
    for line in lines:
        reader = csv.reader(chain([line], lines), delimiter=delimiter, skipinitialspace=skip_initial_space, strict=True)
        try:
            if delimiter == "\t" and '"' in line and _has_literal_quotes(line, lines, cell_count, unquoted_columns):
                row = line.rstrip("\r\n").split("\t")
            else:
                row = next(reader)
        except csv.Error as error:
            raise file.build_error(line_number, f"broken table row: {error}") from None
        if any(cell.strip() for cell in row):
            cell_count = cell_count or max(position for position, cell in enumerate(row, 1) if cell.strip())
            yield line_number, row
            last_line_number, last_row = line_number, row
        line_number += max(reader.line_num, 1)
    if TOTALS_ROW.fullmatch("\t".join(cell.strip() for cell in last_row)):
        file.report_error(last_line_number, "the last row holds totals; delete it or, if it is an example, move it up")


def _find_unquoted_columns(file: TextFile, skip_count: int) -> set[int]:
    """Return the indices of a TSV's columns in which at least half of the cells have no quotes."""
    rows = [line.split("\t") for line in file.head.split("\n")[skip_count:] if "\t" in line and line.strip()]
    counts = Counter(index for row in rows[1:] for index, cell in enumerate(row) if cell.strip() and '"' not in cell)
    return {index for index, count in counts.items() if 2 * count >= len(rows) - 1}


def _has_literal_quotes(line: str, next_lines: Iterator[str], cell_count: int, unquoted_columns: set[int]) -> bool:
    """Return whether the quotes in a TSV line are text. Spreadsheets quote cells, but most scripts do not.

    `next_lines` must be a tee, and is not advanced. `cell_count` is that of the first row, or 0 for that row.
    """
    with suppress(csv.Error):
        next(csv.reader([line], delimiter="\t", strict=True))
        cells = line.rstrip("\r\n").split("\t")
        quoted_columns = {index for index, cell in enumerate(cells) if cell.startswith('"')}
        if not (cell_count and 0 < len(quoted_columns) < len(cells) and quoted_columns <= unquoted_columns):
            return False
        return all(REDUNDANT_QUOTES.fullmatch(cells[index]) for index in quoted_columns)
    tab_count = cell_count - 1 if cell_count else line.count("\t")
    if line.count("\t") < tab_count:
        return False
    if not UNCLOSED_TSV_CELL.search(line):
        return True
    next_line = next((text for text in tee(next_lines, 1)[0] if not text.isspace()), None)
    return next_line is None or next_line.count("\t") >= tab_count > 0  # a complete row does not continue a cell


def _iter_keyed_rows(
    file: TextFile, rows: Records, text_columns: Sequence[str], other_columns: Sequence[str]
) -> Records:
    line_number, header = next(rows, (1, []))
    names = [cell.strip() for cell in header]
    lowercase_names = [name.lower() for name in names]
    if duplicates := [name for name in names if name and lowercase_names.count(name.lower()) > 1]:
        raise file.build_error(line_number, f"two columns are named {reprlib.repr(duplicates[0])}")
    text_column = next((name for name in text_columns if name in lowercase_names), None)
    if text_column is None:
        raise build_header_error(file, text_columns)
    keys = [
        "text"
        if lowercase == text_column
        else ""
        if name == "text"
        else lowercase
        if lowercase in other_columns
        else name
        for name, lowercase in zip(names, lowercase_names, strict=True)
    ]
    min_cell_count = max(position for position, name in enumerate(names, 1) if name)
    for line_number, row in rows:
        if len(row) < min_cell_count or any(cell.strip() for cell in row[len(keys) :]):
            file.report_error(line_number, f"the row has {len(row)} cells and the header {len(keys)}")
        else:
            yield line_number, {key: cell for key, cell in zip(keys, row, strict=False) if key}


def format_csv(rows: Iterable[Sequence[str]]) -> str:
    """Return `rows` as CSV, prefixing an apostrophe to each cell that a spreadsheet would evaluate as a formula."""
    text = io.StringIO()
    escaped_rows = (["'" * bool(FORMULA.match(cell)) + cell for cell in row] for row in rows)
    csv.writer(text, lineterminator="\n").writerows(escaped_rows)
    return text.getvalue()
