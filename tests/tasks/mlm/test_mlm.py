import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from support.data import AWKWARD_TEXT, PRIVACY, TEXT_TASKS
from support.models import (
    compute_step_gradients,
    create_test_model,
)

import tiankong
from tiankong import MaskedLM
from tiankong.cli.main import main
from tiankong.core.serialization import save_model
from tiankong.runtime.distributed import DistributedContext
from tiankong.tasks.mlm.words import mask_words

SENTENCE = "我们会收集您的个人信息，并且保存在中国境内。"


@pytest.fixture(scope="module")
def model(flags):
    return create_test_model("mlm", flags("mlm", mlm_probability=0.4, max_seq_length=16), [SENTENCE])[0]


def sample_masked_offsets(model, text, seed):
    [example], [tokens] = model.task.read_examples([text], labeled=True), model.text_tokenizer.tokenize([text])
    groups = model.build_training_groups(example, tokens, np.random.default_rng(seed))
    indices = [window.start + index - 1 for [window] in groups for index in window.output_positions]
    assert [target for [window] in groups for target in window.targets] == tokens.ids[indices].tolist()
    return tokens, {offset for index in indices for offset in range(tokens.starts[index], tokens.ends[index])}


@given(extra=AWKWARD_TEXT, seed=st.integers(0, 999))
def test_masks_cover_whole_words(model, extra, seed):
    text = SENTENCE + extra.replace("\n", "") + SENTENCE
    tokens, masked = sample_masked_offsets(model, text, seed)
    token_offsets = {
        offset for start, end in zip(tokens.starts, tokens.ends, strict=True) for offset in range(start, end)
    }
    for _, start, end in model.segmenter._jieba.tokenize(text):
        word = set(range(start, end)) & token_offsets
        assert word <= masked or not word & masked


def test_user_dictionary_changes_segmentation_and_is_saved(tmp_path, flags, model):
    (tmp_path / "words.txt").write_bytes("会收集您 999999 v\r\n\r\n".encode("utf-16"))
    tiankong.train("mlm", **flags("mlm", user_dictionary=tmp_path / "words.txt", output_dir=tmp_path / "run"))
    [tokens] = model.text_tokenizer.tokenize([SENTENCE])
    assert model.segmenter.compute_word_indices(SENTENCE, tokens)[:7].tolist() == [0, 0, 1, 2, 2, 3, 4]
    assert tiankong.load(tmp_path / "run").segmenter.compute_word_indices(SENTENCE, tokens)[:7].tolist() == [
        0,
        0,
        1,
        1,
        1,
        1,
        2,
    ]


@pytest.mark.parametrize(
    ("dictionary", "expected"), [(None, {"会收集您": 9}), ("中国境内", {"中国境内": None}), ("", {})]
)
def test_warm_start_inherits_user_dictionary_unless_flag_is_set(tmp_path, flags, dictionary, expected):
    words_file = tmp_path / "words.txt"
    words_file.write_text("会收集您 9", encoding="utf-8")
    source, _ = create_test_model("mlm", flags("mlm", user_dictionary=words_file), [SENTENCE])
    save_model(source, tmp_path / "source", {})
    settings = flags("mlm", model_name_or_path=tmp_path / "source")
    if dictionary is not None:
        words_file.write_text(dictionary, encoding="utf-8")
        settings["user_dictionary"] = words_file
    assert create_test_model("mlm", settings, [SENTENCE])[0].segmenter.user_words == expected


def test_ratios_of_masked_replaced_and_unchanged_words():
    corrupted, is_target = mask_words(np.full(60000, 7), np.arange(60000) // 2, 0.15, 4, [9], np.random.default_rng(0))
    assert is_target.mean() == pytest.approx(0.15, abs=0.01)
    assert [(corrupted[is_target] == token).mean() for token in (4, 9, 7)] == pytest.approx([0.8, 0.1, 0.1], abs=0.02)
    assert (corrupted[~is_target] == 7).all()


def test_masks_vary_by_step_and_are_fixed_in_inference(model):
    examples = model.task.read_examples([SENTENCE * 3], labeled=True)
    assert (
        len(
            {
                tuple(model.build_step(examples, DistributedContext(), n).microbatches[0].targets.tolist())
                for n in range(5)
            }
        )
        == 5
    )
    assert model.predict([SENTENCE]) == model.predict(["别的", SENTENCE])[1:]


def test_loss_matches_stock_model(model):
    examples = model.task.read_examples([SENTENCE * 2], labeled=True)
    expected = 0
    for [window] in model.build_rank_groups(examples, DistributedContext(), 0):
        labels = torch.full([1, len(window.ids)], -100)
        labels[0, window.output_positions] = torch.tensor(window.targets)
        expected += model.backbone(torch.tensor(window.ids)[None], labels=labels).loss.item() * len(
            window.output_positions
        )
    assert compute_step_gradients(model, examples)[0]["words"].item() == pytest.approx(expected / 0.4, rel=1e-4)


def make_sentences(count):
    return [f"第{index:05}条规定我们如何收集并且保存您的个人信息。" for index in range(count)]


@pytest.fixture
def split_corpus(tmp_path):
    def split_corpus(lines, dev_lines=()):
        for name, content in (("train.txt", lines), ("dev.txt", dev_lines)):
            (tmp_path / name).write_text("\n".join(content), encoding="utf-8")
        files = {"train_file": tmp_path / "train.txt", "validation_file": tmp_path / "dev.txt" if dev_lines else ""}
        train, dev = MaskedLM.task.read_train_dev(MaskedLM.Settings.create(files))
        return list(train), dev

    return split_corpus


def get_texts(examples):
    return [example.text for example in examples]


def test_repeated_and_evaluation_sentences_are_not_trained_on(model, split_corpus):
    sentences = make_sentences(200)
    train, dev = split_corpus(sentences * 2)
    assert sorted(get_texts(train + dev)) == sentences
    train, dev = split_corpus(["".join(sentences)], ["".join(sentences[:5])])
    assert get_texts(train) == sentences[5:]
    test = MaskedLM.task.read_examples(["".join(sentences[5:8])], labeled=True)
    assert get_texts(model.build_stages(train, dev + test)[0].examples) == sentences[8:]


@pytest.mark.parametrize("sentences_per_line", [1, 100, 600])
def test_epoch_is_independent_of_line_length(model, split_corpus, sentences_per_line):
    sentences = make_sentences(600)
    lines = ["".join(sentences[index : index + sentences_per_line]) for index in range(0, 600, sentences_per_line)]
    train, dev = split_corpus(lines)
    assert sorted(get_texts(train + dev)) == sentences
    assert model.build_stages(train, dev)[0].steps_per_epoch == 480 / 6


def test_unpunctuated_line_is_split_into_chunks(split_corpus):
    line = "".join(make_sentences(100)).replace("。", "")
    train, _ = split_corpus([line], [SENTENCE])
    assert "".join(get_texts(train)) == line
    assert max(map(len, get_texts(train))) <= 256


@pytest.mark.parametrize(("sentence_count", "expected_count"), [(100, 20), (5000, 385), (50000, 500)])
def test_dev_set_has_enough_characters(split_corpus, sentence_count, expected_count):
    """Each sentence has 26 characters, so 385 reach 10,000."""
    assert len(split_corpus(make_sentences(sentence_count))[1]) == expected_count


def test_best_model_has_lowest_loss(flags, tmp_path, monkeypatch):
    scores = [(3.0, 50.0), (2.0, 10.0), (2.5, 90.0)]
    metrics = ({"loss": loss, "accuracy": accuracy, "count": 100} for loss, accuracy in scores)
    monkeypatch.setattr(MaskedLM.task, "compute_metrics", lambda *_: next(metrics))
    settings = flags("mlm", validation_file="", max_steps=3, eval_steps=1, output_dir=tmp_path)
    assert tiankong.train("mlm", **settings)["train"]["best_step"] == 2


def test_report_shows_accuracy(flags, tmp_path, capsys):
    tiankong.train("mlm", **flags("mlm", validation_file="", output_dir=tmp_path))
    scores = json.loads((tmp_path / "metrics.json").read_bytes())["dev"]
    assert scores.keys() == {"loss", "accuracy", "masked_tokens", "count"}
    main(["report", str(tmp_path)])
    assert f" {scores['accuracy']:.2f} [" in capsys.readouterr().out


def test_saved_model_is_stock_bert_and_backbone_for_every_task(tmp_path, flags, backbone):
    headless, run = shutil.copytree(backbone, tmp_path / "headless"), tmp_path / "mlm"
    state = load_file(backbone / "model.safetensors")
    save_file({name: w for name, w in state.items() if name.startswith("bert.")}, headless / "model.safetensors")
    settings = {"model_name_or_path": headless, "train_file": PRIVACY / "policy.txt", "validation_file": ""}
    tiankong.train("mlm", **flags("mlm", **settings, output_dir=run))
    assert "dev loss" in (run / "train.log").read_text(encoding="utf-8")
    inputs = transformers.BertTokenizer.from_pretrained(run / "best")(SENTENCE, return_tensors="pt")
    stock = transformers.BertModel.from_pretrained(run / "best")(**inputs).last_hidden_state
    assert torch.equal(stock, tiankong.load(run).backbone.bert(**inputs).last_hidden_state)
    for name in ["baseline", "com", "fusion", *TEXT_TASKS]:
        settings = flags(name, model_name_or_path=run, max_steps=1, output_dir=tmp_path / "next" / name)
        assert tiankong.train(name, **settings)["dev"]["count"]
