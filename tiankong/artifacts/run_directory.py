"""A run directory: which run may write there, and its best model."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import filelock

from tiankong.artifacts import layout
from tiankong.artifacts.evaluations import delete_evaluations
from tiankong.artifacts.identity import SOURCE_CONTENTS, list_changes
from tiankong.artifacts.layout import Description
from tiankong.artifacts.migrations import has_backbone_changed
from tiankong.errors import RunFinishedError, RunMismatchError, TiankongError
from tiankong.io.files import create_atomic_directory, open_atomic_file, restore_directory, write_json, write_json_lines
from tiankong.io.log import logger

LOCK_FILE = ".tiankong.lock"


class RunDirectory:
    """Only rank 0 calls the methods, so other machines need no access to the directory."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.best = path / layout.BEST_DIRECTORY
        self.checkpoint = path / "checkpoint.pt"
        self.metrics = path / layout.METRICS_FILE
        self._lock = filelock.FileLock(path / LOCK_FILE, timeout=0)

    def validate_description(self, description: Description, defaults: Mapping[str, object]) -> None:
        """Raise unless the directory is new, empty, or an unfinished run with the same identity."""
        if not (previous := layout.read_description(self.path)):
            if self.path.exists() and any(not path.name.startswith(".") for path in self.path.iterdir()):
                raise TiankongError(f"{self.path} holds other files; choose a new or empty --output_dir")
            return
        if changes := list_changes(previous, description, defaults):
            raise RunMismatchError(
                f"{self.path} holds a run with {'; '.join(changes)}. Undo that or choose another --output_dir"
            )
        if has_backbone_changed(previous, description, self.metrics):
            raise self.build_backbone_error(description["settings"]["model_name_or_path"])
        if self.metrics.exists():
            raise RunFinishedError(
                f"{self.path} is finished: its scores are in metrics.json. To train again choose another "
                f"--output_dir; for a warm start also pass --model_name_or_path {self.path}",
                self.metrics,
            )

    def acquire(self, description: Description, defaults: Mapping[str, object]) -> None:
        """Lock the directory, and write run.json and the copies of the source files."""
        self.path.mkdir(parents=True, exist_ok=True)
        self.lock()
        self.validate_description(description, defaults)
        record = dict(description)
        source_contents = record.pop(SOURCE_CONTENTS)
        write_json(self.path / layout.RUN_FILE, record)
        for name, content in source_contents.items():
            with open_atomic_file(self.path / layout.SOURCE_DIRECTORY / name) as file:
                file.write(content)

    def lock(self) -> None:
        try:
            self._lock.acquire()
        except filelock.Timeout:
            raise TiankongError(f"another run is writing to {self.path}") from None

    def release(self) -> None:
        self._lock.release()

    def build_backbone_error(self, model_name_or_path: str) -> RunMismatchError:
        return RunMismatchError(
            f"{model_name_or_path} has changed since {self.path} began. Undo that or choose another --output_dir"
        )

    def read_best_metadata(self) -> dict[str, Any] | None:
        """Return the step and dev scores of `best/`. They are inside it, so they are replaced with the weights."""
        return layout.read_metadata(self.best) if restore_directory(self.best).exists() else None

    def replace_best(self, save_model: Callable[[Path], None], dev_outcomes: Iterable[object] | None) -> None:
        """Replace `best/` and the files that describe it. `dev_outcomes` is None without a dev set."""
        with create_atomic_directory(self.best) as directory:
            save_model(directory)
            if deleted_count := delete_evaluations(self.path):
                logger.info(f"deleted {deleted_count} result(s) of `eval --save`, which scored the previous best/")
        if dev_outcomes is not None:
            write_json_lines(self.path / layout.DEV_OUTCOMES_FILE, dev_outcomes)
