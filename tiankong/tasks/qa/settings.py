"""The flags of question answering."""

from typing import ClassVar, Literal

from tiankong.config.flags import flag
from tiankong.config.settings import InferenceSettings, TrainSettings


class QAInferenceSettings(InferenceSettings):
    max_question_length: int = flag(64, "truncate a question to this many tokens", minimum=1)
    window_length: int = flag(128, "tokens of the passage in one window", minimum=1)
    window_overlap: float = flag(0.25, "ratio of a window that overlaps the next one", minimum=0, maximum=0.9)
    max_answer_length: int = flag(100, "maximum number of tokens in an answer", minimum=1, maximum=1000)
    length_penalty: float = flag(
        1.0, "divide an answer's probability by its length to this power", minimum=0, maximum=10
    )
    within_sentence: bool = flag(False, "exclude answers that cross a sentence boundary")
    simplify: bool = flag(False, "convert traditional characters to simplified ones in the encoder's input")
    n_best_size: int = flag(1, 'above 1, also list this many answers in "best"', minimum=1, changes_result=False)


class QASettings(QAInferenceSettings, TrainSettings):
    min_steps: ClassVar[int] = 200
    epoch_range: ClassVar[tuple[int, int]] = (2, 5)

    learning_rate: float = flag(7e-5, "peak learning rate of AdamW", minimum=0)
    batch_size: int = flag(24, "questions in one optimizer step, over all processes", minimum=1)
    num_train_epochs: float = flag(0.0, "number of epochs; 0 selects 2, or up to 5 to reach 200 steps", minimum=0)
    answer_place: Literal["random", "centre"] = flag("random", "position of the answer in its training window")
    negative_windows: float = flag(0.5, "mean number of windows without the answer for each question", minimum=0)
    abstain: bool = flag(True, "learn to abstain from the training questions without an answer; otherwise skip them")
    threshold_share: float = flag(
        0.1, "ratio of the training passages reserved to fit the no-answer threshold", minimum=0, maximum=0.5
    )
