import json
import math

import pytest
import torch
from support.models import compute_step_gradients, create_test_model

import tiankong
from tiankong import TiankongError
from tiankong.cli.main import main
from tiankong.core.inference import iter_predictions
from tiankong.tasks.classification.model import pool_logits

NAMES = ["差评", "中评", "好评"]
TEXTS = ["太差了", "还可以", "非常好"]
ROWS = [{"text": text + "啊" * n, "label": name} for n in (0, 9, 30) for text, name in zip(TEXTS, NAMES, strict=True)]


@pytest.fixture(scope="module")
def run(tmp_path_factory, flags):
    """Return a run on class numbers, in columns that only flags identify."""
    directory = tmp_path_factory.mktemp("single_label")
    rows = [f"{row['text']},{NAMES.index(row['label'])},无" for row in ROWS]
    (directory / "data.csv").write_text("\n".join(["body,stars,text", *rows]), encoding="utf-8")
    (directory / "names.txt").write_text("\n".join(NAMES), encoding="utf-8")
    files = {"train_file": directory / "data.csv", "validation_file": directory / "data.csv"}
    options = {"text_column": "body", "label_column": "stars", "label_file": directory / "names.txt"}
    tiankong.train("classify", **flags("classify", **files, **options), output_dir=directory / "run")
    return directory / "run"


def test_saved_run_predicts_exactly_one_class(run):
    for prediction in tiankong.load(run).predict([*TEXTS, "无关的话", ""]):
        probabilities = prediction["probabilities"]
        assert list(probabilities) == NAMES
        assert sum(probabilities.values()) == pytest.approx(1, abs=1e-4)
        assert prediction["labels"] == [max(probabilities, key=probabilities.get)]


def test_ambiguous_training_file_is_rejected(flags):
    rows = [{"text": text, "label": "甲、乙"} for text in TEXTS[:2]]
    with pytest.raises(TiankongError, match="may be one label or 2"):
        create_test_model("classify", flags("classify"), rows)


def test_accuracy_is_in_log_eval_and_report(run, tmp_path, capfd):
    predictions = tiankong.load(run).predict(ROWS)
    correct_count = sum(
        prediction["labels"] == [row["label"]] for row, prediction in zip(ROWS, predictions, strict=True)
    )
    assert correct_count > 3
    accuracy = 100 * correct_count / len(ROWS)
    assert f"dev accuracy {accuracy:.2f}" in (run / "train.log").read_text(encoding="utf-8")
    main(["eval", str(run), str(run.parent / "data.csv")])  # the run has the columns and the names
    assert json.loads(capfd.readouterr().out)["accuracy"] == pytest.approx(accuracy)
    other_file = tmp_path / "other.csv"
    other_file.write_text(f"a,b\n{TEXTS[0]},{NAMES.index(predictions[0]['labels'][0])}", encoding="utf-8")
    main(["eval", str(run), str(other_file), "--text_column", "a", "--label_column", "b", "--save"])
    assert json.loads(capfd.readouterr().out)["accuracy"] == 100
    main(["report", str(run)])
    report = capfd.readouterr().out
    assert f"{accuracy:.1f}" in report
    assert "macro_f1" not in report
    with pytest.raises(TiankongError, match="--text_column"):
        tiankong.load(run, text_column="body").predict(other_file)


def test_loss_is_cross_entropy_of_predicted_probabilities(flags):
    model, examples = create_test_model("classify", flags("classify", max_seq_length=16, ngram_share=0), ROWS)
    model.head.weight.data.normal_(std=0.3)
    predictions = zip(ROWS, iter_predictions(model, examples), strict=True)
    expected = -sum(math.log(prediction["probabilities"][row["label"]]) for row, prediction in predictions)
    assert compute_step_gradients(model, examples)[0]["labels"].item() == pytest.approx(expected, rel=1e-3)


def test_pooling_matches_logsumexp_with_gradients():
    logits, lengths = (100 * torch.randn(9, 3, dtype=torch.float64)).requires_grad_(), [4, 1, 4]
    expected = torch.stack([part.logsumexp(0) - math.log(len(part)) for part in logits.split(lengths)])
    actual = pool_logits(logits, torch.tensor(lengths))
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(output.square().sum(), logits) for output in (actual, expected)))


@pytest.mark.parametrize(
    ("rows", "settings"),
    [([*ROWS, {"text": "无", "labels": []}], {}), (ROWS[:1], {}), (ROWS, {"problem_type": "multi_label"})],
)
def test_other_data_is_multi_label(flags, rows, settings):
    assert create_test_model("classify", flags("classify", **settings), rows)[0].task.metric == "macro_f1"


def test_warm_start_keeps_labels_and_problem_type(run, runs, flags):
    model, _ = create_test_model("classify", flags("classify", model_name_or_path=run), ROWS[:1])
    assert (model.labels, model.task.metric) == (NAMES, "accuracy")
    assert torch.equal(model.head.weight, tiankong.load(run).head.weight)
    with pytest.raises(TiankongError, match="pass the same --label_file"):
        create_test_model("classify", flags("classify", model_name_or_path=run), [{"text": "好", "label": 2}])
    rows = [{"text": "好", "label": name} for name in ("Query", "Delete")]
    model, _ = create_test_model("classify", flags("classify", model_name_or_path=runs / "classify"), rows)
    assert (len(model.labels), model.task.metric) == (10, "macro_f1")
