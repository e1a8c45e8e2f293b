"""Convert any cloze file to records in ChID's format."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tiankong.tasks.cloze.data.readers import Passage, has_labels, stream_passages


def iter_converted_records(path: str | Path, *, labeled: bool = True) -> Iterator[dict[str, Any]]:
    return map(_build_record, stream_passages(path, labeled=labeled))


def is_unlabeled(path: str | Path) -> bool:
    return not has_labels(Path(path))


def _build_record(passage: Passage) -> dict[str, Any]:
    record: dict[str, Any] = {} if passage.record_id is None else {"id": passage.record_id}
    record |= {"content": passage.text, "candidates": list(map(list, passage.candidates))}
    if passage.answers:
        record["groundTruth"] = passage.gold
    if passage.tags:  # joint decoding and --submission need them
        record["blank_tags"] = list(passage.tags)
    return record
