"""The cache of stores. One process builds a store, and the others wait for its file lock."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from tiankong.errors import TiankongError
from tiankong.io.files import create_atomic_directory, write_json
from tiankong.io.log import logger
from tiankong.version import __version__

type StoreMetadata = dict[str, Any]  # JSON

FORMAT_VERSION = 1  # increment it when the same inputs give another store
CACHE_SUBDIRECTORY = "corpora"
METADATA_FILE = "store.json"


def get_or_build_store(
    cache_directory: Path, kind: str, inputs: object, build_store: Callable[[Path], StoreMetadata]
) -> tuple[Path, StoreMetadata]:
    """Return a store's directory and metadata. `inputs` is JSON that determines what `build_store` writes.

    Ranks wait for the lock, not in a collective, so the wait doesn't count toward the process group's timeout.
    """
    digest = hashlib.sha256(json.dumps([FORMAT_VERSION, __version__, inputs]).encode()).hexdigest()
    directory = cache_directory.expanduser() / CACHE_SUBDIRECTORY / f"{kind}-{digest[:24]}"
    if (metadata := _read_metadata(directory)) is not None:
        return directory, metadata
    try:
        directory.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(directory.with_name(f".{directory.name}.lock"))
        try:
            lock.acquire(blocking=False)
        except Timeout:
            logger.info(f"waiting for the process that writes {directory}")
            lock.acquire()
        try:
            if (metadata := _read_metadata(directory)) is None:
                metadata = _write_store(directory, build_store)
        finally:
            lock.release()
    except OSError as error:
        raise TiankongError(
            f"can't write to {directory.parent}: {error.strerror or error}; "
            "set --cache_dir to a writable directory with free space"
        ) from None
    return directory, metadata


def _write_store(directory: Path, build_store: Callable[[Path], StoreMetadata]) -> StoreMetadata:
    logger.info(f"reading the corpus into {directory}")
    with create_atomic_directory(directory) as partial_directory:
        metadata = build_store(partial_directory)
        sizes = {path.name: path.stat().st_size for path in partial_directory.iterdir()}
        write_json(partial_directory / METADATA_FILE, {"file_sizes": sizes, "metadata": metadata})
    return metadata


def _read_metadata(directory: Path) -> StoreMetadata | None:
    """Return None if the store is missing, or if one of its files was deleted or truncated."""
    try:
        content = json.loads((directory / METADATA_FILE).read_bytes())
        is_complete = all((directory / name).stat().st_size == size for name, size in content["file_sizes"].items())
    except OSError, ValueError:
        return None
    return content["metadata"] if is_complete else None
