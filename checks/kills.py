"""Send SIGKILL to training at random times, resume it, and compare the result with an uninterrupted run, bit for bit.

    python checks/kills.py --kills 4

It trains a tiny random BERT on the sample, on the CPU, with a checkpoint at every step. Half of the kills occur during
a save. Every second task runs on two processes, and its kills alternate between a rank and the launcher. Linux only.
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "benchmarks"))

import torch
from safetensors.torch import load_file
from synthetic import SAMPLE, TINY, get_sample_file, save_random_backbone

import tiankong
from tiankong.registry import TASKS

STEP_COUNT = 24
TIMEOUT_SECONDS = 120


def start_training(command: list[str], run_directory: Path) -> subprocess.Popen[bytes]:
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    with run_directory.with_suffix(".txt").open("ab") as log:
        return subprocess.Popen([*command, f"--output_dir={run_directory}"], env=environment, stdout=log, stderr=log)


def finish_training(command: list[str], run_directory: Path) -> list[object]:
    """Train to the last step, and return the run's metrics, weights, log and outcomes without their timings."""
    metrics_file = run_directory / "metrics.json"
    if not metrics_file.exists() and start_training(command, run_directory).wait(TIMEOUT_SECONDS):
        sys.exit(f"the run failed:\n{run_directory.with_suffix('.txt').read_text(encoding='utf-8')}")
    metrics = json.loads(metrics_file.read_bytes())
    metrics["train"] |= {"seconds": 0, "items_per_second": 0}
    states = [torch.load(run_directory / "checkpoint.pt")["model"]]
    states += map(load_file, sorted(run_directory.glob("best/*.safetensors")))
    weights = [{name: tensor.numpy().tobytes() for name, tensor in state.items()} for state in states]
    records = map(json.loads, (run_directory / "log.jsonl").read_bytes().splitlines())
    log = [record | {"seconds": 0, "tokens_per_second": 0} for record in records]
    return [metrics, weights, log, (run_directory / "dev_outcomes.jsonl").read_bytes()]


def kill_training(
    command: list[str], run_directory: Path, step_count: int, *, kills_rank: bool, waits_for_save: bool
) -> tuple[bool, bool]:
    """Start training and kill it after `step_count` steps. Return whether it was unfinished, and whether saving."""
    log_file = run_directory / "train.log"

    def count_logged_steps() -> int:
        return log_file.read_bytes().count(b"  loss ") if log_file.exists() else 0

    def is_saving() -> bool:
        return any(run_directory.glob(".*.partial")) or any(run_directory.glob(".*.old"))

    target_count, process = count_logged_steps() + step_count, start_training(command, run_directory)
    while process.poll() is None and count_logged_steps() < target_count:
        time.sleep(0.002)
    if process.poll() is not None:
        return False, False
    rank_pids = [int(pid) for pid in Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()]
    time.sleep(random.uniform(0, 0.05))
    while waits_for_save and process.poll() is None and not is_saving():
        pass
    if process.poll() is not None:
        return False, False
    os.kill(random.choice(rank_pids) if kills_rank and rank_pids else process.pid, signal.SIGKILL)
    process.wait(TIMEOUT_SECONDS)
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while any(map(is_running, rank_pids)):
        if time.monotonic() > deadline:
            sys.exit(f"a rank is still running {TIMEOUT_SECONDS} s after the kill")
        time.sleep(0.01)
    return not (run_directory / "metrics.json").exists(), is_saving()


def is_running(pid: int) -> bool:
    try:
        return "State:\tZ" not in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return False


def build_command(task: str, directory: Path, process_count: int) -> list[str]:
    flags = {
        "model_name_or_path": directory / "backbone",
        "train_file": get_sample_file(task, "train"),
        "validation_file": get_sample_file(task, "dev"),
        "batch_size": 8,
        "max_steps": STEP_COUNT,
        "learning_rate": 1e-3,
        "save_steps": 1,
        "logging_steps": 1,
        "eval_steps": 3,
        "frozen_layers": 0,
        "nproc": process_count,
    }
    optional_flags = {"idiom_dir": directory / "idioms", "cache_dir": directory / "cache", "projection_layers": 2}
    flags |= {name: value for name, value in optional_flags.items() if name in TASKS[task].settings.get_names()}
    return [sys.executable, "-m", "tiankong", "train", task, *(f"--{name}={value}" for name, value in flags.items())]


def check_task(task: str, directory: Path, kill_count: int) -> bool:
    """Print the task's table row, and return whether its result equals that of an uninterrupted run."""
    process_count = 1 + list(TASKS).index(task) % 2
    command, run_directory = build_command(task, directory, process_count), directory / task
    step_counts = random.choices(range(1, max(2, STEP_COUNT // kill_count - 1)), k=kill_count)
    kills = [
        kill_training(command, run_directory, step_count, kills_rank=index % 2 == 0, waits_for_save=index % 4 > 1)
        for index, step_count in enumerate(step_counts)
    ]
    is_identical = finish_training(command, run_directory) == finish_training(command, directory / f"{task}-reference")
    unfinished_count, saving_count = map(sum, zip(*kills, strict=True))
    cells = [task, process_count, unfinished_count, saving_count, "yes" if is_identical else "NO"]
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
    return is_identical


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=4, help="per task")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    args = parser.parse_args()
    print("| Task | Processes | Kills | During a save | Equals the uninterrupted run |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        backbone = save_random_backbone(directory / "backbone", "bert", **TINY)
        tiankong.prepare(SAMPLE / "idiom.json", backbone, directory / "idioms")
        results = [check_task(task, directory, args.kills) for task in args.tasks]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
