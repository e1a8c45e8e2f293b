"""Word frequencies from jieba's dictionary."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path


def get_jieba_count(word: str) -> int:
    return int(_load_jieba_counts().get(word, 0))


@cache
def _load_jieba_counts() -> dict[str, str]:
    spec = find_spec("jieba")  # only its dictionary is needed, and importing it prints warnings
    assert spec and spec.origin
    fields = Path(spec.origin).with_name("dict.txt").read_text(encoding="utf-8").split()
    return dict(zip(fields[::3], fields[1::3], strict=True))
