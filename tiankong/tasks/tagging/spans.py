"""Spans, and the tag sequences that encode them."""

import re
import reprlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tiankong.errors import TiankongError

UNTYPED = "span"
TAG_PATTERN = re.compile(r"(O)|([BIMESLU])(?:[-_](.+))?")
ROLE_ALIASES = {"M": "I", "L": "E", "U": "S"}


class Span(NamedTuple):
    start: int
    end: int  # exclusive
    type: str


def parse_tag_spans(tags: Sequence[object]) -> list[Span]:
    """Parse BIO, BIOE, BIOES, BMES or BILOU. As in conlleval, a span needs neither its B nor its E."""
    spans: list[Span] = []
    is_open = False
    for index, tag in enumerate(tags):
        match = TAG_PATTERN.fullmatch(tag) if isinstance(tag, str) else None
        if not match:
            raise TiankongError(f"{reprlib.repr(tag)} is not a tag such as O, B or I-NAME")
        role, span_type = match[1] or ROLE_ALIASES.get(match[2], match[2]), match[3] or UNTYPED
        if role in "IE" and is_open and spans[-1].type == span_type:
            spans[-1] = spans[-1]._replace(end=index + 1)
        elif role != "O":
            spans.append(Span(index, index + 1, span_type))
        is_open = role in "BI"
    return spans


def convert_to_bioe(spans: Iterable[Span], length: int) -> list[str]:
    """Return ComBERT's untyped tag for each character. A span of one character is a B."""
    tags = ["O"] * length
    for start, end, _ in remove_overlaps(spans):
        tags[start:end] = ["B", *"I" * (end - start - 2), "E"][: end - start]
    return tags


def remove_overlaps(spans: Iterable[Span]) -> list[Span]:
    """Drop overlaps, which tags can't encode. The earlier span takes precedence, and then the longer."""
    selected: list[Span] = []
    for span in sorted(spans, key=lambda span: (span.start, -span.end, span.type)):
        if not selected or selected[-1].end <= span.start:
            selected.append(span)
    return selected
