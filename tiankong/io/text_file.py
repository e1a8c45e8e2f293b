"""Stream a file as text, detecting its compression and encoding. Parquet and xlsx tables are streamed as CSV."""

import csv
import importlib
import io
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

from tiankong.errors import TiankongError, get_first_line
from tiankong.io.binary_tables import PARQUET_TYPE, ROW_READERS, Rows, format_cell
from tiankong.io.encoding import ERROR_HANDLER, detect_format

BLOCK_SIZE = 1 << 16
MAX_RECORD_CHARACTERS = 50_000_000  # in a line or a JSON record; a SQuAD file is one record
COMPRESSION_SIGNATURE = re.compile(  # each group is named after its module
    rb"(?P<gzip>\x1f\x8b)|(?P<bz2>BZh[1-9](?:1AY&SY|\x17rE8P))|(?P<lzma>\xfd7zXZ\x00)"
    rb"|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)"
)
COMPRESSION_SUFFIX = re.compile(r"\.(gz|bz2|xz|zstd?)$", re.IGNORECASE)
BINARY_TYPE_NAMES = {
    "application/octet-stream": "a binary file",
    "application/pdf": "a PDF document",
    "application/zip": "a ZIP archive",
    "application/x-tar": "a tar archive",
    "application/x-ole-storage": "a legacy or encrypted Office file, such as .xls or .doc",
    "application/vnd.openxmlformats-officedocument.wordprocessingml.document": "a Word document (.docx)",
}


class TextFile:
    """A file that is read once, so it may be a pipe. `head` holds its first block, for detecting the format.

    For Parquet and xlsx, `rows` has the typed cells, and the text is the same table as CSV. Read only one of them.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = path
        self.rows: Rows | None = None
        self.has_nested_cells = False
        self.error_handler: Callable[[int, str], None] | None = None  # see `report_error`
        items, head_items, head_chunks, size = self._iter_chunks_or_rows(), [], [], 0
        for item in items:
            head_items.append(item)
            head_chunks.append(item if isinstance(item, str) else _format_row(item))
            size += len(head_chunks[-1])
            if size >= BLOCK_SIZE:
                break
        self.head = _normalize_newlines("".join(head_chunks))
        self._raw_chunks: Iterator[Any] = chain(head_items, items)
        if head_items and isinstance(head_items[0], list):
            self.has_nested_cells = any(isinstance(cell, list | dict) for row in head_items for cell in row)
            self.rows = self._raw_chunks
            self._raw_chunks = map(_format_row, self.rows)
        # One chunk per line, or several for a long line.
        self.chunks: Iterator[str] = map(_normalize_newlines, self._raw_chunks)

    @property
    def suffix(self) -> str:
        """The lowercase suffix of the text's format."""
        return ".csv" if self.rows else Path(remove_compression_suffix(str(self.path))).suffix.lower()

    def build_error(self, line: int, cause: str) -> TiankongError:
        return TiankongError(f"{self.path}, line {line}: {cause}")

    def report_error(self, line: int, cause: str) -> None:
        """Report an invalid record that the reader can skip. Raise unless `error_handler` is set."""
        if self.error_handler is None:
            raise self.build_error(line, cause) from None
        self.error_handler(line, cause)

    def validate_size(self, line: int, size: int) -> None:
        if size > MAX_RECORD_CHARACTERS:
            raise self.build_error(
                line, f"a line or record may have at most {MAX_RECORD_CHARACTERS:,} characters; split it"
            )

    def iter_lines(self, *, keep_newlines: bool = False) -> Iterator[str]:
        """Yield each line with its ending. CRLF and CR become LF, unless `keep_newlines`."""
        line_number, size = 1, 0
        parts: list[str] = []
        for chunk in self._raw_chunks if keep_newlines else self.chunks:
            if chunk[-1] not in "\r\n":
                parts.append(chunk)
                size += len(chunk)
                self.validate_size(line_number, size)
                continue
            if parts:
                chunk, parts, size = "".join([*parts, chunk]), [], 0
            yield chunk
            line_number += 1
        if parts:
            yield "".join(parts)

    def _iter_chunks_or_rows(self) -> Iterator[Any]:
        with _open_decompressed(self.path) as stream:
            encoding, mime_type = detect_format(stream.peek(BLOCK_SIZE))
            if encoding:
                yield from _iter_chunks(stream, encoding)
            elif mime_type in ROW_READERS:
                is_seekable = isinstance(stream.raw, io.FileIO) and stream.seekable()  # both formats have a footer
                for row in ROW_READERS[mime_type](stream if is_seekable else io.BytesIO(stream.read())):
                    if sum(len(cell) for cell in row if isinstance(cell, str)) > MAX_RECORD_CHARACTERS:
                        raise TiankongError(f"a row may have at most {MAX_RECORD_CHARACTERS:,} characters; split it")
                    yield row
            else:
                name = BINARY_TYPE_NAMES.get(mime_type, f"a binary file of type {mime_type}")
                raise TiankongError(f"this is {name}; expected text, Parquet or xlsx")


def remove_compression_suffix(path: str) -> str:
    return COMPRESSION_SUFFIX.sub("", path)


def is_text_file(path: Path) -> bool:
    """Return whether the file, once decompressed, is text or Parquet."""
    with _open_decompressed(path) as stream:
        encoding, mime_type = detect_format(stream.peek(BLOCK_SIZE))
    return bool(encoding) or mime_type == PARQUET_TYPE


class _DecodingError(Exception):
    """Its arguments are the line number and the encoding."""


@contextmanager
def _open_decompressed(path: str | Path) -> Iterator[Any]:
    """Yield a buffered binary stream, and convert each error in reading it to one that names `path`."""
    try:
        with Path(path).open("rb", buffering=BLOCK_SIZE) as file:
            if signature := COMPRESSION_SIGNATURE.match(file.peek(BLOCK_SIZE)):  # type: ignore[attr-defined]
                module = importlib.import_module(f"compression.{signature.lastgroup}")
                yield io.BufferedReader(module.open(file), BLOCK_SIZE)
            else:
                yield file
    except _DecodingError as error:
        line_number, encoding = error.args
        raise TiankongError(
            f"{path}, line {line_number}: this is not {encoding} text, and no other encoding was detected; "
            "save the file as UTF-8"
        ) from None
    except Exception as error:  # the decompressors and table libraries raise many types for a damaged file
        raise TiankongError(f"{path}: {getattr(error, 'strerror', None) or get_first_line(error)}") from None


def _iter_chunks(stream: Any, encoding: str) -> Iterator[str]:
    text, line_number = io.TextIOWrapper(stream, encoding, errors=ERROR_HANDLER, newline=""), 1
    try:
        while chunk := text.readline(BLOCK_SIZE):
            while len(chunk) == BLOCK_SIZE and chunk[-1] == "\r":  # the size limit may have split a CRLF
                if (next_chunk := text.readline(BLOCK_SIZE)) in ("\n", ""):
                    chunk += next_chunk
                    break
                yield chunk
                chunk, line_number = next_chunk, line_number + 1
            yield chunk
            line_number += chunk[-1] in "\r\n"
    except UnicodeDecodeError as error:  # decoding runs a block ahead of the lines
        raise _DecodingError(line_number + error.object[: error.start].count(b"\n"), error.encoding) from None


def _normalize_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def _format_row(row: list[Any]) -> str:
    text = io.StringIO()
    csv.writer(text).writerow(map(format_cell, row))
    return text.getvalue()
