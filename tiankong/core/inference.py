"""The prediction loop of every task."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tiankong.core.acceleration import enable_optimizations
from tiankong.core.batches import Scorer, ScoringPlan
from tiankong.core.task import Metrics
from tiankong.data.batching import move_to_device, pin_memory, prefetch, split_by_tokens
from tiankong.data.examples import Example, Source, get_source_file
from tiankong.io.log import create_progress_bar
from tiankong.modeling.encoder import MAX_GRAPHED_TOKENS
from tiankong.runtime.device import translate_out_of_memory
from tiankong.runtime.distributed import DistributedContext

if TYPE_CHECKING:
    from tiankong.core.model import AnyModel, TaskModel

type Predictor[ExampleT: Example, PredictionT] = TaskModel[Any, ExampleT, Any, PredictionT]

MAX_BUFFERED_EXAMPLES = 8192  # while a file streams through `predict`
MAX_BUFFERED_CHARACTERS = 2_000_000
# Microbatches that are planned together. More match lengths better, which FlashAttention doesn't need.
MICROBATCHES_PER_PLAN = 16


def stream_predictions[E: Example, P](model: Predictor[E, P], source: Source) -> Iterator[P]:
    example_count = None
    if Path(get_source_file(source)).is_file():
        example_count = character_count = 0
        for part in _split_into_parts(model.task.stream_examples(source, labeled=False)):
            model.validate_examples(part)
            example_count += len(part)
            character_count += sum(len(example.text) for example in part)
        enable_optimizations(model, DistributedContext(), token_count=character_count, has_backward=False)
    return iter_predictions(model, model.task.stream_examples(source, labeled=False), example_count)


def evaluate_source(model: AnyModel, source: Source) -> Metrics:
    examples, context = model.task.read_examples(source, labeled=True), DistributedContext()
    enable_optimizations(model, context, token_count=sum(len(row.text) for row in examples), has_backward=False)
    return model.task.compute_metrics(examples, predict_distributed(model, examples, context))


def predict_distributed[E: Example, P](
    model: Predictor[E, P], examples: Sequence[E], context: DistributedContext
) -> list[P]:
    """Predict each example on exactly one rank, and return all predictions on every rank, reduced for scoring."""
    local_examples = examples[context.rank :: context.size]
    predictions = iter_predictions(model, local_examples)
    parts = context.gather(list(map(model.task.reduce_prediction, local_examples, predictions, strict=True)))
    return [parts[index % context.size][index // context.size] for index in range(len(examples))]


def iter_predictions[E: Example, P](
    model: Predictor[E, P], examples: Iterable[E], example_count: int | None = None
) -> Iterator[P]:
    """Yield predictions in order, with a progress bar on a terminal. Only a part of `examples` is buffered."""
    model.eval()
    bar = create_progress_bar("scoring", len(examples) if isinstance(examples, Sequence) else example_count)
    with translate_out_of_memory(model.max_microbatch_tokens), bar:
        for part in _split_into_parts(examples):
            model.validate_examples(part)
            with torch.no_grad(), model.autocast():
                scorer = model.build_scorer(part)
            for example, prediction in zip(part, run_scorer(model, part, scorer), strict=True):
                yield model.task.add_record_id(example, prediction)
                bar.update()


def run_scorer[P](model: AnyModel, examples: Sequence[Example], scorer: Scorer[Any, P]) -> Iterator[P]:
    """Yield the predictions for `examples`. A GPU runs one plan while the host decodes the previous one."""
    device = model.device

    def build_plan(indices: list[int]) -> ScoringPlan[Any, P]:
        return pin_memory(scorer.build_plan(range(indices[0], indices[-1] + 1)), device)

    microbatch_count = 1 if "flash_attention" in model.encoder.optimizations else MICROBATCHES_PER_PLAN
    max_characters = microbatch_count * get_scoring_tokens(model)
    chunks = split_by_tokens(range(len(examples)), lambda index: len(examples[index].text) + 2, max_characters)
    previous: Iterable[P] = ()
    for plan in prefetch(build_plan, chunks):
        # no_grad, since under inference_mode autocast would cast the weights again for each microbatch.
        with torch.no_grad(), model.autocast():
            outputs = [model(move_to_device(batch, device), scorer.shared) for batch in plan.microbatches]
        if device.type == "cuda":
            outputs, event = [output.to("cpu", non_blocking=True) for output in outputs], torch.cuda.Event()
            event.record()
            yield from previous
            previous = _decode_after(event, plan, outputs)
        else:
            yield from plan.decode(outputs)
    yield from previous


def get_scoring_tokens(model: AnyModel) -> int:
    """Return the maximum size of a microbatch in inference."""
    uses_graphs = "cuda_graphs" in model.encoder.optimizations
    return min(model.max_microbatch_tokens, MAX_GRAPHED_TOKENS) if uses_graphs else model.max_microbatch_tokens


def _decode_after[P](event: torch.cuda.Event, plan: ScoringPlan[Any, P], outputs: list[Tensor]) -> Iterator[P]:
    event.synchronize()
    yield from plan.decode(outputs)


def _split_into_parts[E: Example](examples: Iterable[E]) -> Iterator[list[E]]:
    min_size = MAX_BUFFERED_CHARACTERS // MAX_BUFFERED_EXAMPLES
    return split_by_tokens(examples, lambda example: max(min_size, len(example.text)), MAX_BUFFERED_CHARACTERS)
