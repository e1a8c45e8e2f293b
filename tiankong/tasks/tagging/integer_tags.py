"""Integer tags. --label_file names them; without it they must follow ComBERT's scheme."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tiankong.errors import TiankongError
from tiankong.tasks.common.reader_options import INTEGER_PATTERN, ReaderOptions

COMBERT_TAGS = dict(zip("0123", "OBEI", strict=True))
# ComBERT's spans sometimes lack a B or an E, but these sequences come from BIO, IO or another order of tags.
IRREGULAR_RUN = re.compile(r"22|23|11(?![23])|^21|^3+$")
MAX_IRREGULAR_RATIO = 0.05
HINT = "pass --label_file with the tags' names in order, one per line"


@dataclass
class IntegerTags:
    options: ReaderOptions
    _run_count: int = 0  # of consecutive tags other than O
    _irregular_runs: list[tuple[str, str]] = field(default_factory=list)  # (origin, tags)
    _has_inside_tag: bool = False

    def convert_tags(self, tags: Sequence[Any], origin: str, *, allows_combert: bool) -> list[Any]:
        """Return `tags` with each integer replaced by its name."""
        numbers = [str(tag) if INTEGER_PATTERN.fullmatch(str(tag)) else "" for tag in tags]
        if self.options.label_names:
            return [self.options.get_label_name(number) or tag for number, tag in zip(numbers, tags, strict=True)]
        for number in numbers:
            if number and not (allows_combert and number in COMBERT_TAGS):
                raise TiankongError(f"{number} is not a tag such as O, B or I-NAME; {HINT}")
        runs = re.findall("[123]+", "".join(number or "0" for number in numbers))
        self._run_count += len(runs)
        self._irregular_runs += [(origin, run) for run in runs if IRREGULAR_RUN.search(run)]
        self._has_inside_tag |= "3" in numbers
        return [COMBERT_TAGS.get(number, tag) for number, tag in zip(numbers, tags, strict=True)]

    def validate_scheme(self) -> None:
        """Reject a file whose tags, taken together, don't fit ComBERT's scheme."""
        if len(self._irregular_runs) > MAX_IRREGULAR_RATIO * self._run_count * self._has_inside_tag:
            origin, run = self._irregular_runs[0]
            raise TiankongError(f"{origin}: the tags {' '.join(run[:12])} don't fit O=0 B=1 E=2 I=3; {HINT}")
