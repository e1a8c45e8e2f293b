"""Rules for the saved models and unfinished runs of older releases."""

import hashlib
import inspect
import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from tiankong.artifacts import layout
from tiankong.artifacts.classes import is_package_class
from tiankong.artifacts.layout import Description
from tiankong.artifacts.protected import list_model_files
from tiankong.config.settings import COLUMN_FLAGS
from tiankong.errors import TiankongError

# The values that reproduce a release from before the flag, where the flag's default doesn't.
IMPLICIT_SETTINGS = {
    "abstain": False,
    "cached_epochs": 0.0,
    "hold_out": False,
    "length_penalty": 0.0,
    "max_blanks_per_idiom": 0,
    "ngram_share": 0.0,
}
LEGACY_DEFAULTS = {"raw_epochs": 2.0}  # 0.4.0's defaults, where they have changed since
# In run.json: null for a run that began after 0.4.0, and otherwise its implicit settings. 0.4.0 wrote no such key.
LEGACY_KEY = "legacy_settings"


def get_implicit_settings(settings: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    """Return a value for each flag in `names` that is newer than the saved `settings` and changed the behavior."""
    return {name: value for name, value in IMPLICIT_SETTINGS.items() if name in names and name not in settings}


def get_saved_settings(settings: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    """Return the saved `settings` with the implicit ones added."""
    return {**get_implicit_settings(settings, names), **settings}


def is_unrecorded_flag(settings: Mapping[str, Any], name: str) -> bool:
    """Return whether a run predates the column flag `name`, which it may need to resume on an ambiguous file."""
    return name in COLUMN_FLAGS and name not in settings


def build_legacy_model(model_class: Any, settings: Any, examples: Sequence[object], assets: dict[str, Any]) -> Any:
    """Build the model that a legacy run's checkpoint matches, from the `examples` of all splits.

    `assets` are those of the run's best/, or empty. The model types are in a higher layer, hence `Any`.
    """
    if not assets and hasattr(model_class, "collect_labels"):  # a warm start added no labels
        assets = {"labels": model_class.collect_labels(settings, examples)}
    elif not assets and getattr(settings, "raw_text_file", None):  # raw text added no idioms
        assets = {"vocabulary": model_class.create(replace(settings, raw_text_file=()), examples).vocabulary}
    elif not assets and getattr(settings, "user_dictionary", None) == "":  # a warm start inherited no words
        assets = {"user_words": {}}
    if assets:
        model = model_class(settings, *model_class.load_backbone(settings.model_name_or_path), **assets)
    else:
        model = model_class.create(settings, examples)
    model.pretrained_prefixes = ("backbone.",)  # the optimizer's state is saved by parameter group
    return model


def read_legacy_settings(run_directory: Path, checkpoint: Path, names: Collection[str]) -> dict[str, Any] | None:
    """Return the implicit settings of a run that 0.4.0 or an older release began, and None for any other run.

    Such a legacy run resumes as it began: it inherits no settings, its labels or idioms also come from the dev and
    test files, and heads inside the backbone train at --learning_rate.
    """
    if not (description := layout.read_description(run_directory)):
        return None
    defaults = {name: value for name, value in LEGACY_DEFAULTS.items() if name in names}
    settings = description.get(LEGACY_KEY, defaults | get_implicit_settings(description["settings"], names))
    if settings is None or checkpoint.exists() or (run_directory / layout.METRICS_FILE).exists():
        return settings
    if (best := run_directory / layout.BEST_DIRECTORY).exists():
        raise TiankongError(f"{checkpoint} is missing and {best} is from an older release; delete {best} to restart")
    return None


def hash_class_text(model_class: type) -> str:
    """Hash the text of the user's model classes, which is all that runs up to 0.4.0 recorded of their source."""
    digest = hashlib.sha256()
    for cls in model_class.__mro__:
        if not is_package_class(cls) and any(map(is_package_class, cls.__mro__)):
            with suppress(OSError, TypeError):  # defined at a prompt
                digest.update(inspect.getsource(cls).encode())
    return digest.hexdigest()


def get_source_hash(description: Description) -> str:
    return description["source"]["sha256"] if "source" in description else description["class_source"]


def has_same_source(previous: Description, current: Description) -> bool:
    """Compare two runs' source. One from 0.4.0 or before is assumed to come from an unedited package."""
    if "source" in previous:
        return get_source_hash(previous) == get_source_hash(current)
    return previous["class_source"] == current["class_source"] and not current["source"]["package_edited"]


def has_backbone_changed(previous: Description, current: Description, metrics_file: Path) -> bool:
    """Compare two runs' backbones. Up to 0.4.0 there was no hash, so a file newer than the metrics is a change."""
    if "backbone_sha256" in previous:
        return previous["backbone_sha256"] != current["backbone_sha256"]
    directory = layout.find_model_directory(current["settings"]["model_name_or_path"])
    if directory is None or not metrics_file.exists():
        return False
    return any(path.stat().st_mtime > metrics_file.stat().st_mtime for path in list_model_files(directory))


def find_legacy_directory(
    description: Description, overrides: Mapping[str, object], build_path: Callable[[str, Mapping[str, object]], Path]
) -> Path | None:
    """Return this run's default directory as 0.4.0 named it, from `class_source` and its defaults, if it exists."""
    overrides = {name: value for name, value in overrides.items() if (name, value) not in LEGACY_DEFAULTS.items()}
    directory = build_path(description["class_source"], overrides)
    previous = layout.read_description(directory)
    return directory if previous and has_same_source(previous, description) else None


def read_train_example_count(run_directory: Path) -> int:
    """Return the size of a finished run's training set. Runs up to 0.4.0 have it only in their log."""
    if "examples" in (metrics := json.loads((run_directory / layout.METRICS_FILE).read_bytes())["train"]):
        return metrics["examples"]
    log = (run_directory / "train.log").read_text(encoding="utf-8")
    return int(re.findall(r"train: ([\d,]+) examples", log)[-1].replace(",", ""))
