"""Join hard-wrapped lines, keeping headings and list items apart, and map offsets back to the original text."""

import re
import unicodedata
from bisect import bisect_right
from dataclasses import dataclass
from itertools import groupby

NUMERAL = "[一二三四五六七八九十百零〇]+"
LIST_MARKER = re.compile(
    rf"[*_]*(?:第(?:{NUMERAL}|\d+)(?:[章节節条條]|部分)(?![的之中，。、]|规定|所)|{NUMERAL}[、．.]"
    rf"|[（(]?(?:{NUMERAL}|\d{{1,2}}|[a-zA-Z]|[ivx]+)[）)](?![，。；])|\d{{1,2}}(?:[.．]\d{{1,2}})+(?![\d.]*[%条版])"
    r"|\d{1,2}\\?[、.．](?!\d)|[a-zA-Z][.、](?![!-~])|[①-⒛•●○■□◆◇▪►➢✓\ue000-\uf8ff]|[-*+·]\s)"
)
STANDALONE_LINE = re.compile(r"#{1,6}\s|\||[-=_*]{3,}$")  # Markdown's headings, table rows and rules
FIELD_NAME = re.compile(r"[^，。；、：:]{2,12}(?:：|:(?!//))")
PROSE_PUNCTUATION = re.compile(r"[，。；！？]|[,;.](?:\s|$)")
CLOSED_END = re.compile(r"[。！？!?][”’」』）)*_]*$")
OPEN_END = re.compile(r"(?:[，、,(“《]|（[^（）)]*|[您你]的|以及|包括|收集|提供|填写)$")
CONTINUATION_START = re.compile(r"[，。、；：）”》]")
MIN_WRAP_LENGTH = 10  # characters
# The minimum width of a wrapped line, relative to the wrap width. It is higher for a line that may be a heading.
MIN_PROSE_RATIO, MIN_HEADING_RATIO = 0.7, 0.9
CONTEXT_LINE_COUNT = 4  # on each side of a line, from which the wrap width is estimated


@dataclass
class Line:
    start: int
    text: str  # without surrounding whitespace
    width: int  # in columns, of which a Chinese character has two


@dataclass
class UnwrappedText:
    """A text with one line for each paragraph. The lists hold the start of each original line in both texts."""

    text: str
    starts: list[int]
    original_starts: list[int]

    def get_original_span(self, start: int, end: int) -> tuple[int, int]:
        return self._get_original_offset(start), self._get_original_offset(end - 1) + 1

    def _get_original_offset(self, offset: int) -> int:
        index = bisect_right(self.starts, offset) - 1
        return self.original_starts[index] + offset - self.starts[index]


def unwrap_text(text: str) -> UnwrappedText:
    """Join the lines of each paragraph. A blank line always ends one."""
    blocks = _split_blocks(text)
    widths = sorted(line.width for block in blocks for line in block)
    parts, starts, original_starts, length = [], [], [], 0
    for block in blocks:
        separator = "\n"
        for index, line in enumerate(block):
            context = block[max(0, index - CONTEXT_LINE_COUNT) : index + CONTEXT_LINE_COUNT + 1]
            is_wrapped = index + 1 < len(block) and _is_wrapped(
                line, block[index + 1], context, widths[len(widths) * 9 // 10], is_first=separator == "\n"
            )
            separator = _get_separator(line, block[index + 1], context) if is_wrapped else "\n"
            parts.append(line.text + separator)
            starts.append(length)
            original_starts.append(line.start)
            length += len(parts[-1])
    return UnwrappedText("".join(parts).removesuffix("\n"), starts, original_starts)


def _split_blocks(text: str) -> list[list[Line]]:
    """Return the groups of consecutive non-blank lines."""
    lines, offset = [], 0
    for raw_line in text.splitlines(keepends=True):
        indent = len(raw_line) - len(raw_line.lstrip())
        lines.append(Line(offset + indent, raw_line.strip(), _measure_width(raw_line.rstrip())))
        offset += len(raw_line)
    return [list(block) for has_text, block in groupby(lines, lambda line: bool(line.text)) if has_text]


def _measure_width(text: str) -> int:
    return sum(1 + (unicodedata.east_asian_width(character) in "WFA") for character in text)


def _is_wrapped(line: Line, next_line: Line, context: list[Line], document_width: int, *, is_first: bool) -> bool:
    """Return whether `next_line` continues `line`. `is_first` is true if `line` starts a paragraph."""
    if STANDALONE_LINE.match(line.text) or STANDALONE_LINE.match(next_line.text) or LIST_MARKER.match(next_line.text):
        return False
    if CONTINUATION_START.match(next_line.text):
        return True
    if CLOSED_END.search(line.text):
        return False
    if line.text.endswith(("：", "；")):  # usually before a list item, which may have no marker
        return _is_full(line, context)
    is_prose = not is_first or bool(PROSE_PUNCTUATION.search(line.text))
    if is_prose and OPEN_END.search(line.text):
        return True
    if len(line.text) < MIN_WRAP_LENGTH or (
        is_first and FIELD_NAME.match(line.text) and FIELD_NAME.match(next_line.text)
    ):
        return False
    # Programs wrap by columns or by characters, and move a Latin word to the next line as a whole.
    next_word = re.split(r"[^!-~]", next_line.text, maxsplit=1)[0]
    max_width = max(other.width for other in context)
    ratio = max(
        (line.width + len(next_word)) / max_width,
        (len(line.text) + len(next_word)) / max(len(other.text) for other in context),
    )
    if is_prose:
        return ratio >= MIN_PROSE_RATIO
    if len(context) <= 2:  # too few lines to estimate the wrap width from
        ratio *= min(1, max_width / document_width)
    return ratio >= MIN_HEADING_RATIO and any(PROSE_PUNCTUATION.search(other.text) for other in context)


def _get_separator(line: Line, next_line: Line, context: list[Line]) -> str:
    """Return a space between two Latin words. A full line of Chinese text is taken to end inside the word."""
    is_between_words = line.text[-1].isascii() and next_line.text[0].isascii()
    return " " if is_between_words and (line.text.isascii() or not _is_full(line, context)) else ""


def _is_full(line: Line, context: list[Line]) -> bool:
    """Return whether `line` and another line of `context` both have its maximum length."""
    lengths = [len(other.text) for other in context]
    return len(line.text) == max(lengths) and lengths.count(len(line.text)) > 1
