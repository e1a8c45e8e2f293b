"""Training and loading from Python."""

import os
import sys
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from tiankong.artifacts.classes import PACKAGE_NAME, ROOT_MODULES, get_class_file
from tiankong.artifacts.layout import describe_class, read_metadata, read_source_file_names
from tiankong.core.model import AnyModel, TaskModel
from tiankong.core.task import Metrics
from tiankong.errors import TiankongError
from tiankong.modeling.backbone import has_qa_head
from tiankong.modeling.causal_backbone import is_causal_lm
from tiankong.registry import TASKS
from tiankong.tasks.cloze.models.causal_lm import CausalLM
from tiankong.training.run import run_training


def train(model: str | type[AnyModel], /, **settings: object) -> Metrics:
    """Train a model, provided as a class or a name, and return metrics.json's content. `settings` are the flags."""
    if isinstance(model, str):
        if model not in TASKS:
            raise TiankongError(f"model must be one of {', '.join(TASKS)}, got {model!r}")
        model = TASKS[model].load_model_class()
    return run_training(model, settings)


def load(
    source: str | os.PathLike[str], /, *, model_file: str | os.PathLike[str] | None = None, **settings: object
) -> AnyModel:
    """Load a run directory, a bare masked or causal LM for zero-shot cloze, or a transformers QA model.

    `model_file` is the Python file that defines the run's class, unless that is model.py or contrastive_model.py.
    It is executed. `settings` override the run's.
    """
    return _find_model_class(os.fspath(source), model_file).load(source, **settings)


def _find_model_class(source: str, model_file: str | os.PathLike[str] | None) -> type[AnyModel]:
    metadata = read_metadata(source)
    if metadata is None:
        if model_file:
            raise TiankongError(f"--model_file requires a run directory, got the bare backbone {source}")
        if has_qa_head(source):
            return TASKS["qa"].load_model_class()
        return CausalLM if is_causal_lm(source) else TASKS["baseline"].load_model_class()
    record, name = metadata["class"], metadata["class"]["name"]
    if model_file:
        if matches := _select_classes(_import_file(Path(model_file)), record):
            return matches.pop()
        raise TiankongError(f"--model_file {model_file} defines no model class {name}, which {source} holds")
    for entry in TASKS.values():
        if record["built_in"] and entry.class_name == name:
            return entry.load_model_class()
    modules = [import_module(f"{PACKAGE_NAME}.{module}") for module in ROOT_MODULES]
    matches = {cls for module in modules for cls in _select_classes(module, record)}
    if file_names := read_source_file_names(source):  # a class of the same name in another file is another model
        matches = {cls for cls in matches if (path := get_class_file(cls)) and path.name in file_names}
    if len(matches) != 1:
        raise TiankongError(
            f"{source} holds the custom class {name}; pass the Python file that defines it as --model_file "
            "(model_file= in Python)"
        )
    return matches.pop()


def _select_classes(module: ModuleType, record: dict[str, Any]) -> set[type[AnyModel]]:
    classes = (value for value in vars(module).values() if isinstance(value, type) and issubclass(value, TaskModel))
    return {cls for cls in classes if describe_class(cls) == record}


def _import_file(path: Path) -> ModuleType:
    """Execute `path` as a module that can import the files beside it, as it can when it runs as a script."""
    spec = spec_from_file_location(f"_model_file_{path.stem}", path.expanduser().resolve())
    if spec is None or spec.loader is None or spec.origin is None or not Path(spec.origin).is_file():
        raise TiankongError(f"--model_file must be an existing .py file, got {path}")
    if (directory := str(Path(spec.origin).parent)) not in sys.path:
        sys.path.insert(0, directory)
    module = sys.modules[spec.name] = module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except SyntaxError as error:
        raise TiankongError(f"{error.filename}, line {error.lineno}: {error.msg}") from None
    return module
