"""`tiankong train`, and the same command for a script's own class."""

import argparse
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from tiankong import registry
from tiankong.cli.common import AddCommand, print_json
from tiankong.config.flags import Parser
from tiankong.config.settings import TrainSettings
from tiankong.errors import RunFinishedError, RunMismatchError, TiankongError
from tiankong.io.terminal import escape_controls, exit_on_error
from tiankong.tasks.cloze.settings import ClozeSettings

if TYPE_CHECKING:
    from tiankong.core.model import AnyModel


def train_command(model_class: type[AnyModel]) -> None:
    """Run `tiankong train` for `model_class`, with the flags of its `Settings`."""
    with exit_on_error():
        parser = Parser(description=f"Train {model_class.__name__}.")
        _add_flags(parser, model_class.Settings)
        flags = vars(parser.parse_args())
        run_train(model_class.Settings, lambda: model_class, registry.needs_lm_head(model_class), **flags)


def add_commands(add_command: AddCommand) -> None:
    subparsers = add_command("train", run_train, "train a model, or resume its run").add_subparsers(required=True)
    for name, entry in registry.TASKS.items():
        parser = subparsers.add_parser(name, help=entry.summary, description=entry.summary)
        parser.set_defaults(
            settings_class=entry.settings, load_model_class=entry.load_model_class, needs_lm_head=entry.needs_lm_head
        )
        _add_flags(parser, entry.settings)


def run_train(
    settings_class: type[TrainSettings],
    load_model_class: Callable[[], type[AnyModel]],
    needs_lm_head: bool,
    nproc: str | None,
    reuse_finished: bool,
    data_dir: Path | None = None,
    **flags: object,
) -> None:
    backbone = settings_class.create(flags).model_name_or_path
    if data_dir:
        from tiankong.tasks.cloze.data.download import complete_flags

        needs_idioms = "idiom_dir" in settings_class.get_names()
        flags = complete_flags(
            flags, data_dir, backbone=backbone, needs_idioms=needs_idioms, needs_lm_head=needs_lm_head
        )
    if nproc:
        from tiankong.runtime.launch import launch_workers

        if launch_workers(nproc):
            return
    from tiankong.api import train

    is_rank_zero = os.environ.get("RANK", "0") == "0"
    try:
        metrics = train(load_model_class(), **flags)
    except RunFinishedError as error:
        if not reuse_finished:
            raise
        if is_rank_zero:
            _print_saved_metrics(error.metrics_file)
    except RunMismatchError as error:
        if not reuse_finished:
            raise
        raise RunMismatchError(f"{error} (RUNS in a recipe), or delete that run") from None
    else:
        if is_rank_zero:
            print_json(metrics)


def _add_flags(parser: argparse.ArgumentParser, settings_class: type[TrainSettings]) -> None:
    settings_class.add_arguments(parser)
    if issubclass(settings_class, ClozeSettings):
        parser.add_argument(
            "--data_dir", type=Path, help="directory of the data files that no flag names; missing ones are downloaded"
        )
    parser.add_argument("--nproc", help="number of processes to start with torchrun; auto is one for each visible GPU")
    parser.add_argument(
        "--reuse_finished", action="store_true", help="if an identical run has finished, print its metrics and exit 0"
    )


def _print_saved_metrics(metrics_file: Path) -> None:
    print(escape_controls(f"reusing the finished run {metrics_file.parent}"), file=sys.stderr)
    try:
        print_json(json.loads(metrics_file.read_bytes()))
    except ValueError:
        raise TiankongError(f"{metrics_file} is not valid JSON") from None
