"""The flags of further pretraining."""

from tiankong.config.flags import flag
from tiankong.config.settings import TrainSettings


class MaskedLMSettings(TrainSettings):
    train_file: tuple[str, ...] = flag((), "text files, or directories of them (required)", changes_result=False)
    validation_file: str = flag(
        "", "dev text (default: 1% of the sentences, up to 20% of a small corpus)", changes_result=False
    )
    batch_size: int = flag(64, "sentences in one optimizer step, over all processes", minimum=1)
    num_train_epochs: float = flag(3.0, "number of epochs", minimum=0.001)
    weight_decay: float = flag(0.01, "AdamW's decay of weight matrices", minimum=0)
    mlm_probability: float = flag(0.15, "probability that a word is masked", minimum=0.01, maximum=1)
    user_dictionary: str = flag(
        "", "additional words for jieba, one per line (default: those of a warm start)", changes_result=False
    )
    cache_dir: str = flag("", "where the corpus is stored (default: ~/.cache/tiankong)", changes_result=False)

    def list_data_files(self) -> dict[str, tuple[str, ...]]:
        return super().list_data_files() | {"user_dictionary": (self.user_dictionary,) if self.user_dictionary else ()}
