"""Finding the train, dev and test files in a directory by their names."""

import re
from pathlib import Path

from tiankong.io.text_file import TextFile, remove_compression_suffix
from tiankong.tasks.cloze.data.readers import has_labels

SPLIT_PATTERNS = {
    "train_file": "train(_data)?",
    "validation_file": "(dev|valid|validation)(_data)?",
    "test_file": "test(_data)?",
}
# ChID's test sets: Test, Ran, Sim and Out.
TEST_PATTERNS = (SPLIT_PATTERNS["test_file"], "test_data_ord", "test_data_sim", "test_out_data")
TABLE_SUFFIX = r"(\.(csv|tsv|xlsx)|(-00000-of-00001)?\.parquet)"  # the hub numbers even a single shard


def find_split_files(directory: Path) -> dict[str, Path]:
    """Return each split's file by flag name. An unlabeled test file doesn't count."""
    matches = {name: _match_files(directory, pattern) for name, pattern in SPLIT_PATTERNS.items()}
    matches["test_file"] = list(filter(has_labels, matches["test_file"]))
    return {name: paths[0] for name, paths in matches.items() if paths}


def find_test_files(directory: Path) -> list[Path]:
    """Return one labeled file for each test set in `directory`."""
    matches = (next(filter(has_labels, _match_files(directory, pattern)), None) for pattern in TEST_PATTERNS)
    return [path for path in matches if path]


def find_unlabeled_test_files(directory: Path) -> list[Path]:
    return [path for pattern in TEST_PATTERNS for path in _match_files(directory, pattern) if not has_labels(path)]


def _match_files(directory: Path, pattern: str) -> list[Path]:
    """Return the JSON files, and then the tables. A table without blanks belongs to another task."""
    names = {path: remove_compression_suffix(path.name) for path in sorted(directory.glob("*"))}
    json_files = [path for path, name in names.items() if re.fullmatch(rf"{pattern}\.(txt|jsonl?)", name)]
    tables = [path for path, name in names.items() if re.fullmatch(pattern + TABLE_SUFFIX, name)]
    return json_files + [path for path in tables if "#idiom" in TextFile(path).head]
