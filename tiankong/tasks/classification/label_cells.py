"""Read the one column that holds each row's labels: a class, several names, or a list."""

import re
import reprlib
from collections import Counter
from dataclasses import replace
from functools import cached_property
from typing import Any

from tiankong.errors import TiankongError
from tiankong.io.cells import parse_list_cell
from tiankong.tasks.classification.examples import Label, LabeledText
from tiankong.tasks.classification.label_columns import is_boolean, is_mostly_boolean, read_binary_columns
from tiankong.tasks.classification.rows import Row, Table
from tiankong.tasks.common.label_studio import is_annotation
from tiankong.tasks.common.reader_options import ReaderOptions
from tiankong.tasks.common.text_tables import NUMBER_PATTERN, parse_boolean

NAME_SEPARATOR = re.compile("[,;|，；]")
WEAK_SEPARATOR = re.compile(r"[、#]|\r?\n")  # names may contain these too
RARE_SEPARATOR = re.compile(r"[/\s]+")  # it separates only parts that are all labels
MIN_NAME_COUNT = 3  # a name that occurs this often, and whose parts never occur alone, is one label
MISSING_NUMBER = re.compile(r"nan|-?inf(inity)?|n/a|null|#[a-z/0]+[!?]?", re.IGNORECASE)
BARE_BINARY_LIST = re.compile(r"[01](?:(?:, ?| )[01]){2,}")


def read_label_cells(table: Table, column: str, options: ReaderOptions) -> list[LabeledText]:
    reader = _CellReader(table, column, options)
    if reader.is_binary and "" in reader.cell_counts and not reader.has_zeros:  # it writes only its ones
        return read_binary_columns(table, [column])
    return table.parse_rows(reader.parse_row)


class _CellReader:
    def __init__(self, table: Table, column: str, options: ReaderOptions) -> None:
        self.table, self.column, self.options = table, column, options
        self.cell_counts = table.count_cells(column)
        cells = list(filter(None, self.cell_counts))
        self.is_binary = not table.is_json and is_boolean(self.cell_counts)
        self.is_numeric = all(map(NUMBER_PATTERN.fullmatch, cells))
        self.has_numbers = any(map(NUMBER_PATTERN.fullmatch, cells))
        self.has_zeros = any(parse_boolean(cell) is False for cell in cells)
        # Two spellings of one value, such as 1 and TRUE, are one class.
        self.has_synonyms = self.is_binary and len(set(map(_normalize_name, cells))) > len({*map(parse_boolean, cells)})
        digit_counts = Counter({cell: count for cell, count in self.cell_counts.items() if cell[:1].isdecimal()})
        self.expects_numbers = (
            not table.is_json and is_mostly_boolean(self.cell_counts) and is_mostly_boolean(digit_counts)
        )
        self.is_annotation = is_annotation(table.columns)
        self._index_tuples: dict[int, tuple[int, ...]] = {}

    def parse_row(self, row: Row) -> LabeledText | None:
        cell = row.get_cell(self.column)
        if cell is None and not self.is_annotation:
            raise TiankongError("the labels are missing or null")
        example = LabeledText(row.text, row.file, row.line)
        if not cell:
            writes_zeros = self.is_binary or (self.is_numeric and self.has_zeros and self.column != "labels")
            return None if writes_zeros else example
        if self.is_binary:
            is_true = bool(parse_boolean(cell))
            name = str(int(is_true)) if self.has_synonyms or cell[0].isdecimal() else _normalize_name(cell)
            alternative = replace(example, labels=(self.column,) * is_true, choices=(self.column,))
            return replace(example, labels=(self.options.get_label_name(name),), alternative=alternative)
        is_word = parse_boolean(cell) is None and not re.match(r"[+-]?\d", cell)
        if (self.expects_numbers and is_word) or (self.has_numbers and MISSING_NUMBER.fullmatch(cell)):
            raise TiankongError(f"{reprlib.repr(self.column)} must be a class number, got {reprlib.repr(cell)}")
        value = _parse_cell(cell)
        if isinstance(value, str):
            names = self._split_cell(value)
            example.labels = self._resolve_names([part for name in names for part in self._split_name(name)])
            example.ambiguity = next(filter(None, map(self._describe_ambiguity, names)), "")
        elif isinstance(value, list) and all(isinstance(name, str) for name in value):
            names, example.labels = value, self._resolve_names(value)
        else:
            names = []
            example.labels, example.choices = self._parse_collection(value)
        literal_names = tuple(
            dict.fromkeys(self.options.get_label_name(name.strip()) for name in names if name.strip())
        )
        if literal_names and literal_names != example.labels:
            example.alternative = replace(example, labels=literal_names)
        return example

    def _parse_collection(self, value: Any) -> tuple[tuple[Label, ...], tuple[Label, ...]]:
        """Return the `labels` and `choices` of a list of numbers, or of a dict."""
        if isinstance(value, dict) and all(cell in (0, 1) for cell in value.values()):  # spaCy's categories
            return tuple(name for name in value if value[name]), tuple(value)
        if _is_integer_list(value) and self._has_index_lists:
            if self.options.label_names:
                return self._resolve_names(list(map(str, value))), ()
        elif isinstance(value, list) and all(cell in (0, 1) for cell in value):
            if len(value) not in self._index_tuples:  # rows share it, since it has an item for each label
                self._index_tuples[len(value)] = tuple(range(len(value)))
            return tuple(index for index, cell in enumerate(value) if cell), self._index_tuples[len(value)]
        raise TiankongError(
            f'"labels" must be a list of names, or of a 0 or 1 for each label, got {reprlib.repr(value)}'
            + "; for lists of class numbers, pass --label_file" * (_is_integer_list(value) and self._has_index_lists)
        )

    @cached_property
    def _has_index_lists(self) -> bool:
        """Whether the lists of integers hold class numbers, and not a 0 or 1 for each label."""
        lists = []
        for cell in self.cell_counts:
            try:
                value = _parse_cell(cell)
            except TiankongError:  # `parse_row` reports it
                continue
            if value and _is_integer_list(value):
                if len(set(value)) < len(value):
                    return False
                lists.append(value)
        lengths = set(map(len, lists))
        has_other_numbers = any(number not in (0, 1) for value in lists for number in value)
        return has_other_numbers or len(lengths) > 1 or (lengths == {1} and len(self.options.label_names) > 1)

    @cached_property
    def _name_counts(self) -> Counter[str]:
        counts = Counter[str]()
        for cell, count in self.cell_counts.items():
            counts.update({name.casefold(): count for name in self._split_cell(cell)})
        return counts

    def _split_cell(self, cell: str) -> list[str]:
        if cell.casefold() in self.options.known_names:
            return [cell]
        return [name.strip() for name in NAME_SEPARATOR.split(cell)]

    def _split_name(self, name: str) -> list[str]:
        """Split at the separators that a name may contain too, unless `name` is a known or a recurring label."""
        if name.casefold() in self.options.known_names:
            return [name]
        if parts := _split_weak_separators(name):
            is_one_label = self._name_counts[name.casefold()] >= MIN_NAME_COUNT or self._has_compound_names
            return [name] if is_one_label and not self._has_separate_parts(name) else parts
        parts = RARE_SEPARATOR.split(name)
        return parts if all(part and self._is_label(part) for part in parts) else [name]

    def _describe_ambiguity(self, name: str) -> str:
        """Return an error message if `name` is split although its parts recur only together."""
        parts = _split_weak_separators(name)
        if self._name_counts[name.casefold()] < 2 or parts != self._split_name(name) or self._has_separate_parts(name):
            return ""
        return f"{reprlib.repr(name)} may be one label or {len(parts)}; list the labels' names in --label_file"

    def _is_label(self, name: str) -> bool:
        return name.casefold() in self._name_counts or name.casefold() in self.options.known_names

    def _has_separate_parts(self, name: str) -> bool:
        is_doccano = "#" in name and self._has_doccano_columns
        return is_doccano or any(map(self._is_label, _split_weak_separators(name)))

    @cached_property
    def _has_doccano_columns(self) -> bool:
        return "Comments" in self.table.columns

    @cached_property
    def _has_compound_names(self) -> bool:
        """Whether some name contains a weak separator, and none is evidently a list."""
        counts = {name: count for name, count in self._name_counts.items() if _split_weak_separators(name)}
        return max(counts.values(), default=0) >= MIN_NAME_COUNT and not any(map(self._has_separate_parts, counts))

    def _resolve_names(self, names: list[str]) -> tuple[str, ...]:
        return tuple(
            dict.fromkeys(self.options.get_label_name(_normalize_name(name)) for name in names if name.strip())
        )


def _parse_cell(cell: str) -> Any:
    if cell in ("()", "set()"):
        return []
    if BARE_BINARY_LIST.fullmatch(cell):
        return [int(digit) for digit in cell if digit.isdecimal()]
    value = parse_list_cell(cell)
    return value["choices"] if isinstance(value, dict) and isinstance(value.get("choices"), list) else value


def _is_integer_list(value: Any) -> bool:
    return isinstance(value, list) and all(type(item) is int for item in value)


def _split_weak_separators(name: str) -> list[str]:
    """Return the parts of `name`, or an empty list if it has only one or, as in C#, an empty one."""
    parts = [part.strip() for part in WEAK_SEPARATOR.split(name.removesuffix("、"))]
    return parts if len(parts) > 1 and all(parts) else []


def _normalize_name(name: str) -> str:
    """Give a number or a boolean the same spelling in CSV, JSON and spreadsheets."""
    name = name.strip()
    number = NUMBER_PATTERN.fullmatch(name)
    if number and not (name.isascii() and name.isdecimal()):  # a code such as 007 stays
        return str(int(number[1]))
    return name.lower() if name.lower() in ("true", "false") else name
