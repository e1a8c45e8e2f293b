"""Sentence boundaries."""

import re
from itertools import pairwise

# A Latin ? or ! inside a word, as in a URL, is no boundary. Closing quotes and brackets stay with their sentence.
SENTENCE_END = re.compile(r"(?:[。！？]|[!?](?![!-~]))[。！？!?]*[”’」』）)]*|\n")


def find_sentence_spans(text: str) -> list[tuple[int, int]]:
    """Return the start and exclusive end of each sentence, without surrounding whitespace."""
    boundaries = [0, *(match.end() for match in SENTENCE_END.finditer(text)), len(text)]
    spans = (trim_span(text, start, end) for start, end in pairwise(boundaries))
    return [(start, end) for start, end in spans if start < end]


def trim_span(text: str, start: int, end: int) -> tuple[int, int]:
    """Return `start` and `end` moved past the whitespace at both ends of the span."""
    start = end - len(text[start:end].lstrip())
    return start, start + len(text[start:end].rstrip())
