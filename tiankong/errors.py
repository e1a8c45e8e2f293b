"""The exceptions that are reported to users."""

from pathlib import Path


class TiankongError(Exception):
    """A problem that the user can fix. Its message is one line."""


class RunMismatchError(TiankongError):
    """The output directory holds a run with a different identity."""


class RunFinishedError(TiankongError):
    """The output directory holds a finished run with the same identity."""

    def __init__(self, message: str, metrics_file: Path = Path()) -> None:  # unpickling passes only `message`
        super().__init__(message)
        self.metrics_file = metrics_file


def get_first_line(error: BaseException) -> str:
    """Return the first line of the message of `error`, or its type's name if there is no message."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
