"""Measures the host's part of a training step on a GPU. It needs no GPU.

    python benchmarks/host_work.py

It counts the operators that a CoM step dispatches outside CUDA graphs and the bytes that it all-reduces, and times
building batches. Graphs and FlashAttention are simulated, which leaves the counts as they are.
"""

import argparse
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from unittest.mock import Mock, patch

import torch
from simulated_gpu import simulate_gpu
from synthetic import TINY, save_random_backbone
from torch.utils._python_dispatch import TorchDispatchMode
from workload import CLOZE_MODELS, Workload, add_workload_arguments, build_workloads

from tiankong.core.acceleration import enable_optimizations
from tiankong.modeling.cuda_graphs import Action
from tiankong.modeling.encoder import GPU_BUCKET_COST, PackedEncoder
from tiankong.runtime.distributed import DistributedContext
from tiankong.training.train_step import TrainStep

BLANKS_PER_GPU, GPU_COUNT = 8, 8  # the published recipe
GPU_MICROBATCH_TOKENS = 61_440


class OperatorCounter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.count, self.is_paused = 0, False

    def __torch_dispatch__(self, operator: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += not self.is_paused
        return operator(*args, **kwargs or {})

    def wrap_replay(self, action: Action) -> Action:
        """Count a graph's replay as one operator."""

        def replay() -> None:
            self.count, self.is_paused = self.count + 1, True
            action()
            self.is_paused = False

        return replay


def count_operators(workload: Workload, optimizations: str) -> int:
    """Count one step in bf16, with the dropout and attention operators that a GPU uses."""
    counter, context = OperatorCounter(), DistributedContext()
    model = workload.create_model(optimizations=optimizations, precision="bf16")
    with (
        simulate_gpu(counter.wrap_replay),
        patch.object(torch.Tensor, "is_cpu", False),
        patch("tiankong.modeling.layer._cast_for_matmul", lambda tensor: tensor.bfloat16()),
        patch("tiankong.modeling.probe.Probe.validate"),
        patch("tiankong.modeling.encoder.CPU_BUCKET_COST", GPU_BUCKET_COST),
    ):
        enable_optimizations(model, context, token_count=0, has_backward=True)
        train_step, [examples] = TrainStep(model, context), workload.sample_batches(BLANKS_PER_GPU, 1)
        step = model.build_step(examples, context, 0)
        train_step.run(step, 0, 1.0)
        with counter:
            train_step.run(step, 1, 1.0)
    return counter.count


def count_reduced_bytes(workload: Workload) -> tuple[int, int]:
    """Return the bytes that rank 0 all-reduces in a step with a dense idiom embedding, and with its used rows."""
    model, context = workload.create_model(), DistributedContext(0, GPU_COUNT)
    [examples] = workload.sample_batches(BLANKS_PER_GPU * GPU_COUNT, 1)
    with patch.multiple(
        torch.distributed, all_reduce=(all_reduce := Mock()), broadcast=Mock(), all_gather_object=Mock()
    ):
        train_step, step = TrainStep(model, context), model.build_step(examples, context, 0)
        train_step.accumulate_gradients(step, 0)
    assert step.shared
    table_bytes = 2 * torch.empty(step.shared.shape, device="meta").nbytes  # its values and its gradient
    dense_bytes = table_bytes + sum(parameter.nbytes for parameter in train_step.parameters)
    return dense_bytes, sum(call.args[0].nbytes for call in all_reduce.call_args_list)


def time_batch_building(workload: Workload, batch_size: int) -> list[float]:
    """Return blanks per second in the first and in a later epoch, in the layout that a GPU uses."""
    model, context = workload.create_model(max_tokens_per_pass=GPU_MICROBATCH_TOKENS), DistributedContext()
    model.encoder = PackedEncoder(model.backbone.base_model, model.max_length, ["flash_attention", "cuda_graphs"])
    batches = workload.sample_batches(batch_size, max(1, workload.count_items(workload.examples) // batch_size))
    rates = []
    for epoch_count in (1, 5):
        start = time.perf_counter()
        for index, batch in enumerate(batches * epoch_count):
            model.build_step(batch, context, index)
        rates.append(epoch_count * sum(map(workload.count_items, batches)) / (time.perf_counter() - start))
    return rates


def main(command_line: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_workload_arguments(parser)
    with tempfile.TemporaryDirectory() as directory:
        workloads = build_workloads(parser.parse_args(command_line), CLOZE_MODELS, Path(directory))
        print("| Model | Blanks per step | First epoch, blanks/s | Later epochs, blanks/s |\n|---|---|---|---|")
        for workload in workloads:
            for batch_size in (8, 64, 256):
                first, later = time_batch_building(workload, batch_size)
                print(f"| {workload.name} | {batch_size} | {first:,.0f} | {later:,.0f} |", flush=True)
        com = workloads[CLOZE_MODELS.index("com")]
        # The count depends on the layers and not on their width, and many CPUs are slow in bf16.
        narrow = save_random_backbone(Path(directory, "narrow"), "bert", **TINY | {"num_hidden_layers": 12})
        narrow_com = Workload("com", com.file, com.settings | {"model_name_or_path": narrow})
        plain, optimized = (count_operators(narrow_com, optimizations) for optimizations in ("none", "auto"))
        print(f"operators in a step: {plain:,} plain, {optimized:,} optimized ({optimized / plain:.1%})", flush=True)
        dense, sparse = count_reduced_bytes(com)
        print(f"bytes all-reduced in a step: {dense:,} dense, {sparse:,} with the used embedding rows")


if __name__ == "__main__":
    main()
