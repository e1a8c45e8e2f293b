"""The flags of the cloze models."""

from typing import Literal

from tiankong.config.flags import flag
from tiankong.config.settings import InferenceSettings, TrainSettings
from tiankong.errors import TiankongError
from tiankong.tasks.cloze.data.competition import list_answer_files
from tiankong.tasks.cloze.data.vocabulary import get_vocabulary_file


class ClozeInferenceSettings(InferenceSettings):
    context_chars: int = flag(0, "read only N characters on each side of a blank; 0 reads whole passages", minimum=0)


class ClozeSettings(ClozeInferenceSettings, TrainSettings):
    def list_data_files(self) -> dict[str, tuple[str, ...]]:
        files = super().list_data_files()
        answer_files = (file for paths in files.values() for path in paths for file in list_answer_files(path))
        return files | {"answers": tuple(str(file) for file in answer_files if file.exists())}


class VocabularySettings(ClozeSettings):
    idiom_dir: str = flag("", "the directory that `tiankong prepare` wrote", changes_result=False)

    def list_data_files(self) -> dict[str, tuple[str, ...]]:
        return super().list_data_files() | {
            "idiom_dir": (str(get_vocabulary_file(self.idiom_dir)),) if self.idiom_dir else ()
        }


class ContrastiveSettings(VocabularySettings):
    negatives: Literal["sample", "batch", "table"] = flag(
        "batch", "contrast with a blank's own candidates, with the step's, or with every idiom"
    )
    negative_group_size: int = flag(
        0, "with --negatives batch, share negatives within groups of N blanks; 0 is the whole step", minimum=0
    )
    extra_negatives: int = flag(0, "also contrast with N idioms sampled from the vocabulary at each step", minimum=0)
    projection_layers: int = flag(18, "residual blocks on an idiom's embedding", minimum=0, maximum=256)
    projection_reads: Literal["token", "characters", "definition", "both"] = flag(
        "token", "add the mean word embedding of an idiom's characters, its definition or both to its token's"
    )
    temperature: float = flag(0.05, "InfoNCE divides cosines by this", minimum=1e-4)
    blank_idiom_weight: float = flag(1.0, "weight of InfoNCE(blank -> idiom)", minimum=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.negatives != "batch":
            self.negative_group_size = 0  # an ignored value must not change the loss or the run's identity
        if self.negatives == "table" and self.extra_negatives:
            raise TiankongError(f"--extra_negatives must be 0 with --negatives table, got {self.extra_negatives}")


class CoMSettings(ContrastiveSettings):
    idiom_idiom_weight: float = flag(1.0, "weight of InfoNCE(gold idiom -> idiom)", minimum=0)


class CoMEKSettings(CoMSettings):
    blank_explanation_weight: float = flag(1.0, "weight of InfoNCE(blank -> explanation)", minimum=0)
    idiom_idiom_weight: float = flag(0.0, "weight of InfoNCE(gold idiom -> idiom)", minimum=0)
    idiom_explanation_weight: float = flag(0.0, "weight of InfoNCE(gold idiom -> explanation)", minimum=0)
    max_explanation_length: int = flag(60, "tokens of an explanation, [CLS] and [SEP] included", minimum=3)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.blank_idiom_weight and not self.blank_explanation_weight:
            raise TiankongError("--blank_idiom_weight and --blank_explanation_weight can't both be 0")


class FusionSettings(VocabularySettings):
    train_file: tuple[str, ...] = flag((), "labeled data; optional with --raw_text_file", changes_result=False)
    num_train_epochs: float = flag(2.0, "epochs over the labeled data", minimum=0.001)
    head_learning_rate: float = flag(2e-3, "peak learning rate of the parameters outside the backbone", minimum=0)
    residual_learning_rate: float = flag(0.05, "peak learning rate of the idioms' residual embeddings", minimum=0)
    frozen_layers: int = flag(4, "freeze the embeddings and the lowest N layers", minimum=0)
    table: Literal["files", "dictionary"] = flag(
        "files", "the idiom vocabulary: the idioms of the training data and the raw text, or the whole dictionary"
    )
    table_weight: float = flag(1.0, "weight of the cross-entropy over the idiom vocabulary", minimum=0)
    candidates_weight: float = flag(1.0, "weight of the cross-entropy over a blank's candidates", minimum=0)
    raw_text_file: tuple[str, ...] = flag(
        (), "text files or directories to mine blanks from and train on first", changes_result=False
    )
    raw_context_chars: int = flag(24, "max characters on each side of a mined blank", minimum=4)
    max_blanks_per_idiom: int = flag(64, "sample at most N mined blanks of each idiom; 0 keeps all", minimum=0)
    hold_out: bool = flag(True, "hold out 2% of the mined blanks, for `check`'s threshold and as the default dev set")
    cached_epochs: float = flag(3.0, "epochs over the mined blanks' cached features, with a frozen backbone", minimum=0)
    cached_context_chars: int = flag(12, "max characters on each side of a blank in its cached features", minimum=4)
    cached_batch_size: int = flag(512, "cached blanks in one optimizer step, over all processes", minimum=1)
    cached_rate_factor: float = flag(1.5, "multiplies the learning rates while training on cached features", minimum=0)
    raw_epochs: float = flag(0.0, "epochs of fine-tuning on the mined blanks, after the cached ones", minimum=0)
    raw_batch_size: int = flag(64, "mined blanks in one optimizer step of fine-tuning, over all processes", minimum=1)
    raw_rate_factor: float = flag(2.0, "multiplies the learning rates while fine-tuning on mined blanks", minimum=0)
    interpolation_ratio: float = flag(
        0.5,
        "ratio of the labeled stage's updates that best/ keeps, if it follows the cached stage",
        minimum=0,
        maximum=1,
    )
    cache_dir: str = flag(
        "", "cache of mined blanks and encoder features (default: ~/.cache/tiankong)", changes_result=False
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.raw_text_file and not self.cached_epochs and not self.raw_epochs:
            raise TiankongError("--raw_text_file requires --cached_epochs or --raw_epochs above 0")

    def list_data_files(self) -> dict[str, tuple[str, ...]]:
        return super().list_data_files() | {"raw_text_file": self.raw_text_file}
