"""`batch_losses` in one process. test_ranks.py has the cases for two ranks."""

import pytest
import torch
from support.custom_losses import BATCH_LOSS_MODELS, BlankUniformity, build_batch_loss_case, compute_reference_step
from support.data import read_log
from support.models import assert_same_gradients, compute_step_gradients, create_test_model

import tiankong
from tiankong import flag
from tiankong.runtime.distributed import DistributedContext


@pytest.mark.parametrize("name", BATCH_LOSS_MODELS)
@pytest.mark.parametrize("max_tokens", [0, 100, 1])
def test_value_and_gradient_match_single_pass_reference(flags, name, max_tokens):
    case = build_batch_loss_case(name, flags, max_tokens_per_pass=max_tokens)
    model, examples = create_test_model(*case)
    step = model.build_step(examples, DistributedContext(), 0)
    assert (len(step.microbatches) > 1) == (max_tokens > 0)
    terms, gradients = compute_step_gradients(model, examples)
    expected_terms, expected_gradients = compute_reference_step(*case, slice(None))
    assert {term: terms[term].item() / step.item_count for term in expected_terms} == pytest.approx(
        expected_terms, abs=1e-5
    )
    assert_same_gradients(gradients, expected_gradients)


@pytest.mark.parametrize("name", BATCH_LOSS_MODELS)
def test_gradient_matches_finite_difference_with_dropout(flags, dropout_backbone, name):
    """The cached forward pass and the recomputed one must draw the same dropout masks."""
    case = build_batch_loss_case(name, flags, model_name_or_path=dropout_backbone, max_tokens_per_pass=70)
    model, examples = create_test_model(*case)
    batch_terms = model.compute_reference_terms(examples)
    model.get_loss_weight = lambda term: 1.0 if term in batch_terms else 1e-3  # so that the batch terms dominate
    gradients = compute_step_gradients(model, examples)[1]
    assert model.backbone.training
    norm, epsilon = torch.nn.utils.get_total_norm(gradients.values()).item(), 2e-3

    def compute_loss_after_shift(distance):
        for parameter_name, gradient in gradients.items():
            model.get_parameter(parameter_name).data += distance * gradient / norm
        terms = compute_step_gradients(model, examples)[0]
        total = sum(model.get_loss_weight(term) * value.item() for term, value in terms.items())
        return total / sum(map(model.task.count_items, examples))

    slope = (compute_loss_after_shift(epsilon) - compute_loss_after_shift(-2 * epsilon)) / (2 * epsilon)
    assert slope == pytest.approx(norm, rel=2e-3)


class WeightedUniformity(BlankUniformity):
    class Settings(BlankUniformity.Settings):
        uniformity_weight: float = flag(1.0, "weight of the uniformity loss")


def test_weighted_term_is_logged_independently_of_microbatch_size(tmp_path, flags):
    records = []
    for max_tokens in (0, 70):
        settings = flags("comek", uniformity_weight=3, max_tokens_per_pass=max_tokens, logging_steps=1, max_steps=2)
        tiankong.train(WeightedUniformity, **settings, output_dir=tmp_path / str(max_tokens))
        records.append(read_log(tmp_path / str(max_tokens))[1])
    terms = records[0]["terms"]
    assert records[0]["loss"] == pytest.approx(sum(terms.values()) + 2 * terms["uniformity"])
    assert records[1]["terms"] == pytest.approx(terms, rel=1e-3)
