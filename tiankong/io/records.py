"""Stream records from JSON and plain text. Every error names the file and the line."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from tiankong.errors import TiankongError
from tiankong.io.binary_tables import format_cell
from tiankong.io.log import logger
from tiankong.io.text_file import BLOCK_SIZE, TextFile, is_text_file

Records = Iterator[tuple[int, Any]]  # (number of the record's first line, record)
MAX_NESTING_DEPTH = 100
BUFFER_MARGIN = 16  # characters; a number or an escape this close to the end of the buffer may be truncated
WHITESPACE = re.compile(r"\s*")
JSON_START = re.compile(r'\s*(\[\s*[{"]|\{\s*("|$))')
DECODER = json.JSONDecoder()
MAX_TITLE_LINES = 10  # above a table's header
TEXT_FIELDS = {"text", "content"}
# WikiExtractor's lines around each article, and those that remain of its templates.
DOCUMENT_MARKUP = re.compile(r"\s*(<doc(\s+\w+=.*)?>|</doc>|(<|&lt;)templatestyles [ -~]*/(>|&gt;))\s*")
SYSTEM_FILE_NAMES = ("desktop.ini", "Thumbs.db", "__MACOSX")  # hidden, though they have no leading dot


def read_json_records(path: str | Path) -> Records:
    return iter_json_records(TextFile(path))


def read_json_object(path: str | Path, streamed_key: str) -> dict[str, Any]:
    """Read an object whose last member, `streamed_key`, is a long array. Its value is an iterator over the items."""
    return _StreamingJsonParser(TextFile(path)).parse_object(streamed_key)


def list_text_files(paths: Iterable[str | Path]) -> list[Path]:
    """Return `paths`, with each directory replaced by the text and Parquet files under it, in sorted order."""
    return [file for path in map(Path, paths) for file in (_list_directory(path) if path.is_dir() else [path])]


def _list_directory(directory: Path) -> list[Path]:
    files, skipped_paths, pending_paths, visited_directories = [], [], [directory], set()
    while pending_paths:
        path = pending_paths.pop()
        if path is not directory and (path.name.startswith(".") or path.name in SYSTEM_FILE_NAMES):
            skipped_paths.append(path)
        elif path.is_dir():
            if path.resolve() not in visited_directories:  # symlinks may form a cycle
                visited_directories.add(path.resolve())
                pending_paths += sorted(path.iterdir(), reverse=True)
        elif path.is_file() and is_text_file(path):
            files.append(path)
        else:
            skipped_paths.append(path)
    if skipped_paths:
        names = ", ".join(str(path.relative_to(directory)) for path in skipped_paths[:3])
        logger.warning(f"{directory}: {len(skipped_paths):,} hidden or binary files are skipped, such as {names}")
    if not files:
        raise TiankongError(f"{directory}: the directory has no text file")
    return files


def read_documents(path: str | Path) -> Iterator[str]:
    """Yield the lines of a plain file without WikiExtractor's markup, or the "text" of each record or row."""
    return (text for _, text in iter_documents(TextFile(path)))


def iter_documents(file: TextFile) -> Records:
    if not file.rows and not JSON_START.match(file.head):
        for line_number, line in enumerate(file.iter_lines(), 1):
            if not is_document_markup(line):
                yield line_number, replace_surrogates(line)
        return
    for line_number, record in iter_json_records(file):
        text = record.get("text", record.get("content")) if isinstance(record, dict) else record
        if not isinstance(text, str):
            raise file.build_error(line_number, 'expected an object whose "text" or "content" is a string')
        yield line_number, replace_surrogates(text)


def enumerate_lines(text: str) -> Records:
    """Split `text` as a file's lines are split."""
    return enumerate(re.split(r"\r\n|[\r\n]", text), 1)


def is_document_markup(line: str) -> bool:
    return ("<" in line or "&lt;" in line) and bool(DOCUMENT_MARKUP.fullmatch(line))


def replace_surrogates(text: str) -> str:
    """Join each surrogate pair and replace each lone surrogate with U+FFFD, so that `text` can be encoded."""
    try:
        text.encode("utf-16-le")  # several times faster than a regular expression
    except UnicodeEncodeError:
        return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
    return text


def is_json_file(file: TextFile) -> bool:
    """Return whether `iter_json_records` is the reader for `file`. A table with list or struct cells counts as JSON."""
    if file.rows:
        return file.has_nested_cells
    return file.suffix in (".json", ".jsonl") or bool(JSON_START.match(file.head))


def iter_plain_lines(file: TextFile) -> Records:
    """Yield each non-blank line as a record, or each row of a Parquet or xlsx table."""
    if file.rows:
        return iter_json_records(file)
    return (
        (line_number, {"text": line.rstrip("\n")})
        for line_number, line in enumerate(file.iter_lines(), 1)
        if not line.isspace()
    )


def iter_json_records(file: TextFile) -> Records:
    """Yield the records of JSON Lines, of one array, or of concatenated indented objects, or of Parquet or xlsx."""
    if file.rows:
        yield from _iter_row_records(file.rows, 0 if file.has_nested_cells else MAX_TITLE_LINES)
        return
    first_line = file.head.lstrip().partition("\n")[0].rstrip()
    if not first_line.startswith("{") or not first_line.endswith("}"):
        yield from _StreamingJsonParser(file).iter_records()
        return
    for line_number, line in enumerate(file.iter_lines(), 1):
        if text := line.strip():
            try:
                value = json.loads(text)
            except (ValueError, RecursionError) as error:
                file.report_error(line_number, _describe_json_error(error))
                continue
            if text.count("[") + text.count("{") > MAX_NESTING_DEPTH:
                _validate_nesting(file, line_number, value)
            yield line_number, value


def _iter_row_records(rows: Iterator[list[Any]], max_title_lines: int) -> Records:
    """Key each non-empty row by the header: the first row that names a text field, or else the first row."""
    numbered_rows = ((line, row) for line, row in enumerate(rows, 1) if any(cell is not None for cell in row))
    head = list(islice(numbered_rows, max_title_lines + 1))
    headers = [[format_cell(cell).strip() for cell in row] for _, row in head] or [[]]
    header_index = next((index for index, names in enumerate(headers) if TEXT_FIELDS & set(map(str.lower, names))), 0)
    names = [name.lower() if name.lower() in TEXT_FIELDS else name for name in headers[header_index]]
    for line, row in chain(head[header_index + 1 :], numbered_rows):
        record = dict(zip(names, row, strict=False))
        for name in TEXT_FIELDS & record.keys():
            if not isinstance(record[name], list | dict):
                record[name] = format_cell(record[name])
        yield line, record


class _StreamingJsonParser:
    """Parse one record at a time. `json.load` buffers the whole file and gives no line numbers."""

    def __init__(self, file: TextFile) -> None:
        self.file, self.buffer, self.offset, self.line = file, "", 0, 1

    def iter_records(self) -> Records:
        if not self._peek_char():
            raise TiankongError(f"{self.file.path}: the file is empty")
        if not self._consume_char("["):
            while self._peek_char():
                yield self.line, self._parse_value()
            return
        yield from self._iter_array_items()
        if self._peek_char():
            raise self.file.build_error(self.line, "broken JSON: extra data after the array")

    def parse_object(self, streamed_key: str) -> dict[str, Any]:
        members: dict[str, Any] = {}
        while self._consume_char("," if members else "{") and self._peek_char() == '"':
            key = self._parse_value()
            if not self._consume_char(":"):
                break
            if key == streamed_key and self._consume_char("["):
                return members | {key: (item for _, item in self._iter_array_items())}
            self._peek_char()
            members[key] = self._parse_value()
        raise self.file.build_error(self.line, f'expected a JSON object that ends with the array "{streamed_key}"')

    def _iter_array_items(self) -> Records:
        while not self._consume_char("]"):
            yield self.line, self._parse_value()
            if not self._consume_char(",") and self._peek_char() != "]":
                raise self.file.build_error(self.line, "broken JSON: expecting ',' or ']'")

    def _parse_value(self) -> Any:
        while True:
            try:
                value, end = DECODER.raw_decode(self.buffer, self.offset)
                if end < len(self.buffer) - BUFFER_MARGIN or not self._extend_buffer():
                    break
            except json.JSONDecodeError as error:
                is_truncated = error.msg.startswith("Unterminated") or error.pos > len(self.buffer) - BUFFER_MARGIN
                if not is_truncated or not self._extend_buffer():
                    raise _build_json_error(
                        self.file, self.line + self.buffer.count("\n", self.offset, error.pos), error
                    ) from None
            except (ValueError, RecursionError) as error:
                raise _build_json_error(self.file, self.line, error) from None
        _validate_nesting(self.file, self.line, value)
        self._advance_to(end)
        return value

    def _consume_char(self, char: str) -> bool:
        is_match = self._peek_char() == char
        self.offset += is_match
        return is_match

    def _peek_char(self) -> str:
        """Skip whitespace and return the next character, or an empty string at the end of the file."""
        while True:
            self._advance_to(WHITESPACE.match(self.buffer, self.offset).end())  # type: ignore[union-attr]
            if self.offset < len(self.buffer) or not self._extend_buffer():
                return self.buffer[self.offset : self.offset + 1]

    def _advance_to(self, offset: int) -> None:
        self.line, self.offset = self.line + self.buffer.count("\n", self.offset, offset), offset

    def _extend_buffer(self) -> bool:
        """Double the buffer, so that retrying a long record takes linear time. Return False at the end of the file."""
        buffered_size, chunks, size = len(self.buffer) - self.offset, [], 0
        self.file.validate_size(self.line, buffered_size)
        for chunk in self.file.chunks:
            chunks.append(chunk)
            size += len(chunk)
            if size >= max(buffered_size, BLOCK_SIZE):
                break
        if chunks:
            self.buffer, self.offset = "".join([self.buffer[self.offset :], *chunks]), 0
        return bool(chunks)


def _build_json_error(file: TextFile, line: int, error: Exception) -> TiankongError:
    return file.build_error(line, _describe_json_error(error))


def _describe_json_error(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"broken JSON at column {error.colno}: {error.msg}"
    if isinstance(error, RecursionError):
        return f"the JSON is nested too deeply; the limit is {MAX_NESTING_DEPTH} levels"
    return "the JSON has an integer with too many digits"


def _validate_nesting(file: TextFile, line: int, value: Any) -> None:
    level = [value]
    for _ in range(MAX_NESTING_DEPTH + 1):
        containers = [item.values() if type(item) is dict else item for item in level if type(item) in (dict, list)]
        if not containers:
            return
        level = [item for container in containers for item in container]
    raise _build_json_error(file, line, RecursionError())
