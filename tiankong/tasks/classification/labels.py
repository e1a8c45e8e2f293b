"""A classifier's labels: collecting them from the data, and matching an example's labels to them."""

from collections.abc import Iterable, Sequence
from functools import lru_cache

import numpy as np

from tiankong.errors import TiankongError
from tiankong.tasks.classification.examples import Label, LabeledText
from tiankong.tasks.common.reader_options import read_label_names


class LabelSet:
    """Label names in the order of the head's outputs. A name matches in any case."""

    def __init__(self, names: Sequence[str], list_names: Sequence[str] = ()) -> None:
        """Store `names`. A list of 0 and 1 follows `list_names`, or else `names`."""
        self.names, self._list_names = names, list_names or names
        self._indices = {name.casefold(): index for index, name in enumerate(names)}
        self._list_omitted_names = lru_cache(64)(self._compute_omitted_names)  # a file's rows share their choices

    def find_index(self, label: Label) -> int | None:
        if isinstance(label, int) and label >= len(self._list_names):
            return None
        return self._indices.get(format_label(label, self._list_names).casefold())

    def select_reading(self, example: LabeledText) -> LabeledText:
        """Return the alternative reading of `example` if this set has its labels, and otherwise `example`."""
        return example.alternative if example.alternative and self._has_labels(example.alternative) else example

    def validate_reading(self, example: LabeledText) -> None:
        """Reject an ambiguous example, unless this set has the labels of one of its readings."""
        if example.ambiguity and not self._has_labels(self.select_reading(example)):
            raise TiankongError(f"{example.origin}: {example.ambiguity}")

    def _has_labels(self, example: LabeledText) -> bool:
        return all(self.find_index(label) is not None for label in example.choices or example.labels)

    def encode_gold(self, example: LabeledText) -> np.ndarray:
        """Return [labels]: whether `example` has each label."""
        gold = np.zeros(len(self.names), dtype=bool)
        indices = map(self.find_index, self.select_reading(example).labels)
        gold[[index for index in indices if index is not None]] = True
        return gold

    def get_gold_names(self, example: LabeledText) -> list[str]:
        """Return the gold labels in this set's order, and then those outside it."""
        labels = self.select_reading(example).labels
        unknown = [format_label(label, self._list_names) for label in labels if self.find_index(label) is None]
        return [self.names[index] for index in np.flatnonzero(self.encode_gold(example)).tolist()] + unknown

    def get_omitted_names(self, example: LabeledText) -> list[str]:
        """Return the labels for which a row of 0 and 1 has no value."""
        example = self.select_reading(example)
        return self._list_omitted_names(example.choices + example.empty_columns)

    def _compute_omitted_names(self, choices: tuple[Label, ...]) -> list[str]:
        indices = set(map(self.find_index, choices))
        return [name for index, name in enumerate(self.names) if index not in indices] if indices else []


def format_label(label: Label, list_names: Sequence[str]) -> str:
    return list_names[label] if isinstance(label, int) and label < len(list_names) else str(label)


def select_column_reading(example: LabeledText) -> LabeledText:
    """Return the reading in which a class column of 0 and 1 is one label, if `example` has it."""
    return example.alternative if example.alternative and example.alternative.choices else example


def list_annotated_labels(examples: Iterable[LabeledText]) -> list[Label]:
    """Return the labels that any example has a value for, in order of first occurrence."""
    distinct_tuples = dict.fromkeys(example.choices or example.labels for example in examples)
    return list(dict.fromkeys(label for labels in distinct_tuples for label in labels))


def collect_label_names(examples: Sequence[LabeledText], label_file: str) -> list[str]:
    """Return the names of the labels of `examples`, starting with those that a list of 0 and 1 indexes."""
    labels = list_annotated_labels(examples)
    indices = [str(label) for label in labels if isinstance(label, int)]
    names = list(read_label_names(label_file).values()) if label_file else indices
    if len(names) < len(indices):
        raise TiankongError(f"--label_file {label_file} names {len(names)} labels, but the data has {len(indices)}")
    return _deduplicate_names([*names[: len(indices)], *(label for label in labels if isinstance(label, str))])


def merge_label_names(examples: Sequence[LabeledText], label_file: str, previous_names: list[str]) -> list[str]:
    """Order the labels so that a list of 0 and 1 follows `label_file`, or else `previous_names`."""
    names = collect_label_names(examples, label_file)
    list_length = max((len(example.choices) for example in examples if 0 in example.choices), default=0)
    if label_file:
        file_names = list(read_label_names(label_file).values())
        used = {name.casefold() for name in names + previous_names}
        leading = file_names[: max((i + 1 for i, name in enumerate(file_names) if name.casefold() in used), default=0)]
    else:
        leading = previous_names + names[len(previous_names) : list_length]
    return _deduplicate_names([*leading, *previous_names, *names[list_length:]], previous_names)


def _deduplicate_names(names: Iterable[str], preferred: Iterable[str] = ()) -> list[str]:
    """Merge names that differ only in case, into their `preferred` form or else the first."""
    canonical_names = {name.casefold(): name for name in preferred}
    return list(dict.fromkeys(canonical_names.setdefault(name.casefold(), name) for name in names))
