"""Trains a tiny model of each task on the sample, for gpu_checks.py to compare a GPU with the CPU.

python checks/gpu_tasks.py DIRECTORY    writes the reference there: runs in fp32, and their predictions
"""

import json
import logging
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "benchmarks"))

from synthetic import SAMPLE, TINY, get_sample_file, save_random_backbone

import tiankong
from tiankong.io.files import write_json
from tiankong.io.log import logger
from tiankong.registry import TASKS

PREDICTIONS_FILE = "predictions.json"


def train_task(directory: Path, task: str, precision: str, run_directory: Path) -> None:
    settings = {
        "model_name_or_path": directory / "backbone",
        "idiom_dir": directory / "idioms",
        "train_file": get_sample_file(task, "train"),
        "validation_file": get_sample_file(task, "dev"),
        "batch_size": 8,
        "max_steps": 6,
        "eval_steps": 3,
        "logging_steps": 1,
        "learning_rate": 1e-3,
        "frozen_layers": 0,
        "projection_layers": 2,
        "precision": precision,
        "output_dir": run_directory,
    }
    logger.setLevel(logging.WARNING)
    tiankong.train(task, **{name: settings[name] for name in settings.keys() & TASKS[task].settings.get_names()})


def read_losses(run_directory: Path) -> list[float]:
    records = map(json.loads, (run_directory / "log.jsonl").read_text(encoding="utf-8").splitlines())
    return [record["loss"] for record in records if "loss" in record]


def predict_numbers(run_directory: Path, task: str) -> list[float]:
    """Return the probabilities, scores and offsets in a run's predictions for the dev sample."""

    def collect_numbers(value: object) -> list[float]:
        if isinstance(value, dict | list):
            return [n for item in (value.values() if isinstance(value, dict) else value) for n in collect_numbers(item)]
        return [value] if isinstance(value, int | float) else []

    return collect_numbers(tiankong.load(run_directory, precision="fp32").predict(get_sample_file(task, "dev")))


def write_reference(directory: Path) -> None:
    # Devices draw different dropout masks. Large weights keep attention far from uniform, so that errors show.
    options = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "initializer_range": 0.2}
    backbone = save_random_backbone(directory / "backbone", "bert", **TINY | options)
    tiankong.prepare(SAMPLE / "idiom.json", backbone, directory / "idioms")
    for task in TASKS:
        train_task(directory, task, "fp32", directory / task)
    write_json(directory / PREDICTIONS_FILE, {task: predict_numbers(directory / task, task) for task in TASKS})


if __name__ == "__main__":
    write_reference(Path(sys.argv[1]))
