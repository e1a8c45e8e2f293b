"""The training examples that are reserved to fit decision thresholds."""

from collections.abc import Sequence

from tiankong.data.examples import Example


def split_by_checksum[ExampleT: Example](
    train: Sequence[ExampleT], evaluation: Sequence[ExampleT], ratio: float
) -> tuple[list[ExampleT], list[ExampleT]]:
    """Return the examples to train on, and about `ratio` of them to calibrate on.

    The examples of one text stay in one split, and a text that occurs in `evaluation` is never calibrated on.
    """
    evaluation_texts = {example.text for example in evaluation}
    remaining: list[ExampleT] = []
    calibration: list[ExampleT] = []
    for example in train:
        is_selected = example.checksum < ratio * 2**32 and example.text not in evaluation_texts
        (calibration if is_selected else remaining).append(example)
    return remaining, calibration
