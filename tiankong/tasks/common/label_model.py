"""The base of models whose linear head has outputs for each label of the training data."""

import os
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from torch import Tensor, nn

from tiankong.artifacts import layout
from tiankong.config.settings import COLUMN_FLAGS, LabelSettings
from tiankong.core.model import Assets, Metadata
from tiankong.core.serialization import read_head_state
from tiankong.data.examples import Example
from tiankong.data.sampling import compute_epoch_probabilities
from tiankong.data.tokenization import PretrainedTokenizer
from tiankong.errors import TiankongError
from tiankong.io.files import read_versioned_json, write_json
from tiankong.io.log import logger
from tiankong.modeling.dropout import apply_dropout
from tiankong.modeling.encoder import Backbone
from tiankong.tasks.common.label_task import LabelTask
from tiankong.tasks.common.reader_options import ReaderOptions, read_label_names
from tiankong.tasks.common.windowed_model import WindowBatch, WindowedModel
from tiankong.training.warm_start import find_warm_start_directory

LABELS_FILE = "labels.json"
MAX_LABELS = 2000
MAX_MICROBATCH_LOGITS = 4_000_000  # tokens times outputs of the head; inference keeps those of 16 microbatches


class LabelModel[SettingsT: LabelSettings, ExampleT: Example, PredictionT](
    WindowedModel[SettingsT, ExampleT, PredictionT]
):
    head: nn.Linear
    task: LabelTask[ExampleT, PredictionT]

    def __init__(
        self,
        settings: SettingsT,
        backbone: Backbone,
        tokenizer: PretrainedTokenizer,
        labels: list[str],
        label_names: Mapping[str, str] | None = None,
    ) -> None:
        """Store the head's `labels`. `label_names` are those of the --label_file that the model was trained with."""
        super().__init__(settings, backbone, tokenizer)
        self.labels = labels
        self._reported_labels: set[str] = set()
        label_names = read_label_names(settings.label_file) if settings.label_file else label_names or {}
        options = ReaderOptions(settings.text_column, settings.label_column, label_names, tuple(labels), COLUMN_FLAGS)
        self.task = self.task.replace_options(options)

    @classmethod
    def load(cls, source: str | os.PathLike[str], **settings: Any) -> Self:
        """Load a run. A file must have the columns that `settings` name, but may lack the run's own."""
        model = super().load(source, **settings)
        optional_flags = tuple(name for name in COLUMN_FLAGS if name not in settings)
        model.task = model.task.replace_options(replace(model.task.options, optional_flags=optional_flags))
        return model

    @property
    def max_microbatch_tokens(self) -> int:
        max_tokens = MAX_MICROBATCH_LOGITS // self.head.out_features
        return self.settings.max_tokens_per_pass or min(super().max_microbatch_tokens, max_tokens)

    def compute_logits(self, batch: WindowBatch) -> Tensor:
        """Return the head's output for each token, in fp32. Its input has the backbone's dropout probability."""
        probability = getattr(self.backbone.config, "hidden_dropout_prob", 0.1) * self.training
        return self.head(apply_dropout(self.encode(batch.text), probability)).float()

    @classmethod
    @abstractmethod
    def collect_labels(cls, settings: SettingsT, examples: Sequence[ExampleT]) -> list[str]:
        """Return the distinct labels of `examples`."""

    @classmethod
    @abstractmethod
    def configure_head(
        cls, settings: SettingsT, examples: Sequence[ExampleT], previous: Assets
    ) -> tuple[list[str], Assets]:
        """Return the head's labels and other constructor arguments, from `examples` and the warm start's assets."""

    @abstractmethod
    def warm_start(self, state: dict[str, Tensor], assets: Assets, examples: Sequence[ExampleT]) -> None:
        """Copy a saved model's head `state` and `assets`. `examples` are the current training examples."""

    @classmethod
    def can_warm_start(cls, metadata: Metadata) -> bool:
        return metadata.get("metric") == cls.task.metric

    @classmethod
    def create(cls, settings: SettingsT, examples: Sequence[ExampleT]) -> Self:
        """Return the initial model. A warm start keeps all previous labels, with their rows of the head."""
        source = settings.model_name_or_path
        directory = find_warm_start_directory(cls, source)
        assets = cls.load_assets(directory) if directory else {"labels": []}
        labels, head_options = cls.configure_head(settings, examples, assets)
        if not 0 < len(labels) <= MAX_LABELS:
            raise TiankongError(f"--train_file must have from 1 to {MAX_LABELS:,} labels, got {len(labels):,}")
        model = cls(settings, *cls.load_backbone(source), labels=labels, **head_options)
        logger.info(f"{len(labels)} labels: {', '.join(labels)}")
        if directory:
            model.warm_start(read_head_state(directory), assets, examples)
            logger.info(f"{len(assets['labels'])} labels keep their parameters from {source}")
        return model

    def copy_head_rows(self, state: dict[str, Tensor], rows: list[int]) -> None:
        """Copy the saved head in `state` to `rows` of this model's head."""
        for name, parameter in self.head.named_parameters():
            parameter.data[rows] = state[f"head.{name}"]

    def warn_unknown_labels(self, gold_labels: Iterable[str]) -> None:
        """Warn once about each of the `gold_labels` that the model has no output for."""
        if unknown := sorted(set(gold_labels) - set(self.labels) - self._reported_labels):
            logger.warning(f"the model lacks these labels, which count as missed: {', '.join(map(repr, unknown))}")
            self._reported_labels.update(unknown)

    def compute_sampling_probabilities(self, train: Sequence[ExampleT], is_positive: list[bool]) -> np.ndarray | None:
        """Return `Stage.probabilities` for --negative_ratio, and log the size of an epoch."""
        texts, positive_count = [example.text for example in train], sum(is_positive)
        probabilities = compute_epoch_probabilities(texts, is_positive, self.settings.negative_ratio)
        if probabilities is not None:
            negatives = f"{probabilities.sum() - positive_count:,.0f} of the {len(train) - positive_count:,} without"
            logger.info(f"an epoch has the {positive_count:,} texts with a label and {negatives}")
        return probabilities

    def save_assets(self, directory: Path, **fields: object) -> None:
        """Write the labels, with a subclass's `fields` in the same file."""
        if label_names := self.task.options.label_names:
            fields["label_names"] = label_names
        write_json(directory / LABELS_FILE, {"format_version": layout.FORMAT_VERSION, "labels": self.labels, **fields})

    @classmethod
    def load_assets(cls, directory: Path) -> Assets:
        fields = read_versioned_json(directory / LABELS_FILE, layout.FORMAT_VERSION)
        return {"labels": fields["labels"], "label_names": fields.get("label_names", {})}
