"""The runs that older releases saved.

Each directory in tests/saved_runs/ holds tiny unfinished runs and their predictions. For a new format or task, add
one with `PYTHONPATH=tests:benchmarks python -m support.saved_runs NAME TASK...`; never rewrite an existing one.
"""

import json
import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import torch
import transformers

import tiankong
from support.data import MODELS, ROOT, SAMPLE, fill_blanks, read_records, write_records
from tiankong.artifacts.layout import FORMAT_VERSION
from tiankong.io.files import write_json
from tiankong.training.stop_signal import StopSignal

SAVED_RUNS = ROOT / "tests/saved_runs"
# The changelog's upgrade steps, for defaults that have changed.
UPGRADES = {("format-1-text-tasks", "classify"): {"positive_factor": 4, "negative_ratio": 3}}


def read_expected(release):
    """Return the settings and predictions of each run of `release`, by task name."""
    return json.loads((SAVED_RUNS / release / "expected.json").read_bytes())


def copy_saved_run(tmp_path, monkeypatch, release, name):
    """Change to a copy of `release`, and return the settings that resume its run `name`."""
    monkeypatch.chdir(shutil.copytree(SAVED_RUNS / release, tmp_path / "copy"))
    return read_expected(release)[name]["settings"] | UPGRADES.get((release, name), {})


def save_runs(output_directory, names):
    output_directory.mkdir(parents=True)
    os.chdir(output_directory)
    rows = read_records("train")[:4]
    for index, row in enumerate(rows):  # so that one file serves every task
        text, spans = fill_blanks(row), [{"start": 1, "end": 3}]
        row |= {"text": text, "question": "什么", "answers": text[1:3], "spans": spans, "labels": ["甲乙"[index % 2]]}
    write_records(Path("passages.jsonl"), rows)
    words = {idiom for row in rows for options in row["candidates"] for idiom in options}
    entries = [entry for entry in json.loads((SAMPLE / "idiom.json").read_bytes()) if entry["word"] in words]
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted(set("".join(words) + rows[0]["content"]))]
    transformers.BertTokenizer(vocab={token: index for index, token in enumerate(tokens)}).save_pretrained("backbone")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    config = transformers.BertConfig(vocab_size=len(tokens), max_position_embeddings=64, initializer_range=0.5, **sizes)
    torch.manual_seed(0)
    transformers.BertForMaskedLM(config).save_pretrained("backbone")
    tiankong.prepare(write_records(Path("idiom.json"), entries), "backbone", "idioms")
    Path("idioms/source.json").unlink()  # it contains absolute paths

    expected = {}
    for name in names:
        settings = {"model_name_or_path": "backbone", "train_file": "passages.jsonl", "output_dir": name}
        settings |= {"validation_file": "passages.jsonl", "batch_size": 2, "num_train_epochs": 2, "frozen_layers": 0}
        settings |= {"learning_rate": 0.01, "precision": "fp32"}
        settings |= {"idiom_dir": "idioms"} if name in MODELS[1:] else {}
        settings |= {"projection_layers": 1} if name.startswith("com") else {}
        settings |= {"validation_file": ""} if name == "mlm" else {}
        with patch.object(StopSignal, "should_stop", side_effect=[False, True]), suppress(tiankong.TiankongError):
            tiankong.train(name, **settings)
        for file_name in ("train.log", ".tiankong.lock"):
            Path(name, file_name).unlink(missing_ok=True)
        predictions = tiankong.load(name, precision="fp32").predict("passages.jsonl")
        expected[name] = {"settings": settings, "predictions": predictions}
    write_json(Path("expected.json"), expected)


if __name__ == "__main__":
    save_runs(SAVED_RUNS / f"format-{FORMAT_VERSION}-{sys.argv[1]}", sys.argv[2:])
