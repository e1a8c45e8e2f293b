"""Tiny models, and the gradients of one training step."""

import torch
from synthetic import TINY, save_random_backbone

from tiankong.registry import TASKS
from tiankong.runtime.distributed import DistributedContext
from tiankong.training.run import create_model
from tiankong.training.splits import Splits
from tiankong.training.train_step import TrainStep


def make_backbone(directory, model_type="bert", dropout=0.0, **options):
    return save_random_backbone(
        directory,
        model_type,
        max_position_embeddings=128,
        hidden_dropout_prob=dropout,
        attention_probs_dropout_prob=dropout,
        initializer_range=0.2,  # large, so that attention is far from uniform and errors are visible
        **TINY | options,
    )


def create_test_model(name, settings, rows):
    """Return the initial model of a run, and the examples of `rows`. `name` is a task name or a model class."""
    model_class = TASKS[name].load_model_class() if isinstance(name, str) else name
    examples = model_class.task.read_examples(rows, labeled=True)
    return create_model(model_class, model_class.Settings.create(settings), Splits(examples, [], {})), examples


def read_checkpoint_weights(run_directory):
    return torch.load(run_directory / "checkpoint.pt")["model"]


def copy_gradients(model):
    return {name: value.grad.clone() for name, value in model.named_parameters() if value.grad is not None}


def take_gradients(model):
    """Return the gradients by parameter name, and reset them. Not for a model whose `TrainStep` has a buffer."""
    gradients = copy_gradients(model)
    model.zero_grad()
    return gradients


def compute_step_gradients(model, examples, context=None, train_step=None):
    """Return this rank's summed loss terms and the gradients of one step."""
    context = context or DistributedContext()
    train_step = train_step or TrainStep(model, context)
    terms = train_step.accumulate_gradients(model.build_step(examples, context, 0), 0)
    gradients = copy_gradients(model)
    train_step.clear_gradients()
    return terms, gradients


def assert_same_gradients(actual, expected):
    """Compare gradients by parameter name. A missing gradient equals zero, as it is in a `GradientBuffer`."""
    zeros = {name: torch.zeros_like(gradient) for name, gradient in (actual | expected).items()}
    max_magnitude = max(gradient.abs().max().item() for gradient in expected.values())
    assert max_magnitude > 1e-3
    torch.testing.assert_close(zeros | actual, zeros | expected, rtol=1e-3, atol=1e-5 * max_magnitude)


def patch_before_step(monkeypatch, step_index, action):
    """Call `action(train_step)` before the step with the zero-based `step_index`."""
    run_step = TrainStep.run

    def run_patched_step(self, step, index, learning_rate_multiplier):
        if index == step_index:
            action(self)
        return run_step(self, step, index, learning_rate_multiplier)

    monkeypatch.setattr(TrainStep, "run", run_patched_step)


def raise_system_exit(*_):
    raise SystemExit
