"""The scores that `eval --save` adds to a run. They are apart from metrics.json, which marks a run as finished."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypedDict, cast

from tiankong.artifacts.layout import EVALUATION_FILES, EVALUATIONS_DIRECTORY, FORMAT_VERSION
from tiankong.errors import TiankongError
from tiankong.io.files import validate_format_version, write_json
from tiankong.io.records import read_json_object


class Evaluation(TypedDict):
    file: str  # the data file's name
    path: str
    sha256: str
    step: int  # of best/
    metrics: dict[str, Any]
    outcomes: Iterable[dict[str, Any]]  # the last key in the file, so that it can be streamed


def write_evaluation(run_directory: Path, evaluation: Evaluation) -> None:
    """Add `evaluation` to the run, replacing a previous one of the same data."""
    path = run_directory / EVALUATIONS_DIRECTORY / f"{evaluation['sha256']}.json"
    fields = {key: value for key, value in evaluation.items() if key != "outcomes"}
    write_json(path, {"format_version": FORMAT_VERSION, **fields, "outcomes": list(evaluation["outcomes"])})


def read_evaluations(run_directory: Path) -> list[Evaluation]:
    """Return the saved evaluations of the run's current best/, sorted by file name. Outcomes iterate once."""
    evaluations = []
    for path in sorted(run_directory.glob(EVALUATION_FILES)):
        content = read_json_object(path, "outcomes")
        if not content.keys() >= Evaluation.__required_keys__ or type(content.get("format_version")) is not int:
            raise TiankongError(f"{path} is damaged")
        validate_format_version(path, content["format_version"], FORMAT_VERSION)
        evaluations.append(cast(Evaluation, content))
    return sorted(evaluations, key=lambda evaluation: evaluation["file"])


def delete_evaluations(run_directory: Path) -> int:
    """Delete the saved evaluations, and return their count."""
    paths = list(run_directory.glob(EVALUATION_FILES))
    for path in paths:
        path.unlink()
    return len(paths)
