"""Reading questions: the SQuAD, CMRC 2018, course and ComBERT formats, and flat records."""

import math
import re
import reprlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any

from tiankong.data.examples import Example, Source, get_field, get_source_name, parse_records
from tiankong.errors import TiankongError
from tiankong.io.cells import parse_list_cell
from tiankong.io.log import logger
from tiankong.io.records import Records
from tiankong.io.tables import build_header_error, read_table_records
from tiankong.io.text_file import TextFile

PASSAGE_FIELDS = ("context", "context_text", "passage", "text")
QUESTION_FIELDS = ("question", "query", "query_text", "question_text")
ID_FIELDS = ("id", "query_id")
ANSWER_FIELDS = ("answers", "answer", "answer_text", "answers.text", "label")
OFFSET_FIELDS = ("answer_start", "answers.answer_start")  # the dotted names are those of a flattened data set
IMPOSSIBLE_FIELD = "is_impossible"
BOOLEANS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
YES_NO_ANSWERS = frozenset(["yes", "no", "unknown", "是", "否", "是的", "不是"])
NO_OFFSET = -1
MAX_FIELD_CHARACTERS = 1_000_000  # a passage is tokenized whole
REPAIRED_WARNING = "answers had an incorrect or missing offset and were located by their text"
ABSENT_WARNING = "answers are not in their passage and are not trained on"
YES_NO_WARNING = "answers are yes, no or unknown, which is not a span, and are not trained on"
UNANSWERABLE_WARNING = "questions have no answer and count as unanswerable"
UNLABELED_WARNING = f'questions have no answer although "{IMPOSSIBLE_FIELD}" is false, and are skipped'


@dataclass(slots=True)
class Question(Example):
    """A question about the passage in `text`."""

    id: str | int
    question: str
    references: tuple[str, ...] = ()  # the answers to score against; none if the question is unanswerable
    spans: tuple[tuple[int, int], ...] = ()  # of the answer to train on; all occurrences, if it has no offset
    reference_starts: tuple[int, ...] = ()  # NO_OFFSET for a reference with no span or with several


def stream_questions(
    source: Source, *, labeled: bool, text_column: str = "", label_column: str = ""
) -> Iterator[Question]:
    """Yield the questions. `text_column` and `label_column` name the passage and the answers of flat records."""
    warning_counts, question_indices, has_labels = Counter[str](), count(), False

    def parse_record(record: Any, file: str, line: int) -> Iterator[Question]:
        nonlocal has_labels
        if text_column:
            record = _copy_field(record, text_column, PASSAGE_FIELDS[0], "--text_column")
        if label_column:
            record = _copy_field(record, label_column, ANSWER_FIELDS[0], "--label_column")
        for passage, entry in _iter_entries(record):
            index = next(question_indices)
            question_id = (
                next((entry[key] for key in ID_FIELDS if key in entry), index) if isinstance(entry, dict) else index
            )
            try:
                if type(question_id) not in (str, int):
                    raise TiankongError('"id" must be a string or an integer')
                question = Question(passage, file, line, question_id, get_field(entry, str, *QUESTION_FIELDS))
                if labeled and not (passage + question.question).strip():  # such as a spreadsheet's row of totals
                    raise TiankongError("the passage and the question are both empty")
                _validate_length("a passage", passage)
                _validate_length("a question", question.question)
                is_impossible = _parse_impossible_flag(entry) if labeled else None
                answers = _read_answers(entry, passage) if labeled and not is_impossible else []
                _add_answers(question, answers or [], warning_counts)
            except TiankongError as error:
                raise TiankongError(f"question {reprlib.repr(question_id)}: {error}") from None
            if labeled and not question.references:
                warning_counts[UNLABELED_WARNING if is_impossible is False else UNANSWERABLE_WARNING] += 1
                if is_impossible is False:
                    continue
            has_labels |= answers is not None
            yield question

    yield from parse_records(source, parse_record, lambda file: _read_table(file, text_column))
    if next(question_indices) and not has_labels:
        raise TiankongError(f"{get_source_name(source)}: no question has an answer; `predict` needs none")
    for warning, occurrences in (+warning_counts).items():
        logger.warning(f"{get_source_name(source)}: {occurrences:,} {warning}")


def has_answers(source: Source, text_column: str = "") -> bool:
    """Return whether any question has an answer, or is marked as unanswerable."""

    def check_record(record: Any, file: str, line: int) -> Iterator[bool]:
        if text_column:
            record = _copy_field(record, text_column, PASSAGE_FIELDS[0], "--text_column")
        for passage, entry in _iter_entries(record):
            get_field(entry, str, *QUESTION_FIELDS)
            has_field = any(key in entry for key in ANSWER_FIELDS)
            yield bool(_parse_impossible_flag(entry)) or (has_field and _read_answers(entry, passage) is not None)

    return any(parse_records(source, check_record, lambda file: _read_table(file, text_column)))


def _copy_field(record: Any, name: str, target_name: str, flag_name: str) -> dict[str, Any]:
    """Return `record` with the value of its field `name`, which matches in any case, under `target_name` too."""
    for key in record if isinstance(record, dict) else ():
        if key.lower() == name.lower():
            return {**record, target_name: record[key]}
    raise TiankongError(f"the record has no field {name!r}, which {flag_name} names")


def _read_table(file: TextFile, text_column: str) -> Records:
    passage_columns = (text_column.lower(),) if text_column else PASSAGE_FIELDS
    columns = (*QUESTION_FIELDS, *ID_FIELDS, *ANSWER_FIELDS, *OFFSET_FIELDS, IMPOSSIBLE_FIELD)
    records = read_table_records(file, passage_columns, columns)
    if records is None:
        raise build_header_error(file, passage_columns[:1])
    return ((line, row | {text_column: row["text"]}) for line, row in records) if text_column else records


def _iter_entries(record: Any) -> Iterator[tuple[str, Any]]:
    """Yield the passage and the JSON object of each question in a record of any format."""
    keys = record.keys() if isinstance(record, dict) else ()
    if "questions" in keys:  # the NTU course's format
        passages = get_field(record, list, "paragraphs")
        for entry in get_field(record, list, "questions"):
            index = get_field(entry, int, "paragraph_id")
            if not 0 <= index < len(passages) or not isinstance(passages[index], str):
                raise TiankongError(f'"paragraphs" has no text at the "paragraph_id" {index}')
            yield passages[index], entry
    elif "qas" in keys:
        passage = get_field(record, str, *PASSAGE_FIELDS)
        yield from ((passage, entry) for entry in get_field(record, list, "qas"))
    elif "data" in keys or "paragraphs" in keys:  # SQuAD's outer levels
        for part in get_field(record, list, "data", "paragraphs"):
            yield from _iter_entries(part)
    else:
        yield get_field(record, str, *PASSAGE_FIELDS), record


def _validate_length(subject: str, text: str) -> None:
    if len(text) > MAX_FIELD_CHARACTERS:
        raise TiankongError(f"{subject} may have at most {MAX_FIELD_CHARACTERS:,} characters, got {len(text):,}")


def _is_blank(value: object) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value)) or not str(value).strip()


def _parse_impossible_flag(entry: dict[str, Any]) -> bool | None:
    """Return SQuAD 2.0's flag, which CAIL and tables write as a string, or None if it is absent."""
    if _is_blank(value := entry.get(IMPOSSIBLE_FIELD)):
        return None
    if (is_impossible := BOOLEANS.get(str(value).strip().lower())) is None:
        raise TiankongError(f'"{IMPOSSIBLE_FIELD}" must be true or false, got {reprlib.repr(value)}')
    return is_impossible


def _add_answers(question: Question, answers: list[tuple[str, int]], warning_counts: Counter[str]) -> None:
    reference_starts = []
    for raw_text, start in answers:
        text = raw_text.strip()
        if start != NO_OFFSET and question.text.startswith(raw_text, start):
            offsets = [start + raw_text.index(text)]
        elif start <= 0 and text.lower() in YES_NO_ANSWERS:  # some tools write 0 for no offset
            offsets, start = [], NO_OFFSET
            warning_counts[YES_NO_WARNING] += 1
        else:
            offsets = [match.start() for match in re.finditer(re.escape(text), question.text)]
            warning_counts[REPAIRED_WARNING if offsets else ABSENT_WARNING] += 1
            if offsets and start != NO_OFFSET:
                offsets = [min(offsets, key=lambda offset: abs(offset - start))]
            start = offsets[0] if len(offsets) == 1 else NO_OFFSET
        reference_starts.append(start)
        question.spans = question.spans or tuple((offset, offset + len(text)) for offset in offsets)
    question.references, question.reference_starts = tuple(text for text, _ in answers), tuple(reference_starts)


def _read_answers(entry: dict[str, Any], passage: str) -> list[tuple[str, int]] | None:
    """Return each answer's text and offset, or None for a blank, which is also how a test file hides its answers."""
    key = next((key for key in ANSWER_FIELDS if key in entry), None)
    if key is None:
        raise TiankongError('the field "answers" or "answer" is missing')
    value: Any = entry[key]
    starts: Any = next((entry[key] for key in OFFSET_FIELDS if key in entry), None)
    if isinstance(value, str) and value.strip() not in passage:  # an answer such as [1] is not a list
        value = parse_list_cell(value)
    if isinstance(value, dict):  # as the datasets library writes SQuAD
        if "text" not in value:
            raise TiankongError(f'"{key}" must have the field "text", got {reprlib.repr(value)}')
        value, starts = value["text"], value.get("answer_start")
    starts = parse_list_cell(starts)
    starts = starts if isinstance(starts, list) else [starts]
    answers = []
    for index, answer in enumerate(value if isinstance(value, list) else [] if value is None else [value]):
        start = starts[index] if index < len(starts) else None
        if isinstance(answer, dict):
            start = answer.get("answer_start")
            answer = answer.get("text")
        if type(answer) not in (str, int, float):  # CMRC has some numbers
            raise TiankongError(f"an answer must be a string, got {reprlib.repr(answer)}")
        if not _is_blank(answer):
            _validate_length("an answer", str(answer))
            digits = re.fullmatch(r"\s*(\d{1,9})(\.0)?\s*", str(start)) if type(start) in (str, int, float) else None
            answers.append((str(answer), int(digits[1]) if digits else NO_OFFSET))
    return answers if answers or value == [] else None
