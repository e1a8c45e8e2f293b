"""The speed benchmarks and the GPU checks, on tiny models."""

import json
import re

import gpu_checks
import host_work
import pytest
import speed
import workload
from support.data import ALL_TASKS, SAMPLE
from support.models import make_backbone


@pytest.fixture
def inputs(backbone):
    files = {
        "model_name_or_path": backbone,
        "dictionary_file": SAMPLE / "idiom.json",
        "cloze_file": SAMPLE / "dev.jsonl",
    }
    return [f"--{name}={path}" for name, path in files.items()]


def test_speed_benchmark_times_both_sides_of_every_task(tmp_path, inputs, monkeypatch, capsys):
    monkeypatch.setattr(speed, "run_in_new_process", lambda function, job: function(job))
    options = ["--batch_sizes", "4", "--steps", "2", "--sides", "stock", "tiankong", "--output", str(tmp_path / "out")]
    speed.main([*inputs, *options, "--models", *ALL_TASKS])
    measurements = list(map(json.loads, (tmp_path / "out").read_text().splitlines()))
    assert len({(row["model"], row["side"], row["mode"]) for row in measurements}) == 4 * len(ALL_TASKS)
    assert len(re.findall(r"\dx \|$", capsys.readouterr().out, re.MULTILINE)) == 2 * len(ALL_TASKS)


def test_graphs_leave_a_fifth_of_the_operators_and_unused_rows_are_not_reduced(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(workload, "SYNTHETIC_PASSAGES", 100)
    monkeypatch.setattr(workload, "SYNTHETIC_IDIOMS", 5000)
    host_work.main([f"--model_name_or_path={make_backbone(tmp_path, hidden_size=64)}"])
    operators, reduced = capsys.readouterr().out.replace(",", "").splitlines()[-2:]
    plain, optimized = map(int, re.findall(r"(\d+) \w+", operators))
    dense, sparse = map(int, re.findall(r"\d+", reduced))
    assert 0 < optimized <= plain / 5
    assert 0 < sparse <= dense - (5000 - 7 * 70) * 64 * 4  # a step has under 70 blanks of 7 candidates


def test_gpu_checks_pass_with_simulated_kernels(capsys):
    with pytest.raises(SystemExit) as result:
        gpu_checks.main(["--small", "--checks", "stock", "attention", "dropout"])
    lines = capsys.readouterr().out.splitlines()[1:]
    assert [line for line in lines if not line.startswith("ok ")] == []
    assert (len(lines), result.value.code) == (15, False)
