"""The package's logger and progress bars."""

import logging
import os
import sys

from tqdm import tqdm

from tiankong.io.terminal import escape_controls

logger = logging.getLogger("tiankong")
logger.setLevel(logging.INFO)
logger.propagate = False


def _escape_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = escape_controls(record.getMessage()), ()
    return True


logger.addFilter(_escape_record)


def create_progress_bar(
    description: str, total: float | None, initial: float = 0, bar_format: str | None = None
) -> tqdm:
    """Return a bar that only rank 0 draws, and only on a terminal."""
    is_hidden = os.environ.get("RANK", "0") != "0" or not sys.stderr.isatty()
    return tqdm(
        desc=description,
        total=total,
        initial=initial,
        bar_format=bar_format,
        disable=is_hidden,
        leave=False,
        dynamic_ncols=True,
    )
