"""The GPU optimizations with simulated kernels, and the start-up check with wrong ones."""

import json
import os
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from simulated_gpu import simulate_gpu
from support.data import ALL_TASKS, build_varied_records, get_sample_file, read_log
from support.models import assert_same_gradients, create_test_model, make_backbone
from support.processes import run_on_two_ranks
from torch import nn

import tiankong
from tiankong import CoM, TiankongError
from tiankong.core.acceleration import enable_optimizations, list_supported_optimizations
from tiankong.data.batching import move_to_device
from tiankong.modeling import cuda_graphs, layer
from tiankong.modeling.attention import attend_varlen
from tiankong.modeling.encoder import PackedEncoder
from tiankong.runtime.distributed import DistributedContext
from tiankong.training.train_step import TrainStep

CONTEXT = DistributedContext()
ALL_BUT_COMPILE = ["flash_attention", "fused_qkv", "cuda_graphs", "projection_graphs"]


@pytest.fixture(autouse=True)
def simulated_gpu():
    with simulate_gpu():
        yield


def read_losses(run_directory):
    return [record["loss"] for record in read_log(run_directory) if "loss" in record]


def read_optimizations(run_directory):
    return json.loads((run_directory / "run.json").read_bytes())["optimizations"]


def enable_for_training(model):
    return enable_optimizations(model, CONTEXT, token_count=0, has_backward=True)


@pytest.mark.parametrize("name", ALL_TASKS)
def test_fixed_shapes_change_no_loss_or_gradient(flags, name):
    """Small microbatches also give CoMEK two live encoder calls, and recomputed chunks."""
    rows, results = get_sample_file(name, "dev"), []
    for optimizations in ("none", "auto"):
        settings = flags(name, optimizations=optimizations, max_tokens_per_pass=300)
        model, examples = create_test_model(name, settings, rows)
        assert ("cuda_graphs" in enable_for_training(model)) == (optimizations == "auto")
        train_step = TrainStep(model, CONTEXT)
        for batch in (examples[:3], examples[:8]):
            train_step.clear_gradients()
            terms = train_step.accumulate_gradients(model.build_step(batch, CONTEXT, 0), 0)
        named = model.named_parameters()
        results.append((terms, {key: torch.zeros_like(p) if p.grad is None else p.grad for key, p in named}))
    torch.testing.assert_close(results[1][0], results[0][0], rtol=1e-4, atol=1e-4)
    assert_same_gradients(results[1][1], results[0][1])


@pytest.mark.parametrize("name", ALL_TASKS)
def test_step_and_scoring_never_read_device_values(flags, name):
    """The meta device has no values, and rejects an operator whose input stayed on the CPU."""
    model, examples = create_test_model(name, flags(name), get_sample_file(name, "dev"))
    device = model.to("meta").device
    if name == "classify":  # read once for each file, not for each microbatch
        model.thresholds = torch.full([len(model.labels)], 0.5)
    model.encoder = PackedEncoder(model.backbone.base_model, model.max_length, ["flash_attention", "fused_qkv"])
    step = move_to_device(model.build_step(examples[:8], CONTEXT, 0), device)
    with patch("torch.autocast", lambda *_, **__: nullcontext()):  # it has no meta device type
        shared = model.compute_shared_rows(step.shared.chunks[0]) if step.shared else None
        sum(model.losses(step.microbatches[0], shared).values()).backward()
        scorer = model.eval().build_scorer(examples[:8])
        [batch] = move_to_device(scorer.build_plan(range(8)), device).microbatches
        assert model(batch, scorer.shared).is_meta
    assert model.backbone.get_input_embeddings().weight.grad.is_meta


@pytest.mark.parametrize(("name", "frozen_layers"), [("comek", 0), ("fusion", 1), ("qa", 0)])
def test_optimized_run_and_predictions_match_plain_ones(tmp_path, flags, name, frozen_layers):
    for optimizations in ("none", "auto"):
        settings = flags(name, optimizations=optimizations, logging_steps=1, frozen_layers=frozen_layers)
        metrics = tiankong.train(name, **settings, output_dir=tmp_path / optimizations)
    assert read_optimizations(tmp_path / "none") == []
    assert read_optimizations(tmp_path / "auto") == ALL_BUT_COMPILE[: 4 if name == "comek" else 3]
    assert read_losses(tmp_path / "auto") == pytest.approx(read_losses(tmp_path / "none"), rel=1e-3)
    model = tiankong.load(tmp_path / "auto", precision="fp32", max_tokens_per_pass=200)
    assert "cuda_graphs" in model.encoder.optimizations
    assert model.evaluate(get_sample_file(name, "dev")) == metrics["dev"]


def attend_across_sequences(query, key, value, cu_seqlens, max_length, *options):
    return attend_varlen(query, key, value, cu_seqlens[[0, -1]], len(query), *options)


def attend_with_wrong_gradient(query, key, value, *options):
    return attend_varlen(2 * query - query.detach(), key, value, *options)


def attend_with_fixed_seed(*arguments):
    torch.manual_seed(0)
    return attend_varlen(*arguments)


def raise_kernel_error(*_):
    raise RuntimeError("no kernel image is available\nfor this device")


@pytest.mark.parametrize(
    ("kernel", "cause"),
    [
        (attend_across_sequences, "the output 0 of round 0 has a relative error"),
        (raise_kernel_error, "RuntimeError: no kernel"),
    ],
)
def test_run_with_faulty_kernel_matches_plain_run(tmp_path, flags, dropout_backbone, monkeypatch, kernel, cause):
    settings = flags("com", model_name_or_path=dropout_backbone, logging_steps=1)
    tiankong.train("com", **settings, optimizations="none", output_dir=tmp_path / "plain")
    monkeypatch.setattr(layer, "attend_varlen", kernel)
    tiankong.train("com", **settings, output_dir=tmp_path / "faulty")
    [line] = [
        line for line in (tmp_path / "faulty/train.log").read_text().splitlines() if "flash_attention is off" in line
    ]
    assert cause in line
    assert read_optimizations(tmp_path / "faulty") == ["fused_qkv", "projection_graphs"]
    assert read_losses(tmp_path / "faulty") == pytest.approx(read_losses(tmp_path / "plain"), rel=1e-4)


def overwrite_gradients(gradients, results):
    torch._foreach_copy_(gradients, results)


@pytest.mark.parametrize(
    ("target", "attribute", "replacement", "disabled"),
    [
        (layer, "attend_varlen", attend_with_wrong_gradient, {"flash_attention", "cuda_graphs"}),
        (layer, "attend_varlen", attend_with_fixed_seed, {"flash_attention", "cuda_graphs"}),
        (torch, "_foreach_add_", overwrite_gradients, {"cuda_graphs", "projection_graphs"}),
        (
            cuda_graphs,
            "alias_parameter",
            lambda p: nn.Parameter(p.detach().clone()),
            {"cuda_graphs", "projection_graphs"},
        ),
        (cuda_graphs, "capture_graph", raise_kernel_error, {"cuda_graphs", "projection_graphs"}),
    ],
    ids=["wrong gradient", "dropout ignores the seed", "no accumulation", "stale weights", "capture fails"],
)
def test_check_disables_only_the_faulty_optimization(
    flags, dropout_backbone, monkeypatch, target, attribute, replacement, disabled
):
    model, _ = create_test_model("com", flags("com", model_name_or_path=dropout_backbone), build_varied_records())
    if replacement is attend_with_fixed_seed:  # the embeddings' dropout comes before the kernel
        model.backbone.base_model.embeddings.dropout.p = 0.0
    monkeypatch.setattr(target, attribute, replacement)
    assert set(ALL_BUT_COMPILE) - set(enable_for_training(model)) == disabled


def test_missing_compiler_disables_only_compilation(flags, monkeypatch):
    model, _ = create_test_model("com", flags("com"), build_varied_records())
    monkeypatch.setattr(layer, "compile_layer", lambda: raise_kernel_error)
    assert enable_optimizations(model, CONTEXT, token_count=10**9, has_backward=True) == ALL_BUT_COMPILE


def test_check_leaves_parameters_and_random_state_unchanged(flags, dropout_backbone):
    model, _ = create_test_model("com", flags("com", model_name_or_path=dropout_backbone), build_varied_records())
    state, random_state = {name: tensor.clone() for name, tensor in model.state_dict().items()}, torch.get_rng_state()
    assert enable_for_training(model) == ALL_BUT_COMPILE
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_gradient_buffer_does_not_decay_constant_rotary_table(tmp_path, flags):
    settings = flags("com", model_name_or_path=make_backbone(tmp_path, "roformer"), weight_decay=0.5)
    model, examples = create_test_model("com", settings, build_varied_records())
    assert enable_for_training(model) == ["projection_graphs"]
    table = model.backbone.base_model.encoder.embed_positions.weight
    expected = table.detach().clone()
    TrainStep(model, CONTEXT).run(model.build_step(examples, CONTEXT, 0), 0, 1.0)
    assert torch.equal(table, expected)


class BatchNormalized(CoM):
    def build_projection(self, hidden_size):
        return nn.BatchNorm1d(hidden_size)


def test_check_protects_user_modules_that_an_optimization_would_change(tmp_path, flags):
    tiankong.train(BatchNormalized, **flags("com", max_steps=1, output_dir=tmp_path))
    assert read_optimizations(tmp_path) == ALL_BUT_COMPILE[:3]
    model, _ = create_test_model("baseline", flags("baseline"), build_varied_records())
    model.backbone.base_model.encoder.layer[0].attention.self.value.register_forward_hook(lambda *call: -call[2])
    assert enable_for_training(model) == ["flash_attention", "cuda_graphs"]


def test_flag_selects_optimizations_by_name(flags):
    model, _ = create_test_model("com", flags("com", optimizations="fused_qkv,cuda_graphs"), build_varied_records())
    assert enable_for_training(model) == ["fused_qkv"]
    with pytest.raises(TiankongError, match="--optimizations must be auto, none, or"):
        tiankong.train("com", optimizations="flash")


@pytest.mark.parametrize(
    ("capability", "precision", "expected"),
    [((6, 1), "fp32", False), ((7, 5), "fp16", False), ((9, 0), "fp32", False), ((8, 0), "bf16", True)],
)
def test_flash_attention_needs_ampere_and_half_precision(monkeypatch, capability, precision, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert ("flash_attention" in list_supported_optimizations(torch.device("cuda"), precision)) == expected
    assert list_supported_optimizations(torch.device("cpu"), precision) == []


def test_fault_on_one_rank_disables_the_optimization_on_both(tmp_path, flags, forking_python):
    settings = flags("comek", logging_steps=1)
    (tmp_path / "settings.json").write_text(json.dumps(settings, default=str))
    run_on_two_ranks(__file__, tmp_path, python=forking_python)
    tiankong.train("comek", **settings, optimizations="none", output_dir=tmp_path / "plain")
    for kernel in (attend_varlen, attend_across_sequences, raise_kernel_error):
        run_directory, is_faulty = tmp_path / kernel.__name__, kernel is not attend_varlen
        assert ("flash_attention is off: on rank 1" in (run_directory / "train.log").read_text()) == is_faulty
        assert ("cuda_graphs" in read_optimizations(run_directory)) != is_faulty
        assert read_losses(run_directory) == pytest.approx(read_losses(tmp_path / "plain"), rel=1e-3)


def run_rank(directory):
    for kernel in (attend_varlen, attend_across_sequences, raise_kernel_error):
        layer.attend_varlen = kernel if os.environ["RANK"] == "1" else attend_varlen
        settings = json.loads((directory / "settings.json").read_bytes())
        with simulate_gpu():
            tiankong.train("comek", **settings, output_dir=directory / kernel.__name__)


if __name__ == "__main__":
    run_rank(Path(sys.argv[1]))
