"""The flags of classification."""

from typing import ClassVar, Literal

from tiankong.config.flags import flag
from tiankong.config.settings import LabelSettings


class ClassificationSettings(LabelSettings):
    min_steps: ClassVar[int] = 800

    num_train_epochs: float = flag(0.0, "number of epochs; 0 selects 3, or up to 10 to reach 800 steps", minimum=0)
    negative_ratio: float = flag(
        5.0, "an epoch has all texts with a label and this many times as many without; 0 uses all", minimum=0
    )
    problem_type: Literal["auto", "single_label", "multi_label"] = flag(
        "auto", "auto selects single_label if each training text has exactly one class"
    )
    positive_factor: float = flag(1.0, "maximum loss weight of a rare label's positives", minimum=1)
    ngram_share: float = flag(
        0.5, "interpolation weight of a character n-gram regression in each logit", minimum=0, maximum=1
    )
    threshold_share: float = flag(
        0.0,
        "ratio of the training texts reserved to fit thresholds; 0 derives them from the sampling",
        minimum=0,
        maximum=0.5,
    )
