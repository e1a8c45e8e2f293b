"""Recovery from SIGKILL, a full disk, and corrupt or modified files."""

import os
import resource
import shutil
import sys
from importlib import import_module
from pathlib import Path

import pytest
import torch
from support.data import ROOT, read_losses
from support.models import patch_before_step, raise_system_exit, read_checkpoint_weights
from support.processes import run_successfully, to_arguments
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import tiankong
from tiankong import TiankongError
from tiankong.io.files import restore_directory


@pytest.fixture
def interrupted(tmp_path, flags, backbone, monkeypatch):
    """Return the settings of a run that crashed after its checkpoint at step 2."""
    copy = shutil.copytree(backbone, tmp_path / "backbone")
    settings = flags("tag", model_name_or_path=copy, eval_steps=2, logging_steps=1, output_dir=tmp_path / "run")
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch_before_step(patch, 3, raise_system_exit)
        tiankong.train("tag", **settings, report_to="tensorboard")
    return settings


def read_saved_files(run_directory):
    return {path: path.read_bytes() for path in [run_directory / "checkpoint.pt", *(run_directory / "best").iterdir()]}


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_two_ranks_resume_after_sigkill_of_rank_and_launcher(forking_python):
    table = run_successfully(forking_python, ROOT / "checks/kills.py", "--tasks", "tag", "--kills", 2).stdout
    task, process_count, kill_count, _, is_identical = table.splitlines()[-1].strip("| ").split(" | ")
    assert (task, process_count, kill_count, is_identical) == ("tag", "2", "2", "yes")


def test_resume_with_another_hash_seed_matches_uninterrupted_run(tmp_path, interrupted, forking_python):
    """The processes of the SIGKILL test are forks, which share one hash seed."""
    run_successfully(forking_python, "-m", "tiankong", "train", "tag", *to_arguments(interrupted))
    tiankong.train("tag", **interrupted | {"output_dir": tmp_path / "uninterrupted"})
    assert "resuming after step 2" in (tmp_path / "run/train.log").read_text(encoding="utf-8")
    weights = [read_checkpoint_weights(tmp_path / name) for name in ("run", "uninterrupted")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_best_directory_is_restored_after_kill_between_renames(interrupted):
    run_directory = interrupted["output_dir"]
    expected = read_saved_files(run_directory)
    (run_directory / "best").rename(run_directory / ".best.old")
    assert restore_directory(run_directory / "best").exists()
    assert read_saved_files(run_directory) == expected


@pytest.mark.parametrize("max_bytes", [300, 60_000, 500_000], ids=["log", "model", "checkpoint"])
def test_full_disk_is_reported_and_preserves_saved_files(interrupted, max_bytes, capsys, monkeypatch):
    run_directory = interrupted["output_dir"]
    expected, limits = read_saved_files(run_directory), resource.getrlimit(resource.RLIMIT_FSIZE)
    # With a score that can't be exceeded, the run skips best/ and writes the checkpoint.
    best = {"step": 2, "dev": {"span_f1": 101 if max_bytes > 100_000 else -1, "count": 34}}
    with monkeypatch.context() as patch, pytest.raises((TiankongError, OSError), match="File too large"):
        patch.setattr("tiankong.artifacts.run_directory.RunDirectory.read_best_metadata", lambda _: best)
        patch_before_step(patch, 2, lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, limits[1])))
        try:
            tiankong.train("tag", **interrupted)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "Traceback" not in capsys.readouterr().err
    assert read_saved_files(run_directory) == expected
    assert tiankong.train("tag", **interrupted)["train"]["steps"] == 4


@pytest.mark.parametrize("corruption", ["truncation", "bit flip"])
def test_corrupt_checkpoint_is_reported_and_best_model_loads(interrupted, corruption):
    run_directory = interrupted["output_dir"]
    path = run_directory / "checkpoint.pt"
    content = bytearray(path.read_bytes())
    content[content.index(read_checkpoint_weights(run_directory)["head.weight"].numpy().tobytes())] ^= 1
    path.write_bytes(content[: len(content) // 2] if corruption == "truncation" else content)
    with pytest.raises(TiankongError, match=r"checkpoint\.pt is damaged"):
        tiankong.train("tag", **interrupted)
    assert tiankong.load(run_directory).predict(["好"])


class PicklePayload:
    """Creates the directory `path` if it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_loading_checkpoint_or_model_executes_no_code(tmp_path, interrupted):
    run_directory, marker = interrupted["output_dir"], tmp_path / "marker"
    torch.save({"format_version": 1, "model": PicklePayload(marker)}, run_directory / "checkpoint.pt")
    with pytest.raises(TiankongError, match="damaged"):
        tiankong.train("tag", **interrupted)
    (run_directory / "best/model.safetensors").unlink()
    torch.save({"weight": PicklePayload(marker)}, run_directory / "best/pytorch_model.bin")
    with pytest.raises(TiankongError, match="can't load the model"):
        tiankong.load(run_directory)
    assert not marker.exists()


def test_resume_detects_modified_backbone(interrupted):
    path = Path(interrupted["model_name_or_path"], "tokenizer.json")
    path.write_bytes(path.read_bytes().replace("我".encode(), "龘".encode()))
    with pytest.raises(TiankongError, match="backbone has changed since"):
        tiankong.train("tag", **interrupted)


def test_resume_detects_modified_model_code(tmp_path, flags, monkeypatch):
    for version in (1, 2):
        source = f"import tiankong\nclass Custom(tiankong.Tagger):\n    size = {version}\n"
        (tmp_path / f"custom_tagger{version}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    settings = flags("tag", output_dir=tmp_path / "run")
    tiankong.train(import_module("custom_tagger1").Custom, **settings)
    with pytest.raises(TiankongError, match="source code for Custom"):
        tiankong.train(import_module("custom_tagger2").Custom, **settings)


def test_tensorboard_has_each_step_once_after_resume(interrupted):
    tiankong.train("tag", **interrupted, report_to="tensorboard")
    events = EventAccumulator(str(interrupted["output_dir"] / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("loss")] == [1, 2, 3, 4]
    assert [event.value for event in events.Scalars("loss")] == pytest.approx(read_losses(interrupted["output_dir"]))
    assert [event.step for event in events.Scalars("dev/span_f1")] == [2, 4]
