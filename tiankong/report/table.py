"""The score table, with one row per group of runs that differ only in their seed."""

import statistics
from collections.abc import Sequence

from tiankong.report.bootstrap import compute_percentile_interval
from tiankong.report.comparison import compare_with_reference, format_pair_differences
from tiankong.report.groups import SeedGroup, build_split_labels, is_best_on_dev
from tiankong.report.runs import Split
from tiankong.report.statistics import compute_wilson_interval

type Rows = list[list[str]]  # the header comes first
LEGEND = "Accuracy, or the named score, in percent, ± the standard deviation over seeds, [95% interval for the sample]."


class ScoreTable:
    def __init__(self, groups: Sequence[SeedGroup], reference: SeedGroup | None) -> None:
        self.groups, self.reference = groups, reference
        self.split_labels = build_split_labels(groups)
        self.comparisons = compare_with_reference(groups, reference) if reference else {}

    def build_rows(self, *, numeric_cells: bool = False) -> Rows:
        """Return the settings that differ, and the scores. `numeric_cells` gives each number its own column."""
        score_suffixes = ["", " sd", " low", " high"] if numeric_cells else [""]
        comparison_suffixes = [" difference", " p", " adjusted p"] if numeric_cells else [" vs. reference"]
        suffixes = score_suffixes + (comparison_suffixes if self.reference else [])
        score_names = [label + suffix for label in self.split_labels.values() for suffix in suffixes]
        rows = [["run", *self.groups[0].settings, "seeds", *score_names, "seconds"]]
        for group in self.groups:
            runs = group.runs
            row = [runs[0].directory.resolve().name + (f" +{len(runs) - 1}" if len(runs) > 1 else "")]
            row += [*group.settings.values(), " ".join(str(run.settings["seed"]) for run in runs)]
            for split in self.split_labels:
                cells = []
                if split in group.splits:
                    cells += self._format_score_cells(group, split, numeric_cells)
                    cells += self._format_comparison_cells(group, split, numeric_cells)
                row += cells + [""] * (len(suffixes) - len(cells))
            rows.append([*row, f"{statistics.mean(run.seconds for run in runs):.0f}"])
        return rows

    def build_notes(self) -> list[str]:
        """Return the lines below the table, apart from `LEGEND`."""
        notes = [
            f"Best on {label}: {group.label}."
            for split, label in self.split_labels.items()
            for group in self.groups
            if is_best_on_dev(group, split, self.groups)
        ]
        runs = (run for group in self.groups for run in group.runs)
        notes += [f"{run.directory} stopped before it finished." for run in runs if not run.is_finished]
        notes += self.list_seed_caveats()
        if not self.reference:
            return notes + format_pair_differences(self.groups)
        return [
            *notes,
            f"Differences are from {self.reference.label}. Adjusted p-values use Holm's method within each column.",
        ]

    def list_seed_caveats(self) -> list[str]:
        """Return a sentence for each score that covers only some of a row's seeds."""
        caveats = []
        for group in self.groups:
            for split in group.splits:
                if len(runs := group.select_runs(split)) < len(group.runs):
                    caveats.append(
                        f"{group.label}: {self.split_labels[split]} covers {len(runs)} of {len(group.runs)} seeds."
                    )
        return caveats

    def _format_score_cells(self, group: SeedGroup, split: Split, numeric_cells: bool) -> list[str]:
        mean, deviation = group.compute_mean_score(split), format_deviation(group.list_scores(split))
        outcomes = group.select_runs(split)[0].read_outcomes(split)
        if outcomes.requires_bootstrap:
            low, high = compute_percentile_interval(group.bootstrap_mean_score(split))
        else:
            low, high = compute_wilson_interval(mean, max(1, len(outcomes)))
        if numeric_cells:
            return [f"{mean:.2f}", deviation, f"{low:.2f}", f"{high:.2f}"]
        marker = " (best)" if is_best_on_dev(group, split, self.groups) else ""
        return [f"{mean:.2f}{deviation and ' ± ' + deviation} [{low:.1f}, {high:.1f}]{marker}"]

    def _format_comparison_cells(self, group: SeedGroup, split: Split, numeric_cells: bool) -> list[str]:
        if not (comparison := self.comparisons.get((group, split))):
            return ["reference"] if group is self.reference and not numeric_cells else []
        if numeric_cells:
            return [f"{comparison.difference:.2f}", f"{comparison.p_value:.4g}", f"{comparison.adjusted_p_value:.4g}"]
        return [f"{comparison.difference:+.2f}, adjusted p = {comparison.adjusted_p_value:.2g}"]


def format_deviation(scores: Sequence[float]) -> str:
    """Return the sample standard deviation, or an empty string for one score."""
    return f"{statistics.stdev(scores):.2f}" if len(scores) > 1 else ""
