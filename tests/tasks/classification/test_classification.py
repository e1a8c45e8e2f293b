import json
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import logit
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import precision_recall_fscore_support
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import FunctionTransformer
from support.data import PRIVACY
from support.models import (
    compute_step_gradients,
    create_test_model,
)

import tiankong
from tiankong import Classifier, TiankongError
from tiankong.core.inference import iter_predictions
from tiankong.core.stage import Stage
from tiankong.data.sampling import compute_epoch_probabilities
from tiankong.tasks.classification.ngrams import NgramModel
from tiankong.tasks.classification.thresholds import fit_thresholds
from tiankong.training.schedule import Schedule


@pytest.fixture(scope="module")
def classifier(runs):
    return tiankong.load(runs / "classify", precision="fp32")


@given(seed=st.integers(0, 9999), count=st.integers(1, 30))
def test_metrics_match_scikit_learn(classifier, seed, count):
    gold, predicted = np.random.default_rng(seed).random((2, count, 10)) < 0.2
    gold[0, 0] = True
    examples = Classifier.task.read_examples(
        [{"text": "字", "labels": row.astype(int).tolist()} for row in gold], labeled=True
    )
    scores = classifier.task.compute_metrics(
        examples, [{"labels": np.array(classifier.labels)[row].tolist()} for row in predicted]
    )
    present, names = np.flatnonzero((gold | predicted).any(0)), ("precision", "recall", "f1")
    for average in ("macro", "micro"):
        expected = precision_recall_fscore_support(gold, predicted, labels=present, average=average, zero_division=0)
        assert [scores[f"{average}_{name}"] / 100 for name in names] == pytest.approx(expected[:3])
    *label_scores, support = precision_recall_fscore_support(gold, predicted, average=None, zero_division=0)
    rows = list(scores["labels"].values())
    assert [[row[name] / 100 for row in rows] for name in names] == pytest.approx(np.array(label_scores))
    assert [row["support"] for row in rows] == support.tolist()


def test_loss_matches_predicted_probabilities_across_windows(flags):
    settings = flags("classify", max_seq_length=16, positive_factor=3, ngram_share=0)
    model, examples = create_test_model("classify", settings, PRIVACY / "dev.jsonl")
    model.head.weight.data.normal_(std=0.3)
    model.build_stages(examples, [])
    probabilities = torch.tensor([[*row["probabilities"].values()] for row in iter_predictions(model, examples)])
    gold = torch.tensor([[name in example.labels for name in model.labels] for example in examples])
    expected = -torch.where(gold, (0.25 * 34 / 2) ** 0.5 * probabilities.log(), (1 - probabilities).log()).sum().item()
    assert compute_step_gradients(model, examples)[0]["labels"].item() == pytest.approx(expected, rel=1e-3)


def test_epoch_has_positives_hard_negatives_and_resampled_negatives():
    texts = ["您可以删除信息", "有权删除信息", "我们不会删除信息", *(f"第{n}章" for n in range(20))]
    probabilities = compute_epoch_probabilities(texts, [True, True] + [False] * 21, 2)
    schedule = Schedule([Stage(texts, 99, epochs=40, probabilities=probabilities)], 0.1, seed=0)
    epochs = [schedule.get_examples(step) for step in range(40)]
    assert all(len(set(epoch)) == len(epoch) == 6 and set(texts[:3]) <= set(epoch) for epoch in epochs)
    assert len(set().union(*epochs)) > 20
    assert compute_epoch_probabilities(texts, [True] * 10 + [False] * 13, 2) is None


def test_saved_ngram_model_matches_scikit_learn(tmp_path):
    texts = ["您可以删除信息", "有权删除APP信息😀", "我们不会删除", "app的设置😀", "设置中可以查询", "", "查询信息"]
    gold = np.array([["删除" in text, "查询" in text, False] for text in texts])
    NgramModel.fit(texts, gold).save(tmp_path / "ngrams")
    model, new = NgramModel.load(tmp_path / "ngrams"), ["删除App", "无", "😀查询"]
    vectorizer = TfidfVectorizer(analyzer="char", ngram_range=(1, 3), binary=True, smooth_idf=False, min_df=2)
    constant = FunctionTransformer(lambda rows: np.ones((len(rows), 1)))
    regression = LogisticRegression(alpha=1 / 30, class_weight="balanced", fit_intercept=False, tol=1e-9)
    for label in range(2):
        stock = make_pipeline(make_union(vectorizer, constant), regression)
        expected = stock.fit(texts, gold[:, label]).decision_function(new)
        assert [model.compute_logits(text)[label] for text in new] == pytest.approx(expected, abs=1e-4)
    assert model.fitted.tolist() == [True, True, False]
    assert NgramModel.fit(["甲", "乙"], np.eye(2, dtype=bool)) is None
    assert NgramModel.fit(["甲" * 100_001] * 2, np.ones((2, 100), dtype=bool)) is None


def test_saved_classifier_interpolates_ngrams_and_requires_their_file(tmp_path, runs, classifier):
    def predict_logits(model):
        return logit([*model.predict([{"text": "您可以删除信息"}])[0]["probabilities"].values()])

    encoder_logits = predict_logits(tiankong.load(runs / "classify", precision="fp32", ngram_share=0))
    assert predict_logits(classifier) == pytest.approx(
        (encoder_logits + classifier.ngrams.compute_logits("您可以删除信息")) / 2, abs=1e-3
    )
    copy = shutil.copytree(runs / "classify/best", tmp_path / "copy", ignore=shutil.ignore_patterns("ngrams.*"))
    with pytest.raises(TiankongError, match=r"can't read .*ngrams"):
        tiankong.load(copy)


@pytest.mark.parametrize(
    ("settings", "odds"),
    [({"negative_ratio": 0}, 1), ({}, 4), ({"ngram_share": 0.5}, 2), ({"negative_ratio": 0, "positive_factor": 2}, 2)],
)
def test_default_thresholds_correct_for_sampling_and_weights(flags, settings, odds):
    rows = [{"text": f"第{n}章", "labels": ["A"] * (n < 2)} for n in range(42)]
    model, examples = create_test_model("classify", flags("classify", **{"ngram_share": 0} | settings), rows)
    model.build_stages(examples, [])
    assert model.thresholds.item() == pytest.approx(odds / (1 + odds))


def test_thresholds_separate_classes_and_rare_labels_share_one():
    gold = np.zeros((400, 3), dtype=bool)
    gold[:100, 0] = gold[:3, 1] = gold[3:5, 2] = True
    thresholds = fit_thresholds(np.where(gold, [0.3, 0.99, 0.9], [0.002, 0.01, 0.01]), gold)
    assert 0.01 < thresholds[0] < 0.3
    assert 0.01 < thresholds[1] == thresholds[2] < 0.3


def test_thresholds_are_saved_and_independent_of_dev(tmp_path, flags):
    thresholds = []
    for dev in ("一", "二"):
        (tmp_path / "dev.jsonl").write_text(json.dumps({"text": dev, "labels": ["SDK"] if thresholds else []}))
        settings = flags("classify", validation_file=tmp_path / "dev.jsonl", threshold_share=0.3)
        tiankong.train("classify", **settings, output_dir=tmp_path / dev)
        thresholds.append(tiankong.load(tmp_path / dev).thresholds)
    assert torch.equal(*thresholds)
    assert (thresholds[0] != 0.5).all()


FORMATS = {
    "columns": ",x,A,B\n0,甲,1.0,0.0\n1,乙,0.0,0.0\n2,没标,,\n3,丙,1.0,1.0\n",
    "only the ones": "id;Text;a;note;b\n0;甲;1;见上;\n1;乙;;;\n1;丙;TRUE;;1\n",
    "other spellings": 'x, A, B\n"甲", 1.00E+00, 否\n乙, ０, 0\n丙, 是, Yes\n',
    "names": "text\tlabels\n甲\tA\n乙\t\n丙\tA，B\n",
    "lists": "text,labels\n甲,['A']\n乙,[]\n丙,\"['A', 'B']\"\n",
    "JSON": '{"text": "甲", "label": "A"}\n{"text": "乙", "labels": []}\n{"text": "丙", "labels": ["A", "B"]}',
    "CAPP-130": "甲\t[1, 0]\n乙\t[0, 0]\n丙\t[1, 1]\n",
}


@pytest.mark.parametrize("format_name", FORMATS)
def test_formats_give_same_examples(tmp_path, flags, format_name):
    (tmp_path / "data").write_bytes(FORMATS[format_name].encode())
    (tmp_path / "names").write_text(json.dumps([{"id": 0, "label_name": name} for name in "ABC"]))
    model, examples = create_test_model("classify", flags("classify", label_file=tmp_path / "names"), tmp_path / "data")
    assert [name.upper() for name in model.labels] == ["A", "B"]
    assert {row.text: model.label_set.encode_gold(row).tolist() for row in examples} == {
        "甲": [1, 0],
        "乙": [0, 0],
        "丙": [1, 1],
    }
    assert len(model.predict(tmp_path / "data")) == 3 + (format_name == "columns")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("x,SDK\n甲,1\n乙,0\n丙,l\n", "line 4: 'SDK' must be 0 or 1, got 'l'"),
        ("x,SDK\n甲,1\n", "line 2: the row has no 0 or 1 for the label"),
        ("x,SDK\n甲,1\n乙,丙,0\n", "line 3: the row has 3 cells and the header 2"),
        ("甲\t[0, 1]\n", "line 1: the row has no 0 or 1"),
        ('{"text": "甲", "labels": [3]}', 'line 1: "labels" must be a list of names'),
    ],
)
def test_invalid_labels_raise_with_line_number(tmp_path, classifier, content, message):
    (tmp_path / "data").write_bytes(content.encode())
    with pytest.raises(TiankongError, match=message):
        classifier.evaluate(tmp_path / "data")


def test_empty_text_has_no_label(classifier):
    [prediction] = classifier.predict([" "])
    assert (prediction["labels"], set(prediction["probabilities"].values())) == ([], {0})


def test_warm_start_keeps_head_rows_of_known_labels(runs, flags):
    rows = [
        {
            "text": "好的",
            "labels": ["new", "SDK"],
            "spans": [
                {"start": n, "end": n + 1, "type": span_type} for n, span_type in enumerate(["new", "personal_data"])
            ],
        }
    ]
    tagger, classifier = (
        create_test_model(name, flags(name, model_name_or_path=runs / name), rows)[0] for name in ("tag", "classify")
    )
    assert torch.equal(tagger.head.weight[[0, 5, 6, 7, 8]], tiankong.load(runs / "tag").head.weight)
    previous = tiankong.load(runs / "classify")
    assert classifier.labels == [*previous.labels, "new"]
    assert torch.equal(classifier.head.weight[:-1], previous.head.weight)
