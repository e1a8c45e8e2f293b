"""Jobs for test_ranks.py. Under torchrun, run those in DIRECTORY/jobs.pt and save the results of each rank."""

import signal
import sys
from itertools import count
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

from support.custom_losses import EmbeddingPenalty
from support.models import compute_step_gradients, create_test_model
from tiankong import TiankongError
from tiankong.core.acceleration import enable_optimizations
from tiankong.core.inference import predict_distributed
from tiankong.runtime.distributed import init_distributed
from tiankong.training.stop_signal import StopSignal
from tiankong.training.train_step import TrainStep

# An even split, an uneven one, and steps that leave a rank with no example, and with no idiom either.
STEP_SLICES = [slice(4), slice(None), slice(1), slice(-1, None), slice(1, 4)]


def create_train_step(name, settings, rows, context):
    """Return the `TrainStep` of a run before its first step, and the examples."""
    model, examples = create_test_model(name, settings, rows)
    enable_optimizations(model, context, token_count=0, has_backward=True)
    model.calibrate(model.build_stages(examples, []), context)
    return TrainStep(model, context), examples


def compute_steps_and_metrics(name, settings, rows, context):
    """Return the mean loss terms and the gradients of each of `STEP_SLICES`, and the metrics of two dev sets."""
    train_step, examples = create_train_step(name, settings, rows, context)
    model, result = train_step.model, {"terms": [], "gradients": [], "metrics": []}
    for subset in (examples, examples[:1]):
        metrics = model.task.compute_metrics(subset, predict_distributed(model, subset, context))
        result["metrics"].append({key: value for key, value in metrics.items() if not isinstance(value, dict)})
    for selection in STEP_SLICES:
        terms, gradients = compute_step_gradients(model, examples[selection], context, train_step)
        item_count, means = model.build_step(examples[selection], context, 0).item_count, {}
        for rank_terms in context.gather(terms):
            means |= {term: means.get(term, 0) + total.item() / item_count for term, total in rank_terms.items()}
        result["terms"].append(means)
        result["gradients"].append(gradients)
    return result


def trace_gradient_reductions(name, settings, rows, context):
    """Return the shape of each gradient all-reduce of a step, and how many layers had a gradient when it started."""
    train_step, examples = create_train_step(name, settings, rows, context)
    model, all_reduce, trace = train_step.model, dist.all_reduce, {"shapes": [], "finished_layer_counts": []}

    def record_all_reduce(tensor, async_op=False):
        if async_op:
            layers = model.backbone.base_model.encoder.layer
            trace["shapes"].append(tuple(tensor.shape))
            trace["finished_layer_counts"].append(sum(bool(layer.output.dense.weight.grad.any()) for layer in layers))
        return all_reduce(tensor, async_op=async_op)

    with mock.patch.object(dist, "all_reduce", record_all_reduce):
        compute_step_gradients(model, examples, context, train_step)
    train_step.buffer.validate_sparsity()
    return trace | {"buffer_size": len(train_step.buffer.flat), "embedding_shape": tuple(model.idiom_embedding.shape)}


def capture_sparsity_error(settings, rows, context):
    """Enable a loss on the whole embedding after the first step, with a gradient on one rank only."""
    train_step, examples = create_train_step(EmbeddingPenalty, settings, rows, context)
    for is_enabled in (False, True):
        train_step.model.is_enabled = is_enabled
        compute_step_gradients(train_step.model, examples[:1], context, train_step)
    try:
        train_step.buffer.validate_sparsity()
    except TiankongError as error:
        return str(error)
    return None


def run_until_stopped(signal_step, context):
    """Send SIGTERM to rank 1 only, at `signal_step`, and return the last step. Steps take 10 ms, or 20 ms on rank 1."""
    with mock.patch("tiankong.training.stop_signal.time") as clock:
        clock.perf_counter.return_value = 0.0
        stop_signal = StopSignal(context)
        with stop_signal.install_handlers():
            for step in count(1):
                clock.perf_counter.return_value += 0.01 * (1 + context.rank)
                if step == signal_step and context.rank == 1:
                    signal.raise_signal(signal.SIGTERM)
                if stop_signal.should_stop():
                    return step


def main():
    directory, context = Path(sys.argv[1]), init_distributed(torch.device("cpu"))
    jobs = torch.load(directory / "jobs.pt", weights_only=False)
    torch.save({key: job(context) for key, job in jobs.items()}, directory / f"rank{context.rank}.pt")


if __name__ == "__main__":
    main()
