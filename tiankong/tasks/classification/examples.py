"""A text with its labels."""

from dataclasses import dataclass, field

from tiankong.data.examples import Example

type Label = str | int  # a name, or an index into a list of 0 and 1


@dataclass(slots=True)
class LabeledText(Example):
    labels: tuple[Label, ...] = ()
    choices: tuple[Label, ...] = ()  # the labels that the row has a 0 or 1 for, in formats that list them
    empty_columns: tuple[str, ...] = ()  # in a table that writes only its ones, these may be labels with no positive
    # The reading for a model that has these labels: each name as it is written, or a 0/1 class column as one label.
    alternative: LabeledText | None = field(default=None, repr=False, compare=False)
    ambiguity: str = field(default="", repr=False, compare=False)  # the error, unless a model's labels resolve it
