"""Cloze scoring with a causal LM, against a loop with one forward pass for each candidate."""

import json
import os
import re
import shutil

import causal_lm as benchmark
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support.data import SAMPLE, build_varied_records, fill_blanks, read_records, write_records
from support.processes import capture_error
from synthetic import TINY

import tiankong
from tiankong.cli.main import main
from tiankong.modeling import shared_prefix
from tiankong.modeling.backbone import suppress_transformers_output
from tiankong.modeling.causal_backbone import get_start_tokens, select_parameter_dtype

GROUPED_QUERY = TINY | {"num_key_value_heads": 2, "head_dim": 8}
ARCHITECTURES = {
    "qwen3": GROUPED_QUERY,
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 1024},  # absolute positions
    "gemma2": GROUPED_QUERY | {"sliding_window": 8, "final_logit_softcapping": 2.0},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},  # ALiBi, and no max_position_embeddings
}
MERGING_RECORD = {"content": "我#idiom#们", "candidates": [["们", "们我", "不好"]], "groundTruth": ["不好"]}
RECORDS = [
    *build_varied_records(),
    MERGING_RECORD,
    {"content": "#idiom#，我们说。", "candidates": [["一心一意", "高高兴兴"]], "groundTruth": ["一心一意"]},
    {"content": "他说#idiom#", "candidates": [["不好", "不好看"]], "groundTruth": ["不好"]},
    {"content": "<|endoftext|>#idiom##idiom#", "candidates": [["不好", "好"]] * 2, "groundTruth": ["不好", "好"]},
    {"content": "没有空。", "candidates": [], "groundTruth": []},
]


@pytest.fixture(scope="module")
def tokenizer():
    texts = list(map(fill_blanks, read_records("train")))
    return transformers.Qwen2Tokenizer().train_new_from_iterator([*texts, *["我们"] * 100], 1500, show_progress=False)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory, tokenizer):
    return save_causal_lm(tmp_path_factory.mktemp("qwen"), tokenizer, "qwen3", **GROUPED_QUERY)


def save_causal_lm(directory, tokenizer, model_type, **options):
    special_tokens = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], tokenizer.eos_token_id)
    config = transformers.AutoConfig.for_model(
        model_type, vocab_size=len(tokenizer), initializer_range=0.2, **special_tokens, **options
    )
    torch.manual_seed(0)
    with suppress_transformers_output():
        tokenizer.save_pretrained(directory)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(directory)
    return directory


def encode_text(model, text):
    return [model.tokenizer.eos_token_id, *model.tokenizer.encode(text, split_special_tokens=True)]


@torch.no_grad()
def compute_log_likelihood(model, ids):
    ids = torch.tensor(ids)
    return model.backbone(ids[None]).logits[0, :-1].double().log_softmax(1).gather(1, ids[1:, None]).sum()


def compute_naive_probabilities(model, record, context_chars=10_000):
    rows, chunks = [], record["content"].split("#idiom#")
    for index, options in enumerate(record["candidates"], 1):
        before, after = "____".join(chunks[:index])[-context_chars:], "____".join(chunks[index:])[:context_chars]
        scores = torch.stack([compute_log_likelihood(model, encode_text(model, before + o + after)) for o in options])
        scores[[i for i, idiom in enumerate(options) if options.index(idiom) < i]] = -torch.inf
        rows.append(scores.softmax(0))
    return rows


def assert_same_probabilities(actual_rows, expected_rows):
    """Compare logarithms, since a random model gives most candidates a probability near 0."""
    for actual, expected in zip(actual_rows, expected_rows, strict=True):
        torch.testing.assert_close(torch.tensor(actual, dtype=torch.float64).log(), expected.log(), atol=2e-3, rtol=0)


def assert_matches_naive_loop(model, **options):
    for record, prediction in zip(RECORDS, model.predict(RECORDS), strict=True):
        expected = compute_naive_probabilities(model, record, **options)
        assert_same_probabilities(prediction["probabilities"], expected)
        assert prediction["answers"] == [o[row.argmax()] for o, row in zip(record["candidates"], expected, strict=True)]


def record_forward_calls(model):
    """Return a list that receives the shapes (input ids, attention mask, logits) of each forward pass."""
    calls = []

    def record_shapes(module, args, kwargs, output):
        calls.append((kwargs["input_ids"].shape, kwargs["attention_mask"].shape, output.logits.shape))

    model.backbone.register_forward_hook(record_shapes, with_kwargs=True)
    return calls


@pytest.mark.parametrize("settings", [{}, {"max_tokens_per_pass": 1}, {"context_chars": 3}])
def test_probabilities_match_naive_loop(qwen, settings):
    model = tiankong.load(qwen, precision="fp32", **settings)
    assert len(encode_text(model, "我们")) == len(encode_text(model, "我"))  # MERGING_RECORD merges across its blank
    assert_matches_naive_loop(model, context_chars=settings.get("context_chars", 10_000))


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_padded_and_chunked_microbatches_match_naive_loop(tmp_path, tokenizer, monkeypatch, model_type):
    monkeypatch.setattr(shared_prefix, "CPU_MAX_PADDING", shared_prefix.GPU_MAX_PADDING)
    monkeypatch.setattr(shared_prefix, "MAX_LOGITS", 200 * len(tokenizer))
    monkeypatch.setattr(shared_prefix, "MAX_SOFTMAX_LOGITS", 64 * len(tokenizer))
    directory = save_causal_lm(tmp_path, tokenizer, model_type, **ARCHITECTURES[model_type])
    assert_matches_naive_loop(tiankong.load(directory, precision="fp32"))


def test_prefix_is_computed_once(qwen):
    model, before = tiankong.load(qwen), "我们都说，" * 20
    calls = record_forward_calls(model)
    model.predict([{"content": f"{before}#idiom#。", "candidates": ["一心一意", "高高兴兴", "不好"]}])
    token_count = sum(inputs.numel() for inputs, _, _ in calls)
    assert len(encode_text(model, before)) < token_count < 1.5 * len(encode_text(model, before))


def test_cache_and_logits_are_bounded(qwen, tokenizer, monkeypatch):
    monkeypatch.setattr(shared_prefix, "MAX_LOGITS", 100 * len(tokenizer))
    model = tiankong.load(qwen, max_tokens_per_pass=200)
    calls = record_forward_calls(model)
    model.predict(RECORDS)
    assert 100 < max(mask.numel() for _, mask, _ in calls) <= 200
    assert max(logits.numel() for _, _, logits in calls) <= 100 * len(tokenizer)


@pytest.mark.parametrize(("before", "after", "left", "right"), [(900, 900, 7, 7), (2, 90, 2, 12), (90, 0, 14, 0)])
def test_long_passage_is_truncated_around_blank(qwen, before, after, left, right):
    """Each digit is one token. The start token and the longer candidate take 3 of the 17."""
    model, options, digits = tiankong.load(qwen, precision="fp32", max_seq_length=17), ["88", "9"], "0123456" * 200
    head, tail = digits[:before], digits[:after]
    [prediction] = model.predict([{"content": f"{head}#idiom#{tail}", "candidates": options}])
    truncated = {"content": f"{head[-left:]}#idiom#{tail[:right]}", "candidates": [options]}
    assert_same_probabilities(prediction["probabilities"], compute_naive_probabilities(model, truncated))


def test_candidate_longer_than_context_is_rejected(qwen):
    with pytest.raises(tiankong.TiankongError, match=r"record 2: the candidate '12345678' doesn't fit in .* 8 tokens"):
        tiankong.load(qwen, max_seq_length=8).predict([MERGING_RECORD, {**MERGING_RECORD, "candidates": ["12345678"]}])


def test_eval_matches_predictions_without_labels(tmp_path, qwen, capsys):
    main(["eval", str(qwen), str(write_records(tmp_path / "labeled.jsonl", RECORDS))])
    metrics = json.loads(capsys.readouterr().out)
    unlabeled = [{key: record[key] for key in ("content", "candidates")} for record in RECORDS]
    main(["predict", str(qwen), str(write_records(tmp_path / "unlabeled.jsonl", unlabeled))])
    answers = [answer for line in capsys.readouterr().out.splitlines() for answer in json.loads(line)["answers"]]
    gold = [idiom for record in RECORDS for idiom in record["groundTruth"]]
    correct_count = sum(answer == idiom for answer, idiom in zip(answers, gold, strict=True))
    assert metrics == {"accuracy": 100 * correct_count / len(gold), "count": len(gold)}


def test_competition_passages_are_scored_separately_and_decoded_jointly(tmp_path, qwen, capsys):
    options, tags = ["一心一意", "高高兴兴", "不好"], ["#idiom000001#", "#idiom000002#"]
    file = write_records(tmp_path / "test.txt", [{"content": [f"他{tag}。" for tag in tags], "candidates": options}])
    main(["predict", str(qwen), str(file), "--precision", "fp32", "--submission", str(tmp_path / "answers.json")])
    prediction = json.loads(capsys.readouterr().out)
    model = tiankong.load(qwen, precision="fp32")
    [expected] = compute_naive_probabilities(model, {"content": "他#idiom#。", "candidates": [options]})
    assert_same_probabilities(prediction["probabilities"], [expected, expected])
    submission = json.loads((tmp_path / "answers.json").read_text())
    assert list(submission) == tags
    assert set(submission.values()) == set(expected.topk(2).indices.tolist())


def test_precision_sets_parameter_dtype(qwen):
    model = tiankong.load(qwen, precision="bf16")
    assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16}
    [prediction] = model.predict([MERGING_RECORD])
    [expected] = compute_naive_probabilities(tiankong.load(qwen, precision="fp32"), MERGING_RECORD)
    assert torch.tensor(prediction["probabilities"][0]).log().tolist() == pytest.approx(
        expected.log().tolist(), abs=0.5
    )


@pytest.mark.parametrize(
    ("precision", "checkpoint_dtype", "expected"),
    [
        ("auto", torch.float32, torch.bfloat16),
        ("auto", torch.bfloat16, torch.bfloat16),
        ("auto", torch.float16, torch.float16),
        ("fp32", torch.float16, torch.float32),
    ],
)
def test_gpu_parameter_dtype(monkeypatch, precision, checkpoint_dtype, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    assert select_parameter_dtype(precision, torch.device("cuda"), checkpoint_dtype) == expected


def test_overflow_is_reported(qwen):
    model = tiankong.load(qwen, precision="fp16")
    model.backbone.model.norm.weight.data.fill_(60_000)
    with pytest.raises(tiankong.TiankongError, match="non-finite log-likelihood with --precision fp16"):
        model.predict([MERGING_RECORD])


def test_start_tokens_follow_tokenizer_template(backbone):
    tokenizer = transformers.AutoTokenizer.from_pretrained(backbone)  # Chinese GPT-2 models use BERT's tokenizer
    assert get_start_tokens(tokenizer, transformers.GPT2Config()) == [tokenizer.cls_token_id]


@pytest.mark.parametrize("task", ["baseline", "qa"])
def test_training_is_rejected(tmp_path, qwen, flags, capsys, task):
    arguments = [f"--{k}={v}" for k, v in flags(task, model_name_or_path=qwen, output_dir=tmp_path / "run").items()]
    assert f"{qwen} is not a masked language model" in capture_error(capsys, "train", task, *arguments)
    assert not (tmp_path / "run").exists()


def test_suggest_is_rejected(qwen, idiom_dir, capsys):
    assert "CausalLM" in capture_error(capsys, "suggest", qwen, "他__。", "--idiom_dir", idiom_dir)


def test_missing_lm_head_is_rejected(tmp_path, qwen):
    directory = shutil.copytree(qwen, tmp_path / "model")
    tensors = load_file(qwen / "model.safetensors")
    del tensors["lm_head.weight"]
    save_file(tensors, directory / "model.safetensors")
    with pytest.raises(tiankong.TiankongError, match=r"lacks 1 of the causal LM's weights, such as lm_head\.weight"):
        tiankong.load(directory)


def test_model_without_key_value_cache_is_rejected(tmp_path):
    transformers.XLNetConfig().save_pretrained(tmp_path)
    with pytest.raises(tiankong.TiankongError, match="xlnet models have no key-value cache"):
        tiankong.load(tmp_path)


@pytest.mark.parametrize(
    ("model_type", "options", "message"),
    [
        ("jamba", {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1}, "have state-space layers"),
        ("cpmant", {"dim_head": 8, "dim_ff": 64}, "a cpmant model .RuntimeError"),
    ],
)
def test_model_that_cannot_reuse_cache_is_rejected(tmp_path, tokenizer, model_type, options, message):
    with pytest.raises(tiankong.TiankongError, match=message):
        tiankong.load(save_causal_lm(tmp_path, tokenizer, model_type, **GROUPED_QUERY, **options))


def test_remote_code_is_not_executed(tmp_path, qwen):
    directory = shutil.copytree(qwen, tmp_path / "model")
    (directory / "custom.py").write_text("raise SystemExit('executed')")
    auto_map = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    (directory / "config.json").write_text(json.dumps({"model_type": "custom", "auto_map": auto_map}))
    with pytest.raises(tiankong.TiankongError, match="custom code"):
        tiankong.load(directory)


def test_benchmark_compares_both_sides(qwen, capsys):
    benchmark.main([os.fspath(qwen), os.fspath(SAMPLE / "dev.jsonl"), "--passages", "3", "--precision", "fp32"])
    output = capsys.readouterr().out
    assert float(re.search(r"token ratio: ([\d.]+)", output)[1]) > 1
    assert float(re.search(r"max probability difference: (\S+)", output)[1]) < 1e-3
