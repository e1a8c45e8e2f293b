"""The checkpoint from which a run resumes."""

import hashlib
import json
import zipfile
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tiankong.artifacts.layout import FORMAT_VERSION
from tiankong.artifacts.run_directory import RunDirectory
from tiankong.core.model import AnyModel
from tiankong.errors import TiankongError, get_first_line
from tiankong.io.files import open_atomic_file, validate_format_version


class Checkpoint(NamedTuple):
    model: dict[str, Tensor]
    train_step: dict[str, Any]
    trainer_state: dict[str, Any]
    initial_parameters: list[Tensor]  # of a stage that interpolates; otherwise empty


def save_checkpoint(
    run: RunDirectory,
    model: AnyModel,
    train_step: dict[str, Any],
    state: dict[str, Any],
    initial_parameters: list[Tensor],
) -> None:
    content = {
        "format_version": FORMAT_VERSION,
        "optimiser": train_step,
        "progress": state,
        "model": model.state_dict(),
        "initial_parameters": initial_parameters,
        "vocabulary": _hash_vocabulary(model),
    }
    try:
        with open_atomic_file(run.checkpoint) as file:
            torch.save(content, file)
    except (RuntimeError, OSError) as error:
        cause = get_first_line(error.__context__ or error)
        raise TiankongError(f"can't write {run.checkpoint} ({cause}); the same command resumes") from None


def load_checkpoint(run: RunDirectory, model: AnyModel) -> Checkpoint | None:
    """Read the run's checkpoint, if it has one, and validate it against `model`."""
    if not run.checkpoint.exists():
        return None
    try:
        with zipfile.ZipFile(run.checkpoint) as archive:
            if archive.testzip():  # torch writes checksums but doesn't verify them
                raise zipfile.BadZipFile
        content = torch.load(run.checkpoint, map_location="cpu", weights_only=True)
        format_version = content["format_version"]
    except Exception:  # corruption shows as almost any type of error
        raise TiankongError(f"{run.checkpoint} is damaged; delete it to train from the first step") from None
    validate_format_version(run.checkpoint, format_version, FORMAT_VERSION)
    shapes = [
        {name: tensor.shape for name, tensor in state.items()} for state in (content["model"], model.state_dict())
    ]
    if shapes[0] != shapes[1] or content.get("vocabulary") not in (None, _hash_vocabulary(model)):
        raise run.build_backbone_error(model.settings.model_name_or_path)
    return Checkpoint(
        content["model"], content["optimiser"], content["progress"], content.get("initial_parameters", [])
    )


def _hash_vocabulary(model: AnyModel) -> str:
    """A checkpoint holds all of the backbone but its tokenizer."""
    return hashlib.sha256(json.dumps(model.tokenizer.get_vocab(), sort_keys=True).encode()).hexdigest()
