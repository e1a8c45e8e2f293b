"""`eval` on several files and with --save, record IDs in predictions, and FewCLUE submissions."""

import json
import shutil

import filelock
import pytest
from support.data import SAMPLE, get_sample_file, read_json_lines, read_records, write_records
from support.models import patch_before_step, raise_system_exit
from support.processes import capture_error

import tiankong
from tiankong.artifacts.evaluations import read_evaluations
from tiankong.cli.main import main

TASK_NAMES = ["com", "qa", "tag", "classify", "mlm"]


def run_command(capsys, *arguments):
    main([*map(str, arguments), "--precision", "fp32"])
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def build_fewclue_records():
    rows = [row for row in read_records("dev") if row["realCount"] == 1][:5]
    return [{"id": i, "content": row["content"], "candidates": row["candidates"][0]} for i, row in enumerate(rows)]


def test_several_files_are_keyed_by_name_or_path(tmp_path, runs, capsys):
    dev, test, other_dev = SAMPLE / "dev.jsonl", SAMPLE / "train.jsonl", tmp_path / "dev.jsonl"
    shutil.copy(test, other_dev)
    [dev_metrics], [test_metrics] = (run_command(capsys, "eval", runs / "com", file) for file in (dev, test))
    assert run_command(capsys, "eval", runs / "com", dev, test) == [{dev.name: dev_metrics, test.name: test_metrics}]
    expected = {str(dev): dev_metrics, str(other_dev): test_metrics}
    assert run_command(capsys, "eval", runs / "com", dev, other_dev) == [expected]


@pytest.mark.parametrize("name", TASK_NAMES)
def test_save_matches_test_results_and_changes_no_existing_file(tmp_path, runs, capsys, name):
    run_directory = shutil.copytree(runs / name, tmp_path / "run")
    previous_files, test_file = read_files(run_directory), get_sample_file(name, "test")
    for _ in range(2):
        run_command(capsys, "eval", run_directory, test_file, "--save")
    assert read_files(run_directory).items() > previous_files.items()
    [evaluation] = read_evaluations(run_directory)
    expected = json.loads((run_directory / "metrics.json").read_bytes())["test"]
    assert {evaluation["file"]: evaluation["metrics"]} == expected
    assert [{"file": evaluation["file"], **row} for row in evaluation["outcomes"]] == [
        {key: value for key, value in row.items() if key != "times_in_train"}
        for row in read_json_lines(run_directory / "test_outcomes.jsonl")
    ]


def test_stopped_run_is_reported_after_save_and_still_resumes(tmp_path, flags, monkeypatch, capsys):
    settings = flags("baseline", validation_file="", eval_steps=2, output_dir=tmp_path)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch_before_step(patch, 3, raise_system_exit)
        tiankong.train("baseline", **settings)
    [metrics] = run_command(capsys, "eval", tmp_path, SAMPLE / "test.jsonl", "--save")
    assert not (tmp_path / "metrics.json").exists()
    main(["report", str(tmp_path)])
    assert f"{metrics['accuracy']:.2f}" in capsys.readouterr().out

    assert tiankong.train("baseline", **settings)["train"]["best_step"] == 4
    log = (tmp_path / "train.log").read_text(encoding="utf-8")
    assert "resuming after step 2" in log
    assert "deleted 1 result(s)" in log
    assert read_evaluations(tmp_path) == []


def test_invalid_save_is_rejected(tmp_path, runs, backbone, capsys):
    run_directory, dev = shutil.copytree(runs / "com", tmp_path / "run"), SAMPLE / "dev.jsonl"
    for arguments, message in [
        ([backbone, dev], "requires a run directory"),
        ([run_directory, dev, "--context_chars", 5], "remove --context_chars"),
        ([run_directory, dev, tmp_path / "missing.jsonl"], "missing.jsonl"),
    ]:
        assert message in capture_error(capsys, "eval", *arguments, "--save")
    with filelock.FileLock(run_directory / ".tiankong.lock", timeout=0):
        assert "another run is writing" in capture_error(capsys, "eval", run_directory, dev, "--save")
    assert read_evaluations(run_directory) == []

    run_command(capsys, "eval", run_directory, dev, "--save")
    [saved_file] = run_directory.glob("evaluations/*")
    assert "is a file of the run" in capture_error(capsys, "predict", run_directory, dev, "--output", saved_file)


@pytest.mark.parametrize("name", TASK_NAMES)
def test_prediction_keeps_record_id(runs, name):
    rows = read_json_lines(get_sample_file(name, "dev"))[:3]
    rows = [{key: value for key, value in row.items() if key != "id"} for row in rows]
    predictions = tiankong.load(runs / name).predict([rows[0] | {"id": 0}, rows[1] | {"id": "b"}, rows[2]])
    assert [prediction.get("id", "absent") for prediction in predictions] == [0, "b", 2 if name == "qa" else "absent"]


@pytest.mark.parametrize("name", ["tag", "classify"])
def test_prediction_keeps_id_column(tmp_path, runs, name):
    (tmp_path / "rows.csv").write_text("ID,text\n007,您好\n", encoding="utf-8")
    assert tiankong.load(runs / name).predict(tmp_path / "rows.csv")[0]["id"] == "007"


def test_fewclue_submission_has_ids_and_answer_indices(tmp_path, runs, capsys):
    rows = build_fewclue_records()
    file, submission = write_records(tmp_path / "test.json", rows), tmp_path / "chidf_predict.json"
    predictions = run_command(capsys, "predict", runs / "com", file, "--submission", submission)
    assert read_json_lines(submission) == [
        {"id": row["id"], "answer": str(row["candidates"].index(prediction["answers"][0]))}
        for row, prediction in zip(rows, predictions, strict=True)
    ]


@pytest.mark.parametrize(
    ("fields", "message"),
    [({"id": None}, "the id None"), ({"id": 0}, "occurs twice"), ({"content": "好", "candidates": []}, "0 blank(s)")],
)
def test_invalid_fewclue_submission_is_rejected(tmp_path, runs, capsys, fields, message):
    first, second, *_ = build_fewclue_records()
    file = write_records(tmp_path / "test.json", [first, second | fields])
    error = capture_error(capsys, "predict", runs / "com", file, "--submission", tmp_path / "submission.json")
    assert "line 2" in error
    assert message in error
