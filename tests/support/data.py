"""Sample data, task lists and JSON Lines helpers."""

import json
from pathlib import Path

from hypothesis import strategies as st
from synthetic import SAMPLE as SAMPLE
from synthetic import TEXT_TASKS as TEXT_TASKS
from synthetic import get_sample_file as get_sample_file

ROOT = Path(__file__).resolve().parents[2]
PRIVACY = SAMPLE / "privacy"
PUBLISHED = ["baseline", "com", "comek"]
MODELS = [*PUBLISHED, "fusion"]
ALL_TASKS = [*MODELS, *TEXT_TASKS]
EDGE_CASE_STRINGS = [
    *"我们北京𠮷魑國😀 \u3000\xa0\u200b\n“…。Ａİß\ud83d",
    "👨\u200d👩",
    "e\u0301",
    "iPhone",
    "2008",
    "[MASK]",
    "[SEP]",
]
AWKWARD_TEXT = st.lists(st.sampled_from(EDGE_CASE_STRINGS), max_size=20).map("".join)


def read_json_lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def read_records(split):
    return read_json_lines(SAMPLE / f"{split}.jsonl")


def read_log(run_directory):
    """Return the records of log.jsonl without the keys that depend on timing."""
    return [
        {key: value for key, value in record.items() if "second" not in key}
        for record in read_json_lines(run_directory / "log.jsonl")
    ]


def read_losses(run_directory):
    return [record["loss"] for record in read_log(run_directory) if "loss" in record]


def fill_blanks(row):
    return row["content"].replace("#idiom#", "{}").format(*row["groundTruth"])


def write_records(path, rows):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return path


def build_varied_records():
    """Return passages with one and two blanks, and candidates of several counts and lengths, one of them repeated."""
    rows = sorted(read_records("train"), key=lambda row: -row["realCount"])
    return [
        *rows[:2],
        *rows[-3:],
        {
            "content": "他#idiom#，我们都#idiom#。",
            "candidates": [["不好", "一心一意", "不到长城不回家", "不好"], ["高高兴兴", "一心一意"]],
            "groundTruth": ["不到长城不回家", "一心一意"],
        },
        {"content": "#idiom#", "candidates": [["高高兴兴"]], "groundTruth": ["高高兴兴"]},
    ]


def read_tagged_records():
    """Return the seven training records of the privacy sample with the most spans."""
    return sorted(read_json_lines(PRIVACY / "train.jsonl"), key=lambda row: -len(row["spans"]))[:7]
