"""A run's log: lines on stderr and in train.log, and records in log.jsonl and the tracker of --report_to."""

import json
import logging
import logging.handlers
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tqdm import tqdm

from tiankong.artifacts.layout import LOG_FILE
from tiankong.core.task import Metrics
from tiankong.errors import TiankongError
from tiankong.io.files import append_bytes, open_atomic_file, serialize_json_line
from tiankong.io.log import logger
from tiankong.training.trackers import TRACKERS, Tracker

FORMATTER = logging.Formatter("%(asctime)s  %(message)s", "%Y-%m-%d %H:%M:%S")


class _TerminalHandler(logging.Handler):
    """Writes above the progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(self.format(record), file=sys.stderr)


class _FileHandler(logging.Handler):
    """Raises on a full disk, where logging's own handler would print a traceback for each line."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path = path

    def emit(self, record: logging.LogRecord) -> None:
        append_bytes(self.path, f"{self.format(record)}\n".encode(errors="replace"))


class RunLog:
    """Buffers lines until `open`, so that bad input leaves no directory and prints only its error."""

    def __init__(self, report_to: str) -> None:
        self._create_tracker = TRACKERS.get(report_to)
        # A directory of logs with the package's name is found as a namespace package, which has no origin.
        if self._create_tracker and not getattr(find_spec(report_to), "origin", None):
            raise TiankongError(f"--report_to {report_to} needs `pip install {report_to}`")
        self._tracker: Tracker | None = None
        self._buffer = logging.handlers.BufferingHandler(sys.maxsize)
        self._handlers: list[logging.Handler] = [self._buffer]
        self._records_file: Path | None = None

    @contextmanager
    def attach(self) -> Iterator[RunLog]:
        logger.addHandler(self._buffer)
        has_failed = True
        try:
            yield self
            has_failed = False
        finally:
            for handler in self._handlers:
                logger.removeHandler(handler)
                handler.close()
            if self._tracker:
                self._tracker.close(has_failed=has_failed)

    def open(self, directory: Path, step: int) -> None:
        """Start writing. Records after `step` are dropped, since those steps will run again."""
        for handler in (_TerminalHandler(), _FileHandler(directory / "train.log")):
            handler.setFormatter(FORMATTER)
            for record in self._buffer.buffer:
                handler.handle(record)
            self._handlers.append(handler)
            logger.addHandler(handler)
        logger.removeHandler(self._buffer)
        path = self._records_file = directory / LOG_FILE
        lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
        with open_atomic_file(path) as file:
            file.writelines(line for line in lines if line.endswith(b"\n") and json.loads(line)["step"] <= step)
        if self._create_tracker:
            self._tracker = self._create_tracker(directory, step)

    def write_record(self, fields: Mapping[str, Any]) -> None:
        if self._records_file:
            append_bytes(self._records_file, serialize_json_line(fields))
        self.write_to_tracker(fields, fields["step"])

    def write_to_tracker(self, fields: Mapping[str, object], step: int) -> None:
        """Send the floats in `fields`, and those in its dicts as `name/key`."""
        if self._tracker:
            values: dict[str, object] = {}
            for name, value in fields.items():
                values |= {f"{name}/{key}": v for key, v in value.items()} if isinstance(value, dict) else {name: value}
            self._tracker.write_scalars({tag: value for tag, value in values.items() if isinstance(value, float)}, step)


def format_metrics(metrics: Metrics, item_name: str) -> str:
    scores = "  ".join(f"{name} {value:.2f}" for name, value in metrics.items() if isinstance(value, float))
    return f"{scores} ({metrics['count']:,} {item_name})"
