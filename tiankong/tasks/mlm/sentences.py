"""Splitting lines and files into sentences."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path

from tiankong.data.examples import Example, get_field, parse_records
from tiankong.data.sentences import SENTENCE_END
from tiankong.data.store_input import iter_line_segments
from tiankong.io.records import is_document_markup, is_json_file, iter_plain_lines
from tiankong.io.text_file import TextFile

MAX_SENTENCE_CHARS = 256
MAX_BUFFERED_SEGMENTS = 64  # of a line without a sentence boundary; a segment has up to 65,536 characters


def parse_lines(record: object, file: str, line_number: int) -> Iterator[Example]:
    """Yield each non-blank line of a record's text, except WikiExtractor's markup."""
    text = record if isinstance(record, str) else get_field(record, str, "text", "content")
    lines = map(str.strip, text.splitlines())
    return (Example(line, file, line_number) for line in lines if line and not is_document_markup(line))


def split_sentences(text: str) -> list[str]:
    """Return the sentences, in chunks of at most MAX_SENTENCE_CHARS, so that line length doesn't set a step's size."""
    sentences = list(filter(None, map(str.strip, SENTENCE_END.sub("\\g<0>\n", text).splitlines())))
    if len(text) <= MAX_SENTENCE_CHARS:
        return sentences
    return [chunk for sentence in sentences for chunk in _split_evenly(sentence)]


def _split_evenly(sentence: str) -> list[str]:
    chunk_size = math.ceil(len(sentence) / math.ceil(len(sentence) / MAX_SENTENCE_CHARS))
    return [sentence[offset : offset + chunk_size] for offset in range(0, len(sentence), chunk_size)]


def read_sentences(path: Path) -> Iterator[tuple[str, int]]:
    """Yield each sentence of a file with its line number. A long line of plain text is never in memory as a whole."""
    file = TextFile(path)
    lines: Iterable[tuple[str, int]]
    if file.rows or is_json_file(file):
        lines = ((line.text, line.line) for line in parse_records(path, parse_lines, iter_plain_lines))
    else:
        lines = (line for line in _iter_whole_sentences(file) if not is_document_markup(line[0]))
    return ((sentence, line_number) for text, line_number in lines for sentence in split_sentences(text))


def _iter_whole_sentences(file: TextFile) -> Iterator[tuple[str, int]]:
    """Yield each line with its number, a long one in parts that end at sentence boundaries."""
    line_number, pending = 1, list[str]()
    for segment, is_last in iter_line_segments(file):
        end = len(segment)
        if not is_last and len(pending) < MAX_BUFFERED_SEGMENTS:
            # A match that reaches the segment's end may continue in the next segment.
            end = max((match.end() for match in SENTENCE_END.finditer(segment) if match.end() < end), default=0)
        if end or is_last:
            yield "".join(pending) + segment[:end], line_number
            pending = []
        if is_last:
            line_number += 1
        else:
            pending.append(segment[end:])
