"""Checks training and inference on this machine's GPUs, with random weights at BERT-base size and no network.

    python checks/gpu_checks.py            on every visible GPU
    python checks/gpu_checks.py --small    a tiny model on the CPU, with simulated kernels

It prints a line for each check, and fails if one does.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "benchmarks"))

import gpu_tasks
import torch
from simulated_gpu import simulate_gpu
from synthetic import TINY, save_random_backbone, write_chid_like_data
from torch import Tensor, nn
from workload import Workload

import tiankong
from tiankong.config.settings import OPTIMIZATIONS
from tiankong.core import acceleration
from tiankong.core.model import AnyModel
from tiankong.data.batching import move_to_device
from tiankong.data.packing import pack_buckets, pack_varlen
from tiankong.modeling.attention import attend_buckets, attend_varlen
from tiankong.registry import TASKS
from tiankong.runtime.device import DTYPES, select_device
from tiankong.runtime.distributed import DistributedContext
from tiankong.training.train_step import TrainStep

type Result = tuple[str, float, float]  # what was compared, the relative error, and its tolerance

ROOT = Path(__file__).resolve().parent.parent
TOLERANCES = {"fp32": 1e-3, "fp16": 2e-2, "bf16": 1e-1}
CONTEXT = DistributedContext()


def compute_error(actual: Tensor, expected: Tensor) -> float:
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def take_gradient(model: nn.Module) -> Tensor:
    gradients = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
    flat = torch.cat([gradient.flatten() for gradient in gradients])
    model.zero_grad(set_to_none=False)
    return flat


def create_optimized_model(workload: Workload, precision: str, *, compiled: bool, **overrides: object) -> AnyModel:
    model = workload.create_model(precision=precision, **overrides).to(select_device())
    token_count = acceleration.MIN_TOKENS_TO_COMPILE * (compiled and torch.cuda.is_available())
    acceleration.enable_optimizations(model, CONTEXT, token_count=token_count, has_backward=True)
    return model


def check_against_stock_model(workload: Workload) -> Iterator[Result]:
    """Compare the encoder, as each precision optimizes it, with the padded stock model in fp32."""
    sequences = [torch.randint(5, 500, (length,)) for length in (512, 301, 300, 160, 97, 33, 5)]
    positions = [[0, len(ids) // 2, len(ids) - 1] if len(ids) != 160 else [] for ids in sequences]
    for precision, tolerance in TOLERANCES.items():
        model = create_optimized_model(workload, precision, compiled=precision == "bf16").eval()
        failed_count = len(set(model.checked_optimizations) - model.encoder.optimizations)
        names = ", ".join(name for name in OPTIMIZATIONS if name in model.checked_optimizations)
        yield f"start-up check of {names}, {precision}", failed_count, 0
        input_ids = nn.utils.rnn.pad_sequence(sequences, batch_first=True).to(model.device)
        hidden_states = model.backbone.base_model(input_ids=input_ids, attention_mask=input_ids > 0).last_hidden_state
        expected = torch.cat([row[indices] for row, indices in zip(hidden_states, positions, strict=True)])
        expected.backward(direction := torch.randn_like(expected))
        expected_gradient = take_gradient(model)
        with model.autocast():
            batch = model.encoder.pack([ids.tolist() for ids in sequences], positions)
            actual = model.encode(move_to_device(batch, model.device))
        actual.backward(direction)
        yield f"hidden states against the stock model, {precision}", compute_error(actual, expected), tolerance
        yield (
            f"gradient against the stock model, {precision}",
            compute_error(take_gradient(model), expected_gradient),
            tolerance,
        )


def check_attention_dropout(workload: Workload) -> Iterator[Result]:
    """Recover a kernel's dropout mask from one-hot values, and compare its gradient with the formula's."""
    device, head_count, size, dropout_p, lengths = select_device(), 4, 64, 0.25, [64, 37, 50, 3]
    sequences = [range(length) for length in lengths]
    batches = {
        "buckets": pack_buckets(sequences, sequences, bucket_cost=2000),
        "varlen": pack_varlen(sequences, sequences),
    }
    if device.type == "cuda" and torch.cuda.get_device_capability() < (8, 0):
        del batches["varlen"]
    for name, batch in batches.items():
        batch = move_to_device(batch, device)

        def attend(query: Tensor, key: Tensor, value: Tensor, layout: object = batch.layout) -> Tensor:
            torch.manual_seed(1)
            if isinstance(layout, Tensor):
                return attend_varlen(query, key, value, layout, size, head_count, dropout_p)
            return attend_buckets(query, key, value, layout, layout.tokens, head_count, dropout_p)  # type: ignore[arg-type,attr-defined]

        *inputs, direction = torch.randn(4, sum(lengths), head_count * size, device=device, dtype=DTYPES["fp16"])
        one_hot = nn.functional.one_hot(batch.tokens[1], size).repeat(1, head_count).to(direction)
        keep_mask = attend(inputs[0], inputs[1], one_hot) != 0
        inputs, outputs = [tensor.clone().requires_grad_() for tensor in inputs], []
        for sequence in zip(*(tensor.float().split(lengths) for tensor in (*inputs, keep_mask)), strict=True):
            q, k, v, mask = (tensor.unflatten(1, (head_count, size)).transpose(0, 1) for tensor in sequence)
            probabilities = (q @ k.mT / size**0.5).softmax(2) * mask[..., : k.shape[1]] / (1 - dropout_p)
            outputs.append((probabilities @ v).transpose(0, 1).flatten(1))
        actual, expected = (
            torch.cat(torch.autograd.grad(output, inputs, direction.to(output)))
            for output in (attend(*inputs), torch.cat(outputs))
        )
        yield f"attention gradient with dropout, {name}", compute_error(actual, expected), 2e-2
        keep_ratio = keep_mask.sum() / (head_count * sum(length**2 for length in lengths))
        yield f"attention dropout ratio, {name}", compute_error(1 - keep_ratio, torch.tensor(dropout_p)), 5e-2


def check_gradient_with_dropout(workload: Workload) -> Iterator[Result]:
    """Compare a seeded step's gradient with the slope of its loss. Small microbatches recompute the explanations."""
    for precision, distance, tolerance in [("fp32", 0.02, 0.03), ("bf16", 0.1, 0.15)]:
        model = create_optimized_model(workload, precision, compiled=precision == "bf16", max_tokens_per_pass=1024)
        train_step, step = TrainStep(model, CONTEXT), model.build_step(workload.examples[:16], CONTEXT, 0)
        weight = model.backbone.base_model.encoder.layer[0].attention.self.value.weight
        train_step.accumulate_gradients(step, 0)
        original, gradient, losses = weight.detach().clone(), weight.grad.clone(), []
        for sign in (1, -1):
            weight.detach().copy_(original + sign * distance * gradient / gradient.norm())
            losses.append(torch.stack([*train_step.accumulate_gradients(step, 0).values()]).sum() / step.item_count)
        slope = (losses[0] - losses[1]) / (2 * distance)
        yield f"gradient with dropout, {precision}", compute_error(slope, gradient.norm()), tolerance


def check_script_resumes(workload: Workload) -> Iterator[Result]:
    """Run train_CoMEK.sh uninterrupted, and stopped and resumed."""
    dev_file = workload.file.with_name("dev.jsonl")
    dev_file.write_bytes(b"".join(workload.file.read_bytes().splitlines(keepends=True)[:40]))
    flags = workload.settings | {"train_file": workload.file, "validation_file": dev_file, "logging_steps": 1}
    flags |= {"batch_size": 8, "max_steps": 60 if torch.cuda.is_available() else 20}
    command = ["sh", str(ROOT / "train_CoMEK.sh"), *(f"--{name}={value}" for name, value in flags.items())]

    def run_script(name: str, *, interrupt: bool = False) -> Tensor:
        run_directory, output = workload.file.with_name(name), ""
        with subprocess.Popen(
            [*command, f"--output_dir={run_directory}"],
            env=os.environ | {"PYTHON": sys.executable},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ) as process:
            for line in process.stdout or ():
                output += line
                if interrupt and "step 2/" in line:
                    process.terminate()
        if (run_directory / "metrics.json").exists() == interrupt:
            sys.exit(f"the run {'was not stopped' if interrupt else 'failed'}:\n{output}")
        return torch.tensor(gpu_tasks.read_losses(run_directory))

    expected = run_script("uninterrupted")
    run_script("resumed", interrupt=True)
    yield "losses of a resumed run against an uninterrupted one", compute_error(run_script("resumed"), expected), 0.02


def check_tasks_against_cpu(workload: Workload) -> Iterator[Result]:
    directory, on_gpu = workload.file.with_name("tasks"), torch.cuda.is_available()
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, gpu_tasks.__file__, directory], env=environment, check=True)
    predictions = json.loads((directory / gpu_tasks.PREDICTIONS_FILE).read_bytes())
    for task in TASKS:
        expected = torch.tensor(gpu_tasks.read_losses(directory / task))
        for precision in TOLERANCES if on_gpu else ["fp32"]:
            gpu_tasks.train_task(directory, task, precision, run_directory := directory / f"{task}-{precision}")
            step_count = 1 if precision == "fp16" else None  # fp16 skips updates while it searches for its loss scale
            error = compute_error(
                torch.tensor(gpu_tasks.read_losses(run_directory))[:step_count], expected[:step_count]
            )
            yield f"{task}: losses against the CPU, {precision}", error, TOLERANCES[precision]
        actual, expected = map(torch.tensor, (gpu_tasks.predict_numbers(directory / task, task), predictions[task]))
        error = compute_error(actual, expected) if actual.shape == expected.shape else math.inf
        yield f"{task}: predictions against the CPU", error, TOLERANCES["fp32"]


CHECKS = {
    "stock": check_against_stock_model,
    "attention": check_attention_dropout,
    "dropout": check_gradient_with_dropout,
    "resume": check_script_resumes,
    "tasks": check_tasks_against_cpu,
}


def main(command_line: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--checks", nargs="+", choices=list(CHECKS), default=list(CHECKS))
    arguments, on_gpu, has_failed = parser.parse_args(command_line), torch.cuda.is_available(), False
    if not arguments.small and not on_gpu:
        sys.exit("error: torch sees no GPU; --small runs on the CPU")
    print(f"torch {torch.__version__} on {torch.cuda.get_device_name() if on_gpu else 'the CPU'}")
    with tempfile.TemporaryDirectory() as name, nullcontext() if on_gpu else simulate_gpu():
        directory = Path(name)
        backbone = save_random_backbone(
            directory / "backbone", "bert", **TINY if arguments.small else {"vocab_size": 21128}
        )
        dictionary_file, file = write_chid_like_data(directory, 300, 200 if arguments.small else 30_000)
        tiankong.prepare(dictionary_file, backbone, directory / "idioms")
        workload = Workload("comek", file, {"model_name_or_path": backbone, "idiom_dir": directory / "idioms"})
        for check in arguments.checks:
            for subject, error, tolerance in CHECKS[check](workload):
                status = "ok" if error <= tolerance else "FAILED"
                print(f"{status:6} {subject}: error {error:.1e}, tolerance {tolerance:.0e}", flush=True)
                has_failed |= status != "ok"
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
