"""The models that `tiankong train` accepts by name. A model's module, and torch, are imported on first use."""

from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING

from tiankong.artifacts.classes import BUILT_IN_MODULES, PACKAGE_NAME, is_built_in
from tiankong.config.settings import LabelSettings, TrainSettings
from tiankong.tasks.classification.settings import ClassificationSettings
from tiankong.tasks.cloze.settings import ClozeSettings, CoMEKSettings, CoMSettings, FusionSettings
from tiankong.tasks.mlm.settings import MaskedLMSettings
from tiankong.tasks.qa.settings import QASettings

if TYPE_CHECKING:
    from tiankong.core.model import AnyModel


@dataclass(frozen=True)
class ModelEntry:
    class_name: str
    settings: type[TrainSettings]
    summary: str
    needs_lm_head: bool = False  # it scores candidates with the backbone's pretrained LM head

    def load_model_class(self) -> type[AnyModel]:
        return getattr(import_module(f"{PACKAGE_NAME}.{BUILT_IN_MODULES[self.class_name]}"), self.class_name)


TASKS = {
    "baseline": ModelEntry("Baseline", ClozeSettings, "idiom cloze with the masked-LM head", needs_lm_head=True),
    "com": ModelEntry("CoM", CoMSettings, "idiom cloze by contrast with idiom tokens"),
    "comek": ModelEntry("CoMEK", CoMEKSettings, "CoM with the dictionary's explanations"),
    "fusion": ModelEntry(
        "Fusion", FusionSettings, "idiom cloze with the LM head, the dictionary and raw text", needs_lm_head=True
    ),
    "qa": ModelEntry("Reader", QASettings, "extractive question answering"),
    "tag": ModelEntry("Tagger", LabelSettings, "span tagging"),
    "classify": ModelEntry("Classifier", ClassificationSettings, "single-label or multi-label classification"),
    "mlm": ModelEntry("MaskedLM", MaskedLMSettings, "continued pretraining with whole-word masking"),
}


def needs_lm_head(model_class: type) -> bool:
    """Return whether `model_class` is, or derives from, a built-in model that needs a pretrained LM head."""
    names = {cls.__name__ for cls in model_class.__mro__ if is_built_in(cls)}
    return any(entry.needs_lm_head and entry.class_name in names for entry in TASKS.values())
