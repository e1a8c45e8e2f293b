"""Reading passages in ChID's and FewCLUE's formats, as JSON, as the hub's rows or as a table."""

import json
import re
import reprlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from tiankong.data.examples import Example, Source, get_field, get_source_file, parse_records
from tiankong.errors import TiankongError
from tiankong.io.cells import parse_list_cell
from tiankong.io.records import Records, iter_json_records
from tiankong.io.tables import read_table_records
from tiankong.io.text_file import TextFile
from tiankong.tasks.cloze.data import competition

BLANK = "#idiom#"
BOUNDARY = "\x1e"  # between the passages of one line of the competition format
EMPTY_LABELS: tuple[object, ...] = (None, "", [], -1, "-1")
TABLE_FIELDS = {name.lower(): name for name in ("id", "candidates", "groundTruth", "answer", "answers")}
TEXT_LIST_START = re.compile(r"""\s*\[\s*['"]""")
ANSWER_INDEX = re.compile(r"\s*(\d{1,9})(\.0*)?\s*")


@dataclass(slots=True)
class Passage(Example):
    candidates: tuple[tuple[str, ...], ...]  # for each blank
    answers: tuple[int, ...]  # for each blank, an index into its candidates; empty when labels were not read
    tags: tuple[str, ...] = ()  # the blanks' names in the competition format, where they share their candidates
    window_cache: object = field(default=None, init=False, repr=False, compare=False)  # set by `WindowSplitter`

    def split_parts(self) -> list[str]:
        """Return the texts that are encoded separately."""
        return self.text.split(BOUNDARY) if self.tags else [self.text]

    @property
    def gold(self) -> list[str]:
        return [options[answer] for options, answer in zip(self.candidates, self.answers, strict=True)]


def stream_passages(source: Source, *, labeled: bool) -> Iterator[Passage]:
    pool, data_file = _CandidatePool(), get_source_file(source)
    has_answer_file = bool(data_file) and competition.has_answer_file(data_file)

    @cache
    def read_answer_file() -> dict[str, Any] | str:
        """Return the answers or the error's message, so that an invalid file is not read again for each record."""
        try:
            return competition.read_answers(data_file)
        except TiankongError as error:
            return str(error)

    def parse_record(record: Any, file: str, line: int) -> Iterator[Passage]:
        record = _unwrap_record(record)
        has_answers = labeled and _has_answers(record)
        record, tags = _convert_competition_record(record, reads_answers=has_answers)
        if tags and labeled and file and (has_answer_file or not has_answers):
            record["answer"] = _look_up_answers(tags, read_answer_file())
        text, candidates = _parse_text_and_candidates(record, pool)
        answers = _parse_answers(record, candidates) if labeled else ()
        if tags and (len(tags) != len(candidates) or len(set(candidates)) > 1):
            raise TiankongError('"blank_tags" needs one tag for each blank, and the same candidates for all blanks')
        if tags and len(tags) > len(set(candidates[0])):
            raise TiankongError(
                f"{len(tags)} blanks need distinct answers, but have {len(set(candidates[0]))} distinct candidates"
            )
        yield Passage(text, file, line, candidates, answers, tags)

    return parse_records(source, parse_record, _read_table)


def has_labels(path: Path) -> bool:
    """Return whether any record has an answer, so that the reader still rejects a partly labeled file."""
    return competition.has_answer_file(str(path)) or any(
        parse_records(path, lambda record, *_: [_has_answers(_unwrap_record(record))], _read_table)
    )


def read_passages(source: Source, *, labeled: bool) -> list[Passage]:
    return list(stream_passages(source, labeled=labeled))


class _CandidatePool(dict[object, str]):
    """Validates and interns each distinct candidate, so that half a million passages share one copy."""

    def __missing__(self, candidate: object) -> str:
        if not isinstance(candidate, str) or not candidate.strip():
            raise TiankongError(f"the candidate {reprlib.repr(candidate)} is empty or not a string")
        self[candidate] = candidate.strip()
        return self[candidate]


def _read_table(file: TextFile) -> Records:
    rows = read_table_records(file, ("content", "text"), list(TABLE_FIELDS))
    if rows is None:
        yield from iter_json_records(file)
        return
    for line, row in rows:
        try:
            yield line, _parse_cells(row)
        except TiankongError as error:
            file.report_error(line, str(error))


def _parse_cells(row: dict[str, str]) -> dict[str, Any]:
    if "candidates" not in row:
        return row
    record = {name: parse_list_cell(row[key]) for key, name in TABLE_FIELDS.items() if row.get(key, "").strip()}
    is_competition = TEXT_LIST_START.match(row["text"]) and BLANK not in row["text"]
    return record | {"content": parse_list_cell(row["text"]) if is_competition else row["text"]}


def _unwrap_record(record: Any) -> Any:
    """Return the record that a row of `thu-coai/chid` holds as JSON in its "text", or else `record`."""
    if not isinstance(record, dict) or "content" in record or not isinstance(record.get("text"), str):
        return record
    try:
        return json.loads(record["text"])
    except ValueError, RecursionError:
        raise TiankongError('"content" is missing, and "text" is not a ChID record in JSON') from None


def _has_answers(record: Any) -> bool:
    if not isinstance(record, dict):
        return False
    labels = [record.get("groundTruth"), record.get("answer")]
    if isinstance(record.get("content"), list):
        answers = record.get("answers")
        labels += answers.values() if isinstance(answers, dict) else [answers]
    return any(label not in EMPTY_LABELS for label in labels)


def _convert_competition_record(record: Any, *, reads_answers: bool) -> tuple[Any, tuple[str, ...]]:
    """Return the record in ChID's standard format, and its blanks' tags, which only the competition format has."""
    if not isinstance(record, dict):
        return record, ()
    if "blank_tags" in record:  # written by `convert`
        tags = tuple(get_field(record, list, "blank_tags"))
        if not all(isinstance(tag, str) and competition.TAG.fullmatch(tag) for tag in tags):
            raise TiankongError(f'"blank_tags" must be tags such as #idiom000378#, got {reprlib.repr(tags)}')
        return record.copy(), tags
    if not isinstance(record.get("content"), list):
        return record, ()
    if not all(isinstance(text, str) for text in record["content"]):
        raise TiankongError('"content" is a list, as in the competition format, but not of strings')
    text = BOUNDARY.join(text.replace(BOUNDARY, " ") for text in record["content"])
    tags = tuple(competition.TAG.findall(text))
    standard_fields: dict[str, Any] = {
        "content": competition.TAG.sub(BLANK, text),
        "candidates": [record.get("candidates")] * len(tags),
    }
    if reads_answers and record.get("answers"):
        standard_fields["answer"] = competition.parse_inline_answers(record["answers"], record.get("candidates"))
    return record | standard_fields, tags


def _look_up_answers(tags: tuple[str, ...], answers: dict[str, Any] | str) -> list[Any]:
    if isinstance(answers, str):
        raise TiankongError(answers)
    if missing := [tag for tag in tags if tag not in answers]:
        raise TiankongError(f"the answer file has no {missing[0]}")
    return [answers[tag] for tag in tags]


def _parse_text_and_candidates(record: Any, pool: _CandidatePool) -> tuple[str, tuple[tuple[str, ...], ...]]:
    text, candidate_lists = get_field(record, str, "content"), record.get("candidates")
    if not isinstance(candidate_lists, list | tuple):
        raise TiankongError('"candidates" is missing or not a list')
    if candidate_lists and isinstance(candidate_lists[0], str):  # FewCLUE has one blank, and so one flat list
        candidate_lists = [candidate_lists]
    if text.count(BLANK) != len(candidate_lists):
        raise TiankongError(f"{text.count(BLANK)} {BLANK} blank(s) but {len(candidate_lists)} candidate list(s)")
    candidates = []
    for options in candidate_lists:
        if not options or not isinstance(options, list | tuple):
            raise TiankongError(f"each blank needs a list of candidates, got {reprlib.repr(options)}")
        try:
            candidates.append(tuple(map(pool.__getitem__, options)))
        except TypeError:
            raise TiankongError(f"candidates must be strings, got {reprlib.repr(options)}") from None
    return text, tuple(candidates)


def _parse_answers(record: dict[str, Any], candidates: tuple[tuple[str, ...], ...]) -> tuple[int, ...]:
    labels = record.get("groundTruth")
    if labels is None:
        labels = record.get("answer")
    if labels is None and candidates:
        raise TiankongError('no answer: expected "groundTruth" (idioms) or "answer" (an index from 0)')
    if not isinstance(labels, list | tuple):
        labels = [] if labels is None else [labels]
    if len(labels) != len(candidates):
        raise TiankongError(f"{len(candidates)} blank(s) but {len(labels)} answer(s)")
    return tuple(map(_find_answer_index, labels, candidates, strict=True))


def _find_answer_index(answer: object, options: tuple[str, ...]) -> int:
    """Return the index of `answer`. For a repeated candidate it is the first, the only one that is scored."""
    if isinstance(answer, str) and answer.strip() in options:
        return options.index(answer.strip())
    if type(answer) is int and 0 <= answer < len(options):
        return options.index(options[answer])
    index = ANSWER_INDEX.fullmatch(str(answer)) if isinstance(answer, str | float) else None  # "6" or 6.0
    if index and int(index[1]) < len(options):
        return options.index(options[int(index[1])])
    raise TiankongError(
        f"the answer {reprlib.repr(answer)} is not among the {len(options)} candidates, as an idiom or an index from 0"
    )
