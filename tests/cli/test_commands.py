import json
import os
import sys

import pytest
import torch
import transformers
from support.data import ALL_TASKS, SAMPLE, read_records, write_records
from support.models import make_backbone
from support.processes import capture_error, run_successfully, to_arguments

import tiankong
from tiankong.cli.main import main
from tiankong.registry import TASKS
from tiankong.runtime.device import select_precision


def test_help_does_not_import_torch():
    imports = run_successfully(sys.executable, "-X", "importtime", "-m", "tiankong", "train", "comek", "--help")
    assert "--negatives" in imports.stdout
    assert "tiankong.cli.main" in imports.stderr
    assert "torch" not in imports.stderr


@pytest.mark.parametrize("name", ALL_TASKS)
def test_registry_settings_match_model_class(name):
    assert TASKS[name].settings is TASKS[name].load_model_class().Settings


def test_eval_and_predict_agree(tmp_path, runs, capsys):
    rows = read_records("dev")
    unlabeled = write_records(tmp_path / "in.jsonl", [{k: row[k] for k in ("content", "candidates")} for row in rows])
    main(["eval", str(runs / "comek"), str(SAMPLE / "dev.jsonl")])
    scores = json.loads(capsys.readouterr().out)
    main(["predict", str(runs / "comek"), str(unlabeled)])
    stdout = capsys.readouterr().out
    main(["predict", str(runs / "comek"), str(unlabeled), "--output", str(tmp_path / "out.jsonl")])
    assert (tmp_path / "out.jsonl").read_text(encoding="utf-8") == stdout

    answers = [answer for line in stdout.splitlines() for answer in json.loads(line)["answers"]]
    gold = [idiom for row in rows for idiom in row["groundTruth"]]
    correct_count = sum(answer == idiom for answer, idiom in zip(answers, gold, strict=True))
    assert scores == {"accuracy": 100 * correct_count / len(gold), "count": len(gold)}
    assert "is the input file" in capture_error(capsys, "predict", runs / "comek", unlabeled, "--output", unlabeled)


def test_bare_masked_lm_is_scored_as_zero_shot_baseline(tmp_path, flags, backbone, capsys):
    main(["eval", str(backbone), str(SAMPLE / "dev.jsonl"), "--precision", "fp32"])
    scores = json.loads(capsys.readouterr().out)
    assert scores == tiankong.train("baseline", **flags("baseline", learning_rate=0, output_dir=tmp_path))["dev"]


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (["--train_file", "absent.jsonl"], "absent.jsonl: No such file"),
        (["--test_file", os.devnull], "is not a regular file"),
        (["--batch_size", "0"], "--batch_size must be at least 1, got 0"),
        (["--warmup_ratio", "1.5"], "--warmup_ratio must be at most 1"),
        (["--learning_rate", "nan"], "--learning_rate must be finite"),
        (["--learning_rate", "fast"], "--learning_rate: invalid float value"),
        (["--batch", "4"], "unrecognized arguments: --batch"),
        (["--frozen_layers", "2"], "less than num_hidden_layers (2), got 2"),
        (["--nproc", "0"], "NPROC (--nproc) must be"),
        (["--idiom_dir", "absent"], "absent has no explanations.json"),
        (["--idiom_dir", ""], "CoMEK needs explanations"),
        (["--model_name_or_path", "./absent"], "can't find the model ./absent: no such directory"),
        (["--model_name_or_path", "nobody/nothing"], "can't find the model nobody/nothing"),
        (["--model_name_or_path", SAMPLE], "neither a run nor a model directory"),
    ],
)
def test_invalid_flag_prints_one_line_and_creates_no_run(tmp_path, flags, capsys, monkeypatch, extra, message):
    monkeypatch.chdir(tmp_path)
    assert message in capture_error(capsys, "train", "comek", *to_arguments(flags("comek")), *extra)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("suggest tag 他__", "expected a cloze model"),
        ("eval tag dev.jsonl --window_length 9", "unknown setting window_length"),
        ("eval com dev.jsonl --ensemble qa", "unknown setting ensemble"),
        ("predict tag privacy/dev.jsonl --submission out.csv", "has no --submission"),
        ("eval qa privacy/dev.jsonl", 'line 1: question 0: "question" is missing'),
        ("train qa --train_file privacy/qa_dev.jsonl --early_stopping_rounds 2", "requires --validation_file"),
    ],
)
def test_input_of_another_task_is_rejected(runs, capsys, monkeypatch, command, message):
    monkeypatch.chdir(SAMPLE)
    name, *arguments = command.split()
    arguments[0] = arguments[0] if name == "train" else runs / arguments[0]
    assert message in capture_error(capsys, name, *arguments)


@pytest.mark.parametrize(("name", "expected"), [("baseline", True), ("fusion", True), ("com", False)])
def test_lm_head_is_validated_before_download(tmp_path, capsys, monkeypatch, name, expected):
    def raise_download_error(_):
        raise tiankong.TiankongError("download started")

    monkeypatch.setattr("tiankong.tasks.cloze.data.download._download_chid", raise_download_error)
    backbone = make_backbone(tmp_path / "backbone")
    transformers.AutoModel.from_pretrained(backbone).save_pretrained(backbone)  # drops the LM head
    capsys.readouterr()
    error = capture_error(capsys, "train", name, "--model_name_or_path", backbone, "--data_dir", tmp_path / "data")
    assert ("LM head" if expected else "download started") in error


def test_misspelled_setting_error_suggests_name():
    with pytest.raises(tiankong.TiankongError, match="did you mean learning_rate"):
        tiankong.train("com", learningrate=1)


def test_training_rejects_unusable_gpus(tmp_path, flags, capsys, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: GeForce GTX 1080 Ti'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "has GPUs that torch" in capture_error(capsys, "train", "baseline", *to_arguments(flags("baseline")))


@pytest.mark.parametrize(("capability", "precision"), [((6, 1), "fp32"), ((7, 5), "fp16"), ((8, 0), "bf16")])
def test_precision_follows_compute_capability(monkeypatch, capability, precision):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert select_precision("auto", torch.device("cuda")) == precision
