"""Reading tagged text: a tag for each character or token, or spans with offsets."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from tiankong.data.examples import Example, Source, format_origin, get_field, get_source_name
from tiankong.errors import TiankongError
from tiankong.io.cells import parse_list_cell
from tiankong.io.log import logger
from tiankong.io.records import Records
from tiankong.io.text_file import TextFile
from tiankong.tasks.common.label_studio import is_annotation
from tiankong.tasks.common.reader_options import ReaderOptions
from tiankong.tasks.common.text_records import (
    find_flag_key,
    find_key,
    find_text_key,
    format_names,
    parse_text_records,
    validate_text,
)
from tiankong.tasks.common.text_tables import iter_headerless_rows, read_text_rows
from tiankong.tasks.tagging.conll import is_conll_file, read_conll_sentences
from tiankong.tasks.tagging.integer_tags import IntegerTags
from tiankong.tasks.tagging.span_lists import parse_cluener_spans, parse_span_list
from tiankong.tasks.tagging.spans import Span, parse_tag_spans, remove_overlaps
from tiankong.tasks.tagging.tokens import join_tokens

LABEL_FIELDS = ("spans", "label", "labels", "tags", "entities", "ner_tags", "ner", "annotations")
TOKEN_SEPARATOR = re.compile("[ \x02]+")  # PaddleNLP's data sets have U+0002
TOKEN_LIST = re.compile(r"""\[['"].*['"]\]""", re.DOTALL)
SPAN_LIST_START = re.compile(r"\[\s*[\[({]")
TAGGED_SENTENCE_ROW = re.compile(r"[^\t\n]{2,}\t(?:(?:O|[BIMESLU](?:[-_][^\s\x02]+)?)(?:[ \x02]|$)){2,}$", re.MULTILINE)


@dataclass(slots=True)
class TaggedText(Example):
    labels: tuple[Span, ...] = ()


def stream_tagged(source: Source, *, labeled: bool, options: ReaderOptions | None = None) -> Iterator[TaggedText]:
    """Yield the examples of `source`. With `labeled`, all of it is read first, since integer tags may be ambiguous."""
    options = options or ReaderOptions()
    integer_tags = IntegerTags(options)

    def parse_record(record: dict[str, Any], file: str, line: int) -> Iterator[TaggedText]:
        content = record[find_text_key(record, options)]
        if not labeled and find_key(record, *LABEL_FIELDS):
            content = _parse_tokens(content) or content
        text = validate_text(join_tokens(content)[0] if _is_token_list(content) else content)
        spans: list[Span] = []
        if labeled:
            value = _get_label_value(record, options)
            if isinstance(value, dict):
                spans = list(parse_cluener_spans(value, text))
            elif value is not None and (not value or isinstance(value[0], list | tuple | dict)):
                spans = [replace_type(span) for span in parse_span_list(value, text)]
            elif value is not None:
                text, spans = parse_tags(content, record, value, format_origin(file, line))
        yield TaggedText(text, file, line, tuple(sorted(set(spans))))

    def replace_type(span: Span) -> Span:
        return span._replace(type=options.get_label_name(span.type))

    def parse_tags(content: Any, record: dict[str, Any], tags: list[Any], origin: str) -> tuple[str, list[Span]]:
        if isinstance(content, str) and len(tags) != len(content):
            tokens = _parse_tokens(record.get("tokens", content)) or TOKEN_SEPARATOR.split(content.strip())
            if len(tokens) != len(tags) or tokens == [content]:
                raise TiankongError(f"the text has {len(content)} characters but there are {len(tags)} tags")
            content = tokens
        if len(content) != len(tags):
            raise TiankongError(f"the text has {len(content)} tokens but there are {len(tags)} tags")
        is_combert_shape = isinstance(content, str) and "ner_tags" not in record
        spans = parse_tag_spans(integer_tags.convert_tags(tags, origin, allows_combert=is_combert_shape))
        return (content, spans) if isinstance(content, str) else join_tokens(content, spans)

    def read_non_json(file: TextFile) -> Records:
        if not file.rows and TAGGED_SENTENCE_ROW.match(file.head):
            return iter_headerless_rows(file, "\t", 0, 1)
        has_positions = options.text_column.isdecimal() and "text_column" not in options.optional_flags
        if is_conll_file(file, labeled=labeled) or (has_positions and "\n\n" in file.head.strip()):
            return read_conll_sentences(file, options, labeled=labeled)
        return read_text_rows(file, options, LABEL_FIELDS, labeled=labeled)

    examples = parse_text_records(source, parse_record, read_non_json, labeled=labeled)
    if not labeled:
        yield from examples
        return
    all_examples = list(examples)
    integer_tags.validate_scheme()
    if overlap_count := sum(len(example.labels) - len(remove_overlaps(example.labels)) for example in all_examples):
        logger.warning(
            f"{get_source_name(source)}: {overlap_count:,} spans overlap another; they are scored but not trained on"
        )
    yield from all_examples


def _is_token_list(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(token, str) for token in value)


def _parse_tokens(value: Any) -> list[str]:
    """Return the tokens of a list or of a table's cell that holds one, and otherwise an empty list."""
    if isinstance(value, str) and TOKEN_LIST.fullmatch(value):
        with suppress(TiankongError):
            value = parse_list_cell(value)
    return value if _is_token_list(value) else []


def _find_label_key(record: dict[str, Any]) -> str | None:
    """Return the first of LABEL_FIELDS, unless it is empty and a later one has a list of spans."""
    key = find_key(record, *LABEL_FIELDS)
    if key is None or record[key] not in (None, "", "[]", [], {}):
        return key
    keys = filter(None, (find_key(record, name) for name in LABEL_FIELDS))
    return next((name for name in keys if SPAN_LIST_START.match(str(record[name]))), key)


def _get_label_value(record: dict[str, Any], options: ReaderOptions) -> dict[str, Any] | list[Any] | None:
    """Return the tags or the spans, or None for an annotation of Label Studio that has no span."""
    if is_annotation(record):  # its field is named after the labeling control, and is absent without spans
        options = replace(options, optional_flags=("label_column",))
    key = find_flag_key(record, options, "label_column") or _find_label_key(record)
    if is_annotation(record):
        keys = [key] if key else [name for name, value in record.items() if re.match(r"""\[\{['"]""", str(value))]
        if len(keys) < 2 and not any(record[name] for name in keys):
            return None
        key = keys[0] if len(keys) == 1 else None
    if key is None:
        raise TiankongError(
            f'the field "spans", "label" or "labels" is missing; pass --label_column with one of {format_names(record)}'
        )
    value = parse_list_cell(record[key])
    if isinstance(value, str):
        return value.replace("\x02", " ").split()
    return value if isinstance(value, dict) else get_field({key: value}, list, key)
