"""What the report needs from a run's outcomes, collected in one pass so that their texts are never all in memory."""

import hashlib
from array import array
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from tiankong.core.task import Outcome

MAX_ERRORS_SHOWN = 20
MAX_BUFFERED_ERRORS = 1000


@dataclass
class OutcomeSummary:
    is_correct: np.ndarray  # [items]
    example_indices: np.ndarray  # [items] copies of a text or question share one, since they are not independent
    label_counts: sparse.csr_array | None  # [2 * labels, items] see `build_count_matrix`; None for an accuracy
    line_digest: bytes  # equal for two runs that scored the same items
    frequency_counts: Counter[tuple[int, bool]]  # items by how often the answer occurs in training, and by correctness
    top_errors: list[Outcome]  # by descending probability

    def __len__(self) -> int:
        return len(self.is_correct)

    @property
    def example_count(self) -> int:
        return int(self.example_indices.max(initial=-1)) + 1

    @property
    def requires_bootstrap(self) -> bool:
        """False for an accuracy over independent items, for which the closed-form intervals hold."""
        return self.label_counts is not None or self.example_count < len(self)

    def build_count_matrix(self) -> sparse.csr_array:
        """Return [2 * labels, items]: for each label, a row of correct counts and one of predicted plus gold counts.

        An accuracy is treated as the F1 of one label, with one prediction and one gold answer per item.
        """
        if self.label_counts is not None:
            return self.label_counts
        return sparse.csr_array(np.stack([self.is_correct, np.full(len(self), 2, np.int8)]))


def summarize_outcomes(outcomes: Iterable[Outcome]) -> OutcomeSummary:
    is_correct, example_indices, line_hash = array("b"), array("i"), hashlib.sha256()
    values, rows, columns, has_label_counts = array("i"), array("i"), array("i"), False
    indices_by_key: dict[int, int] = {}
    label_indices: dict[str, int] = {}
    frequency_counts, errors = Counter[tuple[int, bool]](), []
    for position, outcome in enumerate(outcomes):
        is_correct.append(outcome["right"])
        line_hash.update(f"{outcome['line']},".encode())
        is_repeatable = "tallies" in outcome or "passage" in outcome
        key = hash((outcome["text"], outcome.get("passage"))) if is_repeatable else position
        example_indices.append(indices_by_key.setdefault(key, len(indices_by_key)))
        has_label_counts |= "tallies" in outcome
        for label, (correct, predicted, gold) in outcome.get("tallies", {}).items():
            row = 2 * label_indices.setdefault(label, len(label_indices))
            if predicted + gold:
                values.extend((correct, predicted + gold))
                rows.extend((row, row + 1))
                columns.extend((position, position))
        if "times_in_train" in outcome:
            frequency_counts[outcome["times_in_train"], outcome["right"]] += 1
        if not outcome["right"]:
            errors.append(outcome)
            if len(errors) >= MAX_BUFFERED_ERRORS:
                errors = _select_top_errors(errors)
    shape = (2 * max(1, len(label_indices)), len(is_correct))
    return OutcomeSummary(
        np.array(is_correct, dtype=bool),
        np.array(example_indices),
        sparse.csr_array((np.array(values), (rows, columns)), shape) if has_label_counts else None,
        line_hash.digest(),
        frequency_counts,
        _select_top_errors(errors),
    )


def _select_top_errors(errors: list[Outcome]) -> list[Outcome]:
    return sorted(errors, key=lambda outcome: -outcome.get("probability", 0))[:MAX_ERRORS_SHOWN]
