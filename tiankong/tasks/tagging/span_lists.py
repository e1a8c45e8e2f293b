"""Spans that a record gives by their offsets: CLUENER, doccano, Label Studio, CMeEE and `predict`."""

import reprlib
from collections.abc import Iterator
from typing import Any

from tiankong.data.examples import get_field
from tiankong.errors import TiankongError
from tiankong.tasks.tagging.spans import UNTYPED, Span

TYPE_FIELDS = (
    "type",
    "label",
    "labels",
    "label_type",
    "entity_type",
    "entity_label",
    "entity_group",
    "category",
    "tag",
)
TEXT_FIELDS = ("text", "entity", "entity_text", "mention")
OFFSET_FIELDS = {"start": "end", "start_offset": "end_offset", "start_pos": "end_pos", "start_idx": "end_idx"}


def parse_cluener_spans(types: dict[str, Any], text: str) -> Iterator[Span]:
    """Parse type, then text, then offsets whose end is inclusive. Parquet fills the absent keys with null."""
    for span_type in (name for name in types if types[name] is not None):
        entities = get_field(types, dict, span_type)
        for span_text in (name for name in entities if entities[name] is not None):
            for offsets in get_field(entities, list, span_text):
                if not isinstance(offsets, list) or list(map(type, offsets)) != [int, int]:
                    raise TiankongError(f"a span's offsets must be [start, end], got {reprlib.repr(offsets)}")
                yield _validate_span(Span(offsets[0], offsets[1] + 1, span_type), text, span_text)


def parse_span_list(items: list[Any], text: str) -> Iterator[Span]:
    for item in items:
        match item:
            case [int(start), int(end), str(span_type)] | [str(span_type), int(start), int(end)]:
                yield _validate_span(Span(start, end, span_type), text, None)
            case [int(start), int(end)]:
                yield _validate_span(Span(start, end, UNTYPED), text, None)
            case dict():
                yield from _parse_span_object(item, text)
            case _:
                raise TiankongError(
                    f'a span must be [start, end, type] or an object with "start" and "end", got {reprlib.repr(item)}'
                )


def _parse_span_object(item: dict[str, Any], text: str) -> Iterator[Span]:
    start_field = next((name for name in OFFSET_FIELDS if name in item), "start")
    start, end = get_field(item, int, start_field), get_field(item, int, OFFSET_FIELDS[start_field])
    span_text = next((item[name] for name in TEXT_FIELDS if name in item), None)
    if span_text is None and start_field == "start_idx":
        end += 1
    elif span_text is not None and text[start:end] != span_text:
        if start_field == "start_idx":  # CMeEE's end is inclusive in its first version, and exclusive in its second
            end += 1
        elif "labels" in item:  # Label Studio counts in JavaScript's UTF-16 code units
            units = text.encode("utf-16-le", "surrogatepass")
            start, end = (len(units[: 2 * offset].decode("utf-16-le", "replace")) for offset in (start, end))
    types = next((item[name] for name in TYPE_FIELDS if name in item), UNTYPED)
    for span_type in types if isinstance(types, list) and types else [types]:
        if type(span_type) not in (str, int):
            raise TiankongError(f"a span's type must be a string, got {reprlib.repr(span_type)}")
        yield _validate_span(Span(start, end, str(span_type)), text, span_text)


def _validate_span(span: Span, text: str, expected_text: object) -> Span:
    if not 0 <= span.start < span.end <= len(text):
        raise TiankongError(f"the span from {span.start} to {span.end} is empty or exceeds the text length {len(text)}")
    if expected_text is not None and text[span.start : span.end] != expected_text:
        actual_text = reprlib.repr(text[span.start : span.end])
        raise TiankongError(f"the span {reprlib.repr(expected_text)} has the offsets of {actual_text}")
    return span
