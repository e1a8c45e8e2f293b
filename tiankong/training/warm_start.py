"""What a run inherits when --model_name_or_path is a run of the same model."""

from pathlib import Path
from typing import Any

from tiankong.artifacts import layout
from tiankong.artifacts.migrations import get_saved_settings
from tiankong.core.model import AnyModel

# These define the architecture, or how it reads and predicts. A group is inherited if both models have all its names.
INHERITED_SETTINGS = (
    ("max_seq_length",),
    ("context_chars",),
    ("projection_layers", "temperature"),
    ("projection_reads",),
    ("max_explanation_length",),
    ("blank_idiom_weight", "blank_explanation_weight"),  # CoMEK predicts with the vectors whose weight is not 0
    ("table",),
    ("max_question_length", "window_length", "window_overlap", "max_answer_length", "within_sentence", "simplify"),
    ("length_penalty",),
    ("ngram_share",),
)


def is_warm_start(model_class: type[AnyModel], source: str) -> bool:
    """Return whether `source` is a saved model whose head `model_class` continues to train."""
    metadata = layout.read_metadata(source)
    return metadata is not None and model_class.can_warm_start(metadata)


def find_warm_start_directory(model_class: type[AnyModel], source: str) -> Path | None:
    """Return the directory of the saved model if `source` is a warm start, and otherwise None."""
    return layout.find_model_directory(source) if is_warm_start(model_class, source) else None


def get_inherited_settings(model_class: type[AnyModel], source: str) -> dict[str, Any]:
    """Return the values that replace the defaults of a run that starts from `source`."""
    metadata = layout.read_metadata(source)
    if metadata is None or not model_class.can_warm_start(metadata):
        return {}
    names = model_class.Settings.get_names()
    previous = get_saved_settings(metadata["settings"], names)
    common_names = previous.keys() & names
    return {name: previous[name] for group in INHERITED_SETTINGS if common_names >= set(group) for name in group}
