"""Sweeps of a mock training command, and one of the documented model."""

import json
import os
import re
import shlex
import shutil
import signal
import sys
import time

import pytest
from support.data import ROOT, SAMPLE
from support.processes import TIMEOUT_SECONDS, capture_error, start_process, wait_for_process

from tiankong.cli.main import main
from tiankong.sweep import command
from tiankong.sweep.grid import build_runs, parse_plan

# Sets $directory from --output_dir, and creates it.
MOCK_PROLOGUE = 'for flag; do case $flag in --output_dir=*) directory=${flag#*=}; esac; done; mkdir -p "$directory"; '


def build_mock_arguments(output_directory, grid, script):
    mock_command = ["sh", "-c", MOCK_PROLOGUE + script, "sh"]
    return ["sweep", "--output_dir", str(output_directory), "--grid", *grid.split(), "--", *mock_command]


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture
def reported_names(monkeypatch):
    names = []
    monkeypatch.setattr(command, "write_study_report", lambda paths, _: names.extend(path.name for path in paths))
    return names


def test_runs_are_named_by_values_that_differ():
    runs = build_runs(["backbone=a/b,c", "batch_size=8", "simplify=true,false"], [])
    assert [run.name for run in runs] == [
        f"backbone={backbone},simplify={value}" for backbone in ("a_b", "c") for value in ("true", "false")
    ]
    assert runs[1].build_command(["train"]) == ["train", "--backbone=a/b", "--batch_size=8", "--no-simplify"]
    assert [run.name for run in build_runs(["seed=1"], [])] == ["seed=1"]


def test_plan_is_crossed_with_grid_and_fills_placeholders():
    runs = build_runs(["seed=1,2"], parse_plan(["# comment", "first model=CoM note='a b'", "", "second model=CoMEK"]))
    assert [run.name for run in runs] == ["first,seed=1", "first,seed=2", "second,seed=1", "second,seed=2"]
    expected = ["train_CoM.sh", "--note=a b", "--seed=2", "--last"]
    assert runs[1].build_command(["train_{model}.sh", "{flags}", "--last"]) == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-- true", "at least one run"),
        ("--grid seed -- true", "expected NAME=VALUE, got 'seed'"),
        ("--grid seed=1, -- true", "empty value"),
        ("--grid seed=1 seed=2 -- true", "seed occurs twice"),
        ("--grid backbone=a/b,a_b -- true", "2 runs have the directory name backbone=a_b"),
        ("--grid seed=1 -- true --output_dir other", "sets each run's --output_dir"),
        ("--grid seed=1 --gpus_per_run 3 -- true", "at most the 2 visible GPUs, got 3"),
        ("--plan plan.txt -- true", "line 2: a run name must match"),
    ],
)
def test_invalid_sweep_is_rejected(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    (tmp_path / "plan.txt").write_text("first\n../second\n")
    assert message in capture_error(capsys, "sweep", "--output_dir", "study", *arguments.split())
    assert not (tmp_path / "study").exists()


def test_concurrent_runs_get_disjoint_gpus(tmp_path, monkeypatch, reported_names):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7,5,3,1,0")
    # mkdir fails on GPUs that are in use, and the loop ends only after both groups were active at the same time.
    script = (
        'cd "$directory/.."; mkdir "busy$CUDA_VISIBLE_DEVICES" || exit 1; touch "used$CUDA_VISIBLE_DEVICES"; '
        "for i in $(seq 1000); do [ -e used7,5 ] && [ -e used3,1 ] && break; sleep 0.01; done; "
        'rmdir "busy$CUDA_VISIBLE_DEVICES"; [ $i -lt 1000 ] && echo "$@" > "$directory/metrics.json"'
    )
    arguments = build_mock_arguments(tmp_path, "seed=1,2,3,4,5", script)
    main([arguments[0], "--gpus_per_run", "2", *arguments[1:]])
    assert reported_names == [f"seed={seed}" for seed in range(1, 6)]
    assert {path.name for path in tmp_path.glob("used*")} == {"used7,5", "used3,1"}
    assert "--nproc=2" in (tmp_path / "seed=5/metrics.json").read_text()


def test_failed_runs_are_listed_and_others_are_reported(tmp_path, capsys, reported_names):
    (tmp_path / "seed=1").mkdir()
    (tmp_path / "seed=1/metrics.json").touch()  # as a finished run with another identity has
    script = (
        'case $1 in *1) echo "error: other data" >&2; exit 1;; *2) kill -9 $$;; *3) exit 0;; esac; '
        'touch "$directory/metrics.json"'
    )
    with pytest.raises(SystemExit, match="1"):
        main(build_mock_arguments(tmp_path, "seed=1,2,3,4", script))
    assert reported_names == ["seed=4"]
    lines = capsys.readouterr().err.splitlines()
    assert [line for line in lines if " failed" in line] == [
        "seed=1 failed: other data",
        "seed=2 failed: killed by signal 9",
        "seed=3 failed: the command wrote no metrics.json",
        "error: 3 of 4 runs failed; the same command retries them",
    ]


def test_sigint_lets_descendant_save_and_starts_no_other_run(tmp_path, capsys, reported_names):
    trap = "trap 'sleep 0.2; touch \"$directory/saved\"; exit 1' TERM"
    script = f"({trap}; kill -INT {os.getpid()}; for i in $(seq 100); do sleep 0.1; done); true"
    with pytest.raises(SystemExit, match="1"):
        main(build_mock_arguments(tmp_path, "seed=1,2", script))
    assert "stopped after 0 of 2 runs" in capsys.readouterr().err
    assert [path.relative_to(tmp_path).as_posix() for path in sorted(tmp_path.rglob("*"))] == ["seed=1", "seed=1/saved"]
    assert not reported_names


def test_sigkill_of_sweep_kills_descendants(tmp_path):
    script = '(touch "$directory/started"; sleep 30; touch "$directory/finished") & wait'
    sweep = start_process(sys.executable, "-m", "tiankong", *build_mock_arguments(tmp_path, "seed=1", script))
    wait_until((tmp_path / "seed=1/started").exists)
    sweep.kill()
    wait_for_process(sweep)  # its stderr, which descendants inherit, closes only when they have exited too
    assert not (tmp_path / "seed=1/finished").exists()


def test_documented_sweep_resumes_after_sigkill(tmp_path, monkeypatch, capfd, backbone, forking_python):
    page = (ROOT / "docs/studies.md").read_text(encoding="utf-8").replace("\\\n", "")
    (tmp_path / "my_model.py").write_text(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0])
    shutil.copytree(SAMPLE, tmp_path / "data/sample", ignore=shutil.ignore_patterns("my_tokenizer"))
    replacements = {"learning_rate=2e-5,5e-5,1e-4": "learning_rate=2e-5,1e-4", "seed=1,2,3": "seed=1"}
    replacements |= {"python": str(forking_python), "google-bert/bert-base-chinese": str(backbone)}
    arguments = [replacements.get(word, word) for word in shlex.split(re.findall(r"tiankong (sweep --.*)", page)[0])]
    arguments += ["--max_steps", "40", "--batch_size", "2", "--projection_layers", "1", "--eval_steps", "40"]
    study = tmp_path / "runs/study"
    run_directory = study / "learning_rate=2e-5"

    sweep = start_process(sys.executable, "-m", "tiankong", *arguments, "--save_steps", 1, cwd=tmp_path)
    wait_until(lambda: (run_directory / "checkpoint.pt").exists() or sweep.poll() is not None)
    sweep.kill()
    result = wait_for_process(sweep)
    assert result.returncode == -signal.SIGKILL, result.stderr
    assert not (run_directory / "metrics.json").exists()

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    main(arguments)
    assert "resuming after step" in (run_directory / "train.log").read_text(encoding="utf-8")
    assert [json.loads(path.read_bytes())["train"]["steps"] for path in study.glob("*/metrics.json")] == [40, 40]
    assert "SmallIdioms" in (study / "report.html").read_text(encoding="utf-8")
    assert r"\toprule" in (study / "report.tex").read_text(encoding="utf-8")
    assert "learning_rate" in capfd.readouterr().out
