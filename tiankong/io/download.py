"""Download files, keeping only those that are complete and valid."""

import os
import tempfile
from collections.abc import Callable
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

from filelock import FileLock

from tiankong.errors import TiankongError, get_first_line

TIMEOUT_SECONDS = 10
OFFICIAL_HUB_ENDPOINT = "https://huggingface.co"


def configure_hub_mirror() -> None:
    """Send large files through HF_ENDPOINT too: hf_xet would fetch them from the official hub's storage."""
    from huggingface_hub import constants

    if constants.ENDPOINT != OFFICIAL_HUB_ENDPOINT and "HF_HUB_DISABLE_XET" not in os.environ:
        constants.HF_HUB_DISABLE_XET = True


def format_error_chain(error: BaseException) -> str:
    """Return the message of `error` and of its root cause, which the hub's client wraps in a generic error."""
    root_cause = error
    while inner := root_cause.__cause__ or (None if root_cause.__suppress_context__ else root_cause.__context__):
        root_cause = inner
    message, cause = get_first_line(error), get_first_line(root_cause)
    return message if cause in message else f"{message} Cause: {cause}"


def lock_directory(directory: Path) -> FileLock:
    """Return a lock that serializes downloads into `directory`, across processes and nodes."""
    directory.mkdir(parents=True, exist_ok=True)
    return FileLock(directory / ".tiankong.lock")


def fetch_url[T](url: str, parse: Callable[[Path], T], *, is_user_provided: bool, advice: str) -> T:
    """Download `url` and return `parse(path)`, which should reject a proxy's error page.

    HF_HUB_OFFLINE blocks only the default URLs. `advice` is appended to the error message.
    """
    from huggingface_hub import constants

    with tempfile.TemporaryDirectory() as temporary_directory:
        path = Path(temporary_directory, "download")
        try:
            if constants.HF_HUB_OFFLINE and not is_user_provided:
                raise OSError("HF_HUB_OFFLINE is set")
            with urlopen(url, timeout=TIMEOUT_SECONDS) as response:
                path.write_bytes(response.read())
            return parse(path)
        except (OSError, ValueError, HTTPException, TiankongError) as error:
            cause = get_first_line(error).replace(str(path), "its content")
            raise TiankongError(f"can't download {url} ({cause}). {advice}") from None
