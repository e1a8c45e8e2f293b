"""Precision, recall and F1 from confusion counts."""

from collections.abc import Collection, Iterable, Mapping, Sequence

type ConfusionCounts = Sequence[int]  # correct, predicted, gold


def count_confusion(predicted: Collection[object], gold: Collection[object]) -> list[int]:
    return [len(set(predicted) & set(gold)), len(predicted), len(gold)]


def sum_confusion_counts(example_counts: Iterable[Mapping[str, ConfusionCounts]]) -> dict[str, list[int]]:
    """Sum each label's counts over the examples."""
    totals: dict[str, list[int]] = {}
    for counts_by_label in example_counts:
        for label, counts in counts_by_label.items():
            totals[label] = [total + count for total, count in zip(totals.get(label, [0, 0, 0]), counts, strict=True)]
    return totals


def compute_f1_scores(counts: ConfusionCounts, prefix: str = "") -> dict[str, float]:
    """Return F1, precision and recall as percentages, with 0 where the denominator is 0."""
    correct, predicted, gold = counts
    fractions = {"f1": (2 * correct, predicted + gold), "precision": (correct, predicted), "recall": (correct, gold)}
    return {
        prefix + name: 100 * numerator / denominator if denominator else 0.0
        for name, (numerator, denominator) in fractions.items()
    }


def compute_micro_scores(totals: Mapping[str, ConfusionCounts], prefix: str) -> dict[str, float]:
    return compute_f1_scores([sum(counts[index] for counts in totals.values()) for index in range(3)], prefix)


def compute_macro_scores(totals: Mapping[str, ConfusionCounts], prefix: str) -> dict[str, float]:
    """Average the scores of the labels that are predicted or gold at least once."""
    nonzero_counts = [counts for counts in totals.values() if any(counts)] or [[0, 0, 0]]
    label_scores = [compute_f1_scores(counts, prefix) for counts in nonzero_counts]
    return {name: sum(scores[name] for scores in label_scores) / len(label_scores) for name in label_scores[0]}


def compute_label_scores(totals: Mapping[str, ConfusionCounts]) -> dict[str, dict[str, float]]:
    return {label: compute_f1_scores(counts) | {"support": counts[2]} for label, counts in totals.items()}
