"""Times Tiankong beside stock transformers at its best, and prints each result as soon as it has it.

    python benchmarks/speed.py --output speed.jsonl       # on a GPU; needs no network
    python benchmarks/speed.py --batch_sizes 32 --steps 4 --sides stock tiankong       # on a CPU

A batch size counts blanks for cloze, and otherwise examples. Tiankong's time includes building batches, and in
evaluation also tokenizing and decoding; the stock batches are built beforehand. Tiankong evaluates in its default
microbatches whatever the batch size. Start-up checks, compilation and graph capture are in the untimed warm-up.
"""

import argparse
import gc
import statistics
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor
from dataclasses import asdict, dataclass
from functools import partial
from itertools import product
from pathlib import Path

import torch
from stock_cloze import StockBatch, StockClozeModel
from stock_text import StockTextModel
from timing import get_peak_gigabytes, measure_seconds, run_in_new_process
from torch import nn
from workload import CLOZE_MODELS, Workload, add_workload_arguments, build_workloads

from tiankong.core.acceleration import MIN_TOKENS_TO_COMPILE, enable_optimizations
from tiankong.core.inference import predict_distributed
from tiankong.core.model import AnyModel
from tiankong.data.batching import pin_memory, prefetch
from tiankong.data.examples import Example
from tiankong.io.files import append_bytes, serialize_json_line
from tiankong.registry import TASKS
from tiankong.runtime.device import DTYPES, configure_allocator, select_device, select_precision
from tiankong.runtime.distributed import DistributedContext
from tiankong.tasks.cloze.data.blanks import collect_candidates
from tiankong.tasks.cloze.data.vocabulary import Idiom, IdiomVocabulary
from tiankong.tasks.common.windowed_model import WindowedModel
from tiankong.training.train_step import TrainStep
from tiankong.training.trainer import PREFETCH_DEPTH

SIDES = ["stock", "stock+compile", "tiankong", "tiankong+compile"]
CONTEXT = DistributedContext()


@dataclass
class Job:
    workload: Workload
    side: str
    arguments: argparse.Namespace


@dataclass
class Measurement:
    model: str
    side: str
    mode: str
    batch_size: int  # 0 where it doesn't apply
    items_per_second: float
    peak_gigabytes: float
    optimizations: list[str]


def time_tiankong(job: Job) -> Iterator[Measurement]:
    workload, arguments = job.workload, job.arguments
    model = workload.create_model().to(select_device())
    token_count = MIN_TOKENS_TO_COMPILE if job.side.endswith("compile") else 0
    optimizations = enable_optimizations(
        model, CONTEXT, token_count=token_count, has_backward="train" in arguments.modes
    )
    if "train" in arguments.modes:
        train = partial(_train_tiankong, model, TrainStep(model, CONTEXT))
        for batch_size in arguments.batch_sizes:
            batches = workload.sample_batches(batch_size, arguments.steps)
            rate = sum(map(workload.count_items, batches)) / _time_after_warm_up(train, batches, arguments.profile)
            yield Measurement(workload.name, job.side, "train", batch_size, rate, get_peak_gigabytes(), optimizations)
    if "eval" in arguments.modes:
        [examples] = workload.sample_batches(min(arguments.eval_items, workload.count_items(workload.examples)), 1)
        seconds = _time_after_warm_up(
            lambda part: predict_distributed(model, workload.copy_examples(part), CONTEXT), examples, arguments.profile
        )
        rate = workload.count_items(examples) / seconds
        yield Measurement(workload.name, job.side, "eval", 0, rate, get_peak_gigabytes(), optimizations)


def _train_tiankong(model: AnyModel, train_step: TrainStep, batches: Sequence[list[Example]]) -> None:
    steps = prefetch(
        lambda index: pin_memory(model.build_step(batches[index], CONTEXT, index), train_step.device),
        range(len(batches)),
        PREFETCH_DEPTH,
    )
    for index, step in enumerate(steps):
        train_step.run(step, index, 1.0)


def time_stock(job: Job) -> Iterator[Measurement]:
    workload, arguments, device = job.workload, job.arguments, select_device()
    model, build_batches = _build_stock_model(workload)
    if job.side.endswith("compile"):
        for layer in model.get_submodule("backbone").base_model.encoder.layer:  # type: ignore[union-attr]
            layer.compile(dynamic=True)
    optimizer = torch.optim.AdamW(model.to(device).parameters(), 5e-5, fused=True)
    dtype = DTYPES[select_precision(arguments.precision, device)]

    def run_model(batch: StockBatch) -> torch.Tensor:
        with torch.autocast(device.type, dtype, dtype != torch.float32):
            return model({name: tensor.to(device, non_blocking=True) for name, tensor in batch.items()})

    def train(batches: Sequence[StockBatch]) -> None:
        for batch in batches:
            run_model(batch).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
            optimizer.step()
            optimizer.zero_grad()

    def evaluate(batches: Sequence[StockBatch]) -> None:
        with torch.no_grad(), torch.autocast(device.type, dtype, dtype != torch.float32):  # casts the weights once
            for batch in batches:
                run_model(batch)

    for mode in arguments.modes:
        model.train(mode == "train")
        for batch_size in arguments.batch_sizes:
            batches, item_count = build_batches(batch_size, arguments.steps)
            batches = [{name: pin_memory(tensor, device) for name, tensor in batch.items()} for batch in batches]
            seconds = _time_after_warm_up(train if mode == "train" else evaluate, batches, profile=False)
            yield Measurement(workload.name, job.side, mode, batch_size, item_count / seconds, get_peak_gigabytes(), [])


def _build_stock_model(workload: Workload) -> tuple[nn.Module, Callable[[int, int], tuple[list[StockBatch], int]]]:
    """Return the model, and a function from batch size and count to batches and their item count."""
    ours = workload.create_model()
    if workload.name in CLOZE_MODELS:
        vocabulary = getattr(ours, "vocabulary", IdiomVocabulary())
        passages = ours.task.read_examples(workload.file, labeled=True)
        vocabulary.extend(map(Idiom, sorted(collect_candidates(passages))))
        cloze_model = StockClozeModel(workload.name, ours.backbone, ours.tokenizer, vocabulary)

        def build_cloze_batches(batch_size: int, batch_count: int) -> tuple[list[StockBatch], int]:
            batches = cloze_model.build_batches(passages, batch_size, batch_count)
            return batches, sum(len(batch["answers"]) for batch in batches)

        return cloze_model, build_cloze_batches
    assert isinstance(ours, WindowedModel)
    output_size = ours.head.out_features if workload.name in ("tag", "classify") else 0  # type: ignore[union-attr]
    text_model = StockTextModel(workload.name, ours.settings.model_name_or_path, output_size)  # type: ignore[arg-type]
    ours.to("meta")  # it only builds windows

    def build_text_batches(batch_size: int, batch_count: int) -> tuple[list[StockBatch], int]:
        [examples] = workload.sample_batches(batch_size * batch_count, 1)
        if text_model.training:
            groups = ours.build_rank_groups(examples, CONTEXT, 0)
        else:
            tokens = ours.text_tokenizer.tokenize([example.text for example in examples])
            groups = list(map(ours.build_scoring_windows, examples, tokens, strict=True))
        return text_model.build_batches([window for group in groups for window in group], batch_count), len(examples)

    return text_model, build_text_batches


def _time_after_warm_up[T](run: Callable[[Sequence[T]], object], inputs: Sequence[T], profile: bool) -> float:
    """A GPU first meets every shape, as it does early in a long run. A CPU only needs its heap to grow."""
    on_gpu = torch.cuda.is_available()
    for _ in range(2 if on_gpu and len(inputs) > 100 else 1):  # inference captures a graph at a shape's second use
        run(inputs if on_gpu else [*inputs, *inputs][:2])
    if profile:
        measure_seconds(lambda: run(inputs), profile=True)
    return statistics.mean(measure_seconds(lambda: run(inputs)) for _ in range(2 if on_gpu else 1))


def run_job(job: Job) -> list[Measurement]:
    configure_allocator()
    torch._dynamo.config.recompile_limit = 64  # so that the stock side never falls back to eager mode
    measurements = []
    for measurement in (time_stock if job.side.startswith("stock") else time_tiankong)(job):
        measurements.append(measurement)
        print(*list(asdict(measurement).values())[:4], f"{measurement.items_per_second:,.2f}/s", flush=True)
        if job.arguments.output:
            append_bytes(job.arguments.output, serialize_json_line(asdict(measurement)))
        if torch.cuda.is_available():
            torch.cuda.reset_peak_memory_stats()
    return measurements


def format_table(measurements: list[Measurement], arguments: argparse.Namespace) -> str:
    """Give items per second for each side, and the ratio of Tiankong's best to stock's best."""
    rates = {(row.model, row.mode, row.batch_size, row.side): row.items_per_second for row in measurements}
    lines = [["Mode", "Model", "Batch", *arguments.sides, "Ratio"], ["---"] * (len(arguments.sides) + 4)]
    for mode, model, size in product(arguments.modes, arguments.models, arguments.batch_sizes):
        row = {
            side: rates.get((model, mode, size, side), rates.get((model, mode, 0, side), 0)) for side in arguments.sides
        }
        stock, ours = (max(row.get(side, 0), row.get(f"{side}+compile", 0)) for side in ("stock", "tiankong"))
        cells = [f"{rate:,.{2 if rate < 100 else 0}f}" if rate else "" for rate in row.values()]
        lines.append([mode, model, str(size), *cells, f"{ours / stock:.2f}x" if ours and stock else ""])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def main(command_line: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=list(TASKS), default=[*CLOZE_MODELS, "qa"])
    parser.add_argument("--modes", nargs="+", choices=["train", "eval"], default=["train", "eval"])
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES)
    parser.add_argument("--batch_sizes", nargs="+", type=int, default=[8, 64, 256])
    parser.add_argument("--steps", type=int, default=12, help="timed batches of each size")
    parser.add_argument("--eval_items", type=int, default=4000, help="the most that Tiankong evaluates")
    parser.add_argument("--output", type=Path, help="append each measurement to this JSON Lines file")
    parser.add_argument("--profile", action="store_true", help="print Tiankong's most expensive operators")
    add_workload_arguments(parser)
    arguments, device, measurements = parser.parse_args(command_line), select_device(), []
    name = torch.cuda.get_device_name() if device.type == "cuda" else f"{torch.get_num_threads()} CPU threads"
    print(f"torch {torch.__version__} on {name}, in {select_precision(arguments.precision, device)}", flush=True)
    with tempfile.TemporaryDirectory() as directory:
        for workload, side in product(build_workloads(arguments, arguments.models, Path(directory)), arguments.sides):
            job = Job(workload, side, arguments)
            try:  # on a CPU, a process for each job gives it its own heap and peak memory
                measurements += run_job(job) if device.type == "cuda" else run_in_new_process(run_job, job)
            except torch.OutOfMemoryError, BrokenExecutor:
                print(workload.name, side, "ran out of memory", flush=True)
            gc.collect()
            torch.cuda.empty_cache()
    print(format_table(measurements, arguments))


if __name__ == "__main__":
    main()
