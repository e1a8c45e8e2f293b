"""Stream the rows of Parquet and xlsx files. The first row of a Parquet file is its column names."""

import datetime
import json
import math
import warnings
from collections.abc import Callable, Iterator
from typing import IO, Any

from tiankong.errors import TiankongError
from tiankong.io.log import logger

PARQUET_TYPE = "application/vnd.apache.parquet"
XLSX_TYPE = "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet"
PARQUET_BATCH_SIZE = 256
PARQUET_BUFFER_SIZE = 1 << 20

type Rows = Iterator[list[Any]]  # cells are JSON values


def iter_parquet_rows(stream: IO[bytes]) -> Rows:
    from pyarrow import parquet

    file = parquet.ParquetFile(stream, buffer_size=PARQUET_BUFFER_SIZE, pre_buffer=False)
    names = [name for name in file.schema_arrow.names if not name.startswith("__index_level_")]  # pandas' row index
    class_names = _read_class_names(file.schema_arrow.metadata or {})
    if duplicates := [name for name in names if names.count(name) > 1]:
        raise TiankongError(f"two columns are named {duplicates[0]!r}")
    yield names
    for batch in file.iter_batches(PARQUET_BATCH_SIZE, use_threads=False):
        for row in batch.to_pylist(maps_as_pydicts="strict"):
            for column, labels in class_names.items():
                if isinstance(row.get(column), list):
                    row[column] = [labels.get(index, index) for index in row[column]]
            yield [_convert_cell(row[name]) for name in names]


def _read_class_names(metadata: dict[bytes, bytes]) -> dict[str, dict[int, str]]:
    """Return the names that `datasets` saved for each column of class index lists, such as `ner_tags`."""
    features = json.loads(metadata.get(b"huggingface", "{}")).get("info", {}).get("features") or {}
    return {
        column: dict(enumerate(item["names"]))
        for column, feature in features.items()
        if (item := feature[0] if isinstance(feature, list) else feature.get("feature"))
        if item.get("_type") == "ClassLabel"
    }


def iter_xlsx_rows(stream: IO[bytes]) -> Rows:
    from openpyxl import load_workbook
    from openpyxl.utils.escape import unescape

    with warnings.catch_warnings(action="ignore"):  # about styles and extensions, which hold no data
        sheets = load_workbook(stream, read_only=True, data_only=True).worksheets
        for sheet in sheets:
            sheet.reset_dimensions()  # some writers store dimensions that omit rows
    sheets = _select_data_sheets([sheet for sheet in sheets if sheet.sheet_state == "visible"])
    width = 0
    for row in sheets[0].values if sheets else ():
        width = max(width, len(row))  # a sheet does not store the empty cells at the end of a row
        cells = [unescape(cell) if isinstance(cell, str) else _convert_cell(cell) for cell in row]
        yield cells + [None] * (width - len(cells))


def _select_data_sheets(sheets: list[Any]) -> list[Any]:
    """Return the one sheet with data, if any. Beside a table, a sheet with only one cell in each row holds notes."""

    def has_cells(sheet: Any, min_count: int) -> bool:
        return any(len(row) - row.count(None) >= min_count for row in sheet.values)

    filled_sheets = [sheet for sheet in sheets if has_cells(sheet, 1)]
    if len(filled_sheets) < 2:
        return filled_sheets
    tables = [sheet for sheet in filled_sheets if has_cells(sheet, 2)]
    titles = ", ".join(repr(sheet.title) for sheet in filled_sheets)
    if len(tables) != 1:
        raise TiankongError(f"{len(filled_sheets)} sheets have data ({titles}); hide or delete all but the one to read")
    logger.warning(f"of the sheets {titles}, only {tables[0].title!r} has several columns and is read")
    return tables


def _convert_cell(cell: Any) -> Any:
    match cell:
        case float():
            return None if math.isnan(cell) else int(cell) if cell.is_integer() else cell
        case None | str() | int() | list() | dict():
            return cell
        case bytes():
            return cell.decode(errors="replace")
        case datetime.datetime() if cell.time() == datetime.time():
            return str(cell.date())
    return str(cell)


def format_cell(cell: Any) -> str:
    """Return the text that the cell has in a CSV file."""
    if isinstance(cell, list | dict):
        return json.dumps(cell, ensure_ascii=False, default=str)
    return "" if cell is None else str(cell)


ROW_READERS: dict[str, Callable[[IO[bytes]], Rows]] = {PARQUET_TYPE: iter_parquet_rows, XLSX_TYPE: iter_xlsx_rows}
