"""One optimizer step, made of any number of microbatches on any number of processes."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tiankong.core.batches import Batch, GradCacheModel, Step, WholeBatch
from tiankong.core.model import AnyModel, TaskModel
from tiankong.data.batching import move_to_device
from tiankong.modeling.architectures import get_constant_parameters
from tiankong.modeling.encoder import DeferredBackward
from tiankong.runtime.distributed import DistributedContext
from tiankong.runtime.seeding import seed_dropout
from tiankong.training.gradient_buffer import GradientBuffer
from tiankong.training.gradient_cache import HiddenStateCache, SharedTableCache

# The parts of a step draw dropout masks from separate streams.
MICROBATCH_STREAM, SHARED_TABLE_STREAM, WHOLE_BATCH_STREAM = range(3)


class TrainStep:
    def __init__(self, model: AnyModel, context: DistributedContext) -> None:
        self.model, self.context, self.device = model, context, model.device
        self.optimizer = torch.optim.AdamW(build_parameter_groups(model), fused=True)
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=model.precision == "fp16")
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        groups = self.optimizer.param_groups
        self._peak_learning_rates = [group["lr"] for group in groups]
        self._clipped = [parameter for group in groups if group.get("clipped", True) for parameter in group["params"]]
        self.buffer = None
        if context.size > 1 or model.encoder.optimizations & {"cuda_graphs", "projection_graphs"}:
            embedding = model.get_shared_embedding() if isinstance(model, GradCacheModel) else None
            constants = get_constant_parameters(model.backbone.base_model)
            buffered = [parameter for parameter in self.parameters if parameter not in constants]
            self.buffer = GradientBuffer(buffered, model.encoder.get_segment_parameters(), embedding, context)
        for parameter in self.parameters if context.size > 1 else ():
            torch.distributed.broadcast(parameter.detach(), 0)

    def run(self, step: Step[Batch], step_index: int, learning_rate_multiplier: float) -> dict[str, Tensor]:
        """Update the parameters. Return this rank's summed loss terms, still on the device."""
        terms = self.accumulate_gradients(step, step_index)
        if self.model.settings.max_grad_norm:
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self._clipped, self.model.settings.max_grad_norm, foreach=True)
        for group, peak in zip(self.optimizer.param_groups, self._peak_learning_rates, strict=True):
            group["lr"] = peak * learning_rate_multiplier
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.clear_gradients()
        return terms

    def clear_gradients(self) -> None:
        if self.buffer:
            self.buffer.flat.zero_()
        else:
            self.optimizer.zero_grad()

    def accumulate_gradients(self, step: Step[Batch], step_index: int) -> dict[str, Tensor]:
        """Leave the gradient of the whole step's mean loss on every rank, and return this rank's summed terms."""
        model, context, step = self.model, self.context, move_to_device(step, self.device)
        if not (model.training and model.backbone.training):  # transformers loads a backbone in eval mode
            model.train()
        seed = partial(seed_dropout, self.device, model.settings.seed, step_index)
        seed_microbatch = partial(seed, context.rank, MICROBATCH_STREAM)
        table = None
        if step.shared:
            table = SharedTableCache(model, step.shared, context, partial(seed, context.rank, SHARED_TABLE_STREAM))
        shared = table.values if table else None
        states = HiddenStateCache(model, step.microbatches, step.owner_count, context, seed_microbatch)
        totals: dict[str, Tensor] = {}

        if type(model).batch_losses is not TaskModel.batch_losses:
            seed(0, WHOLE_BATCH_STREAM, 0)
            with model.autocast():
                terms = model.batch_losses(WholeBatch(states.compute_means, step.gold), shared)
            # Every rank computes these terms, and the ranks' gradients and totals are summed.
            self._backward(
                {name: term * (step.item_count / context.size) for name, term in terms.items()}, step, totals
            )
            states.reduce_gradient()

        # The last microbatch's encoder backward pass comes last, to overlap the all-reduce. With several chunks it
        # can't wait, since recomputing a chunk needs its memory.
        deferred: list[DeferredBackward] = []
        overlaps = context.size > 1 and (step.shared is None or len(step.shared.chunks) <= 1)
        for index, batch in enumerate(step.microbatches):
            seed_microbatch(index)
            model.encoder.deferred = deferred if overlaps and index == len(step.microbatches) - 1 else None
            with model.autocast():
                surrogate = states.compute_surrogate(batch)
                terms = model.losses(batch, shared)
            model.encoder.deferred = None
            model.precomputed_states.clear()
            self._backward(terms, step, totals, surrogate)
        if table:
            table.backward()
        if self.buffer and context.size > 1:
            _finish_backward_and_reduce(self.buffer, deferred, step)
        return totals

    def state_dict(self) -> dict[str, Any]:
        return {"adamw": self.optimizer.state_dict(), "scaler": self.scaler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state["adamw"])
        if state["scaler"]:  # empty unless the run was in fp16
            self.scaler.load_state_dict(state["scaler"])

    def _backward(
        self, terms: dict[str, Tensor], step: Step[Batch], totals: dict[str, Tensor], surrogate: Tensor | None = None
    ) -> None:
        """Back-propagate summed `terms` as a part of the step's mean, and add them to `totals`."""
        objective = surrogate
        for name, term in terms.items():
            totals[name] = totals[name] + term.detach() if name in totals else term.detach()
            weighted = self.scaler.scale(term * (self.model.get_loss_weight(name) / step.item_count))
            objective = weighted if objective is None else objective + weighted
        if objective is not None and objective.requires_grad:
            objective.backward()


def _finish_backward_and_reduce(buffer: GradientBuffer, deferred: list[DeferredBackward], step: Step[Batch]) -> None:
    """All-reduce each bucket while the backward pass continues through the segments below it."""
    if step.shared:
        buffer.reduce_sparse_rows(step.shared.embedding_ids)
    for index in reversed(range(len(buffer.buckets))):
        for cut in deferred:
            if cut.segment_index == index and cut.leaf.grad is not None:
                cut.output.backward(cut.leaf.grad)
        buffer.reduce_bucket(index)
    buffer.wait_for_reductions()


def build_parameter_groups(model: AnyModel) -> list[dict[str, Any]]:
    """Group pretrained modules apart from heads, and matrices, which decay, apart from vectors."""
    settings, overrides = model.settings, model.get_optimizer_overrides()
    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and name not in overrides:
            head_learning_rate = not name.startswith(model.pretrained_prefixes) and settings.head_learning_rate
            weight_decay = settings.weight_decay if parameter.dim() > 1 else 0.0
            groups.setdefault((head_learning_rate or settings.learning_rate, weight_decay), []).append(parameter)
    return [
        *({"params": group, "lr": lr, "weight_decay": weight_decay} for (lr, weight_decay), group in groups.items()),
        *({"params": [model.get_parameter(name)], **options} for name, options in overrides.items()),
    ]
