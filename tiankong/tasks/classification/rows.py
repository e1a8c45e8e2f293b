"""A file's rows before their labels are parsed, since the meaning of a cell depends on its whole column."""

import sys
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tiankong.data.examples import Example, RecordErrors
from tiankong.errors import TiankongError
from tiankong.io.binary_tables import format_cell
from tiankong.io.log import logger
from tiankong.tasks.classification.examples import LabeledText


@dataclass(slots=True)
class Row(Example):
    indices: Mapping[str, int]  # of each column in `cells`; rows with the same columns share one
    cells: tuple[str | None, ...]

    def get_cell(self, column: str) -> str | None:
        return self.cells[self.indices[column]] if column in self.indices else None


@dataclass
class Table:
    name: str
    is_json: bool = True
    rows: list[Row] = field(default_factory=list)
    _indices: dict[tuple[str, ...], dict[str, int]] = field(default_factory=dict)

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(column for columns in self._indices for column in columns))

    def build_row(self, text: str, file: str, line: int, fields: Mapping[str, Any]) -> Row:
        """Return a row with each value as the text of a CSV cell. Interning keeps a wide table small."""
        columns = tuple(map(str, fields))
        if columns not in self._indices:
            self._indices[columns] = {column: index for index, column in enumerate(columns)}
        cells = (None if value is None else sys.intern(format_cell(value).strip()) for value in fields.values())
        return Row(text, file, line, self._indices[columns], tuple(cells))

    def count_cells(self, column: str) -> Counter[str]:
        return Counter(row.get_cell(column) or "" for row in self.rows)

    def parse_rows(self, parse: Callable[[Row], LabeledText | None]) -> list[LabeledText]:
        """Return the examples of the rows that `parse` doesn't skip, and report all invalid rows in one error."""
        examples, errors = [], RecordErrors(self.rows[0].file)
        for row in self.rows:
            try:
                if example := parse(row):
                    example.record_id = row.record_id
                    examples.append(example)
            except TiankongError as error:
                errors.add_error(row.line, str(error))
        if errors.count:
            raise errors.build_error(is_complete=True)
        if skipped_count := len(self.rows) - len(examples):
            logger.warning(f"{self.name}: {skipped_count:,} rows have only empty label cells and are skipped")
        return examples
