"""The experiment trackers of --report_to. Each library is an optional dependency."""

import os
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Protocol

from tiankong.artifacts import layout
from tiankong.errors import TiankongError, get_first_line
from tiankong.io.files import write_text


class Tracker(Protocol):
    def write_scalars(self, scalars: Mapping[str, float], step: int) -> None: ...

    def close(self, *, has_failed: bool) -> None: ...


class TensorBoardTracker:
    def __init__(self, run_directory: Path, step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(run_directory / "tensorboard", purge_step=step + 1, flush_secs=10)

    def write_scalars(self, scalars: Mapping[str, float], step: int) -> None:
        for tag, scalar in scalars.items():
            self._writer.add_scalar(tag, scalar, step)

    def close(self, *, has_failed: bool) -> None:
        self._writer.close()


class WandbTracker:
    def __init__(self, run_directory: Path, step: int) -> None:
        import wandb

        id_file = run_directory / "wandb" / "run_id"
        if step < 0 or not id_file.exists():
            write_text(id_file, uuid.uuid4().hex)
        description = layout.read_description(run_directory)
        try:
            self._run = wandb.init(
                project=os.environ.get("WANDB_PROJECT", "tiankong"),
                name=os.environ.get("WANDB_NAME", str(run_directory)),
                dir=run_directory,
                id=id_file.read_text(encoding="utf-8"),
                resume="allow",
                config={"model": description["class"]["name"], **description["settings"]},
                settings=wandb.Settings(console="off"),
            )
        except wandb.Error as error:
            raise TiankongError(
                f"--report_to wandb: {get_first_line(error)} (WANDB_MODE=offline needs no account)"
            ) from None
        # wandb's own step can't decrease, as ours does in a resume after a crash.
        self._run.define_metric("*", step_metric="step")

    def write_scalars(self, scalars: Mapping[str, float], step: int) -> None:
        self._run.log({"step": step, **scalars})

    def close(self, *, has_failed: bool) -> None:
        self._run.finish(exit_code=int(has_failed))


# By package name. The arguments are the run directory and the step of its checkpoint, or -1.
TRACKERS: dict[str, Callable[[Path, int], Tracker]] = {"tensorboard": TensorBoardTracker, "wandb": WandbTracker}
