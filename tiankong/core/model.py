"""The interface between a network and the engine."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn

from tiankong.artifacts.layout import describe_class
from tiankong.config.settings import TrainSettings
from tiankong.core import inference, serialization
from tiankong.core.acceleration import enable_optimizations
from tiankong.core.batches import Batch, Scorer, Step, WholeBatch
from tiankong.core.stage import Stage
from tiankong.core.task import Metrics, Task
from tiankong.data.examples import Example, Source
from tiankong.data.packing import PackedBatch
from tiankong.data.tokenization import PretrainedTokenizer, TextTokenizer
from tiankong.errors import TiankongError
from tiankong.modeling.backbone import LM_HEAD_MODULES, load_masked_lm, load_tokenizer
from tiankong.modeling.encoder import Backbone, PackedEncoder, get_max_sequence_length
from tiankong.modeling.microbatch_size import estimate_microbatch_tokens
from tiankong.runtime.device import DTYPES, configure_allocator, select_device, select_precision
from tiankong.runtime.distributed import DistributedContext

type AnyModel = TaskModel[Any, Any, Any, Any]
type Assets = dict[str, Any]  # keyword arguments of a model's constructor, such as its labels
type Metadata = dict[str, Any]  # the JSON of tiankong.json


class TaskModel[SettingsT: TrainSettings, ExampleT: Example, BatchT: Batch, PredictionT](nn.Module, ABC):
    """A network on a transformers backbone. It builds batches, computes losses and decodes predictions."""

    Settings: ClassVar[type[TrainSettings]]
    task: Task[ExampleT, PredictionT]

    def __init__(self, settings: SettingsT, backbone: Backbone, tokenizer: PretrainedTokenizer) -> None:
        super().__init__()
        self.settings, self.tokenizer = settings, tokenizer
        self.backbone: Backbone = backbone
        self.text_tokenizer = TextTokenizer(tokenizer)
        self.max_length = min(settings.max_seq_length, get_max_sequence_length(backbone.config))
        self.encoder = PackedEncoder(backbone.base_model, self.max_length)
        pretrained_heads = () if getattr(backbone.config, "untrained_lm_head", False) else LM_HEAD_MODULES
        # Parameters outside these modules train at --head_learning_rate.
        self.pretrained_prefixes = tuple(
            f"backbone.{name}." for name in (backbone.base_model_prefix, *pretrained_heads)
        )
        self.checked_optimizations: list[str] = []
        self.precomputed_states: dict[int, Tensor] = {}  # by the id of a `PackedBatch`; `encode` returns each once

    # The network

    @abstractmethod
    def forward(self, batch: BatchT, shared: Any, /) -> Tensor:
        """Return what predictions are decoded from. `shared` is the table of a `GradCacheModel`, or None."""

    @abstractmethod
    def losses(self, batch: BatchT, shared: Any, /) -> dict[str, Tensor]:
        """Return each loss term summed over one microbatch. The trainer divides by the step's item count."""

    def batch_losses(self, batch: WholeBatch, shared: Any, /) -> dict[str, Tensor]:
        """Return loss terms over the whole step, used as they are, whatever the microbatches and processes."""
        return {}

    def get_loss_weight(self, term: str) -> float:
        return getattr(self.settings, f"{term}_weight", 1.0)

    def encode(self, text: PackedBatch) -> Tensor:
        """Return the backbone's last hidden states at the batch's output positions: [outputs, hidden]."""
        hidden_states = self.precomputed_states.pop(id(text), None)
        return self.encoder.encode(text) if hidden_states is None else hidden_states

    def get_optimizer_overrides(self) -> dict[str, dict[str, float]]:
        """Return AdamW options by parameter name. `"clipped": False` excludes a parameter from --max_grad_norm."""
        return {}

    def get_rowwise_modules(self) -> list[nn.Module]:
        """Return the modules that map each row of a [rows, hidden] tensor independently, for CUDA graphs."""
        return []

    # Batches

    @abstractmethod
    def build_step(self, examples: Sequence[ExampleT], context: DistributedContext, step_index: int) -> Step[BatchT]:
        """Return this rank's part of a step, from all of its examples. It runs ahead in a thread, on the CPU."""

    @abstractmethod
    def build_scorer(self, examples: Sequence[ExampleT]) -> Scorer[BatchT, PredictionT]: ...

    def validate_examples(self, examples: Sequence[ExampleT]) -> None:
        """Reject examples that this model can't score, before any work is done."""

    # The course of a run

    @classmethod
    def create(cls, settings: SettingsT, examples: Sequence[ExampleT]) -> Self:
        """Return the model that a run starts from. `examples` are the training examples."""
        return cls(settings, *cls.load_backbone(settings.model_name_or_path))

    @classmethod
    def can_warm_start(cls, metadata: Metadata) -> bool:
        """Return whether `create` continues the head of the saved model that `metadata` describes."""
        return metadata["class"] in map(describe_class, cls.__mro__)

    def build_stages(
        self, train: Sequence[ExampleT], evaluation: Sequence[ExampleT], probabilities: np.ndarray | None = None
    ) -> list[Stage[ExampleT]]:
        """Return the run's stages. `evaluation` holds the dev and test examples, which may only exclude text."""
        stage = Stage(train, self.settings.batch_size, 1, self.settings.max_steps, probabilities=probabilities)
        stage.epochs = self.settings.get_epoch_count(stage.steps_per_epoch)
        return [stage]

    def build_default_dev_set(self) -> list[ExampleT]:
        """Return the dev set of a run with no labeled file, from what `build_stages` held out."""
        return []

    def calibrate(self, stages: Sequence[Stage[ExampleT]], context: DistributedContext) -> None:
        """Fill buffers once, on the device, before the first step."""

    def prepare_evaluation(self, context: DistributedContext) -> None:
        """Update buffers, such as thresholds, before each evaluation after step 0."""

    # Saving and loading

    @classmethod
    def load(cls, source: str | os.PathLike[str], **settings: Any) -> Self:
        """Load a run directory, or a copy of its `best/`. Keyword arguments override the run's settings."""
        configure_allocator()
        model = serialization.load_model(cls, os.fspath(source), settings).to(select_device()).eval()
        enable_optimizations(model, DistributedContext(), token_count=0, has_backward=False)
        return model

    @classmethod
    def create_zero_shot(cls, settings: SettingsT) -> Self:
        raise TiankongError(
            f"{settings.model_name_or_path} is not a run directory, and {cls.__name__} can't be used untrained"
        )

    @classmethod
    def load_backbone(cls, source: str) -> tuple[Backbone, PretrainedTokenizer]:
        return load_masked_lm(source), load_tokenizer(source)

    def save_assets(self, directory: Path) -> None:
        """Write what the model needs besides weights and settings."""

    @classmethod
    def load_assets(cls, directory: Path) -> Assets:
        return {}

    def restore_assets(self, assets: Assets) -> None:
        """Replace the assets that change during training with those that `load_assets` returned."""

    # Inference

    def predict(self, source: Source) -> list[PredictionT]:
        """Return a prediction for each example of a file, or of a list of records. They need no labels."""
        return list(self.iter_predict(source))

    def iter_predict(self, source: Source) -> Iterator[PredictionT]:
        """Stream `predict`, in memory that doesn't grow with the input. A regular file is validated first."""
        return inference.stream_predictions(self, source)

    def evaluate(self, source: Source) -> Metrics:
        return inference.evaluate_source(self, source)

    # Device and precision

    @property
    def device(self) -> torch.device:
        return self.backbone.device

    @property
    def precision(self) -> str:
        return select_precision(self.settings.precision, self.device)

    @property
    def max_microbatch_tokens(self) -> int:
        return self.settings.max_tokens_per_pass or estimate_microbatch_tokens(self.backbone, self.precision)

    def autocast(self) -> torch.autocast:
        dtype = DTYPES[self.precision]
        return torch.autocast(self.device.type, dtype, enabled=dtype != torch.float32)
