"""FewCLUE's submission format: a JSON line for each passage, with its id and its answer's index as a string."""

import reprlib
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from tiankong.errors import TiankongError
from tiankong.io.files import write_json_lines
from tiankong.tasks.cloze.data.readers import Passage

if TYPE_CHECKING:
    from tiankong.tasks.cloze.task import ClozePrediction


def is_used_for(passages: Sequence[Passage]) -> bool:
    """Return whether `passages` have blanks, and none is in the competition format."""
    return any(passage.candidates for passage in passages) and not any(passage.tags for passage in passages)


def validate_submission(passages: Sequence[Passage]) -> None:
    record_ids = set()
    for passage in passages:
        if len(passage.candidates) != 1 or type(passage.record_id) not in (int, str):
            raise TiankongError(
                f'{passage.origin}: --submission needs the competition format, or one blank and an "id" as in FewCLUE, '
                f"got {len(passage.candidates)} blank(s) and the id {reprlib.repr(passage.record_id)}"
            )
        if passage.record_id in record_ids:
            raise TiankongError(f"{passage.origin}: the id {reprlib.repr(passage.record_id)} occurs twice")
        record_ids.add(passage.record_id)


def write_submission(path: Path, passages: Sequence[Passage], predictions: Sequence[ClozePrediction]) -> None:
    """Write a line for each passage. A blank with no answer gets index 0."""
    records = []
    for passage, prediction in zip(passages, predictions, strict=True):
        [options], [answer] = passage.candidates, prediction["answers"]
        records.append({"id": passage.record_id, "answer": str(options.index(answer) if answer else 0)})
    write_json_lines(path, records)
