"""The commands that write reports: `report` on runs, and `audit` on privacy policies."""

from pathlib import Path
from typing import Any

from tiankong.cli.common import AddCommand
from tiankong.config.settings import InferenceSettings


def add_commands(add_command: AddCommand) -> None:
    parser = add_command("report", run_report, "compare runs in a table, with seeds grouped")
    parser.add_argument("run_directories", metavar="RUN", nargs="+", type=Path)
    parser.add_argument("--format", choices=["text", "markdown", "csv", "latex"], default="text")
    parser.add_argument(
        "--reference",
        type=Path,
        metavar="RUN",
        help="test every row against the row of this run, with Holm's correction",
    )
    parser.add_argument("--html", type=Path, metavar="F", help="also write a page with curves and the worst errors")

    parser = add_command("audit", run_audit, "find the personal data and the clauses in privacy policies")
    parser.add_argument(
        "policies",
        metavar="POLICY",
        nargs="+",
        type=Path,
        help="a text, HTML, PDF or DOCX file, JSON Lines with a policy in each record, or a directory of them",
    )
    parser.add_argument("--tagger", metavar="MODEL", help="a run of `train tag`, to find personal data")
    parser.add_argument("--classifier", metavar="MODEL", help="a run of `train classify`, to find clauses")
    parser.add_argument("--reader", metavar="MODEL", help="a run of `train qa`, to answer questions")
    parser.add_argument("--question", action="extend", nargs="+", default=[], metavar="TEXT", help="for --reader")
    parser.add_argument(
        "--categories",
        type=Path,
        metavar="F",
        help="a table of category, item, sensitive and synonyms to group items by",
    )
    parser.add_argument(
        "--format",
        choices=["text", "json", "csv", "matrix"],
        default="text",
        help="json has a line for each policy, csv a row for each finding, and matrix a CSV row for each policy",
    )
    parser.add_argument("--html", type=Path, metavar="F", help="also write a page in Chinese")
    parser.add_argument(
        "--demonstration",
        action="store_true",
        help="mark the output as a demonstration, as is automatic for a run on the sample",
    )
    InferenceSettings.add_arguments(parser, show_defaults=False)


def run_report(run_directories: list[Path], format: str, html: Path | None, reference: Path | None) -> None:
    from tiankong.report.command import write_report

    write_report(run_directories, format, html, reference)


def run_audit(**flags: Any) -> None:
    from tiankong.audit.command import audit_policies

    audit_policies(**flags)
