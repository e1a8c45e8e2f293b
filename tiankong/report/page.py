"""The report as one HTML page."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from tiankong.core.task import Outcome
from tiankong.io.pages import render_template
from tiankong.report.chart import LineChart, average_curves
from tiankong.report.groups import SeedGroup
from tiankong.report.outcomes import OutcomeSummary
from tiankong.report.table import LEGEND, ScoreTable

FREQUENCY_BINS = {
    "never": range(1),
    "1–2": range(1, 3),
    "3–9": range(3, 10),
    "10–99": range(10, 100),
    "100 or more": range(100, 2**62),
}


@dataclass
class RunErrors:
    name: str
    item_count: int
    error_count: int
    top_errors: list[Outcome]  # by descending probability


def build_page(table: ScoreTable) -> str:
    frequency_rows, run_errors = [["setting", *FREQUENCY_BINS]], []
    for group in table.groups:
        if not (dev_split := group.runs[0].dev_split):
            continue
        run_outcomes = [run.read_outcomes(dev_split) for run in group.runs]
        if run_outcomes[0].frequency_counts:
            frequency_rows.append([group.label, *_format_accuracy_by_frequency(run_outcomes)])
        for run, outcomes in zip(group.runs, run_outcomes, strict=True):
            run_errors.append(_collect_errors(f"{group.label}, seed {run.settings['seed']}", outcomes))
    return render_template(
        "report.html",
        score_rows=table.build_rows(),
        notes=[LEGEND, *table.build_notes()],
        labels=[group.label for group in table.groups],
        charts=_build_charts(table.groups),
        frequency_rows=frequency_rows,
        run_errors=run_errors,
    )


def _build_charts(groups: Sequence[SeedGroup]) -> list[LineChart]:
    losses, scores = [], []
    for group in groups:
        logs, metric = [run.read_log() for run in group.runs], group.runs[0].metric
        losses.append(average_curves([[(row["step"], row["loss"]) for row in log if "loss" in row] for log in logs]))
        scores.append(
            average_curves([[(row["step"], row["dev"][metric]) for row in log if "dev" in row] for log in logs])
        )
    metric_names = " or ".join(dict.fromkeys(group.runs[0].metric for group in groups))
    charts = {"Training loss": losses, f"Dev {metric_names}": scores}
    return [LineChart(title, "step", series) for title, series in charts.items() if any(item.line for item in series)]


def _format_accuracy_by_frequency(run_outcomes: Sequence[OutcomeSummary]) -> list[str]:
    """Return each bin's mean accuracy over the runs, and its item count in one run."""
    cells = []
    for frequencies in FREQUENCY_BINS.values():
        counts = Counter[bool]()
        for outcomes in run_outcomes:
            for (frequency, is_correct), count in outcomes.frequency_counts.items():
                counts[is_correct] += count * (frequency in frequencies)
        total = counts.total()
        cells.append(f"{100 * counts[True] / total:.1f} (n = {total // len(run_outcomes):,})" if total else "")
    return cells


def _collect_errors(name: str, outcomes: OutcomeSummary) -> RunErrors:
    return RunErrors(name, len(outcomes), int((~outcomes.is_correct).sum()), outcomes.top_errors)
