"""Loading the model that a run saved."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support.data import ALL_TASKS, SAMPLE, get_sample_file, read_log
from support.models import read_checkpoint_weights

import tiankong
from tiankong import Baseline, CoM, TiankongError, flag


@pytest.mark.parametrize("name", ALL_TASKS)
def test_best_directory_is_self_contained(tmp_path, runs, name):
    run_directory = runs / name
    metrics = json.loads((run_directory / "metrics.json").read_bytes())
    copy = shutil.copytree(run_directory / "best", tmp_path / "copy")
    model = tiankong.load(copy, precision="fp32")
    assert model.evaluate(get_sample_file(name, "dev")) == metrics["dev"]
    assert [model.evaluate(get_sample_file(name, "test"))] == list(metrics["test"].values())
    torch.testing.assert_close(model.state_dict(), read_checkpoint_weights(run_directory), rtol=0, atol=0)
    stock_model = transformers.AutoModel.from_pretrained(copy)
    assert torch.equal(stock_model.embeddings.word_embeddings.weight, model.backbone.get_input_embeddings().weight)


class RegularizedCoM(CoM):
    class Settings(CoM.Settings):
        norm_weight: float = flag(0.5, "weight of the idiom vectors' norm")

    def losses(self, batch, idioms):
        return super().losses(batch, idioms) | {"norm": idioms[batch.gold].norm(dim=-1).sum()}


def test_subclass_trains_with_its_flag_and_loads_only_as_itself(tmp_path, flags):
    metrics = tiankong.train(RegularizedCoM, **flags("com", norm_weight=2, output_dir=tmp_path))
    record = read_log(tmp_path)[0]
    assert record["loss"] == pytest.approx(sum(record["terms"].values()) + record["terms"]["norm"])
    assert RegularizedCoM.load(tmp_path, precision="fp32").evaluate(SAMPLE / "dev.jsonl") == metrics["dev"]
    for load_model in (tiankong.load, CoM.load):
        with pytest.raises(TiankongError, match=r"holds .*RegularizedCoM"):
            load_model(tmp_path)


def test_newer_format_version_is_rejected(tmp_path, runs):
    metadata_file = shutil.copytree(runs / "com/best", tmp_path / "best") / "tiankong.json"
    metadata_file.write_text(json.dumps(json.loads(metadata_file.read_bytes()) | {"format_version": 99}))
    with pytest.raises(TiankongError, match=r"version\D+99"):
        tiankong.load(metadata_file.parent)


def test_untrained_lm_head_is_rejected(tmp_path, flags, backbone):
    headless = shutil.copytree(backbone, tmp_path / "headless")
    state = load_file(backbone / "model.safetensors")
    save_file({name: state[name] for name in state if name.startswith("bert.")}, headless / "model.safetensors")
    tiankong.train("com", **flags("com", model_name_or_path=headless, max_steps=1, output_dir=tmp_path / "com"))
    with pytest.raises(TiankongError, match="no trained LM head"):
        Baseline.load(headless)
    with pytest.raises(TiankongError, match="no trained LM head"):
        tiankong.train("baseline", **flags("baseline", model_name_or_path=tmp_path / "com", output_dir=tmp_path / "b"))
