"""The `convert` command, which shows what a task's reader makes of a file. It imports no torch."""

import argparse
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Iterable
from contextlib import nullcontext, suppress
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import IO, Any

from tiankong.artifacts.protected import validate_output_path
from tiankong.cli.common import AddCommand
from tiankong.errors import TiankongError
from tiankong.io.files import open_atomic_file
from tiankong.io.terminal import encode_json_line, escape_controls
from tiankong.tasks.cloze.data.competition import list_answer_files

READER_OPTIONS = {
    "text_column": ("NAME", "the column that has the text"),
    "label_column": ("NAME", "the column that has the labels"),
    "label_file": ("F", "the label names, in index order"),
}
# The package of each task's `conversion` module, and the options that its reader accepts.
CONVERTERS: dict[str, tuple[str, tuple[str, ...]]] = {
    **dict.fromkeys(("cloze", "baseline", "com", "comek", "fusion"), ("cloze.data", ())),
    "qa": ("qa", ("text_column", "label_column")),
    "tag": ("tagging", tuple(READER_OPTIONS)),
    "classify": ("classification", tuple(READER_OPTIONS)),
    "mlm": ("mlm", ("text_column",)),
}
COUNTED_FIELDS = {"candidates": "blanks", "answers": "answers", "spans": "spans", "labels": "labels"}
MAX_LISTED_LABELS = 20


def add_commands(add_command: AddCommand) -> None:
    parser = add_command("convert", run_convert, "check a data file, and write what the reader sees as JSON Lines")
    parser.add_argument("task", metavar="TASK", choices=CONVERTERS, help=", ".join(CONVERTERS))
    parser.add_argument("file", metavar="FILE")
    parser.add_argument("--output", type=Path, metavar="F", help="output file (default: stdout)")
    parser.add_argument("--unlabeled", action="store_true", help="ignore any labels, and read FILE as `predict` does")
    for name, (metavar, summary) in READER_OPTIONS.items():
        parser.add_argument(f"--{name}", default=argparse.SUPPRESS, metavar=metavar, help=summary)


def run_convert(task: str, file: str, output: Path | None, unlabeled: bool, **reader_options: str) -> None:
    package, accepted_options = CONVERTERS[task]
    if unused_options := [name for name in reader_options if name not in accepted_options]:
        raise TiankongError(f"--{unused_options[0]} does not apply to the task {task}")
    converter = import_module(f"tiankong.tasks.{package}.conversion")
    if output:
        label_files = filter(None, [reader_options.get("label_file")])
        validate_output_path(output, [file, *list_answer_files(file), *label_files])
    with tempfile.TemporaryFile() as buffer:  # nothing is written unless the whole file is valid
        try:
            summary = _write_records(
                converter.iter_converted_records(file, labeled=not unlabeled, **reader_options), buffer, file
            )
        except TiankongError:
            if unlabeled or not _is_unlabeled(converter, file, reader_options):
                raise
            buffer.seek(0)
            buffer.truncate()
            summary = _write_records(
                converter.iter_converted_records(file, labeled=False, **reader_options), buffer, file
            )
            summary += "; no labels were found, so the file suits only `predict`"
        buffer.seek(0)
        with open_atomic_file(output) if output else nullcontext(sys.stdout.buffer) as output_file:
            shutil.copyfileobj(buffer, output_file)
            output_file.flush()
    print(escape_controls(f"{file}: {summary}"), file=sys.stderr)


def _is_unlabeled(converter: ModuleType, file: str, reader_options: dict[str, str]) -> bool:
    """Return whether `file` has no labels at all, as opposed to invalid ones. A pipe can't be read again to check."""
    with suppress(TiankongError):
        return (
            Path(file).is_file()
            and reader_options.keys() <= {"text_column"}
            and converter.is_unlabeled(file, **reader_options)
        )
    return False


def _write_records(records: Iterable[dict[str, Any]], output_file: IO[bytes], source_name: str) -> str:
    """Write `records`, and return a summary of their counts."""
    counts, label_counts = Counter[str](), Counter[str]()
    for record in records:
        output_file.write(encode_json_line(record))
        counts["records"] += 1
        counts.update({name: len(record[key]) for key, name in COUNTED_FIELDS.items() if key in record})
        counts["with an empty annotation"] += any(record.get(key) == [] for key in COUNTED_FIELDS)
        label_counts.update([*record.get("labels", ()), *(span["type"] for span in record.get("spans", ()))])
    if not counts:
        raise TiankongError(f"{source_name}: the file has no records")
    summary = ", ".join(f"{name}: {count:,}" for name, count in counts.items() if count)
    if label_counts:
        listed = ", ".join(f"{label} {count:,}" for label, count in label_counts.most_common(MAX_LISTED_LABELS))
        summary += (
            f", distinct labels: {len(label_counts):,} ({listed}{', ...' * (len(label_counts) > MAX_LISTED_LABELS)})"
        )
    return summary
