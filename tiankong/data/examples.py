"""Parse a file, or in-memory records, into a task's examples."""

import os
import reprlib
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from tiankong.errors import TiankongError
from tiankong.io.records import Records, is_json_file, iter_json_records
from tiankong.io.text_file import TextFile

Source = str | os.PathLike[str] | Iterable[Any]  # a file, or the records that it would hold
MAX_LISTED_ERRORS = 3
MAX_COUNTED_ERRORS = 1_000_000  # bounds the time that a large file in another format takes to fail


@dataclass(slots=True)
class Example:
    text: str
    file: str  # empty for in-memory records
    line: int
    record_id: object = field(default=None, init=False, repr=False, compare=False)  # its record's "id", if any

    @property
    def origin(self) -> str:
        return format_origin(self.file, self.line)

    @property
    def checksum(self) -> int:
        """The CRC-32 of the text. Unlike `hash`, it is the same in every process."""
        return zlib.crc32(self.text.encode(errors="replace"))


def format_origin(file: str, line: int) -> str:
    return f"{file}, line {line}" if file else f"record {line}"


def get_source_file(source: Source) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else ""


def get_source_name(source: Source) -> str:
    return get_source_file(source) or "the records"


def parse_records[T](
    source: Source,
    parse: Callable[[Any, str, int], Iterable[T]],
    read_non_json: Callable[[TextFile], Records] = iter_json_records,
) -> Iterator[T]:
    """Yield the examples of `parse(record, file, line)`, prefixing its errors with the file and the line.

    `read_non_json` reads the records of a file that is not JSON. After an invalid record nothing more is yielded, and
    the rest of a file or a list is read only to count the others.
    """
    file = get_source_file(source)
    errors = RecordErrors(file)
    records: Iterable[tuple[int, Any]]
    try:
        if isinstance(source, str | os.PathLike):
            text_file = TextFile(file)
            text_file.error_handler = errors.add_error
            records = iter_json_records(text_file) if is_json_file(text_file) else read_non_json(text_file)
        else:
            records = enumerate([source] if isinstance(source, dict) else source, 1)
        for line, record in records:
            try:
                for example in parse(record, file, line):
                    if isinstance(example, Example) and isinstance(record, dict):
                        example.record_id = record.get("id")
                    if not errors.count:
                        yield example
            except TiankongError as error:
                errors.add_error(line, str(error))
                if isinstance(source, Iterator):  # it may be infinite
                    break
    except TiankongError:
        if not errors.count:
            raise
        raise errors.build_error(is_complete=False) from None
    if errors.count:
        raise errors.build_error(is_complete=True)


@dataclass
class RecordErrors:
    """The number of invalid records in a source, and the line and cause of the first few."""

    file: str
    count: int = 0
    first_errors: list[tuple[int, str]] = field(default_factory=list)

    def add_error(self, line: int, cause: str) -> None:
        self.count += 1
        self.first_errors = sorted([*self.first_errors, (line, cause)])[:MAX_LISTED_ERRORS]
        if self.count >= MAX_COUNTED_ERRORS:
            raise self.build_error(is_complete=False)

    def build_error(self, *, is_complete: bool) -> TiankongError:
        (first_line, first_cause), *other_errors = self.first_errors
        message = f"{format_origin(self.file, first_line)}: {first_cause}"
        if other_errors:
            details = "; ".join(
                f"{'line' if self.file else 'record'} {line}: {'the same' if cause == first_cause else cause}"
                for line, cause in other_errors
            )
            message += f" ({'' if is_complete else 'at least '}{self.count:,} records are invalid; {details})"
        return TiankongError(message)


def get_field[T](record: Any, field_type: type[T], *names: str) -> T:
    """Return the first of the fields `names` that `record` has, which must be of type `field_type`."""
    if not isinstance(record, dict):
        raise TiankongError(f'expected an object with "{names[0]}", got {reprlib.repr(record)}')
    value = next((record[name] for name in names if name in record), None)
    if not isinstance(value, field_type):
        expected = {str: "a string", list: "a list", dict: "an object", int: "an integer"}[field_type]
        raise TiankongError(f'"{names[0]}" is missing or not {expected}')
    return value
