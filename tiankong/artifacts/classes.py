"""Identify a model class by its name and resolved file, since a root model file has several import names."""

import sys
from functools import cache
from pathlib import Path

PACKAGE_NAME = "tiankong"
PACKAGE_DIRECTORY = Path(__file__).parent.parent
BUILT_IN_MODULES = {
    "Baseline": "tasks.cloze.models.baseline",
    "CoM": "tasks.cloze.models.contrastive",
    "CoMEK": "tasks.cloze.models.contrastive",
    "Fusion": "tasks.cloze.models.fusion",
    "Reader": "tasks.qa.model",
    "Tagger": "tasks.tagging.model",
    "Classifier": "tasks.classification.model",
    "MaskedLM": "tasks.mlm.model",
}
# In a checkout these are symlinks to model.py and contrastive_model.py, where users add classes of their own.
ROOT_MODULES = (BUILT_IN_MODULES["Baseline"], BUILT_IN_MODULES["CoM"])


def is_built_in(cls: type) -> bool:
    """Return whether `cls` is one of the eight released models, under any import name."""
    module = BUILT_IN_MODULES.get(cls.__qualname__)
    return module is not None and get_class_file(cls) == _get_module_file(module)


def is_package_class(cls: type) -> bool:
    """Return whether `cls` is part of the package. A class that a user added to a root model file is not."""
    path = get_class_file(cls)
    return is_built_in(cls) or (path in list_package_files() and not is_root_file(path))


def is_root_file(path: Path | None) -> bool:
    return path in _list_root_files()


def get_class_file(cls: type) -> Path | None:
    """Return the resolved source file of `cls`, or None for a class from a notebook or a prompt."""
    file_name = getattr(sys.modules.get(cls.__module__), "__file__", None) or ""
    return Path(file_name).resolve() if file_name.endswith(".py") and Path(file_name).is_file() else None


@cache
def list_package_files() -> dict[Path, str]:
    """Map each module's resolved path to its path in the package."""
    paths = sorted(PACKAGE_DIRECTORY.rglob("[!.]*.py"))
    return {path.resolve(): path.relative_to(PACKAGE_DIRECTORY).as_posix() for path in paths}


@cache
def _list_root_files() -> set[Path]:
    return set(map(_get_module_file, ROOT_MODULES))


def _get_module_file(module: str) -> Path:
    return PACKAGE_DIRECTORY.joinpath(*module.split(".")).with_suffix(".py").resolve()
