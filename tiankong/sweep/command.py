"""`tiankong sweep`."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue

from tiankong.artifacts.layout import METRICS_FILE
from tiankong.errors import TiankongError
from tiankong.io.terminal import escape_controls
from tiankong.io.text_file import TextFile
from tiankong.report.command import write_study_report
from tiankong.sweep.gpus import GpuGroup, build_gpu_groups
from tiankong.sweep.grid import SweepRun, build_runs, parse_plan
from tiankong.sweep.processes import ProcessRunner


def run_sweep(command: list[str], grid: list[str], plan: str | None, output_dir: Path, gpus_per_run: int) -> None:
    """Train or resume each run in `output_dir`, report on those that finished, and raise if any failed."""
    plan_lines = () if plan is None else sys.stdin if plan == "-" else TextFile(plan).iter_lines()
    runs = build_runs(grid, parse_plan(plan_lines))
    if any(argument.partition("=")[0] == "--output_dir" for run in runs for argument in run.build_command(command)):
        raise TiankongError("the sweep sets each run's --output_dir; remove it from the command, --grid and --plan")
    failures = _train_runs(runs, command, output_dir, build_gpu_groups(gpus_per_run))
    for name, cause in failures.items():
        print(escape_controls(f"{name} failed: {cause}"), file=sys.stderr)
    if finished_directories := [output_dir / run.name for run in runs if run.name not in failures]:
        write_study_report(finished_directories, output_dir)
        print(escape_controls(f"wrote report.tex and report.html in {output_dir}"), file=sys.stderr)
    if failures:
        raise TiankongError(f"{len(failures)} of {len(runs)} runs failed; the same command retries them")


def _train_runs(
    runs: list[SweepRun], template: list[str], output_directory: Path, gpu_groups: list[GpuGroup]
) -> dict[str, str]:
    """Return the cause of each failure by run name."""
    runner, idle_groups = ProcessRunner(), SimpleQueue[GpuGroup]()
    for group in gpu_groups:
        idle_groups.put(group)

    def train_run(run: SweepRun) -> str | None:
        directory, gpus = output_directory / run.name, idle_groups.get()
        # A finished run is started too, since only its own code can verify its identity.
        command = [*run.build_command(template), "--reuse_finished", f"--output_dir={directory}"]
        variables = {"CUDA_VISIBLE_DEVICES": ",".join(gpus)} if gpus else {}
        try:
            cause = runner.run_command(command + [f"--nproc={len(gpus)}"] * bool(gpus), variables, f"[{run.name}] ")
        finally:
            idle_groups.put(gpus)
        return cause or (None if (directory / METRICS_FILE).exists() else f"the command wrote no {METRICS_FILE}")

    print(f"{len(runs)} run(s), {min(len(runs), len(gpu_groups))} at a time", file=sys.stderr)
    with runner.forward_stop_signals(), ThreadPoolExecutor(len(gpu_groups)) as executor:
        failures = {run.name: cause for run, cause in zip(runs, executor.map(train_run, runs), strict=True) if cause}
    if runner.is_stop_requested:
        raise TiankongError(f"stopped after {len(runs) - len(failures)} of {len(runs)} runs; the same command resumes")
    return failures
