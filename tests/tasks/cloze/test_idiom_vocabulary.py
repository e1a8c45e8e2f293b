"""The idiom vocabulary is independent of dev and test, and candidates outside it don't reject a file."""

import json

import pytest
import torch
from support.data import build_varied_records, fill_blanks, read_records, write_records
from support.models import create_test_model

import tiankong
from tiankong import Suggester, TiankongError
from tiankong.cli.main import main
from tiankong.io.log import logger
from tiankong.tasks.cloze.data.vocabulary import Idiom, IdiomVocabulary

KNOWN = read_records("train")[0]["candidates"][0][:2]
UNKNOWN = ["一心一意", "高高兴兴"]
TEXT = "他#idiom#地说。"
ROWS = [
    {"content": TEXT, "candidates": KNOWN, "answer": 0},
    {"content": TEXT, "candidates": [UNKNOWN[0], *KNOWN], "answer": 0},
    {"content": TEXT, "candidates": UNKNOWN, "answer": 0},
    {"content": TEXT, "candidates": [UNKNOWN[0], KNOWN[0]], "answer": 1},
]
WARNING = "3 blank(s) have a candidate outside"


@pytest.mark.parametrize("name", ["com", "comek"])
def test_unscorable_candidate_gets_probability_zero(runs, name):
    model = tiankong.load(runs / name, precision="fp32")
    scorable, partial, unscorable, _ = model.predict(ROWS)
    assert scorable.keys() == {"answers", "probabilities"}
    assert partial["probabilities"] == [pytest.approx([0, *scorable["probabilities"][0]], abs=1e-5)]
    assert (partial["answers"], partial["unscorable"]) == (scorable["answers"], [UNKNOWN[:1]])
    assert unscorable == {"answers": [None], "probabilities": [[0, 0]], "unscorable": [UNKNOWN]}
    assert model.predict(ROWS[2:3]) == [unscorable]
    assert model.evaluate(ROWS[1:]) == {"accuracy": 100 / 3, "count": 3, "unscorable_blanks": 3}


@pytest.mark.parametrize("command", ["eval", "predict"])
def test_command_logs_unscorable_count(runs, tmp_path, capsys, monkeypatch, command):
    monkeypatch.setattr(logger, "handlers", [])  # without pytest's, as on the command line
    main([command, str(runs / "com"), str(write_records(tmp_path / "rows.jsonl", ROWS))])
    assert capsys.readouterr().err.count(WARNING) == 1


def test_training_counts_unscorable_blanks(flags, tmp_path):
    path, run_directory = write_records(tmp_path / "rows.jsonl", ROWS), tmp_path / "run"
    metrics = tiankong.train("com", **flags("com", validation_file=path, test_file=path, output_dir=run_directory))
    for scores in (metrics["dev"], metrics["test"]["rows.jsonl"]):
        assert (scores["count"], scores["unscorable_blanks"]) == (4, 3)
    assert (run_directory / "train.log").read_text(encoding="utf-8").count(WARNING) == 2
    main(["report", str(run_directory), "--html", str(tmp_path / "report.html")])
    assert UNKNOWN[0] in (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("known_count", [0, 1, 2])
def test_joint_decoding_assigns_only_scorable_candidates(runs, tmp_path, capsys, known_count):
    record = {"content": ["他#idiom000000#地说。", "她#idiom000001#。"], "candidates": UNKNOWN + KNOWN[:known_count]}
    path, submission = write_records(tmp_path / "test.txt", [record]), tmp_path / "submission.json"
    main(["predict", str(runs / "com"), str(path), "--submission", str(submission)])
    answers = json.loads(capsys.readouterr().out)["answers"]
    assert sorted(answers, key=str) == sorted(KNOWN[:known_count] + [None] * (2 - known_count), key=str)
    submitted = [record["candidates"][index] for index in json.loads(submission.read_bytes()).values()]
    assert len(set(submitted)) == 2
    assert all(answer in (None, idiom) for answer, idiom in zip(answers, submitted, strict=True))


def test_suggestions_omit_unscorable_idioms(runs, tmp_path):
    model, vocabulary = tiankong.load(runs / "com"), IdiomVocabulary()
    vocabulary.extend(map(Idiom, UNKNOWN))
    vocabulary.save(tmp_path)
    with pytest.raises(TiankongError, match="can score no idiom"):
        Suggester(model, tmp_path)
    vocabulary.extend(map(Idiom, KNOWN))
    vocabulary.save(tmp_path)
    assert {row["idiom"] for row in Suggester(model, tmp_path).suggest(TEXT)[0]} == set(KNOWN)


def test_fusion_vocabulary_has_all_raw_text_idioms_but_mines_no_evaluation_text(flags, tmp_path):
    single_blank_rows = [row for row in read_records("train") if row["realCount"] == 1]
    labeled = single_blank_rows[0]
    candidates = set(labeled["candidates"][0])
    rows_by_answer = {row["groundTruth"][0]: row for row in single_blank_rows}
    mined, dev, test = [row for answer, row in rows_by_answer.items() if answer not in candidates][:3]
    (tmp_path / "raw.txt").write_text("\n".join(map(fill_blanks, [mined, dev, test])), encoding="utf-8")
    settings = flags(
        "fusion",
        raw_text_file=tmp_path / "raw.txt",
        validation_file=write_records(tmp_path / "dev.jsonl", [dev]),
        test_file=write_records(tmp_path / "test.jsonl", [test]),
    )
    model, passages = create_test_model("fusion", settings, [labeled])
    assert set(model.vocabulary.index) == candidates | {row["groundTruth"][0] for row in (mined, dev, test)}
    assert len(model.corpus.train) == 1
    assert (
        model.build_stages(passages, model.task.read_examples([dev, test], labeled=True))[0].examples[0].gold
        == mined["groundTruth"]
    )
    assert min(model.predict([dev])[0]["probabilities"][0]) > 0


@pytest.mark.parametrize("name", ["com", "comek", "fusion"])
def test_evaluation_files_without_overlap_change_no_weight(flags, tmp_path, name):
    settings = flags(name, max_train_samples=4, max_steps=1)
    if name == "fusion":
        (tmp_path / "raw.txt").write_text("\n".join(map(fill_blanks, read_records("train")[4:12])), encoding="utf-8")
        settings |= {"raw_text_file": tmp_path / "raw.txt", "raw_epochs": 1}
    else:
        settings |= {"negatives": "table"}
    first_file = write_records(tmp_path / "first.jsonl", ROWS[:1])
    second_file = write_records(tmp_path / "second.jsonl", read_records("dev")[:10] + build_varied_records()[-2:])
    variants = [{}, {"test_file": second_file}, {"validation_file": second_file}]
    weights = []
    for index, overrides in enumerate(variants):
        output_directory = tmp_path / f"run{index}"
        tiankong.train(name, **settings | {"validation_file": first_file} | overrides, output_dir=output_directory)
        weights.append(torch.load(output_directory / "checkpoint.pt")["model"])
    torch.testing.assert_close(weights[1:], [weights[0]] * 2, rtol=0, atol=0)
