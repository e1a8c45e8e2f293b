"""Complete runs in one process: learning, model selection and the run directory."""

import json
import math

import filelock
import pytest
import torch
from safetensors.torch import load_file
from support.data import (
    ALL_TASKS,
    SAMPLE,
    get_sample_file,
    read_json_lines,
    read_log,
    read_losses,
    read_records,
    write_records,
)
from support.models import patch_before_step, read_checkpoint_weights

import tiankong
from tiankong import TiankongError
from tiankong.registry import TASKS
from tiankong.training.train_step import TrainStep


@pytest.mark.parametrize("name", [name for name in ALL_TASKS if name != "mlm"])
def test_model_overfits_small_dataset(tmp_path, flags, name):
    subset = write_records(tmp_path / "subset.jsonl", read_json_lines(get_sample_file(name, "train"))[:20])
    settings = flags(name, train_file=subset, validation_file=subset, batch_size=20, learning_rate=1e-2)
    settings |= {"max_steps": 50, "eval_steps": 50} | ({"head_learning_rate": 0.1} if name == "classify" else {})
    metrics = tiankong.train(name, **settings, output_dir=tmp_path / "run")
    assert metrics["dev"][TASKS[name].load_model_class().task.metric] == 100
    assert metrics["train"]["examples_also_in_dev_or_test"] == 20


@pytest.mark.parametrize("name", ALL_TASKS)
def test_run_directory_is_complete(runs, name):
    run_directory = runs / name
    # source/ exists if the checkout is edited.
    assert {path.name for path in run_directory.glob("[!.]*")} - {"source"} == {
        *("run.json", "train.log", "log.jsonl", "metrics.json", "checkpoint.pt", "best"),
        *("dev_outcomes.jsonl", "test_outcomes.jsonl"),
    }
    [test_metrics] = json.loads((run_directory / "metrics.json").read_bytes())["test"].values()
    metric = TASKS[name].load_model_class().task.metric
    assert f"{metric} {test_metrics[metric]:.2f}" in (run_directory / "train.log").read_text(encoding="utf-8")
    assert read_json_lines(run_directory / "log.jsonl")[0]["tokens_per_second"] > 0


@pytest.mark.parametrize("name", ALL_TASKS)
def test_every_step_runs_in_training_mode(tmp_path, flags, monkeypatch, name):
    """The backbone is loaded in eval mode, and each evaluation disables dropout again."""
    accumulate_gradients, modes = TrainStep.accumulate_gradients, []

    def record_modes(train_step, *arguments):
        terms = accumulate_gradients(train_step, *arguments)
        modes.append({module.training for module in train_step.model.modules()})
        return terms

    monkeypatch.setattr(TrainStep, "accumulate_gradients", record_modes)
    tiankong.train(name, **flags(name, max_steps=2, eval_steps=1, output_dir=tmp_path))
    assert modes == [{True}, {True}]


def test_test_set_is_evaluated_with_best_model(tmp_path, flags, monkeypatch):
    subset = write_records(tmp_path / "subset.jsonl", read_records("train")[:20])
    patch_before_step(monkeypatch, 30, lambda train_step: train_step.model.idiom_embedding.data.normal_(std=9))
    settings = flags("com", train_file=subset, validation_file=subset, test_file=subset, batch_size=20)
    settings |= {"learning_rate": 1e-2, "max_steps": 31, "eval_steps": 30}
    metrics = tiankong.train("com", **settings, output_dir=tmp_path / "run")
    best, last = (record["dev"] for record in read_log(tmp_path / "run") if "dev" in record)
    assert metrics["dev"] == metrics["test"]["subset.jsonl"] == best
    assert best["accuracy"] > last["accuracy"]


def test_dev_is_also_evaluated_without_training_examples(tmp_path, flags):
    settings = flags("classify", output_dir=tmp_path / "run")
    rows = read_json_lines(settings["train_file"])[:5] + read_json_lines(settings["validation_file"])
    metrics = tiankong.train("classify", **settings | {"validation_file": write_records(tmp_path / "dev.jsonl", rows)})
    assert metrics == json.loads((tmp_path / "run/metrics.json").read_bytes())
    assert (metrics["train"]["examples_also_in_dev_or_test"], metrics["dev"]["count"]) == (5, 39)
    assert metrics["unseen_dev"] == tiankong.load(tmp_path / "run").evaluate(settings["validation_file"])


def test_existing_run_is_never_overwritten(flags, runs):
    run_directory = runs / "com"

    def read_files():
        return {path: path.read_bytes() for path in run_directory.rglob("*") if path.is_file()}

    settings, expected = flags("com", output_dir=run_directory, test_file=SAMPLE / "test.jsonl"), read_files()
    for name, overrides, message in [
        ("com", {}, "is finished"),
        ("com", {"learning_rate": 0.5}, "--learning_rate 0.001, not 0.5"),
        ("com", {"train_file": SAMPLE / "dev.jsonl"}, "other data for train_file"),
        ("comek", {}, "another model, CoM"),
        ("com", {"output_dir": run_directory.parent}, "holds other files"),
    ]:
        with pytest.raises(TiankongError, match=message):
            tiankong.train(name, **settings | overrides)
    assert read_files() == expected


def test_locked_run_directory_is_rejected(tmp_path, flags):
    with filelock.FileLock(tmp_path / ".tiankong.lock"), pytest.raises(TiankongError, match="another run is writing"):
        tiankong.train("baseline", **flags("baseline", output_dir=tmp_path))


def test_default_directory_depends_only_on_result_settings(tmp_path, flags, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiankong.train("baseline", **flags("baseline", max_steps=1))
    tiankong.train("baseline", **flags("baseline", max_steps=1, seed=1))
    assert len(list(tmp_path.glob("runs/baseline-*"))) == 2
    with pytest.raises(TiankongError, match="is finished"):
        tiankong.train("baseline", **flags("baseline", max_steps=1, max_tokens_per_pass=99))


def test_non_finite_loss_stops_run_and_preserves_saved_weights(tmp_path, flags, monkeypatch):
    patch_before_step(monkeypatch, 2, lambda train_step: train_step.model.idiom_embedding.data.fill_(math.nan))
    with pytest.raises(TiankongError, match="not finite"):
        tiankong.train("com", **flags("com", eval_steps=2, output_dir=tmp_path))
    assert all(tensor.isfinite().all() for tensor in read_checkpoint_weights(tmp_path).values())
    assert tiankong.load(tmp_path).idiom_embedding.isfinite().all()


def test_out_of_memory_error_names_flag_and_value(tmp_path, flags, monkeypatch):
    patch_before_step(monkeypatch, 0, lambda _: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(TiankongError, match=r"--max_tokens_per_pass\D+3,?072"):
        tiankong.train("baseline", **flags("baseline", output_dir=tmp_path))


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_approximates_fp32(tmp_path, flags, precision):
    settings = flags("comek", max_tokens_per_pass=300, learning_rate=1e-2, logging_steps=1)
    settings |= {"max_train_samples": 8, "max_steps": 12, "eval_steps": 12}
    for name in ("fp32", precision):
        tiankong.train("comek", **settings | {"precision": name}, output_dir=tmp_path / name)
    expected, actual = read_losses(tmp_path / "fp32"), read_losses(tmp_path / precision)
    assert actual[0] == pytest.approx(expected[0], rel=0.02)
    assert actual[-1] < actual[0] / 2


def test_frozen_layers_are_not_updated(tmp_path, flags, backbone):
    tiankong.train("baseline", **flags("baseline", frozen_layers=1, output_dir=tmp_path))
    initial, trained = (load_file(directory / "model.safetensors") for directory in (backbone, tmp_path / "best"))
    changed = {name for name in initial if not torch.equal(initial[name], trained[name])}
    assert any("layer.1." in name for name in changed)
    assert not any("layer.0." in name or "embeddings" in name for name in changed)
