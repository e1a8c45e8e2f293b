"""`tiankong report`."""

import sys
from collections.abc import Sequence
from pathlib import Path

from tiankong.artifacts.layout import list_run_inputs
from tiankong.artifacts.protected import validate_output_path
from tiankong.errors import TiankongError
from tiankong.io.files import write_text
from tiankong.io.tables import format_csv
from tiankong.io.terminal import escape_controls
from tiankong.report.groups import SeedGroup, group_across_seeds
from tiankong.report.latex import format_latex
from tiankong.report.page import build_page
from tiankong.report.plain_text import escape_markdown, format_markdown, format_text
from tiankong.report.runs import read_run
from tiankong.report.table import LEGEND, ScoreTable


def write_report(run_directories: list[Path], format: str, html: Path | None, reference: Path | None) -> None:
    if html:
        validate_output_path(html, list_run_inputs(run_directories))
    table = _read_score_table(run_directories, reference)
    if format == "latex":
        print(format_latex(table), end="")
    else:
        _print_table(table, format)
    if html:
        write_text(html, build_page(table))


def write_study_report(run_directories: list[Path], output_directory: Path) -> None:
    """Print the table, and write report.tex and report.html in `output_directory`."""
    table = _read_score_table(run_directories, None)
    _print_table(table, "text")
    write_text(output_directory / "report.tex", format_latex(table))
    write_text(output_directory / "report.html", build_page(table))


def _read_score_table(run_directories: Sequence[Path], reference: Path | None) -> ScoreTable:
    """Return the table of the runs that have scores. `reference` is any run of the reference row."""
    distinct_directories = {directory.resolve(): directory for directory in run_directories}.values()
    runs_by_directory = {directory: read_run(directory) for directory in distinct_directories}
    runs = [run for run in runs_by_directory.values() if run]
    if not runs:
        raise TiankongError("none of these runs has finished or has scores from `eval --save`")
    groups = group_across_seeds(runs)
    table = ScoreTable(groups, _find_reference(groups, reference) if reference else None)
    for directory in (directory for directory, run in runs_by_directory.items() if not run):
        print(escape_controls(f"{directory} hasn't finished and is skipped"), file=sys.stderr)
    return table


def _find_reference(groups: Sequence[SeedGroup], directory: Path) -> SeedGroup:
    for group in groups:
        if any(run.directory.resolve() == directory.resolve() for run in group.runs):
            return group
    raise TiankongError(f"--reference must be one of the RUN directories that have scores, got {directory}")


def _print_table(table: ScoreTable, format: str) -> None:
    rows = [list(map(escape_controls, row)) for row in table.build_rows(numeric_cells=format == "csv")]
    notes = list(map(escape_controls, table.build_notes()))
    if format == "csv":
        print(format_csv(rows), end="")
        sys.stderr.writelines(note + "\n" for note in notes)
    elif format == "markdown":
        print(format_markdown(rows), "\n\n".join(map(escape_markdown, [LEGEND, *notes])), sep="\n")
    else:
        print(format_text(rows), LEGEND, *notes, sep="\n")
