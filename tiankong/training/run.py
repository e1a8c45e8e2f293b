"""A run from start to finish: validate the input, train, and test the best model."""

from collections.abc import Mapping
from pathlib import Path

import torch

from tiankong.artifacts import migrations
from tiankong.artifacts.identity import describe_run, get_default_directory
from tiankong.artifacts.layout import TEST_OUTCOMES_FILE
from tiankong.artifacts.run_directory import RunDirectory
from tiankong.config.settings import TrainSettings
from tiankong.core.acceleration import enable_optimizations
from tiankong.core.inference import predict_distributed
from tiankong.core.model import AnyModel
from tiankong.core.serialization import load_model
from tiankong.core.task import Metrics
from tiankong.data.examples import Example
from tiankong.errors import TiankongError
from tiankong.io.files import write_json, write_json_lines
from tiankong.io.log import logger
from tiankong.modeling.encoder import freeze_lowest_layers
from tiankong.runtime.device import configure_allocator, reject_unusable_gpus, select_device, translate_out_of_memory
from tiankong.runtime.distributed import DistributedContext, init_distributed
from tiankong.training.run_log import RunLog, format_metrics
from tiankong.training.schedule import Schedule
from tiankong.training.splits import Splits, read_splits, select_training_examples
from tiankong.training.trainer import Trainer
from tiankong.training.warm_start import get_inherited_settings, is_warm_start


def run_training(model_class: type[AnyModel], flags: Mapping[str, object]) -> Metrics:
    """Train or resume, and return the content of metrics.json. `flags` are the settings that the user provided."""
    settings = model_class.Settings.create(flags)
    reject_unusable_gpus()
    configure_allocator()
    device = select_device()
    context = init_distributed(device)
    with RunLog(settings.report_to).attach() as log:
        splits = context.run_on_all_ranks(lambda: read_splits(model_class.task, settings))
        inherited = context.run_on_all_ranks(lambda: get_inherited_settings(model_class, settings.model_name_or_path))
        settings = model_class.Settings.create({**inherited, **flags})
        description = context.run_on_rank_zero(lambda: describe_run(model_class, settings, run_training))
        defaults = model_class.Settings().get_result_settings()
        run = RunDirectory(Path(settings.output_dir or get_default_directory(description, defaults)))
        legacy_settings = context.run_on_rank_zero(
            lambda: migrations.read_legacy_settings(run.path, run.checkpoint, settings.get_names())
        )
        if legacy_settings is not None:
            settings = model_class.Settings.create({**legacy_settings, **flags})
            description = context.run_on_rank_zero(lambda: describe_run(model_class, settings, run_training))
            defaults |= legacy_settings
        elif names := [name for name in inherited if name not in flags and inherited[name] != defaults[name]]:
            values = ", ".join(f"--{name} {inherited[name]}" for name in names)
            logger.info(f"inherited from {settings.model_name_or_path}: {values}")
        description[migrations.LEGACY_KEY] = legacy_settings
        context.run_on_rank_zero(lambda: run.validate_description(description, defaults))
        splits.train = select_training_examples(model_class.task, splits.train, settings)

        if legacy_settings is None:
            model = context.run_on_all_ranks(lambda: create_model(model_class, settings, splits)).to(device)
        else:
            model = _create_legacy_model(model_class, settings, splits, run, context).to(device)
        stages = context.run_on_all_ranks(lambda: model.build_stages(splits.train, splits.evaluation))
        if not splits.train and not splits.dev:
            splits.dev = model.build_default_dev_set()
        schedule = Schedule(stages, settings.warmup_ratio, settings.seed, settings.lr_scheduler_type)
        schedule.is_legacy = legacy_settings is not None
        token_count = round(schedule.character_count / context.size)
        description["optimizations"] = enable_optimizations(model, context, token_count=token_count, has_backward=True)
        try:
            context.run_on_rank_zero(lambda: run.acquire(description, defaults))
            with translate_out_of_memory(model.max_microbatch_tokens):
                return _train_and_test(Trainer(model, schedule, splits.dev, run, log, context), splits)
        finally:
            run.release()


def create_model[ModelT: AnyModel](
    model_class: type[ModelT], settings: TrainSettings, splits: Splits[Example]
) -> ModelT:
    torch.manual_seed(settings.seed)
    return _prepare_model(model_class.create(settings, splits.train), splits)


def _create_legacy_model(
    model_class: type[AnyModel],
    settings: TrainSettings,
    splits: Splits[Example],
    run: RunDirectory,
    context: DistributedContext,
) -> AnyModel:
    assets = context.run_on_rank_zero(lambda: model_class.load_assets(run.best) if run.read_best_metadata() else {})
    examples = splits.all_examples
    return context.run_on_all_ranks(
        lambda: _prepare_model(migrations.build_legacy_model(model_class, settings, examples, assets), splits)
    )


def _prepare_model[ModelT: AnyModel](model: ModelT, splits: Splits[Example]) -> ModelT:
    model.validate_examples(splits.all_examples)
    if model.settings.frozen_layers:
        freeze_lowest_layers(model.backbone.base_model, model.settings.frozen_layers)
    return model


def _train_and_test(trainer: Trainer, splits: Splits[Example]) -> Metrics:
    model, run, context, state = trainer.model, trainer.run, trainer.context, trainer.state
    context.run_on_rank_zero(lambda: trainer.log.open(run.path, state.step or -1))  # step 0 has no checkpoint
    _log_start(trainer, splits)
    if not state.step:
        model.calibrate(trainer.schedule.stages, context)
        if splits.dev and is_warm_start(type(model), model.settings.model_name_or_path):
            trainer.evaluate()
    trainer.train()

    best, item_name = context.run_on_rank_zero(run.read_best_metadata), model.task.item_name
    if best is None:
        raise TiankongError(f"{run.best} is missing; delete {run.checkpoint} to train from the first step")
    if best["step"] != state.step or trainer.initial_parameters:
        model.load_state_dict(context.run_on_rank_zero(lambda: load_model(type(model), str(run.best), {}).state_dict()))
    model.restore_assets(context.run_on_rank_zero(lambda: model.load_assets(run.best)))
    if splits.dev:
        logger.info(f"best model, from step {best['step']}: dev {format_metrics(best['dev'], item_name)}")
    metrics: Metrics = {name: best[name] for name in ("dev", "unseen_dev") if name in best}
    if "unseen_dev" in best:
        logger.info(f"dev without the texts of the training set: {format_metrics(best['unseen_dev'], item_name)}")
    metrics["test"] = _evaluate_test_sets(trainer, splits)
    trainer.log.write_to_tracker({f"test/{name}": scores for name, scores in metrics["test"].items()}, state.step)
    metrics["train"] = {
        "examples": len(splits.train),
        "steps": state.step,
        "seconds": round(state.seconds, 3),
        "items_per_second": round(state.items / state.seconds, 3),
        "best_step": best["step"],
        "examples_also_in_dev_or_test": splits.count_leaked_examples(),
    }
    context.run_on_rank_zero(lambda: write_json(run.metrics, metrics))
    logger.info(f"finished; the model and its metrics are in {run.path}")
    return metrics


def _evaluate_test_sets(trainer: Trainer, splits: Splits[Example]) -> dict[str, Metrics]:
    task, metrics, outcomes = trainer.model.task, {}, []
    for name, examples in splits.tests.items():
        predictions = predict_distributed(trainer.model, examples, trainer.context)
        metrics[name] = task.compute_metrics(examples, predictions)
        outcomes += [{"file": name, **row} for row in task.iter_outcomes(examples, predictions, trainer.train_examples)]
        logger.info(f"test {format_metrics(metrics[name], task.item_name)} on {name}")
    if outcomes:
        trainer.context.run_on_rank_zero(lambda: write_json_lines(trainer.run.path / TEST_OUTCOMES_FILE, outcomes))
    return metrics


def _log_start(trainer: Trainer, splits: Splits[Example]) -> None:
    model, task = trainer.model, trainer.model.task
    parameter_count = sum(parameter.numel() for parameter in trainer.parameters)
    logger.info(
        f"{type(model).__name__} on {model.settings.model_name_or_path}, {parameter_count / 1e6:.1f}M trainable "
        f"parameters; {trainer.context.size} x {model.device.type} in {model.precision}, "
        f"{model.max_microbatch_tokens:,} tokens per microbatch; writing to {trainer.run.path}"
    )
    if model.encoder.optimizations:
        logger.info(f"optimizations: {', '.join(sorted(model.encoder.optimizations))}")
    for name, examples in [("train", splits.train), ("dev", splits.dev), *splits.tests.items()]:
        if examples:
            item_count = task.count_total_items(examples)
            logger.info(f"{name}: {len(examples):,} examples, {item_count:,} {task.item_name}")
    if not splits.dev:
        logger.info("there is no --validation_file, so the last model is kept as best/")
    if leaked_count := splits.count_leaked_examples():
        logger.info(
            f"{leaked_count:,} training examples also occur in the dev or test set, which inflates those scores"
        )
    plan = ", then ".join(
        f"{stage.step_count:,} steps of {stage.batch_size} {stage.name and stage.name + ' '}examples"
        for stage in trainer.schedule.stages
    )
    logger.info(plan + (f"; resuming after step {trainer.state.step}" if trainer.state.step else ""))
