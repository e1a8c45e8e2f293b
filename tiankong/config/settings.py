"""The settings that every task shares. Imports no torch, so that `--help` starts fast."""

import math
from typing import ClassVar, Literal

from tiankong.config.flags import Flags, flag
from tiankong.errors import TiankongError

OPTIMIZATIONS = ("flash_attention", "fused_qkv", "cuda_graphs", "projection_graphs", "compile")

COLUMN_FLAGS = ("text_column", "label_column")


class InferenceSettings(Flags):
    """The settings that can be overridden when a saved model is loaded."""

    max_seq_length: int = flag(512, "maximum tokens per sequence; longer text is split into windows", minimum=8)
    max_tokens_per_pass: int = flag(
        0,
        "maximum tokens per microbatch; lower it to save memory; 0 uses half of the GPU's free memory",
        minimum=0,
        changes_result=False,
    )
    precision: Literal["auto", "bf16", "fp16", "fp32"] = flag(
        "auto", "compute precision; auto selects the fastest that the hardware supports", changes_result=False
    )
    optimizations: str = flag(
        "auto",
        f"GPU optimizations: auto, none, or a comma-separated list of {', '.join(OPTIMIZATIONS)}",
        changes_result=False,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.optimizations not in ("auto", "none") and not set(self.optimizations.split(",")) <= set(OPTIMIZATIONS):
            raise TiankongError(
                f"--optimizations must be auto, none, or a comma-separated list of {', '.join(OPTIMIZATIONS)}, "
                f"got {self.optimizations!r}"
            )


class TrainSettings(InferenceSettings):
    # These apply to the tasks that accept --num_train_epochs 0; see `get_epoch_count`.
    min_steps: ClassVar[int] = 0
    epoch_range: ClassVar[tuple[int, int]] = (1, 1)

    model_name_or_path: str = flag("hfl/chinese-roberta-wwm-ext", "backbone: a hub name, a model directory or a run")
    # Data files are compared by content, so they may move between a stop and a resume.
    train_file: tuple[str, ...] = flag((), "training data (required)", changes_result=False)
    validation_file: str = flag(
        "", "dev data, which selects the best model; without it the last model is kept", changes_result=False
    )
    test_file: tuple[str, ...] = flag((), "test data, evaluated once with the best model", changes_result=False)
    output_dir: str = flag("", "run directory (default: under runs/, named from the settings)", changes_result=False)

    batch_size: int = flag(32, "examples per optimizer step, across all processes", minimum=1)
    learning_rate: float = flag(5e-5, "peak learning rate of AdamW", minimum=0)
    head_learning_rate: float = flag(
        0.0, "peak learning rate of a task head or an untrained LM head; 0 uses --learning_rate", minimum=0
    )
    weight_decay: float = flag(0.0, "AdamW's weight decay, applied to matrices only", minimum=0)
    max_grad_norm: float = flag(1.0, "clip the gradient to this norm; 0 disables clipping", minimum=0)
    warmup_ratio: float = flag(0.1, "ratio of steps used for learning rate warmup", minimum=0, maximum=1)
    lr_scheduler_type: Literal["linear", "cosine", "constant"] = flag(
        "linear", "learning rate schedule after the warmup"
    )
    num_train_epochs: float = flag(5.0, "number of training epochs", minimum=0.001)
    max_steps: int = flag(0, "number of training steps; 0 uses --num_train_epochs", minimum=0)
    max_train_samples: int = flag(0, "train on the first N examples only; 0 uses all", minimum=0)
    frozen_layers: int = flag(0, "freeze the embeddings and the lowest N layers", minimum=0)
    seed: int = flag(42, "seed for initialization, data order and dropout", minimum=0, maximum=2**32 - 1)

    eval_steps: int = flag(0, "evaluate on the dev set every N steps; 0 evaluates after each epoch", minimum=0)
    early_stopping_rounds: int = flag(
        0, "stop after N consecutive evaluations without a better dev score; 0 disables early stopping", minimum=0
    )
    logging_steps: int = flag(50, "log the losses every N steps", minimum=1, changes_result=False)
    save_steps: int = flag(
        1000, "save a checkpoint every N steps, and after each evaluation", minimum=1, changes_result=False
    )
    report_to: Literal["none", "tensorboard", "wandb"] = flag(
        "none", "also log to TensorBoard or to Weights & Biases", changes_result=False
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.train_file = tuple(filter(None, self.train_file))  # `--train_file ""` overrides a script's default

    def get_epoch_count(self, steps_per_epoch: int) -> float:
        """Return `num_train_epochs` or, if it is 0, the epochs that reach `min_steps`, clamped to `epoch_range`."""
        min_epochs, max_epochs = self.epoch_range
        return self.num_train_epochs or min(max(math.ceil(self.min_steps / steps_per_epoch), min_epochs), max_epochs)

    def list_data_files(self) -> dict[str, tuple[str, ...]]:
        """Return the files that the run reads, keyed by flag name."""
        dev_files = (self.validation_file,) if self.validation_file else ()
        return {"train_file": self.train_file, "validation_file": dev_files, "test_file": self.test_file}


class ReaderSettings(Flags):
    """The settings that resolve an ambiguous file for tagging or classification."""

    text_column: str = flag("", "tag, classify: the text's column or field; without a header, its number from 1")
    label_column: str = flag("", "tag, classify: the labels' column or field; without a header, its number from 1")
    label_file: str = flag(
        "", "tag, classify: names for class numbers, integer tags or lists of 0 and 1", changes_result=False
    )


class LabelSettings(ReaderSettings, TrainSettings):
    min_steps: ClassVar[int] = 600
    epoch_range: ClassVar[tuple[int, int]] = (3, 10)

    batch_size: int = flag(16, "texts per optimizer step, across all processes", minimum=1)
    head_learning_rate: float = flag(1e-3, "peak learning rate of the parameters outside the backbone", minimum=0)
    num_train_epochs: float = flag(0.0, "number of epochs; 0 uses 3, or up to 10 to reach 600 steps", minimum=0)
    negative_ratio: float = flag(
        3.0, "texts without a label sampled per text with one, in each epoch; 0 uses all", minimum=0
    )

    def list_data_files(self) -> dict[str, tuple[str, ...]]:
        return super().list_data_files() | {"label_file": (self.label_file,) if self.label_file else ()}
