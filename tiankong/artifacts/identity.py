"""A run's identity: the model, source, settings, data and backbone that determine its result."""

import dataclasses
import hashlib
import json
import platform
from collections.abc import Callable, Mapping
from importlib.metadata import version
from pathlib import Path

from tiankong.artifacts import layout, migrations
from tiankong.artifacts.layout import Description
from tiankong.artifacts.protected import list_model_files
from tiankong.artifacts.source import collect_source, get_git_commit
from tiankong.config.settings import TrainSettings
from tiankong.io.files import hash_file
from tiankong.io.records import list_text_files
from tiankong.version import __version__

SOURCE_CONTENTS = "source_contents"  # the one key of a description that is saved as files, not in run.json


def describe_run(model_class: type, settings: TrainSettings, train: Callable[..., object]) -> Description:
    """Return the content of run.json, and the source files to copy. `train` is the function that trains the model."""
    data = {
        name: [{"path": path, "sha256": _hash_data(path)} for path in paths]
        for name, paths in settings.list_data_files().items()
    }
    libraries = {name: version(name) for name in ("torch", "transformers", "tokenizers", "numpy")}
    source = collect_source(model_class, train)
    return {
        "format_version": layout.FORMAT_VERSION,
        "class": layout.describe_class(model_class),
        "class_source": migrations.hash_class_text(model_class),
        "source": {"sha256": source.sha256, "package_edited": source.is_package_edited, "files": sorted(source.files)},
        "git_commit": get_git_commit(model_class),
        "backbone_sha256": _hash_backbone(settings.model_name_or_path),
        "settings": dataclasses.asdict(settings),
        "data": data,
        "versions": {"tiankong": __version__, "python": platform.python_version(), **libraries},
        SOURCE_CONTENTS: source.files,
    }


def get_default_directory(description: Description, defaults: Mapping[str, object]) -> Path:
    """Name the run directory from the model, source, settings and data."""
    settings = description["settings"]
    overrides = {name: settings[name] for name, default in defaults.items() if settings[name] != default}
    prefix = f"{description['class']['name'].lower()}-lr{settings['learning_rate']:g}-batch{settings['batch_size']}"

    def build_path(source_hash: str, overrides: Mapping[str, object]) -> Path:
        identity = [description["class"], source_hash, overrides, _get_data_hashes(description)]
        digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:8]
        return Path("runs", f"{prefix}-{digest}")

    legacy_directory = migrations.find_legacy_directory(description, overrides, build_path)
    return legacy_directory or build_path(description["source"]["sha256"], overrides)


def list_changes(previous: Description, current: Description, defaults: Mapping[str, object]) -> list[str]:
    """Describe how the `previous` run differs from the `current` one, except for the backbone's content."""
    if previous["class"] != current["class"]:
        return [f"another model, {previous['class']['name']}"]
    changes = []
    if not migrations.has_same_source(previous, current):
        files = sorted({*previous.get("source", {}).get("files", []), *current["source"]["files"]})
        changes.append(f"other source code for {current['class']['name']}" + f" (see {', '.join(files)})" * bool(files))
    for name, default in defaults.items():
        if migrations.is_unrecorded_flag(previous["settings"], name):
            continue
        previous_value, value = previous["settings"].get(name, default), current["settings"][name]
        if json.dumps(previous_value) != json.dumps(value):
            changes.append(f"--{name} {previous_value}, not {value}")
    before, after = _get_data_hashes(previous), _get_data_hashes(current)
    return changes + [f"other data for {name}" for name in before | after if before.get(name) != after.get(name)]


def _get_data_hashes(description: Description) -> dict[str, list[str]]:
    return {name: [file["sha256"] for file in files] for name, files in description["data"].items() if files}


def _hash_backbone(model_name_or_path: str) -> str | None:
    """Hash a local model's files. A hub model is identified by its name."""
    directory = layout.find_model_directory(model_name_or_path)
    if directory is None:
        return None
    return _hash_files(list_model_files(directory))


def _hash_data(path: str) -> str:
    """Hash a file, or the content of a directory's text files in the order in which they are read."""
    return _hash_files(list_text_files([path])) if Path(path).is_dir() else hash_file(path)


def _hash_files(paths: list[Path]) -> str:
    return hashlib.sha256("".join(map(hash_file, paths)).encode()).hexdigest()
