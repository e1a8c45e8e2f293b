"""Saving a model as a transformers directory with our metadata and head, and loading it again."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from tiankong.artifacts import layout
from tiankong.artifacts.migrations import get_saved_settings
from tiankong.errors import TiankongError, get_first_line
from tiankong.io.files import write_json
from tiankong.modeling.backbone import suppress_transformers_output
from tiankong.version import __version__

if TYPE_CHECKING:
    from tiankong.core.model import AnyModel


def save_model(model: AnyModel, directory: Path, extra_metadata: Mapping[str, object]) -> None:
    try:
        with suppress_transformers_output():
            model.backbone.save_pretrained(directory)
            model.tokenizer.save_pretrained(directory)
        save_file({name: tensor.cpu() for name, tensor in get_head_state(model).items()}, directory / layout.HEAD_FILE)
    except Exception as error:  # the Rust writers report a full disk in their own exception types
        raise TiankongError(f"can't save the model in {directory.parent}: {get_first_line(error)}") from None
    model.save_assets(directory)
    metadata = {
        "format_version": layout.FORMAT_VERSION,
        "tiankong": __version__,
        "class": layout.describe_class(type(model)),
        "settings": model.settings.get_result_settings(),
    }
    write_json(directory / layout.METADATA_FILE, {**metadata, **extra_metadata})


def load_model[ModelT: AnyModel](model_class: type[ModelT], source: str, overrides: Mapping[str, object]) -> ModelT:
    """Load a saved model, or a bare backbone for zero-shot use, on the CPU."""
    directory, metadata = layout.find_model_directory(source), layout.read_metadata(source)
    if directory is None or metadata is None:
        return model_class.create_zero_shot(model_class.Settings.create({**overrides, "model_name_or_path": source}))
    if metadata["class"] != layout.describe_class(model_class):
        name = metadata["class"]["name"]
        raise TiankongError(f"{source} holds a {name}, not a {model_class.__name__}; in Python, use {name}.load")
    saved_settings = get_saved_settings(metadata["settings"], model_class.Settings.get_names())
    settings = model_class.Settings.create({**saved_settings, **overrides})
    model = model_class(settings, *model_class.load_backbone(source), **model_class.load_assets(directory))
    load_head_state(model, read_head_state(directory), directory)
    return model


def get_head_state(model: nn.Module) -> dict[str, Tensor]:
    """Return the parameters and buffers outside the backbone."""
    return {name: tensor for name, tensor in model.state_dict().items() if not name.startswith("backbone.")}


def read_head_state(directory: Path) -> dict[str, Tensor]:
    try:
        return load_file(directory / layout.HEAD_FILE)
    except (SafetensorError, OSError) as error:
        raise TiankongError(f"can't read {directory / layout.HEAD_FILE}: {get_first_line(error)}") from None


def load_head_state(model: nn.Module, state: dict[str, Tensor], directory: Path) -> None:
    shapes = [{name: tensor.shape for name, tensor in tensors.items()} for tensors in (state, get_head_state(model))]
    if shapes[0] != shapes[1]:
        raise TiankongError(
            f"{directory / layout.HEAD_FILE} doesn't match the code and settings of this {type(model).__name__}"
        )
    model.load_state_dict(state, strict=False)
