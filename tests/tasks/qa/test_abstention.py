import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from scipy.special import expit, logit
from support.data import write_records
from support.models import compute_step_gradients, create_test_model, read_checkpoint_weights
from support.saved_runs import copy_saved_run

import tiankong
from tiankong import Reader
from tiankong.io.files import hash_file
from tiankong.tasks.qa.abstention import fit_threshold_logit, split_calibration_questions
from tiankong.tasks.qa.windows import select_matching_token

FILLER, CITIES = list("他她我们的了在是有人天年"), ["北京", "上海"]


def make_rows(count, seed, length=10):
    """Return questions about random passages, of which every second one names a city and so has an answer."""
    generator, rows = np.random.default_rng(seed), []
    for index in range(count):
        characters, answers = generator.choice(FILLER, length).tolist(), CITIES[index % 4 // 2 :][: index % 2]
        characters.insert(generator.integers(length), "".join(answers) or "".join(generator.choice(FILLER, 2)))
        rows.append({"context": "".join(characters), "question": "哪里", "answers": answers})
    return rows


@pytest.fixture(scope="module")
def abstaining_run(tmp_path_factory, flags):
    directory = tmp_path_factory.mktemp("abstention")
    files = {
        "train_file": write_records(directory / "train.jsonl", make_rows(600, seed=0)),
        "validation_file": write_records(directory / "dev.jsonl", make_rows(40, seed=1)),
    }
    settings = {"max_steps": 60, "eval_steps": 60, "batch_size": 16, "learning_rate": 5e-3, "window_length": 12}
    tiankong.train("qa", **flags("qa", output_dir=directory / "run", **files, **settings))
    return directory / "run"


@pytest.mark.parametrize("passage_length", [10, 60])
def test_abstention_is_learned(abstaining_run, passage_length):
    reader, rows = tiankong.load(abstaining_run, n_best_size=2), make_rows(100, seed=2, length=passage_length)
    metrics = reader.evaluate(rows)
    assert (metrics["count"], metrics["answerable_count"], metrics["unanswerable_count"]) == (100, 50, 50)
    assert min(metrics[name] for name in ("answerable_exact_match", "unanswerable_exact_match", "no_answer_auc")) > 90
    assert reader.can_abstain is True
    for prediction in reader.predict(rows):
        assert (prediction["answer"] == "") == (prediction["no_answer_score"] > reader.no_answer_threshold)
        assert len(prediction["best"]) == 2
    assert reader.answer("哪里", "")["no_answer_score"] == 1


def test_saved_threshold_is_fitted_on_reserved_training_passages(abstaining_run):
    reader = tiankong.load(abstaining_run)
    train, dev = (
        reader.task.read_examples(abstaining_run.parent / f"{name}.jsonl", labeled=True) for name in ("train", "dev")
    )
    saved_logit, [stage] = reader.threshold_logit.item(), reader.build_stages(train, dev)
    reserved = [question for question in train if question not in stage.examples]
    assert 40 <= len(reserved) <= 80
    reader.threshold_logit.fill_(torch.inf)
    predictions = [reader.answer(question.question, question.text) for question in reserved]
    assert saved_logit == pytest.approx(fit_threshold_logit(reserved, predictions), abs=1e-3)


def test_calibration_set_shares_no_passage_with_training_or_evaluation():
    questions = Reader.task.read_examples(make_rows(600, seed=0) * 2, labeled=True)
    train, calibration = split_calibration_questions(questions, questions[:100], 0.2)
    assert len(train) + len(calibration) == len(questions) > len(train)
    assert {row.text for row in calibration}.isdisjoint(row.text for row in [*train, *questions[:100]])
    assert split_calibration_questions(questions[:100], [], 0.1) == (questions[:100], [])


@pytest.mark.parametrize(("answer", "low", "high"), [("北京", 2.5, 3.5), ("他", -np.inf, 1)])
def test_threshold_answers_only_where_answering_gains(answer, low, high):
    questions = Reader.task.read_examples(
        [{"context": "北京", "question": "哪里", "answers": answers} for answers in (["北京"], [])] * 30, labeled=True
    )
    predictions = [{"answer": answer, "no_answer_score": expit(value)} for value in (1, 5)] * 30
    assert low < fit_threshold_logit(questions, predictions) < high


@pytest.mark.parametrize("answers", [[], ["北京"]])
def test_single_window_loss_matches_stock_model_with_cls_as_no_answer(runs, flags, answers):
    rows = [{"context": "他住在北京。", "question": "哪里", "answers": value} for value in (answers, [])]
    model, examples = create_test_model("qa", flags("qa", model_name_or_path=runs / "qa"), rows)
    stock = transformers.AutoModelForQuestionAnswering.from_pretrained(runs / "qa/best")
    output = stock(**model.tokenizer("哪里", "他住在北京。", return_tensors="pt"))
    logits = torch.cat([output.start_logits, output.end_logits])[:, [0, *range(4, 10)]]
    expected = torch.nn.functional.cross_entropy(logits, torch.tensor([4, 5] if answers else [0, 0]))
    assert compute_step_gradients(model, examples[:1])[0]["span"].item() == pytest.approx(expected.item(), rel=1e-4)


def test_windows_of_question_share_one_no_answer_row(flags):
    rows = make_rows(1, seed=0, length=40)
    model, [example] = create_test_model("qa", flags("qa", window_length=8, negative_windows=3), rows)
    [tokens] = model.text_tokenizer.tokenize([example.text])
    [windows] = model.build_training_groups(example, tokens, np.random.default_rng(0))
    assert len(windows) == 4
    odds = sum(model(model.collate([[window]]))[1:].exp().sum(0) for window in windows)
    torch.testing.assert_close(model.losses(model.collate([windows]), None)["span"], odds.log1p().mean())


def test_unanswerable_question_trains_on_best_matching_text():
    passage_ids = np.array([*[9] * 50, 3, 2, 1, *[9] * 50, 1, 2, 3, *[9] * 50])
    assert select_matching_token(passage_ids, [1, 2, 3], np.random.default_rng(0)).start in (103, 104, 105)
    assert select_matching_token(passage_ids[:1], [], np.random.default_rng(0)) == range(1)


def test_metrics_count_every_question():
    cases = [(["北京"], "北京", 0.1), (["北京"], "北", 0.2), (["。"], "", 0.8), ([], "", 0.9), ([], "。", 0.3)]
    rows = [{"context": "北京。", "question": "哪里", "answers": answers} for answers, _, _ in cases]
    examples = Reader.task.read_examples(rows, labeled=True)
    predictions = [{"answer": answer, "score": 0.5, "no_answer_score": score} for _, answer, score in cases]
    expected = {
        "exact_match": 40,
        "f1": 160 / 3,
        "count": 5,
        "answerable_exact_match": 100 / 3,
        "answerable_f1": 500 / 9,
        "answerable_count": 3,
        "unanswerable_exact_match": 50,
        "unanswerable_count": 2,
        "no_answer_auc": 500 / 6,
    }
    metrics = Reader.task.compute_metrics(examples, predictions)
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)
    outcomes = Reader.task.iter_outcomes(examples, predictions, ())
    assert [outcome["right"] for outcome in outcomes] == [True, False, False, True, False]
    assert Reader.task.compute_metrics(examples[3:], predictions[3:])["answerable_count"] == 0


def test_reader_without_abstention_fails_unanswerable_questions(runs):
    reader, rows = tiankong.load(runs / "qa"), make_rows(4, seed=0)
    metrics = reader.evaluate(rows)
    assert (reader.can_abstain, metrics["count"], metrics["unanswerable_exact_match"]) == (False, 4, 0)
    assert "no_answer_auc" not in metrics
    assert reader.predict(rows)[0].keys() == {"id", "answer", "start", "end", "score"}


def test_ensemble_abstains_by_members_that_can(abstaining_run, runs):
    rows, single = make_rows(10, seed=3), tiankong.load(abstaining_run)
    expected = single.predict(rows)
    assert tiankong.load(abstaining_run, ensemble=abstaining_run).predict(rows) == expected
    for source, member in [(abstaining_run, runs / "qa"), (runs / "qa", abstaining_run)]:
        mixed = tiankong.load(source, ensemble=member)
        assert mixed.no_answer_threshold == single.no_answer_threshold
        for prediction, reference in zip(mixed.predict(rows), expected, strict=True):
            if reference["answer"] and prediction["answer"]:  # the members' span probability is the only difference
                odds = [logit(row["no_answer_score"]) + np.log(row["score"]) for row in (prediction, reference)]
                assert odds[0] == pytest.approx(odds[1], abs=1e-3)
        assert {bool(prediction["answer"]) for prediction in mixed.predict(rows)} == {False, True}


def test_warm_start_keeps_threshold_only_with_unanswerable_questions(abstaining_run, flags, caplog):
    settings, rows = flags("qa", model_name_or_path=abstaining_run, window_length=12), make_rows(8, seed=4)
    source, (model, _) = tiankong.load(abstaining_run, precision="fp32"), create_test_model("qa", settings, rows)
    assert model.no_answer_threshold == source.no_answer_threshold != 0.5
    assert model.predict(rows) == source.predict(rows)
    assert not create_test_model("qa", settings, rows[1::2])[0].can_abstain
    assert "trains on no unanswerable question" in caplog.text


def test_training_on_answerable_questions_is_bit_identical_without_abstention(tmp_path, runs, flags):
    tiankong.train("qa", **flags("qa", abstain=False, threshold_share=0, output_dir=tmp_path))
    torch.testing.assert_close(read_checkpoint_weights(runs / "qa"), read_checkpoint_weights(tmp_path), rtol=0, atol=0)


def test_legacy_run_resumes_without_its_unanswerable_questions(tmp_path, monkeypatch):
    weights = []
    for name, extra_rows in [("answerable", []), ("mixed", make_rows(6, seed=0)[::2])]:
        settings = copy_saved_run(tmp_path / name, monkeypatch, "format-1-ngrams-and-penalty", "qa")
        data_file, run_file = Path("passages.jsonl"), Path("qa/run.json")
        previous_hash, rows = hash_file(data_file), list(map(json.loads, data_file.read_bytes().splitlines()))
        write_records(data_file, extra_rows + rows)
        description = json.loads(run_file.read_text(encoding="utf-8").replace(previous_hash, hash_file(data_file)))
        description["settings"]["max_train_samples"] = len(rows)  # it counts the answerable questions
        run_file.write_text(json.dumps(description), encoding="utf-8")
        assert tiankong.train("qa", **settings, max_train_samples=len(rows))["train"]["steps"] == 4
        assert "resuming after step 2" in Path("qa/train.log").read_text(encoding="utf-8")
        weights.append(read_checkpoint_weights(Path("qa")))
    torch.testing.assert_close(*weights, rtol=0, atol=0)
