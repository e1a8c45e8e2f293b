"""The test files that a script takes from DATA_DIR."""

import json
import lzma
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.data import ROOT, SAMPLE, read_records, write_records
from support.processes import run_successfully

from tiankong.tasks.cloze.data.download import complete_flags
from tiankong.tasks.cloze.data.split_files import find_split_files

TEST_NAMES = ["test_data.txt", "test_data_ord.txt", "test_data_sim.txt", "test_out_data.txt"]
UNLABELED = [{"content": row["content"], "candidates": row["candidates"]} for row in read_records("test")]


def write_splits(directory, test_names):
    directory.mkdir(parents=True, exist_ok=True)
    shutil.copy(SAMPLE / "train.jsonl", directory / "train_data.txt")
    for name in ["dev_data.txt", *test_names]:
        shutil.copy(SAMPLE / "dev.jsonl", directory / name)


def get_test_names(data_dir):
    return [path.name for path in complete_flags({}, data_dir, backbone="unused", needs_idioms=False)["test_file"]]


def test_script_scores_four_test_sets_and_reports_unlabeled_file_once(tmp_path, backbone, forking_python):
    write_splits(tmp_path / "data", TEST_NAMES)
    write_records(tmp_path / "data/test.json", UNLABELED)
    script = ["sh", ROOT / "train_baseline.sh", "--max_steps", 1]
    result = run_successfully(*script, cwd=tmp_path, PYTHON=forking_python, DATA_DIR="data", MODEL=backbone, NPROC=2)
    assert list(json.loads(result.stdout)["test"]) == TEST_NAMES
    assert result.stderr.count("test accuracy") == 4
    assert result.stderr.count("test.json has no labels") == 1


def test_unlabeled_file_does_not_hide_downloaded_test_sets(tmp_path):
    write_splits(tmp_path / "chid/original", TEST_NAMES)
    write_records(tmp_path / "test.json", UNLABELED)
    assert get_test_names(tmp_path) == TEST_NAMES


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (UNLABELED, []),
        ([row | {"groundTruth": []} for row in UNLABELED], []),
        ([UNLABELED[0] | {"answer": 0}], ["test.json"]),
        (UNLABELED + read_records("test"), ["test.json"]),
    ],
)
def test_only_fully_unlabeled_file_is_skipped(tmp_path, rows, expected):
    write_splits(tmp_path, [])
    write_records(tmp_path / "test.json", rows)
    assert get_test_names(tmp_path) == expected


def test_tables_with_blanks_and_compressed_files_are_found(tmp_path):
    table = pa.Table.from_pylist([{"text": json.dumps(row)} for row in read_records("dev")])
    for name in ("train-00000-of-00001.parquet", "dev.parquet"):
        pq.write_table(table, tmp_path / name)
    (tmp_path / "validation.jsonl.xz").write_bytes(lzma.compress((SAMPLE / "dev.jsonl").read_bytes()))
    (tmp_path / "test.csv").write_text("ID,Answer\n0,1\n")
    assert {flag: path.name for flag, path in find_split_files(tmp_path).items()} == {
        "train_file": "train-00000-of-00001.parquet",
        "validation_file": "validation.jsonl.xz",
    }


def test_competition_file_is_labeled_by_its_answer_file(tmp_path):
    write_splits(tmp_path, [])
    write_records(tmp_path / "test.txt", [{"content": ["他#idiom000001#。"], "candidates": ["一心一意", "高高兴兴"]}])
    assert get_test_names(tmp_path) == []
    (tmp_path / "test_answer.csv").write_text("#idiom000001#,0\n")
    assert get_test_names(tmp_path) == ["test.txt"]
