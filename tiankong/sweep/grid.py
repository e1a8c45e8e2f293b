"""A sweep's runs: their names, and the command of each."""

import re
import shlex
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import product

from tiankong.errors import TiankongError

FLAGS_PLACEHOLDER = "{flags}"
RUN_NAME = re.compile(r"\w[\w.+=,-]*")
UNSAFE_CHARACTERS = re.compile(r"[^\w.+-]")


@dataclass
class SweepRun:
    name: str  # of its directory
    values: dict[str, str]

    def build_command(self, template: Sequence[str]) -> list[str]:
        """Substitute each `{NAME}` in `template`, and insert the other values as flags at `{flags}` or at the end."""
        command, flags = list(template), []
        for name, value in self.values.items():
            if any(f"{{{name}}}" in argument for argument in template):
                command = [argument.replace(f"{{{name}}}", value) for argument in command]
            else:
                flags += {"true": [f"--{name}"], "false": [f"--no-{name}"]}.get(value.lower(), [f"--{name}={value}"])
        if FLAGS_PLACEHOLDER not in command:
            return command + flags
        index = command.index(FLAGS_PLACEHOLDER)
        return [*command[:index], *flags, *command[index + 1 :]]


def build_runs(grid: Sequence[str], plan: Sequence[SweepRun]) -> list[SweepRun]:
    """Return each run of `plan` at each point of `grid`, whose items are `NAME=V1,V2`. The last axis varies fastest."""
    axes = {name: values.split(",") for name, values in _parse_assignments(grid, "--grid").items()}
    if not axes and not plan:
        raise TiankongError("--grid or --plan must define at least one run")
    for name, values in axes.items():
        if not all(values):
            raise TiankongError(f"--grid {name} has an empty value: {','.join(values)!r}")
        if any(name in run.values for run in plan):
            raise TiankongError(f"{name} is in both --grid and --plan")
    label_names = [name for name in axes if len(axes[name]) > 1] or ([] if plan else list(axes))
    runs = []
    for base, point in product(plan or [SweepRun("", {})], product(*axes.values())):
        assignment = dict(zip(axes, point, strict=True))
        labels = [f"{name}={UNSAFE_CHARACTERS.sub('_', assignment[name])}" for name in label_names]
        runs.append(SweepRun(",".join(filter(None, [base.name, *labels])), base.values | assignment))
    [(name, count)] = Counter(run.name for run in runs).most_common(1)
    if count > 1:
        raise TiankongError(f"{count} runs have the directory name {name}; their names or values must differ")
    return runs


def parse_plan(lines: Iterable[str]) -> list[SweepRun]:
    """Return a run for each line `RUN NAME=VALUE ...`. Quotes and comments are as in a shell."""
    runs = []
    for line_number, line in enumerate(lines, 1):
        origin = f"--plan, line {line_number}"
        try:
            words = shlex.split(line, comments=True)
        except ValueError as error:
            raise TiankongError(f"{origin}: {error}") from None
        if not words:
            continue
        if not RUN_NAME.fullmatch(words[0]):
            raise TiankongError(f"{origin}: a run name must match {RUN_NAME.pattern}, got {words[0]!r}")
        runs.append(SweepRun(words[0], _parse_assignments(words[1:], origin)))
    return runs


def _parse_assignments(assignments: Iterable[str], origin: str) -> dict[str, str]:
    values: dict[str, str] = {}
    for assignment in assignments:
        name, separator, value = assignment.partition("=")
        if not separator or not name.isidentifier():
            raise TiankongError(f"{origin}: expected NAME=VALUE, got {assignment!r}")
        if name in values:
            raise TiankongError(f"{origin}: {name} occurs twice")
        values[name] = value
    return values
