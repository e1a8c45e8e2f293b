"""Tiankong (填空) trains Chinese encoders. The public names load on first use, since torch takes seconds."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tiankong.version import __version__ as __version__

__all__ = [
    "Auditor",
    "Baseline",
    "Checker",
    "Classifier",
    "CoM",
    "CoMEK",
    "Fusion",
    "MaskedLM",
    "Reader",
    "Suggester",
    "Tagger",
    "TiankongError",
    "flag",
    "load",
    "mine",
    "prepare",
    "train",
    "train_command",
]

if TYPE_CHECKING:
    from tiankong.api import load, train
    from tiankong.audit.auditor import Auditor
    from tiankong.cli.train import train_command
    from tiankong.config.flags import flag
    from tiankong.errors import TiankongError
    from tiankong.tasks.classification.model import Classifier
    from tiankong.tasks.cloze.check import Checker
    from tiankong.tasks.cloze.corpus.mining import mine
    from tiankong.tasks.cloze.data.prepare import prepare
    from tiankong.tasks.cloze.models.baseline import Baseline
    from tiankong.tasks.cloze.models.contrastive import CoM, CoMEK
    from tiankong.tasks.cloze.models.fusion import Fusion
    from tiankong.tasks.cloze.suggest import Suggester
    from tiankong.tasks.mlm.model import MaskedLM
    from tiankong.tasks.qa.model import Reader
    from tiankong.tasks.tagging.model import Tagger
else:
    _MODULES = {
        "Auditor": "audit.auditor",
        "Classifier": "tasks.classification.model",
        "MaskedLM": "tasks.mlm.model",
        "Reader": "tasks.qa.model",
        "Tagger": "tasks.tagging.model",
        "Baseline": "tasks.cloze.models.baseline",
        "Checker": "tasks.cloze.check",
        "CoM": "tasks.cloze.models.contrastive",
        "CoMEK": "tasks.cloze.models.contrastive",
        "Fusion": "tasks.cloze.models.fusion",
        "Suggester": "tasks.cloze.suggest",
        "TiankongError": "errors",
        "flag": "config.flags",
        "load": "api",
        "mine": "tasks.cloze.corpus.mining",
        "prepare": "tasks.cloze.data.prepare",
        "train": "api",
        "train_command": "cli.train",
    }

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'tiankong' has no attribute {name!r}")
        return getattr(import_module(f"tiankong.{_MODULES[name]}"), name)
