"""Smoke tests of the command and start-up benchmarks."""

import re
import sys

import commands
from support.data import ROOT, SAMPLE, fill_blanks, get_sample_file, read_records
from support.processes import run_successfully

from tiankong.cli.main import main


def test_startup_benchmark_reaches_first_step(backbone):
    arguments = ["--model", "baseline", "--sizes", 300, "--model_name_or_path", backbone]
    result = run_successfully(sys.executable, ROOT / "benchmarks/startup.py", SAMPLE / "dev.jsonl", *arguments)
    assert result.stdout.splitlines()[-1].startswith("| 300 |")


def test_command_benchmark_times_every_command(tmp_path, runs, monkeypatch, capsys):
    (tmp_path / "raw.txt").write_text("\n".join(map(fill_blanks, read_records("train"))), encoding="utf-8")
    arguments = ["--raw_text", tmp_path / "raw.txt", "--dictionary", SAMPLE / "idiom.json"]
    for name in ("tag", "classify", "com"):
        arguments += ["--run", runs / name, get_sample_file(name, "dev")]
    monkeypatch.setattr(sys, "argv", ["commands.py", *map(str, arguments)])
    monkeypatch.setattr(commands, "run_command", main)  # in this process
    commands.main()
    timed = set(re.findall(r"^\| `(\w+)", capsys.readouterr().out, re.MULTILINE))
    assert timed == {"predict", "eval", "train", "report", "suggest", "nearest", "vectors", "audit", "prepare", "mine"}
