"""Paired comparisons: of each row with a reference row, or of the only two runs or rows."""

from collections.abc import Sequence
from dataclasses import dataclass

from tiankong.report.bootstrap import compute_percentile_interval
from tiankong.report.groups import SeedGroup
from tiankong.report.outcomes import OutcomeSummary
from tiankong.report.runs import Split
from tiankong.report.statistics import PairedTest, adjust_p_values, compare_paired, compute_welch_p_value


@dataclass
class Comparison:
    difference: float  # in percentage points, the row minus the reference
    p_value: float
    adjusted_p_value: float


type Comparisons = dict[tuple[SeedGroup, Split], Comparison]


def compare_with_reference(groups: Sequence[SeedGroup], reference: SeedGroup) -> Comparisons:
    """Test each other group on each split that it shares with `reference`. Holm's correction is per split."""
    comparisons = {}
    for split in reference.splits:
        p_values = {
            group: _compute_p_value(reference, group, split, outcomes)
            for group in groups
            if group is not reference and (outcomes := _read_paired_outcomes(reference, group, split))
        }
        for group, adjusted_p_value in zip(p_values, adjust_p_values(list(p_values.values())), strict=True):
            difference = group.compute_mean_score(split) - reference.compute_mean_score(split)
            comparisons[group, split] = Comparison(difference, p_values[group], adjusted_p_value)
    return comparisons


def format_pair_differences(groups: Sequence[SeedGroup]) -> list[str]:
    """Return the score difference on each shared split, if there are exactly two runs or two seed groups."""
    runs = [run for group in groups for run in group.runs]
    pair = [SeedGroup([run]) for run in runs] if len(runs) == 2 else groups
    if len(pair) != 2:
        return []
    first, second = pair
    names = [str(group.runs[0].directory) + f" +{len(group.runs) - 1}" * (len(group.runs) > 1) for group in pair]
    lines = []
    for split in first.splits:
        if not (outcomes := _read_paired_outcomes(first, second, split)):
            continue
        if test := _run_mcnemar_test(outcomes):
            low, high, method = test.low, test.high, f", p = {test.p_value:.2g} (McNemar's exact test)"
        else:
            differences = second.bootstrap_mean_score(split) - first.bootstrap_mean_score(split)
            (low, high), method = compute_percentile_interval(differences), " (paired bootstrap)"
        difference = second.compute_mean_score(split) - first.compute_mean_score(split)
        lines.append(
            f"{split.name}: {names[1]} minus {names[0]} is {difference:+.2f} [{low:+.1f}, {high:+.1f}]{method}"
        )
    return lines


def _read_paired_outcomes(first: SeedGroup, second: SeedGroup, split: Split) -> list[OutcomeSummary]:
    """Return the outcomes of both groups' runs, or an empty list unless they all scored the same items."""
    if split not in first.splits or split not in second.splits:
        return []
    outcomes = [run.read_outcomes(split) for group in (first, second) for run in group.select_runs(split)]
    line_digests = {run_outcomes.line_digest for run_outcomes in outcomes}
    return outcomes if len(line_digests) == 1 and outcomes[0] else []  # two runs may have masked different words


def _run_mcnemar_test(outcomes: Sequence[OutcomeSummary]) -> PairedTest | None:
    """Return None unless `outcomes` are those of two runs on independent items."""
    if len(outcomes) != 2 or outcomes[0].requires_bootstrap:
        return None
    return compare_paired(*(run_outcomes.is_correct.tolist() for run_outcomes in outcomes))


def _compute_p_value(first: SeedGroup, second: SeedGroup, split: Split, outcomes: Sequence[OutcomeSummary]) -> float:
    if test := _run_mcnemar_test(outcomes):
        return test.p_value
    differences = second.bootstrap_mean_score(split) - first.bootstrap_mean_score(split)
    return compute_welch_p_value(
        first.list_scores(split), second.list_scores(split), float(differences.var(ddof=1)), outcomes[0].example_count
    )
