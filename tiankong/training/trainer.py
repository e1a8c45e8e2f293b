"""The training loop."""

import math
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from tiankong.artifacts.run_directory import RunDirectory
from tiankong.core.batches import Batch, Step
from tiankong.core.inference import predict_distributed
from tiankong.core.model import AnyModel
from tiankong.core.serialization import save_model
from tiankong.core.stage import Stage
from tiankong.core.task import Metrics, Outcome
from tiankong.data.batching import pin_memory, prefetch
from tiankong.data.examples import Example
from tiankong.data.store_views import ChainedSequence, count_texts
from tiankong.errors import TiankongError
from tiankong.io.log import create_progress_bar, logger
from tiankong.runtime.distributed import DistributedContext
from tiankong.training.checkpoint import load_checkpoint, save_checkpoint
from tiankong.training.interpolation import copy_to_cpu, interpolate_parameters
from tiankong.training.run_log import RunLog, format_metrics
from tiankong.training.schedule import Schedule
from tiankong.training.stop_signal import StopSignal
from tiankong.training.train_step import TrainStep

BAR_FORMAT = "{l_bar}{bar}| {elapsed}, {remaining} left"  # it counts work, not steps, whose cost differs by stage
PREFETCH_DEPTH = 2


@dataclass
class TrainerState:
    """Its field names are saved in checkpoints."""

    step: int = 0
    items: int = 0
    seconds: float = 0.0  # in training steps alone


class Throughput(NamedTuple):
    """Rates since the previous log line, since stages differ in speed."""

    items_per_second: float
    tokens_per_second: float
    work_per_second: float  # as a fraction of the run's


class Trainer:
    def __init__(
        self,
        model: AnyModel,
        schedule: Schedule[Example],
        dev: Sequence[Example],
        run: RunDirectory,
        log: RunLog,
        context: DistributedContext,
    ) -> None:
        self.model, self.schedule, self.dev, self.run, self.log, self.context = model, schedule, dev, run, log, context
        self.train_examples = ChainedSequence(*(stage.examples for stage in schedule.stages))
        train_texts = count_texts(self.train_examples, {example.text for example in dev})
        self._unseen_dev_indices = [
            index for index, row in enumerate(dev) if row.text not in train_texts and model.task.count_items(row)
        ]
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        checkpoint = context.run_on_rank_zero(lambda: load_checkpoint(run, model))
        self.state = TrainerState(**checkpoint.trainer_state) if checkpoint else TrainerState()
        self._create_train_step(schedule.locate_step(max(0, self.state.step - 1))[0])
        if checkpoint:
            model.load_state_dict(checkpoint.model)
            self.train_step.load_state_dict(checkpoint.train_step)
            self.initial_parameters = checkpoint.initial_parameters
        # Since the previous log line:
        self._term_totals: dict[str, Tensor] = {}
        self._item_count = self._token_count = 0

    def train(self) -> None:
        settings, state, stop_signal = self.model.settings, self.state, StopSignal(self.context)
        if self._check_early_stopping():  # the run was interrupted after its last evaluation
            return
        first_stage = self.schedule.stages[0]
        if first_stage.features and state.step < first_stage.step_count:
            first_stage.features.fill_cache(first_stage.examples, self.context)
        steps = prefetch(self._build_step, range(state.step, self.schedule.step_count), PREFETCH_DEPTH)
        bar = create_progress_bar("training", 1, self.schedule.get_work_fraction(state.step), bar_format=BAR_FORMAT)
        with bar, stop_signal.install_handlers():
            start_time, start_step = time.perf_counter(), state.step
            for step in steps:
                if first_stage.features and state.step == first_stage.step_count:
                    self._create_train_step(self.schedule.stages[1])
                multiplier = self.schedule.get_learning_rate_multiplier(state.step)
                self._count_step(step, self.train_step.run(step, state.step, multiplier))
                bar.update(min(1.0, self.schedule.get_work_fraction(state.step)) - bar.n)

                should_stop, should_evaluate = stop_signal.should_stop(), self._is_evaluation_due()
                should_save = should_stop or should_evaluate or state.step % settings.save_steps == 0
                if should_save or state.step == 1 or state.step % settings.logging_steps == 0:
                    item_count = self._item_count
                    terms, token_count = self._collect_mean_losses()  # the only wait for the device
                    seconds = time.perf_counter() - start_time
                    state.seconds += seconds
                    work = self.schedule.get_work_fraction(state.step) - self.schedule.get_work_fraction(start_step)
                    throughput = Throughput(item_count / seconds, token_count / seconds, work / seconds)
                    self._log_losses(terms, settings.learning_rate * multiplier, throughput)
                    if should_save:
                        self._save(evaluate=should_evaluate)
                    if should_stop:
                        raise TiankongError(f"stopped and saved at step {state.step}; the same command resumes")
                    if should_evaluate and self._check_early_stopping():
                        return
                    start_time, start_step = time.perf_counter(), state.step

    def evaluate(self) -> None:
        """Score the model on dev, and save it as best/ if no previous step scored as high."""
        model, task = self.model, self.model.task
        predictions = predict_distributed(model, self.dev, self.context)
        metrics = {"dev": task.compute_metrics(self.dev, predictions)}
        if 0 < len(indices := self._unseen_dev_indices) < len(self.dev):
            metrics["unseen_dev"] = task.compute_metrics(
                [self.dev[i] for i in indices], [predictions[i] for i in indices]
            )

        def save_if_best() -> bool:
            best = self.run.read_best_metadata()
            # The same step recurs after a kill before its checkpoint. Scores on different dev sets don't compare.
            is_comparable = best and best["step"] != self.state.step and best["dev"]["count"] == metrics["dev"]["count"]
            if (
                best
                and is_comparable
                and task.get_selection_score(best["dev"]) >= task.get_selection_score(metrics["dev"])
            ):
                return False
            self._replace_best(metrics, task.iter_outcomes(self.dev, predictions, self.train_examples))
            return True

        is_best = self.context.run_on_rank_zero(save_if_best)
        summary = format_metrics(metrics["dev"], task.item_name)
        logger.info(f"{self._format_position()}  dev {summary}{'  best so far' * is_best}")
        self.log.write_record(self._describe_position() | metrics)

    def _replace_best(self, metrics: Metrics, dev_outcomes: Iterable[Outcome] | None) -> None:
        metadata = {"step": self.state.step, "metric": self.model.task.metric, **metrics}
        self.run.replace_best(lambda directory: save_model(self.model, directory, metadata), dev_outcomes)

    def _check_early_stopping(self) -> bool:
        """Return whether the last stage has had --early_stopping_rounds evaluations since best/, and log it if so.

        The count follows from the step of rank 0's best/, so it is the same on all ranks and after a resume.
        """
        rounds = self.model.settings.early_stopping_rounds
        if not rounds or not (best := self.context.run_on_rank_zero(self.run.read_best_metadata)):
            return False
        stage = self.schedule.stages[-1]
        offset, interval = self.schedule.step_count - stage.step_count, self._get_evaluation_interval(stage)
        if (self.state.step - offset) // interval - max(best["step"] - offset, 0) // interval < rounds:
            return False
        logger.info(f"early stopping at step {self.state.step}: no better dev score in {rounds} evaluation(s)")
        return True

    def _create_train_step(self, stage: Stage[Example]) -> None:
        """Start a new optimizer, without the backbone if `stage` has cached features."""
        frozen = set(self.model.backbone.parameters() if stage.features else ())
        for parameter in self.parameters:
            parameter.requires_grad_(parameter not in frozen)
        self.model.encoder.clear_graphs()
        self.train_step = TrainStep(self.model, self.context)
        self.initial_parameters = copy_to_cpu(self.parameters) if stage.interpolation_ratio < 1 else []

    def _interpolate_parameters(self) -> AbstractContextManager[None]:
        if not self.initial_parameters:
            return nullcontext()
        ratio = self._locate_step()[0].interpolation_ratio
        return interpolate_parameters(self.parameters, self.initial_parameters, ratio)

    def _build_step(self, step_index: int) -> Step[Batch]:
        builder = self.schedule.locate_step(step_index)[0].features or self.model
        step = builder.build_step(self.schedule.get_examples(step_index), self.context, step_index)
        return pin_memory(step, self.train_step.device)

    def _count_step(self, step: Step[Batch], terms: dict[str, Tensor]) -> None:
        for name, total in terms.items():
            self._term_totals[name] = self._term_totals.get(name, 0.0) + total
        self._item_count += step.item_count
        self._token_count += step.token_count
        self.state.step += 1
        self.state.items += step.item_count

    def _locate_step(self) -> tuple[Stage[Example], int]:
        """Return the stage of the latest step, and the number of its finished steps."""
        stage, step_index = self.schedule.locate_step(self.state.step - 1)
        return stage, step_index + 1

    def _is_evaluation_due(self) -> bool:
        stage, step_count = self._locate_step()
        return step_count == stage.step_count or step_count % self._get_evaluation_interval(stage) == 0

    def _get_evaluation_interval(self, stage: Stage[Example]) -> int:
        # An epoch on cached features is often shorter than an evaluation.
        return self.model.settings.eval_steps or (stage.step_count if stage.features else stage.steps_per_epoch)

    def _collect_mean_losses(self) -> tuple[dict[str, float], int]:
        """Return the mean loss terms and the token count since the previous call, over all ranks."""
        totals: Counter[str] = Counter()
        reports = self.context.gather(({name: t.item() for name, t in self._term_totals.items()}, self._token_count))
        for terms, _ in reports:
            totals.update(terms)
        self._require_finite(all(map(math.isfinite, totals.values())), "the loss is")
        if self.train_step.buffer:
            self.train_step.buffer.validate_sparsity()
        means = {name: total / self._item_count for name, total in totals.items()}
        self._term_totals, self._item_count, self._token_count = {}, 0, 0
        return means, sum(token_count for _, token_count in reports)

    def _require_finite(self, is_finite: bool, subject: str) -> None:
        if not is_finite:
            raise TiankongError(
                f"{subject} not finite by step {self.state.step}; nothing newer was saved. "
                "Try a lower --learning_rate, or --precision fp32"
            )

    def _log_losses(self, terms: dict[str, float], learning_rate: float, throughput: Throughput) -> None:
        loss = sum(self.model.get_loss_weight(name) * value for name, value in terms.items())
        details = " (" + ", ".join(f"{name} {value:.4f}" for name, value in terms.items()) + ")"
        remaining_work = max(0, 1 - self.schedule.get_work_fraction(self.state.step))
        time_left = tqdm.format_interval(remaining_work / throughput.work_per_second)
        token_rate = f"{throughput.tokens_per_second:,.0f} tokens/s  " if throughput.tokens_per_second else ""
        logger.info(
            f"{self._format_position()}  loss {loss:.4f}{details if len(terms) > 1 else ''}  lr {learning_rate:.2e}  "
            f"{throughput.items_per_second:,.1f} {self.model.task.item_name}/s  {token_rate}{time_left} left"
        )
        rates = {"learning_rate": learning_rate, "tokens_per_second": round(throughput.tokens_per_second, 1)}
        self.log.write_record(self._describe_position() | {"loss": loss, "terms": terms, **rates})

    def _save(self, *, evaluate: bool) -> None:
        sums = torch.stack([parameter.detach().sum() for parameter in self.train_step.parameters])
        self._require_finite(bool(sums.isfinite().all()), "the parameters are")
        if evaluate:
            with self._interpolate_parameters():
                self.model.prepare_evaluation(self.context)
                if self.dev:
                    self.evaluate()
                else:
                    self.context.run_on_rank_zero(lambda: self._replace_best({}, None))
        self.context.run_on_rank_zero(
            lambda: save_checkpoint(
                self.run, self.model, self.train_step.state_dict(), asdict(self.state), self.initial_parameters
            )
        )

    def _describe_position(self) -> dict[str, object]:
        stage, step_count = self._locate_step()
        name = {"stage": stage.name} if stage.name else {}
        epoch = round(step_count / stage.steps_per_epoch, 4)
        return {"step": self.state.step, **name, "epoch": epoch, "seconds": round(self.state.seconds, 3)}

    def _format_position(self) -> str:
        stage, step_count = self._locate_step()
        epoch = f"{stage.name} epoch {step_count / stage.steps_per_epoch:.2f}".lstrip()
        return f"step {self.state.step}/{self.schedule.step_count}  {epoch}"
