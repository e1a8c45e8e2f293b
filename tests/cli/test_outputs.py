"""Outputs replace no input and no file of a run, and carry no control characters to the terminal."""

import json
import shutil
from pathlib import Path

import pytest
from support.data import PRIVACY, SAMPLE, read_records, write_records

import tiankong
from tiankong import TiankongError
from tiankong.artifacts.protected import validate_output_path
from tiankong.cli.main import main

CONTROL_TEXT = "\x1b[2J\x9b31m\u202e"
AUDIT = "audit policy.txt --tagger tag --classifier classify --html"


def read_tree(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def assert_escaped(text):
    assert "\\u001b[2J\\u009b31m\\u202e" in text
    assert not {"\x1b", "\x9b", "\u202e"} & set(text)


@pytest.fixture
def workspace(tmp_path, runs, backbone, idiom_dir, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("com", "tag", "classify"):
        shutil.copytree(runs / name, name)
    shutil.copytree(backbone, "backbone")
    shutil.copytree(idiom_dir, "idioms")
    shutil.copy(PRIVACY / "policy.txt", "policy.txt")
    row = read_records("dev")[0]
    write_records(Path("dev.txt"), [{"content": ["他#idiom000001#。"], "candidates": row["candidates"][0]}])
    Path("dev_answer.csv").write_text("#idiom000001#,0\n")
    Path("symlink").symlink_to("com/metrics.json")
    Path("hardlink").hardlink_to("com/best/model.safetensors")
    Path("answer_link").hardlink_to("dev_answer.csv")
    return tmp_path


@pytest.mark.parametrize(
    "command",
    [
        "predict com dev.txt --submission dev_answer.csv",
        "predict com dev.txt --submission dev_answer.json",
        "predict com dev.txt --output answer_link",
        "predict com dev.txt --output same.csv --submission same.csv",
        "predict com dev.txt --output com/dev_outcomes.jsonl",
        "predict com dev.txt --output tag/run.json",
        "predict com dev.txt --output symlink",
        "predict com dev.txt --output hardlink",
        "predict backbone dev.txt --output backbone/config.json",
        "report com --html com/metrics.json",
        "report com --html symlink",
        "vectors com --output com/best/head.safetensors",
        "mine dev.txt --idiom_dir idioms --output idioms/explanations.json",
        "mine dev.txt --idiom_dir idioms --output com/checkpoint.pt",
        f"{AUDIT} tag/best/labels.json",
        f"{AUDIT} policy.txt",
        "prepare --dictionary_file SAMPLE/idiom.json --model_name_or_path backbone --output_dir com/best",
        "prepare --dictionary_file SAMPLE/idiom.json --model_name_or_path backbone --output_dir backbone",
    ],
)
def test_output_that_would_replace_a_protected_file_is_rejected(workspace, capsys, command):
    original_files = read_tree(workspace)
    with pytest.raises(SystemExit):
        main([argument.replace("SAMPLE", str(SAMPLE)) for argument in command.split()])
    assert "output" in capsys.readouterr().err
    assert read_tree(workspace) == original_files


def test_every_file_that_a_run_or_prepare_writes_is_protected(runs, idiom_dir):
    paths = [*read_tree(runs), *read_tree(idiom_dir)]
    assert len(paths) > 80
    for path in paths:
        with pytest.raises(TiankongError, match="is a file of the run or model"):
            validate_output_path(path)


def test_report_does_not_replace_the_training_data(tmp_path, flags, capsys):
    train_file = shutil.copy(PRIVACY / "train.jsonl", tmp_path)
    tiankong.train("tag", **flags("tag", train_file=train_file, output_dir=tmp_path / "run", max_steps=1))
    with pytest.raises(SystemExit):
        main(["report", str(tmp_path / "run"), "--html", str(train_file)])
    assert "is the input file" in capsys.readouterr().err


def test_previous_output_inside_a_run_can_be_rewritten(workspace):
    Path("com/report.html").write_text("previous")
    main(["report", "com", "--html", "com/report.html"])
    assert Path("com/report.html").read_text(encoding="utf-8").startswith("<!doctype")


def test_errors_logs_and_reports_escape_control_characters(tmp_path, flags, capsys):
    run_directory = tmp_path / f"run{CONTROL_TEXT}"
    with pytest.raises(SystemExit):
        main(["report", str(run_directory)])
    assert_escaped(capsys.readouterr().err)
    tiankong.train("tag", **flags("tag", output_dir=run_directory, max_steps=1))
    assert_escaped(capsys.readouterr().err)
    for format in ("text", "csv"):
        main(["report", str(run_directory), "--format", format])
        assert_escaped(capsys.readouterr().out)


def test_json_on_stdout_escapes_control_characters_and_keeps_its_value(workspace, capsys):
    Path("policy.txt").write_text(f"我们收集{CONTROL_TEXT}号码。", encoding="utf-8")
    main([*AUDIT.split()[:-1], "--format", "json"])
    assert_escaped(capsys.readouterr().out)
    write_records(Path("in.jsonl"), [{"content": "他#idiom#。", "candidates": [[f"好{CONTROL_TEXT}"]]}])
    main(["predict", "backbone", "in.jsonl"])
    assert_escaped(output := capsys.readouterr().out)
    assert json.loads(output)["answers"] == [f"好{CONTROL_TEXT}"]


def test_suggest_escapes_control_characters(workspace, capsys):
    write_records(Path("idiom.json"), [{"word": "一心一意", "explanation": f"专心{CONTROL_TEXT}"}])
    tiankong.prepare("idiom.json", "backbone", "own_idioms")
    main(["suggest", "backbone", "他__。", "--idiom_dir", "own_idioms"])
    assert_escaped(capsys.readouterr().out)
