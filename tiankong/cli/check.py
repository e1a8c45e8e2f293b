"""`tiankong check`: JSON Lines for a program, and the marked text for a terminal."""

import sys
from collections.abc import Iterable, Iterator
from itertools import groupby, tee
from pathlib import Path
from typing import TYPE_CHECKING

from tiankong.cli.common import AddCommand, print_json
from tiankong.cli.inference import add_model_flags, load_model
from tiankong.config.settings import InferenceSettings
from tiankong.errors import TiankongError
from tiankong.io.records import enumerate_lines, iter_documents
from tiankong.io.terminal import escape_controls
from tiankong.io.text_file import TextFile

if TYPE_CHECKING:
    from tiankong.tasks.cloze.check import Finding

RED, GREEN, DIM_UNDERLINE, RESET = "\x1b[1;31m", "\x1b[32m", "\x1b[2;4m", "\x1b[0m"


def add_commands(add_command: AddCommand) -> None:
    parser = add_command("check", run_check, "score how well each idiom of a text fits, and flag misuse")
    add_model_flags(parser, InferenceSettings, allows_zero_shot=False)
    parser.add_argument("text", metavar="TEXT", nargs="?")
    parser.add_argument("--file", type=Path, metavar="F", help="a text file to check instead of TEXT")
    parser.add_argument("--threshold", type=float, metavar="X", help="flag lower scores (default: the model's own)")
    parser.add_argument("--top", type=int, default=3, metavar="N", help="alternatives of a flagged idiom (default: 3)")


def run_check(
    model: str, text: str | None, file: Path | None, threshold: float | None, top: int, **flags: object
) -> None:
    if (text is None) == (file is None):
        raise TiankongError("expected either TEXT or --file")
    lines = iter_documents(TextFile(file)) if file else enumerate_lines(text or "")
    loaded_model = load_model(model, flags)
    from tiankong.tasks.cloze.check import Checker

    checker = Checker(loaded_model, threshold, top)  # type: ignore[arg-type]  # it rejects another task's model
    if not sys.stdout.isatty():
        for finding in checker.iter_check(lines):
            print_json(finding)
        return
    checked_lines, printed_lines = tee(lines)
    findings = checker.iter_check(enumerate(line for _, line in checked_lines))  # JSON records may share a line
    if checker.threshold is None:  # no idiom has passed
        findings = (finding | {"score": None} for finding in findings)
    for line in format_marked_text(printed_lines, findings):
        print(line)


def format_marked_text(lines: Iterable[tuple[int, str]], findings: Iterable[Finding]) -> Iterator[str]:
    """Yield each line that has an idiom, with its idioms marked, and then the counts.

    The `line` of a finding is an index into `lines`.
    """
    remaining_lines, counts = enumerate(lines), {"flagged": 0, "unjudged": 0, "passed": 0}
    for line_index, group in groupby(findings, lambda finding: finding["line"]):
        line_number, line = next(record for index, record in remaining_lines if index == line_index)
        parts, offset = [f"{line_number}: "], 0
        for finding in group:
            idiom, alternatives = escape_controls(finding["idiom"]), escape_controls("、".join(finding["alternatives"]))
            status = "flagged" if finding["flagged"] else "unjudged" if finding["score"] is None else "passed"
            marked = {
                "flagged": f"{RED}【{idiom}{alternatives and ' → '}{alternatives}】",
                "unjudged": f"{DIM_UNDERLINE}{idiom}(?)",
                "passed": f"{GREEN}{idiom}",
            }[status]
            parts += [escape_controls(line[offset : finding["start"]]), marked, RESET]
            offset = finding["end"]
            counts[status] += 1
        yield "".join([*parts, escape_controls(line[offset:].rstrip("\r\n"))])
    yield "{flagged:,} flagged, {passed:,} passed, {unjudged:,} unjudged (?)".format_map(counts)
