"""Predicting with a trained cloze model, and warm-starting from it."""

import pytest
from support.data import MODELS, SAMPLE, build_varied_records, read_records, write_records

import tiankong


@pytest.mark.parametrize("name", MODELS)
def test_long_passages_and_passages_without_blanks_get_predictions(runs, name):
    rows = read_records("dev")
    concatenated = {
        "content": "".join(row["content"] for row in rows),
        "candidates": [options for row in rows for options in row["candidates"]],
    }
    model = tiankong.load(runs / name)
    empty, long = model.predict([{"content": "", "candidates": []}, concatenated])
    assert empty == {"answers": [], "probabilities": []}
    assert list(map(len, long["probabilities"])) == list(map(len, concatenated["candidates"]))
    assert model.predict([]) == []
    assert model.predict([{"content": "好", "candidates": []}]) == [empty]


def test_warm_start_adds_candidates_missing_from_dictionary(tmp_path, flags, runs):
    train_file = write_records(tmp_path / "train.jsonl", build_varied_records())
    settings = flags("com", model_name_or_path=runs / "com", train_file=train_file, learning_rate=0)
    tiankong.train("com", **settings, output_dir=tmp_path / "run")
    log = (tmp_path / "run/train.log").read_text(encoding="utf-8")
    assert "4 candidates that the dictionary lacks were added" in log
    previous, current = tiankong.load(runs / "com"), tiankong.load(tmp_path / "run")
    assert current.predict(SAMPLE / "dev.jsonl") == previous.predict(SAMPLE / "dev.jsonl")
    assert len(current.predict(train_file)) == len(build_varied_records())
