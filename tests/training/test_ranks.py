"""One training step on two ranks. All tests share one launch of support/rank_worker.py."""

import sys
from functools import partial

import pytest
import torch
from support import rank_worker
from support.custom_losses import (
    BATCH_LOSS_MODELS,
    EmbeddingPenalty,
    RandomEmbeddingPenalty,
    build_batch_loss_case,
    compute_reference_step,
)
from support.data import (
    ALL_TASKS,
    MODELS,
    build_varied_records,
    get_sample_file,
    read_json_lines,
    read_tagged_records,
)
from support.models import assert_same_gradients, make_backbone
from support.processes import run_on_two_ranks

from tiankong.runtime.distributed import DistributedContext

# By test id: the task, the overrides of its settings, and optionally a model class.
VARIANTS = {
    **{f"{name}-one-microbatch": (name, {}) for name in MODELS},
    **{f"{name}-microbatches": (name, {"max_tokens_per_pass": 70}) for name in ALL_TASKS},
    "negative-groups": ("comek", {"negative_group_size": 3}),
    "sample-negatives": ("com", {"negatives": "sample", "frozen_layers": 1}),
    "extra-negatives": ("com", {"extra_negatives": 5, "projection_reads": "both"}),
    "frozen-segment": ("comek", {"frozen_layers": 2}),
    "two-frozen-segments": ("fusion", {"frozen_layers": 4}),
    "whole-embedding-in-losses": ("com", {}, EmbeddingPenalty),
    "whole-embedding-in-batch-losses": ("com", {}, RandomEmbeddingPenalty),
}
BATCH_LOSS_VARIANTS = [(name, max_tokens) for name in BATCH_LOSS_MODELS for max_tokens in (0, 70)]
SIGNAL_STEP = 200


@pytest.fixture(scope="module")
def deep_flags(tmp_path_factory, flags):
    """Return `flags` for a backbone of three encoder segments: layer 0, layers 1 to 3 and layer 4."""
    return partial(flags, model_name_or_path=make_backbone(tmp_path_factory.mktemp("deep"), num_hidden_layers=5))


def build_case(flags, name, overrides, model_class=None):
    """Return the model, settings and records of a variant."""
    if name in MODELS:
        return model_class or name, flags(name, **overrides), build_varied_records()
    rows = read_tagged_records() if name in ("tag", "mlm") else read_json_lines(get_sample_file(name, "train"))[:7]
    overrides = overrides | {"max_seq_length": 24} | ({"mlm_probability": 0.4} if name == "mlm" else {})
    return name, flags(name, **overrides), rows


@pytest.fixture(scope="module")
def results(tmp_path_factory, deep_flags, forking_python):
    """Return the results of rank 0 and rank 1 by job."""
    cases = {key: build_case(deep_flags, *variant) for key, variant in VARIANTS.items()}
    for name, max_tokens in BATCH_LOSS_VARIANTS:
        cases[name, max_tokens] = build_batch_loss_case(name, deep_flags, max_tokens_per_pass=max_tokens)
    jobs = {key: partial(rank_worker.compute_steps_and_metrics, *case) for key, case in cases.items()}
    jobs["trace"] = partial(rank_worker.trace_gradient_reductions, *cases["com-one-microbatch"])
    jobs["sparsity error"] = partial(rank_worker.capture_sparsity_error, deep_flags("com"), build_varied_records())
    jobs["stop"] = partial(rank_worker.run_until_stopped, SIGNAL_STEP)
    directory = tmp_path_factory.mktemp("ranks")
    torch.save(jobs, directory / "jobs.pt")
    # Only the launcher is a fork: each rank needs a hash seed of its own, and `env` makes it a new interpreter.
    run_on_two_ranks(
        "--no-python", "env", sys.executable, "-m", "support.rank_worker", directory, python=forking_python
    )
    ranks = [torch.load(directory / f"rank{rank}.pt") for rank in (0, 1)]
    return {key: [rank[key] for rank in ranks] for key in jobs}


@pytest.mark.parametrize("variant", VARIANTS)
def test_two_ranks_match_one_process(results, deep_flags, variant):
    model, settings, rows = build_case(deep_flags, *VARIANTS[variant])
    settings["max_tokens_per_pass"] = 0
    expected = rank_worker.compute_steps_and_metrics(model, settings, rows, DistributedContext())
    first, second = results[variant]
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    for key in ("terms", "metrics"):
        torch.testing.assert_close(first[key], expected[key], rtol=1e-4, atol=1e-3)
    for gradients, expected_gradients in zip(first["gradients"], expected["gradients"], strict=True):
        zeros = {name: torch.zeros_like(gradient) for name, gradient in gradients.items()}
        torch.testing.assert_close(gradients, zeros | expected_gradients, rtol=1e-3, atol=1e-4)
    if VARIANTS[variant][0] in MODELS:
        assert [metrics["count"] for metrics in first["metrics"]] == [sum(len(row["candidates"]) for row in rows), 2]


@pytest.mark.parametrize(("name", "max_tokens"), BATCH_LOSS_VARIANTS)
def test_batch_losses_match_single_pass_reference(results, deep_flags, name, max_tokens):
    first, second = results[name, max_tokens]
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    for selection, terms, gradients in zip(rank_worker.STEP_SLICES, first["terms"], first["gradients"], strict=True):
        expected_terms, expected_gradients = compute_reference_step(*build_batch_loss_case(name, deep_flags), selection)
        assert {term: terms[term] for term in expected_terms} == pytest.approx(expected_terms, abs=1e-5)
        if name == "com" and selection.start == -1:  # a single blank with a single candidate has a constant loss
            assert all(gradient.abs().max() < 1e-5 for gradient in gradients.values())
        else:
            assert_same_gradients(gradients, expected_gradients)


def test_all_reduce_overlaps_backward_pass(results):
    for trace in results["trace"]:
        # The idiom rows and the head start before the encoder's backward pass, and each segment as soon as it is done.
        assert trace["finished_layer_counts"] == [0, 0, 1, 4, 5]


def test_only_embedding_rows_of_step_are_all_reduced(results):
    candidates = {idiom for row in build_varied_records() for options in row["candidates"] for idiom in options}
    for trace in results["trace"]:
        (idiom_count, hidden_size), (rows, *buckets) = trace["embedding_shape"], trace["shapes"]
        assert rows == (len(candidates), hidden_size)
        assert len(candidates) < idiom_count / 2
        assert sum(size for (size,) in buckets) <= trace["buffer_size"] - idiom_count * hidden_size


def test_embedding_gradient_missing_from_all_reduce_raises_on_all_ranks(results):
    first, second = results["sparsity error"]
    assert "wasn't all-reduced" in first
    assert second == first


def test_signal_to_one_rank_stops_all_ranks_at_same_step(results):
    first, second = results["stop"]
    assert first == second
    assert SIGNAL_STEP <= first <= SIGNAL_STEP + 50  # one second of the slower rank's steps
