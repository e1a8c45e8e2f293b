"""Runs saved in each released format load, predict and resume."""

from pathlib import Path

import pytest
from support.saved_runs import SAVED_RUNS, copy_saved_run, read_expected

import tiankong

RUNS = [(path.name, name) for path in sorted(SAVED_RUNS.glob("format-*")) for name in read_expected(path.name)]


def flatten_values(value):
    """Return the leaves of nested dicts and lists, since pytest.approx rejects nesting."""
    children = value.values() if isinstance(value, dict) else value if isinstance(value, list) else None
    return [value] if children is None else [leaf for child in children for leaf in flatten_values(child)]


@pytest.mark.parametrize(("release", "name"), RUNS)
def test_saved_run_matches_recorded_predictions_and_resumes(tmp_path, monkeypatch, release, name):
    settings, record = copy_saved_run(tmp_path, monkeypatch, release, name), read_expected(release)[name]
    predictions = tiankong.load(name, precision="fp32").predict("passages.jsonl")
    if "probabilities" in record:
        predictions = [prediction["probabilities"][0] for prediction in predictions]
    expected = record.get("probabilities") or record["predictions"]
    assert flatten_values(predictions) == pytest.approx(flatten_values(expected), abs=1e-4)
    assert tiankong.train(name, **settings)["train"]["steps"] == 4
    assert "resuming after step 2" in Path(name, "train.log").read_text(encoding="utf-8")


def test_saved_run_resumes_with_a_column_flag_that_it_predates(tmp_path, monkeypatch):
    settings = copy_saved_run(tmp_path, monkeypatch, "format-1-text-tasks", "tag")
    tiankong.train("tag", **settings, text_column="text")
    assert "resuming after step 2" in Path("tag", "train.log").read_text(encoding="utf-8")
