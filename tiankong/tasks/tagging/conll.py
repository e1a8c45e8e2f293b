"""CoNLL columns: one token per line with its tag, and an empty line after each sentence."""

import re
import reprlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby, pairwise
from statistics import mode

from tiankong.errors import TiankongError
from tiankong.io.log import logger
from tiankong.io.records import Records
from tiankong.io.text_file import TextFile
from tiankong.tasks.common.reader_options import INTEGER_PATTERN, ReaderOptions
from tiankong.tasks.tagging.spans import TAG_PATTERN, parse_tag_spans

SUFFIXES = (".conll", ".conllu", ".bio", ".iob", ".iob2", ".bmes", ".bioes")
MAX_SENTENCE_TOKENS = 1_000_000
HEAD_LINE_COUNT = 200
MIN_UNTAGGED_TOKENS = 10  # fewer lines of one character, with no empty line between them, are plain text
METADATA_LINE = re.compile(r"-DOCSTART-|# \w[\w ]* = ")
POSITIONED_TOKEN = re.compile(r"([^0-9]+|[0-9])([0-9]{1,3})")  # a character and its position in its word
ATTACHED_TAG = re.compile(r"[^!-~]O$|[BIMESLU]-\w")


@dataclass
class _Format:
    token_index: int
    tag_index: int
    has_positions: bool


def is_conll_file(file: TextFile, *, labeled: bool) -> bool:
    """Return whether the first line and most others end in a tag or are one character.

    Lines of plain text can end in a letter such as M, so the tags must be plausible too, most of all if not `labeled`.
    """
    sentences = _split_head(file)
    rows = [row for sentence in sentences for row in sentence]
    if file.suffix in SUFFIXES and rows and not labeled:
        return True
    is_tagged = [len(row) > 1 and bool(TAG_PATTERN.fullmatch(row[-1])) for row in rows]
    matches = [
        has_tag or len("".join(row)) == 1 or (labeled and len(row[0]) == 1 and row[-1].isdecimal())
        for has_tag, row in zip(is_tagged, rows, strict=True)
    ]
    if 2 * sum(matches) <= len(matches) or not (matches[0] or len(rows[0]) == 1) or file.suffix == ".csv":
        return False
    if all(len(row) == 1 for row in rows):
        return labeled or 1 < len(sentences) < len(rows) or len(rows) >= MIN_UNTAGGED_TOKENS
    tags = [row[-1] for row, has_tag in zip(rows, is_tagged, strict=True) if has_tag]
    table_format = _detect_format(sentences, ReaderOptions())
    character_count = sum(len("".join(row[table_format.token_index :][:1])) == 1 for row in rows)
    has_characters = table_format.has_positions or 2 * character_count > len(rows)
    is_mostly_outside = 2 * tags.count("O") > len(rows)
    if labeled:
        has_named_types = any(tag[2:3].isalpha() for tag in tags)
        if file.suffix in SUFFIXES or has_characters or has_named_types or is_mostly_outside:
            return True
        if 1 < len(sentences) < len(rows) and {"O", "B"} & set(tags):
            return True
    has_sequence = "O" in tags or any(span.end - span.start > 1 for span in parse_tag_spans(tags))
    has_types = any(len(tag) > 1 for tag in tags) and ("O" in tags or tags[0][0] == "B")
    has_sentences = len(sentences) > 1 and is_mostly_outside
    return 2 * len(tags) > len(rows) and has_sequence and (has_characters or has_types or has_sentences)


def has_tag_column(file: TextFile) -> bool:
    return is_conll_file(file, labeled=True) and _count_columns(file) > 1


def read_conll_sentences(file: TextFile, options: ReaderOptions, *, labeled: bool) -> Records:
    """Yield {"text": tokens, "tags"} for each sentence."""
    sentences = _split_head(file)
    table_format = _detect_format(sentences, options)
    if labeled and table_format.tag_index == -1:
        table_format.tag_index = _select_tag_index(file, sentences, table_format.token_index, options.label_column)
    untagged_lines, token_count = [], 0
    for sentence in _iter_sentences(file.iter_lines(), _count_columns(file)):
        first_line, tokens, tags, is_valid = 0, [], [], True
        for line, row in sentence:
            first_line = first_line or line
            try:
                token, tag = _parse_row(row, table_format, options, labeled=labeled)
            except TiankongError as error:
                file.report_error(line, str(error))
                is_valid = False
                continue
            tokens.append(token)
            tags.append(tag)
            untagged_lines += [line] * (labeled and not tag)
            if len(tags) > MAX_SENTENCE_TOKENS:
                raise file.build_error(
                    line, f"a sentence exceeds {MAX_SENTENCE_TOKENS:,} lines; end each with an empty line"
                )
        token_count += len(tokens)
        if is_valid:
            yield first_line, {"text": tokens, "tags": _fill_missing_tags(tags)}
    if 2 * len(untagged_lines) > token_count:
        cause = f"expected a token and a tag, but {len(untagged_lines):,} of {token_count:,} tokens have no tag"
        raise file.build_error(untagged_lines[0], cause)
    if untagged_lines:
        logger.warning(
            f"{file.path}: {len(untagged_lines):,} untagged tokens are read as O, or as part of the span around them; "
            f"the first is on line {untagged_lines[0]}"
        )


def _select_tag_index(file: TextFile, sentences: list[list[list[str]]], token_index: int, saved_position: str) -> int:
    """Return -1, unless an earlier column has entity tags too. Then a run's saved --label_column must select one."""
    column_count = _count_columns(file)
    columns = list(zip(*(row for sentence in sentences for row in sentence if len(row) == column_count), strict=True))
    positions = [
        str(position)
        for position, cells in enumerate(columns[token_index + 1 : -1], token_index + 2)
        if cells != columns[-1] and _has_entity_tags(cells)
    ]
    if not positions or saved_position == str(column_count):
        return -1
    if saved_position in positions:
        return int(saved_position) - 1
    raise TiankongError(
        f"{file.path}: columns {positions[0]} and {column_count} both have tags; pass --label_column with either number"
    )


def _has_entity_tags(cells: tuple[str, ...]) -> bool:
    """Word boundaries have no O, and CoNLL-2003's chunks have the type NP."""
    types = {cell[2:] for cell in cells} - {""}
    return bool(types) and "NP" not in types and "O" in cells and all(map(TAG_PATTERN.fullmatch, cells))


def _iter_sentences(lines: Iterable[str], column_count: int) -> Iterator[Iterator[tuple[int, list[str]]]]:
    rows = (
        (number, _split_line(line, column_count))
        for number, line in enumerate(lines, 1)
        if not METADATA_LINE.match(line)
    )
    return (sentence for has_cells, sentence in groupby(rows, key=lambda item: bool(item[1])) if has_cells)


def _split_line(line: str, column_count: int) -> list[str]:
    """Return the cells of `line`. Leading whitespace is the token if the line would otherwise lack a column."""
    row = line.split()
    return [" ", *row] if row and line[0].isspace() and len(row) in (1, column_count - 1) else row


def _get_head_lines(file: TextFile) -> list[str]:
    return file.head.split("\n", HEAD_LINE_COUNT)[:HEAD_LINE_COUNT]


def _count_columns(file: TextFile) -> int:
    return mode([len(row) for row in map(str.split, _get_head_lines(file)) if row] or [0])


def _split_head(file: TextFile) -> list[list[list[str]]]:
    return [[row for _, row in sentence] for sentence in _iter_sentences(_get_head_lines(file), _count_columns(file))]


def _detect_format(sentences: list[list[list[str]]], options: ReaderOptions) -> _Format:
    """Detect a first column of token numbers, and Weibo NER's word position after each character."""
    rows = [row for sentence in sentences for row in sentence]
    is_numbered = 2 * sum(len(row) > 2 for row in rows) > len(rows) and _has_token_numbers(sentences)
    token_index, tag_index = (
        int(position) - 1 if INTEGER_PATTERN.fullmatch(position) and flag not in options.optional_flags else default
        for flag, position, default in [
            ("text_column", options.text_column, int(is_numbered)),
            ("label_column", options.label_column, -1),
        ]
    )
    matches = [_match_position(row[token_index]) for row in rows if -len(row) <= token_index < len(row)]
    positions = [int(match[2]) for match in matches if match]
    valid_count = sum(position in (0, previous + 1) for previous, position in pairwise([-1, *positions]))
    has_non_digits = any(match and match[1] not in " 0123456789" for match in matches)
    return _Format(token_index, tag_index, has_non_digits and valid_count >= 0.9 * len(rows))


def _has_token_numbers(sentences: list[list[list[str]]]) -> bool:
    """Return whether the first column counts up. It may have gaps, and may restart within a sentence."""
    if not all(INTEGER_PATTERN.fullmatch(row[0]) for sentence in sentences for row in sentence):
        return False
    steps = [int(second[0]) - int(first[0]) for sentence in sentences for first, second in pairwise(sentence)]
    return 2 * steps.count(1) >= len(steps)


def _match_position(token: str) -> re.Match[str] | None:
    return POSITIONED_TOKEN.fullmatch(token.rjust(2))  # splitting a line leaves a whitespace token only its position


def _parse_row(row: list[str], table_format: _Format, options: ReaderOptions, *, labeled: bool) -> tuple[str, str]:
    """Return the token and the tag, which is empty if the line has none."""
    index = table_format.token_index
    if index == 1 and len(row) == 2 and table_format.tag_index == -1 and TAG_PATTERN.fullmatch(row[1]):
        row = [row[0], " ", row[1]]  # a numbered whitespace token
    if not 0 <= index < len(row) or (labeled and table_format.tag_index >= len(row)):
        raise _build_row_error(row)
    token = row[index]
    if table_format.has_positions:
        token = match[1] if (match := _match_position(token)) else token
    if not labeled:
        return token, ""
    if len(row) == index + 1 and table_format.tag_index == -1:
        if ATTACHED_TAG.search(row[index]):
            raise _build_row_error(row)
        return token, ""
    tag = options.get_label_name(row[table_format.tag_index])
    if not TAG_PATTERN.fullmatch(tag):
        raise _build_row_error(row, "; for integer tags, pass --label_file" * tag.isdecimal())
    return token, tag


def _build_row_error(row: list[str], hint: str = "") -> TiankongError:
    return TiankongError(f"expected a token and a tag such as O or I-NAME, got {reprlib.repr(row)}{hint}")


def _fill_missing_tags(tags: list[str]) -> list[str]:
    """Give an untagged token the tag I inside a span, and O elsewhere."""
    next_tag, filled = "O", []
    for tag in reversed(tags):
        next_tag = tag or ("I" + next_tag[1:] if next_tag[0] in "IMEL" else "O")
        filled.append(next_tag)
    filled.reverse()
    for index, tag in enumerate(tags):
        if not tag and (index == 0 or filled[index - 1][0] not in "BIM" or filled[index - 1][1:] != filled[index][1:]):
            filled[index] = "O"
    return filled
