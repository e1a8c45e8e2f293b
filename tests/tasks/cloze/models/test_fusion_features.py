"""Fusion's stage on cached features, and training on raw text alone."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from simulated_gpu import simulate_gpu
from support.data import SAMPLE, fill_blanks, read_log, read_records
from support.models import (
    assert_same_gradients,
    compute_step_gradients,
    create_test_model,
    patch_before_step,
    raise_system_exit,
    read_checkpoint_weights,
    take_gradients,
)
from support.processes import run_on_two_ranks

import tiankong
from tiankong import Suggester, TiankongError
from tiankong.core import feature_cache
from tiankong.runtime.distributed import DistributedContext
from tiankong.tasks.cloze.data.download import complete_flags
from tiankong.tasks.cloze.models.fusion_mining import exclude_labeled_blanks
from tiankong.training import run
from tiankong.training.train_step import TrainStep


@pytest.fixture
def raw_flags(flags, tmp_path):
    """Return the settings of a run with no labeled file, on a directory of text."""
    (tmp_path / "text").mkdir()
    (tmp_path / "text" / "a.txt").write_text("\n".join(map(fill_blanks, read_records("train"))), encoding="utf-8")
    paths = {"raw_text_file": tmp_path / "text", "cache_dir": tmp_path / "cache", "output_dir": tmp_path / "run"}
    return flags("fusion", train_file=(), validation_file="", max_steps=0, cached_batch_size=64, **paths)


def build_cached_stage(settings):
    model, _ = create_test_model("fusion", settings, read_records("train")[:1])
    stages = model.build_stages([], [])
    model.calibrate(stages, DistributedContext())
    return model, stages[0]


def spy_on_encoding(monkeypatch, max_calls=None):
    """Return a list that gets the prompt count of each encoded shard."""
    counts, encode_prompts = [], feature_cache.encode_prompts

    def encode_and_count(model, prompts, pool):
        if len(counts) == max_calls:
            raise SystemExit
        counts.append(len(prompts))
        return encode_prompts(model, prompts, pool)

    monkeypatch.setattr(feature_cache, "encode_prompts", encode_and_count)
    return counts


def test_cached_step_matches_encoded_step(raw_flags):
    model, stage = build_cached_stage(raw_flags | {"context_chars": 12})
    model.backbone.requires_grad_(False)
    model.residuals.data.normal_()
    passages, context = stage.examples[:20], DistributedContext()
    expected_terms, expected_gradients = compute_step_gradients(model, passages)
    stage.features.fill_cache(passages, context)
    terms = TrainStep(model, context).accumulate_gradients(stage.features.build_step(passages, context, 0), 0)
    torch.testing.assert_close(terms["table"], expected_terms["table"], rtol=1e-3, atol=0)
    for name, gradient in take_gradients(model).items():
        assert (gradient - expected_gradients[name]).norm() < 0.01 * gradient.norm(), name  # the features are float16


def test_ranks_split_a_cached_step(raw_flags):
    model, stage = build_cached_stage(raw_flags)
    passages, train_step = stage.examples[:9], TrainStep(model, DistributedContext())
    stage.features.fill_cache(passages, DistributedContext())
    gradients = []
    for size in (1, 2):
        for rank in range(size):
            train_step.accumulate_gradients(stage.features.build_step(passages, DistributedContext(rank, size), 0), 0)
        gradients.append(take_gradients(model))
    assert_same_gradients(*gradients)


def test_capped_blanks_leave_the_frequency_weight_unchanged(raw_flags):
    for cap, has_gradient in [(2, False), (0, True)]:
        model, stage = build_cached_stage(raw_flags | {"max_blanks_per_idiom": cap})
        assert bool(compute_step_gradients(model, stage.examples[:8])[1]["log_weights"][2]) == has_gradient


def test_encoding_resumes_and_is_shared(raw_flags, monkeypatch):
    model, stage = build_cached_stage(raw_flags)
    monkeypatch.setattr(feature_cache, "SHARD_SIZE", 16)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        spy_on_encoding(patch, max_calls=2)
        stage.features.fill_cache(stage.examples[:50], DistributedContext())
    _, stage = build_cached_stage(raw_flags | {"table": "dictionary", "seed": 1})
    counts = spy_on_encoding(monkeypatch)
    stage.features.fill_cache(stage.examples[:50], DistributedContext())
    assert counts == [16, 2]
    size = sum(path.stat().st_size for path in stage.features.cache.directory.iterdir())
    assert size == 50 * (8 + 2 * 4 * model.backbone.config.hidden_size)


def test_deleted_cache_is_an_error(raw_flags):
    _, stage = build_cached_stage(raw_flags)
    stage.features.fill_cache(stage.examples[:4], DistributedContext())
    shutil.rmtree(stage.features.cache.directory)
    with pytest.raises(TiankongError, match="was deleted during the run"):
        stage.features.build_step(stage.examples[:4], DistributedContext(), 0)


def test_raw_text_alone_trains_the_head_and_holds_out_dev(raw_flags, backbone):
    metrics = tiankong.train("fusion", **raw_flags | {"weight_decay": 0.1})
    model = tiankong.load(raw_flags["output_dir"])
    assert metrics["train"]["examples"] == 0
    assert metrics["dev"]["count"] > 0
    assert model.residuals.any(1).all()
    torch.testing.assert_close(model.backbone.state_dict(), model.load_backbone(str(backbone))[0].state_dict())
    assert set(model.vocabulary.index) <= {idiom for row in read_records("train") for idiom in row["groundTruth"]}


def test_whole_dictionary_is_suggested(raw_flags):
    (raw_flags["raw_text_file"] / "a.txt").write_text(fill_blanks(read_records("train")[0]), encoding="utf-8")
    tiankong.train("fusion", **raw_flags)
    suggester = Suggester(tiankong.load(raw_flags["output_dir"]))
    entries = json.loads((SAMPLE / "idiom.json").read_bytes())
    assert len(suggester.model.vocabulary) < len(entries)
    suggestions = suggester.suggest("他__地说。", top=1000)[0]
    assert {row["idiom"]: row["explanation"] for row in suggestions} == {e["word"]: e["explanation"] for e in entries}
    with pytest.raises(TiankongError, match="not in the model's idiom vocabulary"):
        suggester.nearest(suggester.words[-1])


@pytest.mark.parametrize("stop_step", [1, 3, 4], ids=["in the cached stage", "between the stages", "in fine-tuning"])
def test_resume_matches_uninterrupted_run(raw_flags, flags, tmp_path, monkeypatch, stop_step):
    settings = raw_flags | {"train_file": flags("fusion")["train_file"], "max_steps": 2, "cached_batch_size": 512}
    settings |= {"save_steps": 1}
    tiankong.train("fusion", **settings | {"output_dir": tmp_path / "whole"})
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch_before_step(patch, stop_step, raise_system_exit)
        tiankong.train("fusion", **settings)
    shutil.rmtree(settings["cache_dir"])
    tiankong.train("fusion", **settings)
    weights = read_checkpoint_weights(tmp_path / "run")
    torch.testing.assert_close(weights, read_checkpoint_weights(tmp_path / "whole"), rtol=0, atol=0)
    torch.testing.assert_close(*(tiankong.load(tmp_path / name).state_dict() for name in ("run", "whole")))
    initial = tiankong.Fusion.load_backbone(str(settings["model_name_or_path"]))[0].state_dict()
    name = "bert.encoder.layer.0.output.dense.weight"
    assert not torch.equal(weights[f"backbone.{name}"], initial[name])


def test_best_model_interpolates_the_labeled_stage(raw_flags, flags, tmp_path, monkeypatch):
    files = {"train_file": flags("fusion")["train_file"], "test_file": SAMPLE / "dev.jsonl"}
    settings = raw_flags | files | {"max_steps": 2, "cached_batch_size": 512, "eval_steps": 1, "learning_rate": 0.01}
    tested_states, evaluate_test_sets = [], run._evaluate_test_sets

    def record_and_evaluate(trainer, splits):
        tested_states.append(trainer.model.state_dict())
        return evaluate_test_sets(trainer, splits)

    monkeypatch.setattr(run, "_evaluate_test_sets", record_and_evaluate)
    tiankong.train("fusion", **settings | {"output_dir": tmp_path / "end"}, interpolation_ratio=1)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch_before_step(patch, 3, raise_system_exit)
        tiankong.train("fusion", **settings, interpolation_ratio=0.25)
    start = read_checkpoint_weights(tmp_path / "run")
    tiankong.train("fusion", **settings, interpolation_ratio=0.25)
    end = read_checkpoint_weights(tmp_path / "end")
    torch.testing.assert_close(read_checkpoint_weights(tmp_path / "run"), end, rtol=0, atol=0)
    expected = {name: 0.75 * start[name] + 0.25 * end[name] for name in end}
    assert not torch.allclose(expected["residuals"], end["residuals"])
    torch.testing.assert_close(tiankong.load(tmp_path / "run").state_dict(), expected)
    torch.testing.assert_close(tested_states[-1], expected)


def test_cuda_graphs_fine_tune_the_backbone_after_the_cached_stage(raw_flags, flags, tmp_path):
    settings = raw_flags | {"train_file": flags("fusion")["train_file"], "max_steps": 1, "cached_epochs": 0.1}
    with simulate_gpu():
        tiankong.train("fusion", **settings)
    assert "cuda_graphs" in json.loads((tmp_path / "run" / "run.json").read_bytes())["optimizations"]
    initial = tiankong.Fusion.load_backbone(str(settings["model_name_or_path"]))[0].state_dict()
    name = "bert.encoder.layer.0.output.dense.weight"
    assert not torch.equal(read_checkpoint_weights(tmp_path / "run")[f"backbone.{name}"], initial[name])


def test_two_ranks_match_one(raw_flags, flags, tmp_path, forking_python):
    settings = raw_flags | {"train_file": flags("fusion")["train_file"], "max_steps": 1, "cached_epochs": 1}
    arguments = [f"--{name}={value}" for name, value in settings.items()]
    run_on_two_ranks("-m", "tiankong", "train", "fusion", *arguments, "--logging_steps=1", python=forking_python)
    tiankong.train("fusion", **settings | {"output_dir": tmp_path / "one"}, logging_steps=1)
    losses = [[row["loss"] for row in read_log(tmp_path / name) if "loss" in row] for name in ("run", "one")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)


def test_threshold_excludes_held_out_blanks_that_are_labeled(raw_flags):
    model, _ = build_cached_stage(raw_flags)
    held_out = list(model.corpus.held_out)
    assert exclude_labeled_blanks(held_out, held_out[:3]) == exclude_labeled_blanks(held_out, [])[3:]


def test_raw_text_makes_labeled_files_optional(tmp_path):
    provided = {"raw_text_file": ["raw.txt"]}
    assert complete_flags(provided, tmp_path, backbone="unused", needs_idioms=False) == provided
    completed = complete_flags(provided, SAMPLE, backbone="unused", needs_idioms=False)
    assert completed["train_file"] == SAMPLE / "train.jsonl"
    assert tiankong.Fusion.Settings.create({"train_file": [""]}).train_file == ()


def test_raw_text_without_dictionary_or_epochs_is_rejected(raw_flags):
    with pytest.raises(TiankongError, match="requires --idiom_dir"):
        tiankong.train("fusion", **raw_flags | {"idiom_dir": ""})
    with pytest.raises(TiankongError, match="--cached_epochs or --raw_epochs"):
        replace(tiankong.Fusion.Settings.create(raw_flags), cached_epochs=0)
