"""ChID's competition format: a line's passages share its candidates, and no idiom fills two of its blanks."""

import re
import reprlib
from collections.abc import Container, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tiankong.data.examples import get_field
from tiankong.errors import TiankongError
from tiankong.io.files import open_atomic_file, write_json
from tiankong.io.records import read_json_records
from tiankong.io.text_file import TextFile, remove_compression_suffix

if TYPE_CHECKING:
    from tiankong.tasks.cloze.data.readers import Passage
    from tiankong.tasks.cloze.task import ClozePrediction

TAG = re.compile(r"#idiom\d+#")


def list_answer_files(data_file: str) -> list[Path]:
    """Return the possible answer files: for dev.txt, dev_answer.csv and dev_answer.json in the same directory."""
    path = Path(remove_compression_suffix(data_file))
    return [path.parent / f"{path.stem}_answer{suffix}" for suffix in (".csv", ".json")]


def has_answer_file(data_file: str) -> bool:
    return any(map(Path.exists, list_answer_files(data_file)))


def read_answers(data_file: str) -> dict[str, Any]:
    """Return the JSON or CSV mapping from each blank's tag to its answer's index."""
    csv_path, json_path = list_answer_files(data_file)
    if csv_path.exists():
        return _read_csv_answers(csv_path)
    if not json_path.exists():
        raise TiankongError(f"the competition format needs its answers in {csv_path} or {json_path}")
    answers: dict[str, Any] = {}
    for line, record in read_json_records(json_path):
        if not isinstance(record, dict):
            raise TiankongError(f"{json_path}, line {line}: expected an object that maps each blank's tag to an index")
        answers |= record
    return answers


def parse_inline_answers(answers: Any, candidates: Any) -> list[Any]:
    """Return each blank's answer from the "answers" of a `clue/chid` row: a dict of lists, or a list of dicts."""
    if isinstance(answers, list) and all(isinstance(answer, dict) for answer in answers):
        answers = {key: [answer[key] for answer in answers if key in answer] for key in ("text", "candidate_id")}
    if not isinstance(answers, dict):
        raise TiankongError(f'"answers" must have the lists "text" and "candidate_id", got {reprlib.repr(answers)}')
    idioms, indices = (get_field(answers, list, key) if key in answers else [] for key in ("text", "candidate_id"))
    if idioms and indices and isinstance(candidates, list):
        indexed_idioms = [
            candidates[index] if type(index) is int and 0 <= index < len(candidates) else None for index in indices
        ]
        if indexed_idioms != idioms:
            raise TiankongError(
                f'"answers" has the "text" {reprlib.repr(idioms)}, but its "candidate_id" {reprlib.repr(indices)} '
                f"selects {reprlib.repr(indexed_idioms)}"
            )
    return idioms or indices


def _read_csv_answers(path: Path) -> dict[str, int]:
    answers: dict[str, int] = {}
    for line_number, line in enumerate(TextFile(path).iter_lines(), 1):
        if not TAG.search(line):  # a title, a header or an empty row; the reader reports missing answers
            continue
        match = re.fullmatch(rf"\W*?({TAG.pattern})[\s\"',;]+(\d{{1,9}})(\.0*)?[\s\"',;]*", line)
        if not match or answers.setdefault(match[1], int(match[2])) != int(match[2]):
            raise TiankongError(f"{path}, line {line_number}: expected a tag and one index, such as #idiom000378#,0")
    return answers


def decode_jointly(
    probabilities: Sequence[Sequence[float]], options: Sequence[str], unscorable: Container[str] = ()
) -> list[str | None]:
    """Return the most probable answers in which no idiom occurs twice. `probabilities` is [blanks, options].

    A blank gets None if there are fewer scorable options than blanks and the other blanks use them all.
    """
    import numpy as np
    from scipy.optimize import linear_sum_assignment

    distinct = [idiom for idiom in dict.fromkeys(options) if idiom not in unscorable]
    matrix = np.array(probabilities)[:, [options.index(idiom) for idiom in distinct]]
    rows, columns = linear_sum_assignment(np.log(matrix + 1e-300), maximize=True)
    answers = {row: distinct[column] for row, column in zip(rows, columns, strict=True)}
    return [answers.get(row) for row in range(len(matrix))]


def validate_submission(passages: Sequence[Passage]) -> None:
    tags: set[str] = set()
    for passage in passages:
        if passage.candidates and not passage.tags:
            raise TiankongError(
                f"{passage.origin}: --submission needs the competition format in every record, or in none"
            )
        for tag in passage.tags:
            if tag in tags:
                raise TiankongError(f"{passage.origin}: the tag {tag} occurs twice")
            tags.add(tag)


def write_submission(path: Path, passages: Sequence[Passage], predictions: Sequence[ClozePrediction]) -> None:
    """Write CLUE's JSON if `path` ends in .json, else CSV. Both need an index even for a blank with no answer."""
    answers: dict[str, int] = {}
    for prediction, passage in zip(predictions, passages, strict=True):
        assigned = set(prediction["answers"])
        for tag, options, answer in zip(passage.tags, passage.candidates, prediction["answers"], strict=True):
            idiom = answer or next(option for option in options if option not in assigned)
            assigned.add(idiom)
            answers[tag] = options.index(idiom)
    if path.suffix.lower() == ".json":
        write_json(path, answers)
    else:
        with open_atomic_file(path) as file:
            file.writelines(f"{tag},{index}\n".encode() for tag, index in answers.items())
