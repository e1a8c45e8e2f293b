"""Atomic writes of files and directories, versioned JSON and file hashes."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from tiankong.errors import TiankongError


@contextmanager
def open_atomic_file(path: Path, *, is_shared: bool = False) -> Iterator[IO[bytes]]:
    """Yield a temporary file that replaces `path` on success. With `is_shared`, processes may write it at once."""
    if path.exists() and not path.is_file():  # a device or a pipe, such as /dev/stdout, must not be replaced
        with path.open("wb") as file:
            yield file
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = _get_hidden_sibling(path, f"{os.urandom(8).hex()}.partial" if is_shared else "partial")
    try:
        with temporary_path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        error.filename = error.filename or str(path)
        raise
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def create_atomic_directory(path: Path) -> Iterator[Path]:
    """Yield an empty directory that replaces `path` on success. Readers must call `restore_directory` first."""
    temporary_path, backup_path = _get_hidden_sibling(path, "partial"), _get_hidden_sibling(path, "old")
    shutil.rmtree(temporary_path, ignore_errors=True)
    temporary_path.mkdir(parents=True)
    try:
        yield temporary_path
        for file_path in temporary_path.iterdir():
            with file_path.open("rb+") as file:
                os.fsync(file.fileno())
        if path.exists():
            shutil.rmtree(backup_path, ignore_errors=True)
            path.rename(backup_path)
        temporary_path.rename(path)
        shutil.rmtree(backup_path, ignore_errors=True)
    finally:
        shutil.rmtree(temporary_path, ignore_errors=True)


def append_bytes(path: Path, content: bytes) -> None:
    try:
        with path.open("ab") as file:
            file.write(content)
    except OSError as error:
        error.filename = str(path)
        raise


def restore_directory(path: Path) -> Path:
    """Return `path`, restoring its backup if `create_atomic_directory` was killed between its two renames."""
    if not path.exists() and _get_hidden_sibling(path, "old").exists():
        _get_hidden_sibling(path, "old").rename(path)
    return path


def _get_hidden_sibling(path: Path, suffix: str) -> Path:
    return path.with_name(f".{path.name}.{suffix}")


def serialize_json_line(value: Any) -> bytes:
    # A lone surrogate can only occur inside a string, where its backslash form is valid JSON.
    return (json.dumps(value, ensure_ascii=False) + "\n").encode(errors="backslashreplace")


def write_json_lines(path: Path, values: Iterable[Any]) -> None:
    with open_atomic_file(path) as file:
        file.writelines(map(serialize_json_line, values))


def write_text(path: Path, text: str) -> None:
    with open_atomic_file(path) as file:
        file.write(text.encode(errors="replace"))


def write_json(path: Path, value: Any) -> None:
    with open_atomic_file(path) as file:
        file.write((json.dumps(value, ensure_ascii=False, indent=2) + "\n").encode(errors="backslashreplace"))


def read_versioned_json(path: Path, max_version: int) -> dict[str, Any]:
    """Read a JSON object, rejecting a `format_version` above `max_version`."""
    try:
        content = json.loads(path.read_bytes())
        validate_format_version(path, content["format_version"], max_version)
    except ValueError, KeyError, TypeError:
        raise TiankongError(f"{path} is damaged") from None
    return content


def validate_format_version(path: Path, version: int, max_version: int) -> None:
    if version > max_version:
        raise TiankongError(f"{path} has format version {version}, and this release reads up to {max_version}; upgrade")


def hash_file(path: str | Path) -> str:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
