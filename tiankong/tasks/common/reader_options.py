"""What resolves an ambiguous file for tagging and classification: column names and label names."""

import re
import reprlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

from tiankong.errors import TiankongError
from tiankong.io.records import is_json_file, iter_json_records, iter_plain_lines
from tiankong.io.text_file import TextFile

INTEGER_PATTERN = re.compile(r"-?[0-9]{1,18}")


@dataclass(frozen=True)
class ReaderOptions:
    text_column: str = ""
    label_column: str = ""
    label_names: Mapping[str, str] = field(default_factory=dict)  # by number, in the order of --label_file
    model_labels: tuple[str, ...] = ()  # of the model that reads the file, if it exists already
    optional_flags: tuple[str, ...] = ()  # the column flags that a saved run supplied; a file may lack those columns

    @classmethod
    def create(cls, text_column: str = "", label_column: str = "", label_file: str = "") -> Self:
        return cls(text_column or "", label_column or "", read_label_names(label_file) if label_file else {})

    @cached_property
    def known_names(self) -> frozenset[str]:
        """The casefolded names of the model's labels and of --label_file."""
        return frozenset(name.casefold() for name in (*self.model_labels, *self.label_names.values()))

    def get_label_name(self, label: str) -> str:
        """Return the name that --label_file gives to a number. Any other label is its own name."""
        if not self.label_names or not INTEGER_PATTERN.fullmatch(label) or label in self.known_names:
            return label
        if label not in self.label_names:
            numbers = list(self.label_names)
            raise TiankongError(f"--label_file has no name for {label}; it names {numbers[0]} to {numbers[-1]}")
        return self.label_names[label]


def read_label_names(path: str) -> dict[str, str]:
    """Return the names by number: one name per line, or JSON. Unless the file has numbers, they count from 0."""
    file = TextFile(path)
    numbers: dict[str, str] = {}
    for line, record in iter_json_records(file) if is_json_file(file) else iter_plain_lines(file):
        for number, name in _iter_numbered_names(record, len(numbers)):
            if not isinstance(name, str) or name.strip() in numbers:
                raise file.build_error(line, f"expected a new label name, got {reprlib.repr(record)}")
            numbers[name.strip()] = str(number)
    names = {number: name for name, number in numbers.items()}
    if not 0 < len(names) == len(numbers):
        raise TiankongError(f"{path}: expected at least one label name, and a different number for each")
    return names


def _iter_numbered_names(record: Any, next_number: int) -> Iterator[tuple[object, object]]:
    if not isinstance(record, dict):
        yield next_number, record
    elif isinstance(record.get("id2label"), dict):  # a transformers config
        yield from _iter_numbered_names(record["id2label"], next_number)
    elif "label_desc" in record:  # CLUE
        yield record.get("label", next_number), record["label_desc"]
    elif record and all(map(INTEGER_PATTERN.fullmatch, record)):
        yield from sorted(record.items(), key=lambda item: int(item[0]))
    elif record and all(type(number) is int for number in record.values()):
        yield from sorted((number, name) for name, number in record.items())
    else:  # a plain line, or CAPP-130's object
        yield next_number, next((value for key, value in record.items() if key == "text" or "name" in key), None)
