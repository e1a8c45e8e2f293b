"""What a run keeps of the run that it starts from, and what dev and test files may not change."""

import json

import pytest
from safetensors.torch import load_file, save_file
from support.data import PRIVACY, ROOT, get_sample_file, read_log, write_records
from support.models import (
    compute_step_gradients,
    create_test_model,
    make_backbone,
    patch_before_step,
    raise_system_exit,
)
from support.processes import run_successfully

import tiankong
from tiankong.core.serialization import save_model
from tiankong.runtime.distributed import DistributedContext
from tiankong.training.train_step import build_parameter_groups

NEW_ROWS = [
    {"text": f"我们收集第{n}项信息" + "包" * (n < 2), "labels": ["new"] * (n % 2) + ["SDK"] * (n < 2)}
    | {"spans": [{"start": 0, "end": 2, "type": "new"}]}
    for n in range(6)
]


@pytest.mark.parametrize(("name", "key"), [("classify", "labels"), ("tag", "types")])
def test_label_outside_training_data_counts_as_missed(tmp_path, flags, runs, name, key):
    dev = write_records(tmp_path / "dev.jsonl", NEW_ROWS)
    metrics = tiankong.train(name, **flags(name, validation_file=dev, output_dir=tmp_path / "run"))
    model = tiankong.load(tmp_path / "run", precision="fp32")
    assert model.labels == tiankong.load(runs / name).labels
    assert metrics["dev"][key]["new"] == {"f1": 0, "precision": 0, "recall": 0, "support": 6 if name == "tag" else 3}
    assert model.evaluate(dev) == metrics["dev"]
    assert (tmp_path / "run/train.log").read_text(encoding="utf-8").count("count as missed: 'new'") == 1


def test_label_file_orders_named_training_labels(tmp_path, flags):
    (tmp_path / "names").write_text("A\nB\nC\n")
    rows = [{"text": "甲", "labels": ["C", "A"]}]
    assert create_test_model("classify", flags("classify", label_file=tmp_path / "names"), rows)[0].labels == [
        "A",
        "B",
        "C",
    ]


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("com", {"projection_layers": 1, "projection_reads": "both", "context_chars": 9, "temperature": 0.2}),
        ("comek", {"max_explanation_length": 9, "blank_idiom_weight": 0, "max_seq_length": 32}),
        ("qa", {"simplify": True, "window_length": 20, "length_penalty": 0, "max_answer_length": 7}),
        ("classify", {"ngram_share": 0.8, "max_seq_length": 16}),
    ],
)
def test_warm_start_inherits_model_settings_only(tmp_path, flags, name, settings):
    first, second = tmp_path / "first", tmp_path / "second"
    tiankong.train(name, **flags(name, **settings, max_steps=1, seed=7, weight_decay=0.5, output_dir=first))
    provided = flags(name, model_name_or_path=first, max_steps=1, learning_rate=0, head_learning_rate=0)
    provided.pop("projection_layers", None)
    tiankong.train(name, **provided, output_dir=second)
    previous, current = tiankong.load(first), tiankong.load(second)
    assert {key: getattr(current.settings, key) for key in settings} == settings
    assert (current.settings.seed, current.settings.weight_decay) == (42, 0)
    assert current.predict(get_sample_file(name, "dev")) == previous.predict(get_sample_file(name, "dev"))


def test_other_model_inherits_no_settings(tmp_path, flags):
    tiankong.train("tag", **flags("tag", max_seq_length=16, max_steps=1, output_dir=tmp_path / "tag"))
    tiankong.train("qa", **flags("qa", model_name_or_path=tmp_path / "tag", max_steps=1, output_dir=tmp_path / "qa"))
    assert tiankong.load(tmp_path / "qa").settings.max_seq_length == 512
    assert read_log(tmp_path / "qa")[0]["step"] == 1


def test_qa_recipe_inherits_settings_unless_flag_overrides(tmp_path, flags, forking_python):
    first = tmp_path / "first"
    tiankong.train("qa", **flags("qa", window_length=20, length_penalty=0, simplify=True, output_dir=first))
    data = ["--train_file", get_sample_file("qa", "train"), "--validation_file", get_sample_file("qa", "dev")]
    options = ["--max_steps", 1, "--no-simplify", "--output_dir", tmp_path / "second"]
    run_successfully("sh", ROOT / "recipes/train_qa.sh", *data, *options, MODEL=first, PYTHON=forking_python)
    settings = tiankong.load(tmp_path / "second").settings
    assert (settings.window_length, settings.length_penalty, settings.simplify) == (20, 0, False)


@pytest.mark.parametrize("name", ["classify", "tag"])
def test_zero_learning_rate_with_new_labels_preserves_predictions(tmp_path, flags, name):
    source = tmp_path / "source"  # its tagging head stays random, so it predicts many spans
    tiankong.train(name, **flags(name, learning_rate=0, head_learning_rate=0, max_steps=1, output_dir=source))
    train = write_records(tmp_path / "train.jsonl", NEW_ROWS)
    settings = flags(name, model_name_or_path=source, train_file=train, learning_rate=0, head_learning_rate=0)
    tiankong.train(name, **settings, output_dir=tmp_path / "run")
    previous = tiankong.load(source, precision="fp32")
    assert set(tiankong.load(tmp_path / "run").labels) == {*previous.labels, "new"}
    expected = previous.evaluate(get_sample_file(name, "dev"))[previous.task.metric]
    assert [row["dev"][previous.task.metric] for row in read_log(tmp_path / "run") if "dev" in row] == [expected] * 5
    key = "spans" if name == "tag" else "labels"
    before, after = (
        [row[key] for row in model.predict(get_sample_file(name, "dev"))]
        for model in (previous, tiankong.load(tmp_path / "run", precision="fp32"))
    )
    assert any(before)
    assert after == before


def test_classifier_keeps_thresholds_and_averages_ngrams_by_text_count(tmp_path, flags):
    rows = [{"text": f"第{n}章", "labels": ["SDK", "old"] * (n < 2)} for n in (0, *range(41))]
    train = write_records(tmp_path / "train.jsonl", rows)
    tiankong.train("classify", **flags("classify", train_file=train, validation_file=train, output_dir=tmp_path / "a"))
    previous = tiankong.load(tmp_path / "a")
    model, examples = create_test_model("classify", flags("classify", model_name_or_path=tmp_path / "a"), NEW_ROWS)
    model.build_stages(examples, [])
    assert model.labels == ["SDK", "old", "new"]
    assert model.thresholds[:2].tolist() == previous.thresholds.tolist() != [0.5, 0.5]
    assert compute_step_gradients(model, examples)[1]["head.bias"].bool().tolist() == [True, False, True]

    model.prepare_evaluation(DistributedContext())
    save_model(model, tmp_path / "b", {})
    cold_start, _ = create_test_model("classify", flags("classify"), NEW_ROWS)
    cold_start.build_stages(examples, [])
    old, new = previous.ngrams.compute_logits("第1章包"), cold_start.ngrams.compute_logits("第1章包")
    expected = [(42 * old[0] + 6 * new[0]) / 48, old[1], new[1]]
    assert tiankong.load(tmp_path / "b").ngrams.compute_logits("第1章包") == pytest.approx(expected)


def test_warm_start_accepts_columns_for_some_labels(tmp_path, flags, runs):
    table = tmp_path / "table.csv"
    table.write_text("text,SDK\n甲,1\n乙,0\n", encoding="utf-8")
    settings = flags("classify", model_name_or_path=runs / "classify", train_file=table, validation_file=table)
    tiankong.train("classify", **settings, output_dir=tmp_path / "run")
    model = tiankong.load(tmp_path / "run")
    model.thresholds.zero_()  # every label is predicted, and only the annotated one is scored
    assert (len(model.labels), model.evaluate(table)["micro_precision"]) == (10, 50)


def test_binary_list_follows_inherited_labels(flags, runs):
    rows = [{"text": "甲", "labels": [0, 1] + [0] * 8}]
    model, _ = create_test_model("classify", flags("classify", model_name_or_path=runs / "classify"), rows)
    assert model.labels == tiankong.load(runs / "classify").labels


def test_best_is_step_zero_if_dev_score_drops_also_after_restart(tmp_path, flags, runs, monkeypatch):
    dev = PRIVACY / "dev.jsonl"
    train = write_records(tmp_path / "train.jsonl", NEW_ROWS * 50)
    settings = flags("classify", model_name_or_path=runs / "classify", train_file=train, test_file=dev, max_steps=1)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch_before_step(patch, 0, raise_system_exit)
        tiankong.train("classify", **settings, output_dir=tmp_path / "run")
    patch_before_step(monkeypatch, 0, lambda train_step: train_step.model.head.bias.data.fill_(-99))
    metrics = tiankong.train("classify", **settings, output_dir=tmp_path / "run")
    assert metrics["train"]["best_step"] == 0
    assert metrics["dev"] == metrics["test"]["dev.jsonl"]
    assert metrics["dev"]["macro_f1"] == json.loads((runs / "classify/metrics.json").read_bytes())["dev"]["macro_f1"]
    assert [row["step"] for row in read_log(tmp_path / "run") if "dev" in row] == [0, 1]


@pytest.mark.parametrize(
    ("name", "has_lm_head", "expected"), [("qa", True, {"qa_outputs"}), ("mlm", False, {"cls"}), ("mlm", True, set())]
)
def test_head_learning_rate_reaches_new_heads_in_backbone(tmp_path, flags, name, has_lm_head, expected):
    backbone = make_backbone(tmp_path)
    if not has_lm_head:
        state = load_file(backbone / "model.safetensors")
        save_file({key: state[key] for key in state if key.startswith("bert.")}, backbone / "model.safetensors")
    settings = flags(name, model_name_or_path=backbone, head_learning_rate=0.5)
    model, _ = create_test_model(name, settings, get_sample_file(name, "train"))
    head = {
        id(parameter) for group in build_parameter_groups(model) if group["lr"] == 0.5 for parameter in group["params"]
    }
    assert {key.split(".")[0] for key, value in model.backbone.named_parameters() if id(value) in head} == expected
