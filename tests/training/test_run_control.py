"""Early stopping, the cosine schedule, training without a dev set, logged rates, and wandb."""

import itertools
import json
import re
from types import SimpleNamespace

import pytest
import torch
from support.data import PRIVACY, get_sample_file, read_log
from support.models import patch_before_step, raise_system_exit, read_checkpoint_weights
from transformers import get_cosine_schedule_with_warmup

import tiankong
from tiankong import TiankongError
from tiankong.core.stage import Stage
from tiankong.registry import TASKS
from tiankong.training import run, run_log
from tiankong.training.trainer import Trainer


def patch_dev_scores(monkeypatch, scores_by_step):
    """Replace the tagger's dev score at each evaluation."""
    evaluate, task = Trainer.evaluate, TASKS["tag"].load_model_class().task

    def evaluate_with_score(trainer):
        metrics = {task.metric: float(scores_by_step[trainer.state.step]), "count": 1}
        with monkeypatch.context() as patch:
            patch.setattr(type(task), "compute_metrics", lambda *_: metrics)
            evaluate(trainer)

    monkeypatch.setattr(Trainer, "evaluate", evaluate_with_score)


@pytest.mark.parametrize("interruption", ["none", "step", "checkpoint", "test"])
def test_early_stopping_is_unaffected_by_resume(tmp_path, flags, monkeypatch, interruption):
    patch_dev_scores(monkeypatch, {2: 5, 4: 4, 6: 7, 8: 7, 10: 6})
    settings = flags("tag", max_steps=20, eval_steps=2, save_steps=1, early_stopping_rounds=2, output_dir=tmp_path)
    if interruption != "none":
        with monkeypatch.context() as patch, pytest.raises(SystemExit):
            if interruption == "step":
                patch_before_step(patch, 9, raise_system_exit)
            elif interruption == "test":
                patch.setattr(run, "_evaluate_test_sets", raise_system_exit)
            else:  # after best/ of step 6, before its checkpoint
                write_record = run_log.RunLog.write_record
                patch.setattr(
                    run_log.RunLog,
                    "write_record",
                    lambda log, row: (
                        raise_system_exit() if row["step"] == 6 and "dev" in row else write_record(log, row)
                    ),
                )
            tiankong.train("tag", **settings)
    metrics = tiankong.train("tag", **settings)
    assert (metrics["train"]["steps"], metrics["train"]["best_step"]) == (10, 6)
    assert [record["step"] for record in read_log(tmp_path) if "dev" in record] == [2, 4, 6, 8, 10]


def test_early_stopping_counts_only_last_stage(tmp_path, flags, monkeypatch):
    patch_dev_scores(monkeypatch, {2: 9, 4: 1, 6: 1, 7: 1, 9: 1, 11: 1})
    monkeypatch.setattr(
        TASKS["tag"].load_model_class(), "build_stages", lambda _, train, __: [Stage(train, 2, 1, 7) for _ in range(2)]
    )
    metrics = tiankong.train("tag", **flags("tag", eval_steps=2, early_stopping_rounds=2, output_dir=tmp_path))
    assert (metrics["train"]["steps"], metrics["train"]["best_step"]) == (11, 2)


def test_cosine_schedule_matches_transformers(tmp_path, flags):
    settings = flags("tag", max_steps=8, warmup_ratio=0.25, lr_scheduler_type="cosine", logging_steps=1)
    tiankong.train("tag", **settings, output_dir=tmp_path)
    [get_multiplier] = get_cosine_schedule_with_warmup(torch.optim.SGD([torch.zeros(1)]), 2, 8).lr_lambdas
    actual = [record["learning_rate"] / 1e-3 for record in read_log(tmp_path) if "loss" in record]
    assert actual == pytest.approx([0.5, 1, *map(get_multiplier, range(2, 8))])


@pytest.mark.parametrize("name", ["com", "fusion", "qa", "classify"])
def test_run_without_dev_keeps_last_model(tmp_path, flags, name):
    test_file = get_sample_file(name, "test")
    settings = flags(name, validation_file="", test_file=test_file, max_steps=3, eval_steps=2, output_dir=tmp_path)
    metrics = tiankong.train(name, **settings)
    assert (list(metrics), metrics["train"]["best_step"]) == (["test", "train"], 3)
    assert "the last model is kept" in (tmp_path / "train.log").read_text(encoding="utf-8")
    model = tiankong.load(tmp_path, precision="fp32")
    torch.testing.assert_close(model.state_dict(), read_checkpoint_weights(tmp_path), rtol=0, atol=0)
    assert [model.evaluate(test_file)] == [*metrics["test"].values()]


def test_classifier_without_dev_warm_starts_and_audits(tmp_path, flags, runs):
    settings = flags("classify", model_name_or_path=runs / "classify", validation_file="", max_steps=1)
    tiankong.train("classify", **settings, output_dir=tmp_path)
    audit = tiankong.Auditor(runs / "tag", tmp_path).audit((PRIVACY / "policy.txt").read_text(encoding="utf-8"))
    assert {(clause["dev_recall"], clause["dev_support"]) for clause in audit["clauses"]} == {(None, 0)}


def test_wandb_logs_offline_and_keeps_id_on_resume(tmp_path, flags, monkeypatch):
    variables = {"MODE": "offline", "ERROR_REPORTING": "false", "CONFIG_DIR": tmp_path, "DATA_DIR": tmp_path}
    for name, value in variables.items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    import wandb

    settings = flags("tag", eval_steps=2, test_file=get_sample_file("tag", "test"), output_dir=tmp_path / "run")
    try:
        with monkeypatch.context() as patch, pytest.raises(SystemExit):
            patch_before_step(patch, 2, raise_system_exit)
            tiankong.train("tag", **settings, report_to="wandb")
        tiankong.train("tag", **settings, report_to="wandb")
    finally:
        wandb.teardown()
    files = sorted(tmp_path.glob("run/wandb/offline-run-*/*.wandb"))
    assert {path.name for path in files} == {f"run-{(tmp_path / 'run/wandb/run_id').read_text()}.wandb"}
    content = files[-1].read_bytes()  # protobuf records, with keys and JSON values as plain text
    last_loss = [record["loss"] for record in read_log(tmp_path / "run") if "loss" in record][-1]
    for expected in (json.dumps(last_loss), "dev/span_f1", "test/dev.jsonl/span_f1", "warmup_ratio"):
        assert expected.encode() in content


def test_missing_tracker_package_is_rejected_before_training(tmp_path, flags, monkeypatch):
    monkeypatch.setattr(run_log, "find_spec", lambda _: None)
    with pytest.raises(TiankongError, match="pip install wandb"):
        tiankong.train("tag", **flags("tag", report_to="wandb", output_dir=tmp_path / "run"))
    assert not (tmp_path / "run").exists()


def test_logged_rate_and_time_left_follow_latest_interval(tmp_path, flags, monkeypatch):
    timestamps = itertools.accumulate([0, 100, 0, 2, 0, 4])  # the start and the end of three steps
    monkeypatch.setattr("tiankong.training.trainer.time", SimpleNamespace(perf_counter=lambda: next(timestamps, 0)))
    tiankong.train("tag", **flags("tag", max_steps=3, batch_size=4, logging_steps=1, output_dir=tmp_path))
    log = (tmp_path / "train.log").read_text(encoding="utf-8")
    assert re.findall(r"  ([\d.]+) \w+/s  .*/s  (\S+) left", log)[1:] == [("2.0", "00:02"), ("1.0", "00:00")]
