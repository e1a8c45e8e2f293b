"""Unfinished runs of 0.4.0 and older releases resume as they began."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from support.data import fill_blanks, read_records
from support.models import create_test_model, patch_before_step, raise_system_exit
from support.saved_runs import copy_saved_run

import tiankong
from tiankong import TiankongError
from tiankong.artifacts.migrations import build_legacy_model, read_train_example_count


def update_settings(path, **settings):
    content = json.loads(Path(path).read_bytes())
    content["settings"] |= settings
    Path(path).write_text(json.dumps(content))


@pytest.mark.parametrize(("name", "setting"), [("qa", "length_penalty"), ("classify", "ngram_share")])
def test_load_and_repeated_resume_agree_on_implicit_settings(tmp_path, monkeypatch, name, setting):
    settings = copy_saved_run(tmp_path, monkeypatch, "format-1-text-tasks", name)
    assert getattr(tiankong.load(name).settings, setting) == 0
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch_before_step(patch, 2, raise_system_exit)
        tiankong.train(name, **settings)
    tiankong.train(name, **settings)
    assert json.loads(Path(name, "run.json").read_bytes())["settings"][setting] == 0


@pytest.mark.parametrize("has_best", [True, False])
@pytest.mark.parametrize(
    ("release", "name"), [("format-1-ngrams-and-penalty", "classify"), ("format-1", "fusion"), ("format-1", "com")]
)
def test_resume_keeps_labels_and_idioms_from_dev(tmp_path, monkeypatch, release, name, has_best):
    settings = copy_saved_run(tmp_path, monkeypatch, release, name)
    # With one training example, the saved labels and idioms are those that 0.4.0 took from the dev file.
    changes = {"max_train_samples": 1, "max_steps": 4}
    update_settings(f"{name}/run.json", **changes)
    if not has_best:
        shutil.rmtree(f"{name}/best")
    expected = {key: value.shape for key, value in torch.load(f"{name}/checkpoint.pt")["model"].items()}
    assert tiankong.train(name, **settings | changes)["train"]["steps"] == 4
    assert {key: value.shape for key, value in tiankong.load(name).state_dict().items()} == expected
    assert "resuming after step 2" in Path(name, "train.log").read_text(encoding="utf-8")


def test_legacy_idiom_vocabulary_excludes_raw_text(tmp_path, flags):
    (tmp_path / "raw.txt").write_text("\n".join(map(fill_blanks, read_records("train"))), encoding="utf-8")
    model, examples = create_test_model(
        "fusion", flags("fusion", raw_text_file=tmp_path / "raw.txt"), read_records("dev")[:1]
    )
    candidates = {idiom for options in examples[0].candidates for idiom in options}
    assert build_legacy_model(type(model), model.settings, examples, {}).vocabulary.index.keys() == candidates
    assert len(model.vocabulary) > len(candidates)


def test_resume_keeps_parameter_groups_and_inherits_no_settings(tmp_path, monkeypatch):
    settings = copy_saved_run(tmp_path, monkeypatch, "format-1-ngrams-and-penalty", "qa")
    shutil.copytree("qa/best", "source")
    update_settings("source/tiankong.json", simplify=True)
    changes = {"model_name_or_path": "source", "head_learning_rate": 0.5}
    update_settings("qa/run.json", **changes)
    assert tiankong.train("qa", **settings | changes)["train"]["steps"] == 4
    assert json.loads(Path("qa/run.json").read_bytes())["settings"]["simplify"] is False


def test_restart_rejects_best_model_of_older_release(tmp_path, monkeypatch):
    settings = copy_saved_run(tmp_path, monkeypatch, "format-1-text-tasks", "tag")
    Path("tag/checkpoint.pt").unlink()
    with pytest.raises(TiankongError, match="delete tag/best to restart"):
        tiankong.train("tag", **settings)
    shutil.rmtree("tag/best")
    assert tiankong.train("tag", **settings)["train"]["steps"] == 4


def test_train_example_count_falls_back_to_log(tmp_path):
    (tmp_path / "train.log").write_text("train: 520,711 examples, 648,920 blanks\n")
    for train_metrics, expected in [({}, 520_711), ({"examples": 7}, 7)]:
        (tmp_path / "metrics.json").write_text(json.dumps({"train": train_metrics}))
        assert read_train_example_count(tmp_path) == expected
