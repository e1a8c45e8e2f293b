"""The flags of `tiankong mine`."""

from tiankong.config.flags import Flags, flag
from tiankong.errors import TiankongError


class MiningSettings(Flags):
    idiom_dir: str = flag("data/my_tokenizer", "the directory that `tiankong prepare` wrote")
    output: str = flag("", "the JSON Lines file to write (required)")
    exclude: tuple[str, ...] = flag((), "dev and test files, whose text must not be mined")
    context_chars: int = flag(60, "max characters on each side of a blank", minimum=4)
    max_blanks_per_idiom: int = flag(0, "keep a uniform sample of N blanks of each idiom; 0 keeps all", minimum=0)
    similar_distractors: int = flag(3, "distractors similar to the answer", minimum=0, maximum=100)
    random_distractors: int = flag(3, "distractors sampled at random", minimum=0, maximum=100)
    seed: int = flag(42, "seed of the distractors")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.output:
            raise TiankongError("--output is required")
