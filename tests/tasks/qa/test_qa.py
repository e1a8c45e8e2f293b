import csv
import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from support.data import AWKWARD_TEXT, PRIVACY, write_records
from support.models import (
    compute_step_gradients,
    create_test_model,
    make_backbone,
)

import tiankong
from tiankong import Reader, TiankongError
from tiankong.cli.main import main
from tiankong.data.sentences import find_sentence_spans
from tiankong.modeling.encoder import PackedEncoder
from tiankong.tasks.qa import decoding
from tiankong.tasks.qa.metrics import score_answer

PASSAGE = "他生于1963年。她也生于1963年，住在北京。"


@pytest.fixture(scope="module")
def reader(runs):
    return tiankong.load(runs / "qa", window_length=12, n_best_size=5, precision="fp32")


@given(data=st.data(), length=st.integers(1, 20), count=st.integers(1, 30), penalty=st.sampled_from([0, 1, 2.5]))
def test_decoding_matches_brute_force(data, length, count, penalty):
    starts, ends = np.random.default_rng(data.draw(st.integers(0, 999))).random(size=(2, length))
    limits = np.array([data.draw(st.integers(index + 1, length)) for index in range(length)])
    raw_scores = {(a, b): starts[a] * ends[b] for a in range(length) for b in range(a, limits[a])}
    penalized = {(a, b): score / (b - a + 1) ** penalty for (a, b), score in raw_scores.items()}
    best = sorted(penalized, key=penalized.get, reverse=True)[:count]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decoding, "START_BLOCK_SIZE", 7)
        spans = decoding.find_best_spans(np.log(starts), np.log(ends), limits, count, penalty)
    assert [span[1:] for span in spans] == best
    scale = sum(raw_scores.values()) / sum(penalized.values())
    assert np.exp([span[0] for span in spans]) == pytest.approx([scale * penalized[span] for span in best])


@given(passage=AWKWARD_TEXT, question=AWKWARD_TEXT)
def test_answers_are_substrings_of_passage(reader, passage, question):
    prediction = reader.answer(question, passage)
    for answer in [prediction, *prediction["best"]]:
        assert answer["answer"] == passage[answer["start"] : answer["end"]] == answer["answer"].strip()
    scores = [answer["score"] for answer in prediction["best"]]
    assert scores == sorted(scores, reverse=True)
    assert sum(scores) <= 1.0001
    assert bool(prediction["answer"]) == bool(len(reader.text_tokenizer.tokenize([passage])[0]))


@given(before=AWKWARD_TEXT, answer=AWKWARD_TEXT, after=AWKWARD_TEXT, seed=st.integers(0, 99), is_centered=st.booleans())
def test_only_first_training_window_contains_answer(reader, before, answer, after, seed, is_centered):
    answer = f"北{answer[:60]}京"
    row = {"context": before + answer + after, "question": "哪里", "answer": answer, "answer_start": len(before)}
    [example], [tokens] = (
        reader.task.read_examples([row], labeled=True),
        reader.text_tokenizer.tokenize([row["context"]]),
    )
    reader.settings.answer_place, reader.settings.negative_windows = "centre" if is_centered else "random", 1.5
    [[window, *negatives]] = reader.build_training_groups(example, tokens, np.random.default_rng(seed))
    [first], [last] = (window.output_positions[np.flatnonzero(column)] for column in window.targets.T)
    assert window.ids[first : last + 1].tolist() == reader.text_tokenizer.encode([answer])[0]
    assert not any(negative.targets.any() for negative in negatives)
    indices = [index for w in (window, *negatives) for index in range(w.start, w.start + len(w.output_positions))]
    assert len(set(indices)) == len(indices)


def test_within_sentence_excludes_spans_across_boundaries(runs):
    passage = "他说：“好。”我们走了！天很冷"
    options = {"n_best_size": 999, "window_length": 6}
    unconstrained, constrained = (
        tiankong.load(runs / "qa", within_sentence=w, **options).answer("谁", passage) for w in (False, True)
    )
    expected = {
        (a, b) for start, end in find_sentence_spans(passage) for a in range(start, end) for b in range(a + 1, end + 1)
    }
    assert [passage[a:b] for a, b in find_sentence_spans(passage)] == ["他说：“好。”", "我们走了！", "天很冷"]
    assert {(answer["start"], answer["end"]) for answer in constrained["best"]} == expected
    assert len(unconstrained["best"]) == len(passage) * (len(passage) + 1) // 2


def test_logits_and_loss_match_stock_model(runs, flags):
    rows = [{"context": PASSAGE, "question": "他住在哪里？", "answer": "北京"}]
    model, examples = create_test_model("qa", flags("qa", model_name_or_path=runs / "qa", length_penalty=0), rows)
    stock = transformers.AutoModelForQuestionAnswering.from_pretrained(runs / "qa/best")
    inputs = model.tokenizer(rows[0]["question"], PASSAGE, return_tensors="pt")
    output, passage_positions = stock(**inputs), [i for i, part in enumerate(inputs.sequence_ids()) if part == 1]
    starts, ends = (logits[0, passage_positions].log_softmax(0) for logits in (output.start_logits, output.end_logits))
    assert compute_step_gradients(model, examples)[0]["span"].item() == pytest.approx(
        -(starts[-3] + ends[-2]).item() / 2
    )
    best = (starts[:, None] + ends).exp().triu().max().item()
    assert model.answer(rows[0]["question"], PASSAGE)["score"] == pytest.approx(best, rel=1e-4)


def test_pretrained_qa_head_is_loaded_for_training_and_zero_shot(tmp_path, runs, flags, backbone):
    pretrained = shutil.copytree(runs / "qa/best", tmp_path / "foreign", ignore=shutil.ignore_patterns("tiankong.json"))
    tiankong.train("qa", **flags("qa", model_name_or_path=pretrained, learning_rate=0, output_dir=tmp_path / "run"))
    answers = [tiankong.load(path).answer("谁", PASSAGE) for path in (runs / "qa", pretrained, tmp_path / "run")]
    assert answers[0] == answers[1] == answers[2]
    with pytest.raises(TiankongError, match="no trained QA head"):
        Reader.load(backbone)


def test_ensemble_averages_logits(tmp_path, runs, flags):
    tiankong.train("qa", **flags("qa", seed=1, output_dir=tmp_path / "other"))

    def compute_log_scores(source, **options):
        best = tiankong.load(source, n_best_size=99, precision="fp32", **options).answer("谁", "他住在北京")["best"]
        log_values = np.log(
            [answer["score"] for answer in sorted(best, key=lambda answer: (answer["start"], answer["end"]))]
        )
        return log_values - log_values[0]

    first, second = compute_log_scores(runs / "qa"), compute_log_scores(tmp_path / "other")
    assert np.abs(first - second).max() > 0.1
    assert compute_log_scores(runs / "qa", ensemble=[tmp_path / "other"]) == pytest.approx(
        (first + second) / 2, abs=1e-4
    )
    with pytest.raises(TiankongError, match="holds a Tagger, not a Reader"):
        tiankong.load(runs / "qa", ensemble=runs / "tag")


def test_ensemble_with_different_attention_layouts_disables_optimizations(runs, monkeypatch):
    expected = Reader.load(runs / "qa").answer("谁", PASSAGE)
    optimizations = iter([["flash_attention"], []])

    def enable_optimizations(model, *_, **__):
        model.encoder = PackedEncoder(model.backbone.base_model, model.max_length, next(optimizations))

    monkeypatch.setattr("tiankong.core.model.enable_optimizations", enable_optimizations)
    model = Reader.load(runs / "qa", ensemble=runs / "qa")
    assert model.answer("谁", PASSAGE) == expected
    assert not model.encoder.optimizations


def test_simplify_converts_encoder_input_only(runs):
    model = tiankong.load(runs / "qa", simplify=True)
    traditional, simplified = model.answer("誰來了", "這個國家的學生來了"), model.answer("谁来了", "这个国家的学生来了")
    assert traditional | {"answer": ""} == simplified | {"answer": ""}
    assert traditional["answer"] in "這個國家的學生來了"


QUESTION = {"id": "a", "question": "哪里"}
ANSWER = {"text": "北京", "answer_start": 21}
COURSE = {"id": "a", "paragraph_id": 1, "question_text": "哪里", "answer_text": "北京", "answer_start": 21}
FORMATS = {
    "SQuAD": {"data": [{"paragraphs": [{"context": PASSAGE, "qas": [QUESTION | {"answers": [ANSWER]}]}]}]},
    "CMRC": [{"context_text": PASSAGE, "qas": [{"query_id": "a", "query_text": "哪里", "answers": ["北京"]}]}],
    "course": {"paragraphs": ["", PASSAGE], "questions": [COURSE]},
    "datasets": QUESTION | {"context": PASSAGE, "answers": {"text": ["北京"], "answer_start": [21]}},
    "ComBERT": f"\ufeff,ID,Context,query,label\n7,a,{PASSAGE},哪里,['北京']\n",
}


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize("format_name", FORMATS)
def test_formats_give_same_examples(tmp_path, format_name, indent):
    content = FORMATS[format_name]
    (tmp_path / "data").write_bytes(
        (content if format_name == "ComBERT" else json.dumps(content, indent=indent)).encode()
    )
    [example] = Reader.task.read_examples(tmp_path / "data", labeled=True)
    assert (example.id, example.text, example.question, example.references, example.spans) == (
        "a",
        PASSAGE,
        "哪里",
        ("北京",),
        ((21, 23),),
    )


def test_repaired_offsets_and_skipped_questions_are_logged(tmp_path, flags):
    answers = [("1963年", 13), ("1963年", 11), ("1963年", None), ("上海", 3), (1963, -1), ("", 0)]
    rows = [
        {"context": PASSAGE, "question": "何时", "answer": text, "answer_start": offset} for text, offset in answers
    ]
    occurrences = ((3, 8), (13, 18))
    assert [q.spans for q in Reader.task.read_examples(rows, labeled=True)] == [
        occurrences[1:],
        occurrences[1:],
        occurrences,
        (),
        ((3, 7), (13, 17)),
        (),
    ]
    tiankong.train("qa", **flags("qa", train_file=write_records(tmp_path / "q.jsonl", rows), output_dir=tmp_path / "r"))
    log = (tmp_path / "r/train.log").read_text(encoding="utf-8")
    for message in (
        "3 answers had an incorrect",
        "1 answers are not in",
        "1 questions have no",
        "1 training questions are",
    ):
        assert message in log


@pytest.mark.parametrize(
    ("answer", "references", "expected"),
    [
        ("《胭脂扣》。", ["别的", "胭脂扣"], {"exact_match": 100, "f1": 100, "strict_match": 0, "re85": 100}),
        ("北京和上海", ["北京上海"], {"exact_match": 0, "f1": 400 / 9, "rouge_l_precision": 80, "rouge_l_recall": 100}),
        ("New York市", ["york 市长"], {"f1": 200 / 3}),
        ("3.5米", ["3米"], {"f1": 50, "re85": 0}),
        ("", ["北京"], {"f1": 0, "rouge_l_f1": 0, "re85": 0}),
        (PASSAGE, ["北京"], {"re85": 100}),
    ],
)
def test_metrics(answer, references, expected):
    scores = score_answer(answer, references)
    assert {name: scores[name] for name in expected} == pytest.approx(expected)


def test_submissions(tmp_path, runs, capsys):
    rows = [{"id": 5, "context": PASSAGE, "question": "谁"}, {"context": "=", "question": "?"}]
    rows += [{"context": ",", "question": "?"}]
    file = write_records(tmp_path / "test.jsonl", rows)
    for name in ("out.csv", "out.json"):
        main(["predict", str(runs / "qa"), str(file), "--submission", str(tmp_path / name)])
    first = json.loads(capsys.readouterr().out.splitlines()[0])["answer"]
    assert json.loads((tmp_path / "out.json").read_bytes()) == {"5": first, "1": "=", "2": ","}
    csv_rows = list(csv.reader((tmp_path / "out.csv").read_text(encoding="utf-8").splitlines()))
    assert csv_rows == [["ID", "Answer"], ["5", first], ["1", "'="], ["2", ""]]
    with pytest.raises(TiankongError, match="two questions have the id 5"):
        tiankong.load(runs / "qa").task.validate_submission(Reader.task.read_examples(rows[:1] * 2, labeled=False))


@pytest.mark.parametrize(
    ("answer", "cell"),
    [
        ("25,000人", "25000人"),
        ("北京，上海", "北京，上海"),
        (",=1+1", "'=1+1"),
        *((text, text) for text in ["-40度", "-3.5%", "+1.2", "-1e-05", "-5到-10度", "－40℃", "-40km/h", "3-1"]),
        *(
            (text, f"'{text}")
            for text in [
                "-1+1",
                "-2 * A1",
                "+1e1&A1",
                "-5%+A1",
                "-A1",
                "-.",
                "@SUM(1)",
                "＝1＋1",
                "\t=1",
                "-2+cmd|x!A0",
            ]
        ),
    ],
)
def test_csv_submission_has_no_commas_or_formulas(tmp_path, answer, cell):
    Reader.task.write_submission(tmp_path / "out.csv", [], [{"id": 0, "answer": answer}])
    assert (tmp_path / "out.csv").read_text(encoding="utf-8") == f"ID,Answer\n0,{cell}\n"


@pytest.mark.parametrize("model_type", ["electra", "xlm-roberta", "roformer"])
def test_pair_encoding_matches_stock_model(tmp_path, flags, model_type):
    type_count = 1 if "roberta" in model_type else 2
    settings = flags("qa", model_name_or_path=make_backbone(tmp_path, model_type, type_vocab_size=type_count))
    model, examples = create_test_model("qa", settings, PRIVACY / "qa_dev.jsonl")
    [[window]] = model.build_training_groups(
        examples[0], model.text_tokenizer.tokenize([examples[0].text])[0], np.random.default_rng(0)
    )
    inputs = model.tokenizer(examples[0].question, examples[0].text, return_tensors="pt")
    stock = model.backbone.eval()(inputs["input_ids"], token_type_ids=inputs["token_type_ids"] % type_count)
    torch.testing.assert_close(model(model.collate([[window]]))[:, 0], stock.start_logits[0, window.output_positions])
