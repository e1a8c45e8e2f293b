"""Complete runs on several processes and nodes, started by the shell scripts."""

import json
import os
import shutil
import signal
import sys
import time

import pytest
from support.data import MODELS, ROOT, SAMPLE, read_losses
from support.processes import (
    get_free_port,
    run_on_two_ranks,
    run_successfully,
    start_process,
    to_arguments,
    wait_for_process,
)

import tiankong

SCRIPTS = {
    "baseline": "train_baseline.sh",
    "com": "train_CoM.sh",
    "comek": "train_CoMEK.sh",
    "fusion": "train_fusion.sh",
}


@pytest.mark.parametrize("name", MODELS)
def test_script_on_two_processes_matches_one_process(tmp_path, flags, backbone, forking_python, name):
    data_directory = shutil.copytree(SAMPLE, tmp_path / "my data", ignore=shutil.ignore_patterns("my_tokenizer"))
    overrides = {"batch_size": 8, "max_steps": 4, "logging_steps": 1, "precision": "fp32"}
    overrides |= {"baseline": {}, "fusion": {"frozen_layers": 0}}.get(name, {"projection_layers": 2})
    command = ["sh", ROOT / SCRIPTS[name], *to_arguments(overrides)]
    variables = {"PYTHON": forking_python, "NPROC": 2, "MODEL": backbone, "DATA_DIR": data_directory}
    result = run_successfully(*command, cwd=tmp_path, **variables)
    assert "2 x cpu" in result.stderr
    assert result.stderr.count("test accuracy") == 1
    assert result.stderr.count("prepared 104 idioms") == (name != "baseline")

    overrides |= {"com": {"negative_group_size": 8}, "comek": {"negative_group_size": 7}}.get(name, {})
    expected = tiankong.train(name, **flags(name, **overrides, learning_rate=5e-5, output_dir=tmp_path / "single"))
    [run_directory] = (tmp_path / "runs").iterdir()
    assert read_losses(run_directory) == pytest.approx(read_losses(tmp_path / "single"), rel=1e-4)
    assert json.loads(result.stdout)["dev"] == expected["dev"]


def test_two_nodes_train_and_stop_early_without_shared_filesystem(tmp_path, flags, forking_python):
    settings = flags("comek", eval_steps=1, early_stopping_rounds=2, learning_rate=0, output_dir="run")
    command = ["sh", ROOT / "train_CoMEK.sh", *to_arguments(settings)]
    cluster = {"NNODES": 2, "NPROC": 1, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": get_free_port()}
    nodes = []
    for rank in (0, 1):
        (tmp_path / str(rank)).mkdir()
        nodes.append(
            start_process(*command, cwd=tmp_path / str(rank), NODE_RANK=rank, PYTHON=forking_python, **cluster)
        )
    first, second = map(wait_for_process, nodes)
    assert (first.returncode, second.returncode) == (0, 0), first.stderr + second.stderr
    assert "2 x cpu" in first.stderr
    assert json.loads(first.stdout)["dev"]["count"] == 52
    assert json.loads(first.stdout)["train"]["steps"] == 3
    assert not list((tmp_path / "1").iterdir())


def test_sigterm_saves_two_processes_and_one_process_resumes(tmp_path, flags, forking_python):
    # The ranks poll for a stop at intervals that double at most, so the last poll is in the second half of the run.
    settings = flags("com", max_steps=64, eval_steps=64, logging_steps=1, negative_group_size=8)
    resumed, log_file = tmp_path / "resumed", tmp_path / "resumed/log.jsonl"
    command = ["sh", ROOT / "train_CoM.sh", *to_arguments(settings), "--output_dir", resumed]
    process = start_process(*command, NPROC=2, PYTHON=forking_python)
    while process.poll() is None and not (log_file.exists() and log_file.stat().st_size):
        time.sleep(0.01)
    process.send_signal(signal.SIGTERM)
    stderr = wait_for_process(process).stderr
    assert "the same command resumes" in stderr
    assert "Traceback" not in stderr

    tiankong.train("com", **settings, output_dir=resumed)
    assert "resuming after step" in (resumed / "train.log").read_text(encoding="utf-8")
    tiankong.train("com", **settings, output_dir=tmp_path / "uninterrupted")
    assert read_losses(resumed) == pytest.approx(read_losses(tmp_path / "uninterrupted"), rel=1e-2)


def test_invalid_input_on_two_processes_prints_one_line(tmp_path, flags, forking_python):
    (tmp_path / "invalid.jsonl").write_text("{oops\n")
    arguments = to_arguments(flags("baseline", validation_file="invalid.jsonl"))
    command = ["sh", ROOT / "train_baseline.sh", *arguments]
    result = wait_for_process(start_process(*command, cwd=tmp_path, NPROC=2, PYTHON=forking_python))
    assert result.returncode == 1
    [line] = result.stderr.splitlines()
    assert line.startswith("error: invalid.jsonl, line 1: ")
    assert "JSON" in line
    assert not (tmp_path / "runs").exists()


def test_slurm_recipe_connects_two_nodes(tmp_path, flags, forking_python):
    mock_commands = {
        "scontrol": "echo 127.0.0.1; echo second",
        "srun": 'SLURM_NODEID=1 "$@" & SLURM_NODEID=0 "$@" && wait $!',
    }
    for name, body in mock_commands.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    variables = {"SLURM_JOB_NUM_NODES": 2, "SLURM_JOB_NODELIST": "both", "MASTER_PORT": get_free_port()}
    variables |= {"PYTHON": forking_python, "PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    command = ["sh", ROOT / "recipes/slurm.sh", ROOT / "recipes/train_qa.sh", *to_arguments(flags("qa"))]
    assert "2 x cpu" in run_successfully(*command, cwd=tmp_path, **variables).stderr


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_gloo_threads_exit_before_interpreter_shutdown(tmp_path, flags):
    """The result depends on the import order, so these processes are new interpreters."""
    (tmp_path / "train.py").write_text(
        "import atexit, glob, tiankong\n"
        "def print_has_gloo_thread():\n"
        "    print(any('gloo' in open(path).read() for path in glob.glob('/proc/self/task/*/comm')))\n"
        "atexit.register(print_has_gloo_thread)\n"
        f"tiankong.train('tag', **{json.dumps(flags('tag'), default=str)})\n"
        "print_has_gloo_thread()\n"
    )
    stdout = run_on_two_ranks("train.py", cwd=tmp_path).stdout
    assert (stdout.count("True"), stdout.count("False")) == (2, 2)
