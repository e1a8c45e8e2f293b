"""What all commands share: their registration, and JSON on stdout."""

import argparse
import sys
from collections.abc import Callable

from tiankong.io.terminal import encode_json_line

# Adds a command from its name, handler and summary. The handler gets the parsed flags as keyword arguments.
type AddCommand = Callable[[str, Callable[..., None], str], argparse.ArgumentParser]


def print_json(value: object) -> None:
    sys.stdout.buffer.write(encode_json_line(value))
    sys.stdout.buffer.flush()
