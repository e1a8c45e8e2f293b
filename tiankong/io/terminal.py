"""Terminal output: escaped control characters, and one-line errors."""

import json
import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tiankong.errors import TiankongError, get_first_line

CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")  # C0, C1 and bidirectional overrides


def escape_controls(text: str) -> str:
    """Replace each control character, newlines included, by its JSON escape sequence."""
    return CONTROLS.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def encode_json_line(value: Any) -> bytes:
    """Encode `value` as a line of JSON that is safe to print. `json.dumps` escapes only C0."""
    return (escape_controls(json.dumps(value, ensure_ascii=False)) + "\n").encode(errors="backslashreplace")


@contextmanager
def exit_on_error() -> Iterator[None]:
    """Turn a `TiankongError` or an `OSError` into one line on stderr and a non-zero exit status."""
    try:
        yield
    except BrokenPipeError:
        # The pipe was closed, as by `| head`. Python would raise again when it flushes stdout at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (TiankongError, OSError) as error:
        if os.environ.get("LOCAL_RANK", "0") != "0":
            time.sleep(5)  # if local rank 0 has the same error, it reports it and torchrun terminates this worker
        path = getattr(error, "filename", None)
        message = f"{path}: {error.args[-1]}" if path else get_first_line(error)
        print(f"error: {escape_controls(message)}", file=sys.stderr)
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)
