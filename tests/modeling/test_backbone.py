"""Pre-1.6 checkpoints, transposed strides and untrained LM heads."""

import pickle
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.data import ALL_TASKS, SAMPLE
from support.legacy_checkpoints import save_legacy_copy

import tiankong
from tiankong import TiankongError
from tiankong.modeling.backbone import load_masked_lm

FORMATS = {"legacy": {"transposed": False}, "legacy_transposed": {}, "zip_transposed": {"zip_format": True}}


@pytest.mark.parametrize("format_name", FORMATS)
def test_checkpoint_loads_equal_contiguous_tied_parameters(tmp_path, backbone, format_name):
    source = str(save_legacy_copy(backbone, tmp_path / "model", **FORMATS[format_name]))
    model = load_masked_lm(source)
    torch.testing.assert_close(model.state_dict(), load_masked_lm(str(backbone)).state_dict(), rtol=0, atol=0)
    assert all(parameter.is_contiguous() for parameter in model.parameters())
    assert model.get_output_embeddings().weight is model.get_input_embeddings().weight
    assert model.name_or_path == source


@pytest.mark.parametrize("format_name", ["legacy", "legacy_transposed"])
@pytest.mark.parametrize("task", ALL_TASKS)
def test_training_from_legacy_checkpoint_matches_safetensors(tmp_path, flags, runs, backbone, task, format_name):
    source = save_legacy_copy(backbone, tmp_path / "model", **FORMATS[format_name])
    tiankong.train(task, **flags(task, model_name_or_path=source, output_dir=tmp_path / "run"))
    torch.testing.assert_close(tiankong.load(tmp_path / "run").state_dict(), tiankong.load(runs / task).state_dict())


class CreateFileOnLoad:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("container", ["legacy", "zip", "pickle"])
def test_malicious_checkpoint_is_rejected_without_running(tmp_path, backbone, container):
    checkpoint = save_legacy_copy(backbone, tmp_path / "model") / "pytorch_model.bin"
    payload = {"weight": CreateFileOnLoad(tmp_path / "marker")}
    if container == "pickle":  # the payload is read in place of the format's magic number
        checkpoint.write_bytes(pickle.dumps(payload))
    else:
        torch.save(payload, checkpoint, _use_new_zipfile_serialization=container == "zip")
    with pytest.raises(TiankongError, match="only tensors are loaded"):
        tiankong.load(checkpoint.parent)
    assert not (tmp_path / "marker").exists()


def test_checkpoint_cannot_set_attributes_on_torch_functions(tmp_path, backbone):
    checkpoint = save_legacy_copy(backbone, tmp_path / "model") / "pytorch_model.bin"
    checkpoint.write_bytes(b"ctorch._utils\n_rebuild_tensor_v2\n(Vmarker\nI1\ndb.")  # GLOBAL, then BUILD
    with pytest.raises(TiankongError, match="can't load the model"):
        tiankong.load(checkpoint.parent)
    assert not hasattr(torch._utils._rebuild_tensor_v2, "marker")


def save_perturbed_copy(backbone, output_directory, prefixes):
    """Add noise to the parameters under `prefixes`, as training would."""
    path = shutil.copytree(backbone, output_directory) / "model.safetensors"
    state_dict = load_file(backbone / path.name)
    for name in state_dict:
        if name.startswith(prefixes):
            state_dict[name] = state_dict[name] + 0.01 * torch.randn_like(state_dict[name])
    save_file(state_dict, path)
    return output_directory


def test_initial_head_under_trained_encoder_is_rejected_until_mlm_trains_it(tmp_path, flags, backbone):
    source = save_perturbed_copy(backbone, tmp_path / "renamed", ("bert.",))
    with pytest.raises(TiankongError, match="no trained LM head"):
        tiankong.load(source)
    for task in ("baseline", "fusion"):
        with pytest.raises(TiankongError, match="no trained LM head"):
            tiankong.train(task, **flags(task, model_name_or_path=source, output_dir=tmp_path / task))
    tiankong.train("mlm", **flags("mlm", model_name_or_path=source, output_dir=tmp_path / "mlm"))
    assert not load_masked_lm(str(tmp_path / "mlm")).config.untrained_lm_head


@pytest.mark.parametrize("prefixes", [(), ("bert.", "cls.")], ids=["random", "trained"])
def test_directory_name_does_not_mark_head_as_untrained(tmp_path, backbone, prefixes):
    source = save_perturbed_copy(backbone, tmp_path / "chinese-roberta-wwm-ext-large", prefixes)
    assert tiankong.load(source).evaluate(SAMPLE / "dev.jsonl")["count"] == 52
