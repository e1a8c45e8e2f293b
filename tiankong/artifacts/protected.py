"""Recognize the files that belong to a run, a model or an idiom directory. No output may replace them."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from tiankong.artifacts import layout
from tiankong.errors import TiankongError

RUN_FILES = [layout.RUN_FILE, layout.METRICS_FILE, layout.LOG_FILE, layout.DEV_OUTCOMES_FILE, layout.TEST_OUTCOMES_FILE]
RUN_FILES += ["train.log", "checkpoint.pt", ".tiankong.lock"]
RUN_SUBDIRECTORIES = (layout.BEST_DIRECTORY, layout.SOURCE_DIRECTORY, "tensorboard", "wandb")
MODEL_MARKERS = ("tokenizer_config.json", "vocab.txt", layout.METADATA_FILE, "explanations.json", "config.json")
MODEL_FILES = [*MODEL_MARKERS, "*.safetensors", "pytorch_model*.bin", "*.index.json", "tokenizer.json", "*.model"]
MODEL_FILES += ["special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt", "labels.json"]
MODEL_FILES += ["words.json", "source.json", "dictionary.json", "check.json"]


def validate_output_path(output: Path, inputs: Iterable[str | Path] = ()) -> None:
    """Reject an `output` that is one of `inputs`, or a file of any run, model or idiom directory.

    `inputs` may name such directories, which also rejects hard links to their files.
    """
    if output.is_dir():
        raise TiankongError(f"the output {output} is a directory")
    # A symlink counts under both names: the files of a hub snapshot are links into a blob store.
    for path in (output.parent.resolve() / output.name, output.resolve()):
        if owner := find_owner(path):
            raise TiankongError(f"the output {output} is a file of the run or model {owner}; choose another path")
    if output.is_file():
        for path in (file for source in inputs for file in iter_input_files(Path(source).expanduser())):
            if path.exists() and output.samefile(path):
                raise TiankongError(f"the output {output} is the input file {path}; choose another path")


def find_owner(path: Path) -> Path | None:
    """Return the run, model or idiom directory that the absolute `path` belongs to, whether or not it exists yet."""
    for directory in path.parents:
        name = path.relative_to(directory).parts[0]
        is_run_file = name in (*RUN_FILES, *RUN_SUBDIRECTORIES) or path.match(layout.EVALUATION_FILES)
        if is_run_file and (directory / layout.RUN_FILE).is_file():
            return directory
    if any(map(path.match, MODEL_FILES)) and any((path.parent / name).is_file() for name in MODEL_MARKERS):
        return path.parent
    return None


def list_model_files(directory: Path) -> list[Path]:
    return sorted({path for pattern in MODEL_FILES for path in directory.glob(pattern) if path.is_file()})


def iter_input_files(path: Path) -> Iterator[Path]:
    """Yield `path` itself, or the files that it owns if it is a run, model or idiom directory."""
    if not path.is_dir():
        yield path
        return
    yield from list_model_files(path)
    yield from (path / name for name in RUN_FILES)
    yield from path.glob(layout.EVALUATION_FILES)
    for name in RUN_SUBDIRECTORIES:
        yield from (path / name).rglob("*")
