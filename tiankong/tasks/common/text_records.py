"""Records with one text each, and the fields that hold the text and the labels."""

import re
import reprlib
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from tiankong.data.examples import Source, get_source_name, parse_records
from tiankong.errors import TiankongError
from tiankong.io.log import logger
from tiankong.io.records import Records
from tiankong.io.tables import TEXT_COLUMNS
from tiankong.io.text_file import TextFile
from tiankong.tasks.common.label_studio import flatten_task
from tiankong.tasks.common.reader_options import ReaderOptions

MAX_TEXT_CHARACTERS = 1_000_000  # tokenizing needs up to 1 kB per character
# These name the text only if no field is in TEXT_COLUMNS, and only one field is in this list.
OTHER_TEXT_COLUMNS = (
    *("review", "comment", "title", "query", "data", "text_a", "text_b", "originaltext", "tokens", "words"),
    *("文本", "内容", "句子", "评论", "标题", "正文"),
)
INDEX_COLUMN_PATTERN = re.compile(r"q?id|idx|index|no\.?|unnamed: \d+|序号|编号", re.IGNORECASE)


def parse_text_records[T](
    source: Source,
    parse: Callable[[Any, str, int], Iterable[T]],
    read_non_json: Callable[[TextFile], Records],
    *,
    labeled: bool,
) -> Iterator[T]:
    """Call `parse_records`, with Label Studio's tasks flattened and a bare string as an unlabeled text."""
    unannotated_count = 0

    def parse_annotations(record: Any, file: str, line: int) -> Iterator[T]:
        nonlocal unannotated_count
        annotations = flatten_task(record, labeled=labeled)
        unannotated_count += not annotations
        for annotation in annotations:
            if isinstance(annotation, str) and not labeled:
                annotation = {"text": annotation}
            if not isinstance(annotation, dict):
                raise TiankongError(f'expected an object with "text", got {reprlib.repr(annotation)}')
            yield from parse(annotation, file, line)

    yield from parse_records(source, parse_annotations, read_non_json)
    if unannotated_count:
        logger.warning(f"{get_source_name(source)}: {unannotated_count:,} rows have no annotation and are skipped")


def find_key(keys: Collection[str], *names: str) -> str | None:
    """Return the key that equals the first possible of `names`, exactly or else in any case."""
    if (key := next((name for name in names if name in keys), None)) is not None:
        return key
    keys_by_lowercase = {str(key).lower(): key for key in keys}
    return next((keys_by_lowercase[name.lower()] for name in names if name.lower() in keys_by_lowercase), None)


def find_flag_key(keys: Collection[str], options: ReaderOptions, flag: str) -> str | None:
    """Return the key that the column flag `flag` names, or None if the flag doesn't apply."""
    name = getattr(options, flag)
    if not name or name.isdecimal():  # the table's reader resolves a position
        return None
    key = find_key(keys, name)
    if key is None and flag not in options.optional_flags:
        raise TiankongError(f"--{flag} must be one of {format_names(keys)}, got {name!r}")
    return key


def find_text_key(record: dict[str, Any], options: ReaderOptions) -> str:
    if key := find_flag_key(record, options, "text_column") or find_key(record, *TEXT_COLUMNS):
        return key
    keys = [key for key in record if str(key).lower() in OTHER_TEXT_COLUMNS]
    if len(keys) != 1:
        raise TiankongError(f'"text" is missing; pass --text_column with one of {format_names(record)}')
    return keys[0]


def validate_text(text: object) -> str:
    if not isinstance(text, str):
        raise TiankongError(f'"text" is missing or not a string, got {reprlib.repr(text)}')
    if len(text) > MAX_TEXT_CHARACTERS:
        raise TiankongError(f"a text may have at most {MAX_TEXT_CHARACTERS:,} characters, got {len(text):,}; split it")
    return text


def format_names(names: Iterable[object]) -> str:
    return reprlib.Repr(maxlist=12).repr([name for name in names if name])
