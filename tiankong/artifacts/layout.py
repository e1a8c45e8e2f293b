"""The files of a run and of a saved model, which is a transformers directory with our metadata and head."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tiankong.artifacts.classes import is_built_in
from tiankong.errors import TiankongError
from tiankong.io.files import read_versioned_json, restore_directory

type Description = dict[str, Any]  # the JSON of run.json

FORMAT_VERSION = 1
METADATA_FILE = "tiankong.json"
HEAD_FILE = "head.safetensors"
RUN_FILE = "run.json"
METRICS_FILE = "metrics.json"
LOG_FILE = "log.jsonl"
DEV_OUTCOMES_FILE = "dev_outcomes.jsonl"
TEST_OUTCOMES_FILE = "test_outcomes.jsonl"
BEST_DIRECTORY = "best"
SOURCE_DIRECTORY = "source"
EVALUATIONS_DIRECTORY = "evaluations"
EVALUATION_FILES = f"{EVALUATIONS_DIRECTORY}/{'[0-9a-f]' * 64}.json"  # a glob that matches none of a user's files


def find_model_directory(source: str | Path) -> Path | None:
    """Return the directory of the weights: `source` itself, or a run's best model. Return None for a hub name."""
    path = Path(source).expanduser()
    if not path.exists():
        if path.is_absolute() or str(source).startswith(".") or len(path.parts) > 2:
            raise TiankongError(f"can't find the model {source}: no such directory")
        return None
    if (path / RUN_FILE).exists():
        path = restore_directory(path / BEST_DIRECTORY)
        if not path.exists():
            raise TiankongError(f"the run {source} has no model yet: it saves one at its first evaluation")
    if not (path / "config.json").exists():
        raise TiankongError(f"{source} is neither a run nor a model directory: it has no {RUN_FILE} or config.json")
    return path


def read_metadata(source: str | Path) -> dict[str, Any] | None:
    """Return a saved model's tiankong.json, or None for a bare backbone."""
    directory = find_model_directory(source)
    if directory is None or not (directory / METADATA_FILE).exists():
        return None
    return read_versioned_json(directory / METADATA_FILE, FORMAT_VERSION)


def read_description(directory: Path) -> Description:
    """Return a run's run.json, or an empty dict if `directory` is not a run directory."""
    run_file = directory / RUN_FILE
    return read_versioned_json(run_file, FORMAT_VERSION) if run_file.is_file() else {}


def read_source_file_names(source: str | Path) -> set[str]:
    """Return the base names of the source files that a run recorded, if any."""
    description = read_description(Path(source).expanduser())
    return {Path(path).name for path in description.get("source", {}).get("files", [])}


def list_run_inputs(sources: Iterable[str | Path]) -> list[str | Path]:
    """Return `sources`, and the data files of those that are runs."""
    inputs = list(sources)
    for description in [read_description(Path(source).expanduser()) for source in inputs]:
        inputs += [file["path"] for files in description.get("data", {}).values() for file in files]
    return inputs


def describe_class(cls: type) -> dict[str, Any]:
    """Return a class's record. It has no module or path, since importing one would execute a run's choice of code."""
    return {"name": cls.__name__, "built_in": is_built_in(cls)}
