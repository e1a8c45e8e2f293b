"""Bootstrap confidence intervals, for the scores that have no closed-form interval."""

from collections.abc import Sequence

import numpy as np

from tiankong.report.outcomes import OutcomeSummary

RESAMPLE_COUNT = 1000


def bootstrap_scores(run_outcomes: Sequence[OutcomeSummary], *, macro: bool) -> np.ndarray:
    """Return [RESAMPLE_COUNT] percentages, each a mean over the runs. The seed is fixed, so calls are paired."""
    example_indices, example_count = run_outcomes[0].example_indices, run_outcomes[0].example_count
    generator = np.random.default_rng(0)
    matrices = [outcomes.build_count_matrix() for outcomes in run_outcomes]
    scores = np.empty((RESAMPLE_COUNT, len(run_outcomes)))
    for resample_index in range(RESAMPLE_COUNT):
        sample = generator.integers(example_count, size=example_count)
        multiplicities = np.bincount(sample, minlength=example_count)[example_indices]
        for run_index, matrix in enumerate(matrices):
            label_counts = (matrix @ multiplicities).reshape(-1, 2)
            correct, total = (label_counts if macro else label_counts.sum(0, keepdims=True)).T
            f1 = 2 * correct[total > 0] / total[total > 0]
            scores[resample_index, run_index] = 100 * f1.mean() if f1.size else 0
    return scores.mean(1)


def compute_percentile_interval(scores: np.ndarray) -> tuple[float, float]:
    low, high = np.percentile(scores, [2.5, 97.5])
    return float(low), float(high)
