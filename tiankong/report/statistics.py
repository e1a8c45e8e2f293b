"""Confidence intervals, significance tests and the correction for multiple comparisons.

`scipy.stats` is imported on first use: it is slow to import, and a report that only bootstraps doesn't need it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist, mean, variance

Z_95 = NormalDist().inv_cdf(0.975)


@dataclass
class PairedTest:
    difference: float  # in percentage points, second minus first
    low: float
    high: float
    p_value: float


def compute_wilson_interval(accuracy: float, item_count: int) -> tuple[float, float]:
    """Return the 95% interval of `accuracy`, in percent."""
    from scipy.stats import binomtest

    # A mean over seeds lies between two integer counts, so interpolate between their intervals.
    correct_count = min(accuracy / 100, 1) * item_count
    below, above = (
        binomtest(count, item_count).proportion_ci(method="wilson")
        for count in (math.floor(correct_count), math.ceil(correct_count))
    )
    ratio = correct_count % 1
    low, high = (100 * float(start + ratio * (end - start)) for start, end in zip(below, above, strict=True))
    return low, high


def compare_paired(first: Sequence[bool], second: Sequence[bool]) -> PairedTest:
    """Return McNemar's exact two-sided test and Agresti and Min's 95% interval, from each item's correctness."""
    from scipy.stats import binomtest

    gain_count = sum(after and not before for before, after in zip(first, second, strict=True))
    loss_count = sum(before and not after for before, after in zip(first, second, strict=True))
    discordant_count, net_gain = gain_count + loss_count, gain_count - loss_count
    p_value = float(binomtest(gain_count, discordant_count).pvalue) if discordant_count else 1.0
    adjusted_count = len(first) + 2  # half an item is added to each cell of the 2x2 table
    center = net_gain / adjusted_count
    margin = Z_95 * math.sqrt(discordant_count + 1 - net_gain**2 / adjusted_count) / adjusted_count
    return PairedTest(100 * net_gain / len(first), 100 * (center - margin), 100 * (center + margin), p_value)


def compute_welch_p_value(
    first_scores: Sequence[float], second_scores: Sequence[float], sampling_variance: float, example_count: int
) -> float:
    """Return the two-sided p-value of Welch's t-test over seeds, with a third variance term for the evaluation set.

    `sampling_variance` is the variance of the difference of the means when the `example_count` examples are resampled.
    A side with one seed is assumed to have the variance of the other side's seeds.
    """
    from scipy.stats import t

    difference = mean(second_scores) - mean(first_scores)
    terms = [(sampling_variance, max(1, example_count - 1))]  # (variance, degrees of freedom)
    for scores, other_scores in ((first_scores, second_scores), (second_scores, first_scores)):
        if len(scores) > 1:
            terms.append((variance(scores) * (1 / len(scores) + (len(other_scores) == 1)), len(scores) - 1))
    total_variance = sum(term for term, _ in terms)
    if not total_variance:  # every example differs by the same amount, so this is a sign test
        return 0.5 ** (example_count - 1) if difference else 1.0
    degrees_of_freedom = total_variance**2 / sum(term**2 / degrees for term, degrees in terms)
    return float(2 * t.sf(abs(difference) / math.sqrt(total_variance), degrees_of_freedom))


def adjust_p_values(p_values: Sequence[float]) -> list[float]:
    """Return Holm's adjusted p-values, in the order of `p_values`."""
    adjusted, running_max = [0.0] * len(p_values), 0.0
    for rank, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        running_max = max(running_max, (len(p_values) - rank) * p_values[index])
        adjusted[index] = min(1.0, running_max)
    return adjusted
