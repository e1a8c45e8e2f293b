"""The `tiankong` command. A handler imports torch only after its flags are validated, so `--help` is fast."""

import argparse
import io
import sys
from collections.abc import Callable, Sequence

from tiankong.cli import check, convert, data, inference, reports, sweep, train
from tiankong.config.flags import Parser
from tiankong.io.terminal import exit_on_error
from tiankong.version import __version__


def main(arguments: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # results contain Chinese, whatever the locale
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")
    with exit_on_error():
        flags = vars(build_parser().parse_args(arguments))
        flags.pop("handler")(**flags)


def build_parser() -> Parser:
    parser = Parser(
        prog="tiankong", description="Train and use Chinese encoders: idiom cloze, QA and privacy policies."
    )
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(required=True)

    def add_command(name: str, handler: Callable[..., None], summary: str) -> argparse.ArgumentParser:
        command = subparsers.add_parser(name, help=summary, description=summary)
        command.set_defaults(handler=handler)
        return command

    data.add_commands(add_command)
    convert.add_commands(add_command)
    train.add_commands(add_command)
    sweep.add_commands(add_command)
    inference.add_commands(add_command)
    check.add_commands(add_command)
    reports.add_commands(add_command)
    return parser
