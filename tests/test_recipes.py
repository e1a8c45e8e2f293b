"""The recipes that train and compare several runs."""

import json
import shutil
from itertools import pairwise

from support.data import ROOT, SAMPLE, get_sample_file
from support.processes import run_successfully, start_process, wait_for_process


def test_reproduce_prints_all_test_sets_and_reuses_only_identical_runs(tmp_path, backbone, forking_python):
    data_directory = shutil.copytree(SAMPLE, tmp_path / "data", ignore=shutil.ignore_patterns("my_tokenizer"))
    test_files = ["test.jsonl", "test_data_ord.jsonl", "test_data_sim.jsonl", "test_out_data.jsonl"]
    for name in test_files[1:]:
        shutil.copy(SAMPLE / "dev.jsonl", data_directory / name)
    command = ["sh", ROOT / "recipes/reproduce.sh", "--max_steps", 1]
    options = {"PYTHON": forking_python, "cwd": tmp_path, "SIZES": "50k", "DATA_DIR": data_directory}
    first, second = (run_successfully(*command, MODEL=backbone, **options) for _ in range(2))
    metrics = json.loads((tmp_path / "runs/reproduce/CoM-50k/metrics.json").read_bytes())
    accuracies = [f"{scores['accuracy']:.2f}" for scores in (metrics["dev"], *map(metrics["test"].get, test_files))]
    header, _, com_row, *_ = map(str.split, first.stdout.splitlines())
    assert header[-5:] == ["dev", *test_files]
    assert com_row == ["CoM-50k", "198", "72.06", "/", "72.08", *accuracies]
    assert second.stdout == first.stdout
    assert second.stderr.count("reusing the finished run") == 3

    result = wait_for_process(start_process(*command, MODEL=shutil.copytree(backbone, tmp_path / "other"), **options))
    assert (result.returncode, result.stdout) == (1, "")
    assert f"--model_name_or_path {backbone}, not" in result.stderr


def test_qa_ablation_changes_one_factor_per_step(tmp_path, backbone, forking_python):
    files = ["--train_file", get_sample_file("qa", "train"), "--validation_file", get_sample_file("qa", "dev")]
    command = ["sh", ROOT / "recipes/qa_ladder.sh", *files, "--max_steps", 1]
    assert (
        "dev exact_match"
        in run_successfully(*command, cwd=tmp_path, PYTHON=forking_python, MODEL=backbone, RUNS="runs").stdout
    )
    steps = [json.loads(path.read_bytes())["settings"] for path in sorted(tmp_path.glob("runs/*/run.json"))]
    changes = [
        {name for name in previous if previous[name] != current[name]} - {"output_dir"}
        for previous, current in pairwise(steps)
    ]
    assert changes[:4] == [
        {"lr_scheduler_type", "warmup_ratio"},
        {"window_overlap"},
        {"answer_place"},
        {"num_train_epochs", "learning_rate"},
    ]
    assert steps[5]["negative_windows"] > 0
