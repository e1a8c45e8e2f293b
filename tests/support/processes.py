"""Running commands, in this process or in a subprocess."""

import os
import socket
import subprocess
import sys

import pytest

from support.data import ROOT
from tiankong.cli.main import main

TIMEOUT_SECONDS = 240


def to_arguments(settings):
    return [text for name, value in settings.items() for text in (f"--{name}", str(value))]


def start_process(*command, cwd=None, **variables):
    """Start `command` on this checkout, with `variables` added to its environment."""
    python_path = os.pathsep.join(map(str, [ROOT, ROOT / "benchmarks", ROOT / "tests"]))
    variables = {"PYTHON": sys.executable, "PYTHONPATH": python_path} | variables
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}
    return subprocess.Popen(list(map(str, command)), cwd=cwd, env=environment, **pipes)


def wait_for_process(process):
    try:
        stdout, stderr = process.communicate(timeout=TIMEOUT_SECONDS)
    finally:
        process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def run_successfully(*command, **options):
    result = wait_for_process(start_process(*command, **options))
    assert result.returncode == 0, result.stderr
    return result


def get_free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def run_on_two_ranks(*arguments, python=sys.executable, **options):
    torchrun = [python, "-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={get_free_port()}"]
    return run_successfully(*torchrun, *arguments, **options)


def capture_error(capsys, *arguments):
    """Run a command that must fail with exit status 1, and return its one line of stderr."""
    with pytest.raises(SystemExit) as exit_info:
        main(list(map(str, arguments)))
    captured = capsys.readouterr()
    assert exit_info.value.code == 1
    assert not captured.out
    [line] = captured.err.splitlines()
    return line
