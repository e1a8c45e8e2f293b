"""A run's settings and scores, as read from its directory."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tiankong.artifacts import layout
from tiankong.artifacts.evaluations import read_evaluations
from tiankong.artifacts.migrations import get_source_hash
from tiankong.config.settings import TrainSettings
from tiankong.core.task import Metrics
from tiankong.errors import TiankongError
from tiankong.io.files import read_versioned_json
from tiankong.io.records import read_json_records
from tiankong.report.outcomes import OutcomeSummary, summarize_outcomes


@dataclass(frozen=True)
class Split:
    """An evaluation set and its metric. Scores are comparable only on equal splits."""

    file: str  # "dev", or the name of a test file or of a file of `eval --save`
    sha256: str
    metric: str

    @property
    def name(self) -> str:
        return self.file if self.metric == "accuracy" else f"{self.file} {self.metric}"


@dataclass
class Run:
    directory: Path
    settings: dict[str, Any]  # the model, its settings and its training data: everything that affects the result
    metric: str
    is_finished: bool
    seconds: float = 0.0
    dev_split: Split | None = None
    scores: dict[Split, Metrics] = field(default_factory=dict)
    outcomes: dict[Split, OutcomeSummary] = field(default_factory=dict)  # those of `eval --save`, and those read

    def read_outcomes(self, split: Split) -> OutcomeSummary:
        if split not in self.outcomes:
            is_dev = split == self.dev_split
            path = self.directory / (layout.DEV_OUTCOMES_FILE if is_dev else layout.TEST_OUTCOMES_FILE)
            rows = (row for row in _iter_records(path) if is_dev or row["file"] == split.file)
            try:
                self.outcomes[split] = summarize_outcomes(rows)
            except KeyError, TypeError, ValueError:
                raise TiankongError(f"{path} is damaged") from None
        return self.outcomes[split]

    def read_log(self) -> list[dict[str, Any]]:
        path = self.directory / layout.LOG_FILE
        try:
            return list(map(json.loads, path.read_bytes().split(b"\n")[:-1]))  # a kill can truncate the last line
        except ValueError:
            raise TiankongError(f"{path} is damaged") from None


@dataclass(frozen=True)
class HashedSetting:
    """A setting that is compared by hash and displayed by name."""

    name: str = field(compare=False)
    sha256: str


def read_run(directory: Path) -> Run | None:
    """Return the run in `directory`, or None if it hasn't finished and has no scores from `eval --save`."""
    if not (directory / layout.RUN_FILE).is_file():
        raise TiankongError(f"{directory} is not a run directory: it has no {layout.RUN_FILE}")
    is_finished, evaluations = (directory / layout.METRICS_FILE).exists(), read_evaluations(directory)
    if not is_finished and not evaluations:
        return None
    description = layout.read_description(directory)
    metadata = read_versioned_json(directory / layout.BEST_DIRECTORY / layout.METADATA_FILE, layout.FORMAT_VERSION)
    try:
        run = Run(directory, _collect_settings(description, metadata), metadata.get("metric", "accuracy"), is_finished)
        if is_finished:
            [metrics] = _iter_records(directory / layout.METRICS_FILE)
            run.seconds = metrics["train"]["seconds"]
        else:
            metrics = metadata | {"test": {}}
            run.seconds = max((row["seconds"] for row in run.read_log()), default=0.0)
        data = description["data"]
        if "dev" in metrics:
            run.dev_split = Split("dev", (data["validation_file"] or data["train_file"])[0]["sha256"], run.metric)
            run.scores[run.dev_split] = metrics["dev"]
        hashes = {name: f["sha256"] for f in data["test_file"] for name in (f["path"], Path(f["path"]).name)}
        run.scores |= {Split(name, hashes[name], run.metric): test for name, test in metrics["test"].items()}
        for evaluation in evaluations:
            if all(evaluation["sha256"] != split.sha256 for split in run.scores):
                split = Split(evaluation["file"], evaluation["sha256"], run.metric)
                run.scores[split], run.outcomes[split] = (
                    evaluation["metrics"],
                    summarize_outcomes(evaluation["outcomes"]),
                )
    except KeyError, TypeError, ValueError:
        raise TiankongError(f"{directory}: {layout.RUN_FILE} or {layout.METRICS_FILE} is damaged") from None
    return run


def _collect_settings(description: layout.Description, metadata: dict[str, Any]) -> dict[str, Any]:
    class_name = description["class"]["name"]
    settings: dict[str, Any] = {"model": HashedSetting(class_name, class_name + get_source_hash(description))}
    settings |= TrainSettings().get_result_settings() | metadata["settings"]  # a run can predate a setting
    backbone = settings["model_name_or_path"]
    settings["model_name_or_path"] = HashedSetting(backbone, backbone + (description.get("backbone_sha256") or ""))
    for name, files in description["data"].items():
        if name not in ("validation_file", "test_file"):
            file_names = " ".join(Path(file["path"]).name for file in files)
            settings[name] = HashedSetting(file_names, "".join(file["sha256"] for file in files))
    return settings


def _iter_records(path: Path) -> Iterator[dict[str, Any]]:
    if not path.is_file() or path.stat().st_size:
        yield from (record for _, record in read_json_records(path))
