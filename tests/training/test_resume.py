"""Resuming an interrupted run."""

import os
import signal

import pytest
import torch
from support.data import ALL_TASKS, read_log
from support.models import patch_before_step, raise_system_exit, read_checkpoint_weights

import tiankong
from tiankong import TiankongError


def send_sigterm(_):
    os.kill(os.getpid(), signal.SIGTERM)


@pytest.mark.parametrize("name", ALL_TASKS)
def test_resume_matches_uninterrupted_run(tmp_path, flags, dropout_backbone, monkeypatch, name):
    settings = flags(name, model_name_or_path=dropout_backbone, max_train_samples=20, batch_size=8, max_steps=8)
    settings["logging_steps"] = 1
    reference = tmp_path / "uninterrupted"
    expected = tiankong.train(name, **settings, output_dir=reference)
    for interrupt, error_type, saved_step in [(raise_system_exit, SystemExit, 3), (send_sigterm, TiankongError, 5)]:
        resumed = tmp_path / interrupt.__name__
        with monkeypatch.context() as patch, pytest.raises(error_type):
            patch_before_step(patch, 4, interrupt)
            tiankong.train(name, **settings, output_dir=resumed)
        actual = tiankong.train(name, **settings, save_steps=2, output_dir=resumed)

        assert f"resuming after step {saved_step}" in (resumed / "train.log").read_text(encoding="utf-8")
        assert actual["dev"] == expected["dev"]
        torch.testing.assert_close(read_checkpoint_weights(resumed), read_checkpoint_weights(reference), rtol=0, atol=0)
        assert read_log(resumed) == read_log(reference)
