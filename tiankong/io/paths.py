"""Standard locations."""

import os
from pathlib import Path


def get_cache_directory(cache_dir: str = "") -> Path:
    """Return the value of --cache_dir, or the default if it is empty."""
    return Path(cache_dir or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tiankong")).expanduser()
