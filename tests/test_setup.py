"""Setup and the scripts' settings, with stubs for nvidia-smi, pip, Python and Slurm."""

import os
import shutil
import sys
import venv

import pytest
from support.data import ROOT
from support.processes import run_successfully, start_process, wait_for_process

from tiankong import TiankongError
from tiankong.runtime import device, launch

CU126 = "torch==2.14.0 --index-url https://download.pytorch.org/whl/cu126"
CU128 = "torch==2.11.0 --index-url https://download.pytorch.org/whl/cu128"
# Logs its arguments, and records a `torch==VERSION` among them as installed.
PIP_STUB = """
import os, pathlib, sys
with open("pip.log", "a") as log:
    print(*sys.argv[1:], file=log)
if os.environ.get("PIP_STUB_FAILS"):
    sys.exit(1)
for argument in sys.argv:
    if argument.startswith("torch=="):
        metadata = pathlib.Path(__file__).with_name("torch-0.dist-info") / "METADATA"
        metadata.parent.mkdir(exist_ok=True)
        metadata.write_text(f"Name: torch\\nVersion: {argument.removeprefix('torch==')}\\n")
"""


@pytest.fixture
def add_command(tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)

    def write_command(name, body):
        path = tmp_path / "bin" / name
        path.write_text(f"#!/bin/sh\n{body}\n")
        path.chmod(0o755)
        return path

    return write_command


@pytest.fixture
def set_gpus(add_command, monkeypatch):
    def write_nvidia_smi(driver, capabilities):
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
        cases = f"*driver_version) echo {driver};; *compute_cap) printf '%s\\n' {capabilities};; *) exit 2;;"
        add_command("nvidia-smi", f"case $1 in {cases} esac" if driver else "echo No devices were found; exit 6")

    return write_nvidia_smi


@pytest.fixture
def checkout(tmp_path):
    """Return a directory with the files that setup reads, and a .venv that has only stubs for pip and pytest."""
    directory = tmp_path / "my checkout"
    shutil.copytree(ROOT / "scripts", directory / "scripts")
    for path in [*ROOT.glob("requirements*.txt"), ROOT / "pyproject.toml", ROOT / ".python-version", ROOT / "test.sh"]:
        shutil.copy(path, directory)
    venv.create(directory / ".venv", symlinks=True)
    (directory / ".venv/bin/pip").touch(0o755)
    [site_packages] = directory.glob(".venv/lib/*/site-packages")
    (site_packages / "pip.py").write_text(PIP_STUB)
    (site_packages / "pytest.py").touch()
    return directory


def read_pip_calls(checkout):
    return [line.partition("--no-compile ")[2] for line in (checkout / "pip.log").read_text().splitlines()]


@pytest.mark.parametrize(
    ("driver", "capabilities", "expected"),
    [
        ("", "", "torch==2.16.0"),
        ("580.65.06", "7.5", "torch==2.16.0"),
        ("535.104.05", "8.0", CU126),
        ("580.65.06", "8.6 6.1", CU126),
        ("570.86.10", "12.0", CU128),
        ("470.82.01", "", "torch==2.16.0"),
    ],
)
def test_setup_installs_build_for_driver_and_gpus(checkout, set_gpus, driver, capabilities, expected):
    set_gpus(driver, capabilities)
    result = run_successfully("sh", checkout / "test.sh")
    assert read_pip_calls(checkout) == [expected, f"-r requirements-dev.txt {expected.split()[0]}"]
    assert ("No torch build supports" in result.stderr) == driver.startswith("470")


def test_setup_keeps_installed_torch(checkout):
    run_successfully(checkout / ".venv/bin/python", "-m", "pip", "torch==2.13.0+cu126", cwd=checkout)
    run_successfully("sh", checkout / "test.sh")
    assert read_pip_calls(checkout)[1:] == ["-r requirements-dev.txt torch==2.13.0+cu126"]
    for path in checkout.glob("requirements*.txt"):
        assert not [line for line in path.read_text().splitlines() if line.startswith("torch")]


def test_failed_torch_install_prints_command(checkout, set_gpus):
    set_gpus("535.104.05", "8.0")
    result = wait_for_process(start_process("sh", checkout / "test.sh", PIP_STUB_FAILS=1))
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].endswith(f"'{checkout}/.venv/bin/python' -m pip install {CU126}")


def test_unusable_gpu_error_and_readmes_give_install_command(set_gpus, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    set_gpus("535.104.05", "8.0")
    with pytest.raises(TiankongError) as error:
        device.reject_unusable_gpus()
    arguments = f"-m pip install --force-reinstall {CU126}"
    assert sys.executable in str(error.value)
    assert arguments in str(error.value)
    for name in ("README.md", "README.zh.md"):
        assert f".venv/bin/python {arguments}" in (ROOT / name).read_text(encoding="utf-8")


def test_slurm_recipe_sets_cpus_and_shutdown_timeout(add_command):
    add_command("scontrol", "echo 127.0.0.1")
    add_command("srun", 'echo "$SRUN_CPUS_PER_TASK $TORCH_ELASTIC_SHUTDOWN_TIMEOUT"')
    job = {"SLURM_JOB_NUM_NODES": 2, "SLURM_JOB_NODELIST": "both", "SLURM_JOB_ID": 1, "SLURM_CPUS_PER_TASK": 16}
    assert run_successfully("sh", ROOT / "recipes/slurm.sh", "train_CoM.sh", **job).stdout == "16 300\n"


def test_launcher_raises_torchrun_shutdown_timeout(monkeypatch):
    configs = []
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(launch.torchrun, "elastic_launch", lambda config, **_: lambda *_: configs.append(config))
    assert launch.launch_workers("2")
    assert [config.shutdown_timeout for config in configs] == [300]


@pytest.mark.parametrize(
    ("script", "blank_count", "group_size"), [("baseline", 80, None), ("CoM", 64, "8"), ("CoMEK", 56, "7")]
)
def test_script_has_published_batch_and_negative_group(add_command, script, blank_count, group_size):
    python = add_command("python-stub", '[ "$1" = -c ] || printf "%s\\n" "$@"')
    arguments = run_successfully("sh", ROOT / f"train_{script}.sh", PYTHON=python).stdout.splitlines()[1:]
    settings = dict(zip(arguments[::2], arguments[1::2], strict=True))
    assert int(settings["--batch_size"]) == round(blank_count / 1.22)  # ChID's blanks per passage
    assert settings.get("--negative_group_size") == group_size
