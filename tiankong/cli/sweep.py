"""`tiankong sweep`."""

from pathlib import Path
from typing import Any

from tiankong.cli.common import AddCommand


def add_commands(add_command: AddCommand) -> None:
    parser = add_command("sweep", run_sweep, "run a training command over a grid of flags, then write the report")
    parser.add_argument(
        "--grid", action="extend", nargs="+", default=[], metavar="NAME=V1,V2", help="a flag and its values"
    )
    parser.add_argument("--plan", metavar="F", help="named runs, one `RUN NAME=VALUE ...` per line; - reads stdin")
    parser.add_argument("--output_dir", type=Path, required=True, metavar="DIR", help="for the runs and the report")
    parser.add_argument(
        "--gpus_per_run", type=int, default=1, metavar="N", help="0 gives each run all visible GPUs (default: 1)"
    )
    parser.add_argument(
        "command",
        metavar="COMMAND",
        nargs="+",
        help="the training command, after --. {NAME} takes a value instead of a flag; {flags} positions the flags",
    )


def run_sweep(**flags: Any) -> None:
    from tiankong.sweep import command

    command.run_sweep(**flags)
