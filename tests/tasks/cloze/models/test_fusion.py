"""Compare Fusion with a reference implementation of its formula, and test its two stages."""

import json
import math

import pytest
import torch
from support.cloze import build_masked_input, list_blanks
from support.data import SAMPLE, build_varied_records, fill_blanks, read_records
from support.models import assert_same_gradients, compute_step_gradients, create_test_model, take_gradients

import tiankong
from tiankong import TiankongError
from tiankong.core import feature_cache
from tiankong.core.serialization import get_head_state
from tiankong.io.records import read_json_records
from tiankong.runtime.distributed import DistributedContext
from tiankong.tasks.cloze.data.frequencies import get_jieba_count
from tiankong.tasks.cloze.models import fusion_embeddings
from tiankong.training.train_step import TrainStep


def create_calibrated_model(settings, rows):
    model, passages = create_test_model("fusion", settings, rows)
    model.calibrate(model.build_stages(passages, []), DistributedContext())
    return model, passages


@pytest.fixture
def randomized_model(flags):
    """Return a model whose zero-initialized parameters are random, and its passages."""
    model, passages = create_calibrated_model(flags("fusion"), build_varied_records())
    for parameter in (model.log_weights, model.residuals, model.query_map):
        parameter.data.normal_(std=0.3)
    return model, passages


def compute_mean_state(model, before, middle, after):
    before, after = model.text_tokenizer.encode([before, after])
    ids = torch.tensor([[model.text_tokenizer.cls, *before, *middle, *after, model.text_tokenizer.sep]])
    return model.backbone.bert(ids).last_hidden_state[0, 1 + len(before) :][: len(middle)].mean(0)


def compute_reference_logits(model, passage, blank_index, oov_idioms=()):
    """Return each idiom's logit, and its lexical terms alone."""
    ids, first = build_masked_input(model, passage, blank_index, 4, 4)
    output = model.backbone(ids, output_hidden_states=True)
    log_probabilities = output.logits[0, first : first + 4].log_softmax(1)
    query = (output.hidden_states[-1][0, first : first + 4].mean(0) - model.space.centres[0]) @ model.space.whitening
    query = query + query @ model.query_map / 8
    query, weights = query / query.norm(), model.start_weights * model.log_weights.exp()
    logits, lexical = {}, {}
    for idiom in [*model.vocabulary.index, *oov_idioms]:
        char_indices = {2: [0, 0, 1, 1], 4: [0, 1, 2, 3], 7: [0, 2, 4, 6]}[len(idiom)]
        lexical[idiom] = weights[2] * math.log(1 + get_jieba_count(idiom))
        for mask, token in enumerate(model.tokenizer.convert_tokens_to_ids([idiom[i] for i in char_indices])):
            lexical[idiom] += weights[0] * log_probabilities[mask, token] + weights[1] * model.prior[mask, token]
        if (row := model.vocabulary.index.get(idiom)) is not None:
            logits[idiom] = lexical[idiom] + query @ (weights[3:] @ model.keys[row] + model.residuals[row])
    return logits, lexical


def compute_log_probability(scores, idiom, pool):
    return scores[idiom] - torch.stack([scores[other] for other in pool]).logsumexp(0)


def test_loss_matches_reference(randomized_model):
    model, passages = randomized_model
    expected = {"table": 0, "candidates": 0}
    for passage, blank_index, options, gold in list_blanks(passages):
        scores, _ = compute_reference_logits(model, passage, blank_index)
        expected["table"] -= compute_log_probability(scores, gold, scores)
        expected["candidates"] -= compute_log_probability(scores, gold, options)
    (sum(expected.values()) / len(list_blanks(passages))).backward()
    expected_gradients = take_gradients(model)
    expected_gradients["residuals"] *= len(list_blanks(passages))
    terms, actual_gradients = compute_step_gradients(model, passages)
    torch.testing.assert_close(terms, expected, rtol=1e-4, atol=1e-4)
    assert_same_gradients(actual_gradients, expected_gradients)


def test_residual_update_is_unclipped_and_largest_for_gold(flags):
    update_norms = []
    for norm in (0, 1e-3):
        model, passages = create_calibrated_model(flags("fusion", max_grad_norm=norm), read_records("train"))
        TrainStep(model, DistributedContext()).run(model.build_step(passages[:1], DistributedContext(), 0), 0, 1.0)
        update_norms.append(model.residuals.norm(dim=1))
    assert torch.equal(*update_norms)
    assert update_norms[0][model.vocabulary.index[passages[0].gold[0]]] > 10 * update_norms[0].median()


@torch.no_grad()
def test_oov_candidate_gets_lexical_probability(randomized_model):
    model, _ = randomized_model
    row = {"content": "他#idiom#地说。", "candidates": ["一心一意", "人山人海"]}
    assert "人山人海" not in model.vocabulary.index
    logits, lexical = compute_reference_logits(
        model, model.task.read_examples([row], labeled=False)[0], 0, ["人山人海"]
    )
    expected = torch.stack(
        [compute_log_probability(logits, "一心一意", logits), compute_log_probability(lexical, "人山人海", logits)]
    )
    assert model.predict([row])[0]["probabilities"] == [pytest.approx(expected.softmax(0).tolist(), abs=1e-4)]


@torch.no_grad()
def test_embeddings_match_backbone_hidden_states(flags):
    model, _ = create_test_model("fusion", flags("fusion"), build_varied_records())
    idiom, masks = model.vocabulary.idioms[0], [model.text_tokenizer.mask] * 4
    before, after = idiom.example.split("～")
    expected = [
        compute_mean_state(model, "所谓", masks, "，就是" + idiom.explanation),
        compute_mean_state(model, "", model.tokenize_idiom(idiom.word), ""),
        compute_mean_state(model, before, masks, after),
    ]
    embeddings = fusion_embeddings.encode_dictionary_entries(model.eval(), model.vocabulary.idioms)
    torch.testing.assert_close(embeddings[0], torch.stack(expected), rtol=1e-3, atol=1e-3)  # float16
    assert embeddings[model.vocabulary.index["不好"]].any(1).tolist() == [False, True, False]  # the dictionary lacks it


def test_embedding_cache_is_invalidated_by_backbone_change(flags, tmp_path, monkeypatch):
    settings = flags("fusion", cache_dir=tmp_path)
    first, _ = create_calibrated_model(settings, build_varied_records())
    [cached] = tmp_path.rglob("*.shard")
    with monkeypatch.context() as patch:
        patch.delattr(feature_cache, "encode_prompts")
        assert torch.equal(create_calibrated_model(settings, build_varied_records())[0].keys, first.keys)
    cached.write_bytes(b"corrupt")
    assert torch.equal(create_calibrated_model(settings, build_varied_records())[0].keys, first.keys)
    first.backbone.bert.encoder.layer[0].output.dense.bias.data += 1
    with torch.no_grad():
        fusion_embeddings.encode_dictionary_entries(first, first.vocabulary.idioms)
    assert len(list(tmp_path.glob("features/*"))) == 2


def test_example_embedding_is_masked_for_example_blanks(flags, raw_text):
    settings = flags("fusion", raw_text_file=raw_text, raw_epochs=1)
    model, passages = create_calibrated_model(settings, read_records("train"))
    mined = model.build_stages(passages, [])[1].examples
    for examples, has_gradient in [(mined[:8], True), (mined[-8:], False)]:
        assert (abs(compute_step_gradients(model, examples)[1]["log_weights"][-1]) > 1e-5) == has_gradient


@pytest.fixture
def raw_text(tmp_path):
    """Return a text file with the training passages and ten dev passages."""
    path = tmp_path / "raw.txt"
    path.write_text("\n".join(map(fill_blanks, read_records("train") + read_records("dev")[:10])), encoding="utf-8")
    return path


def test_mined_stages_run_first_and_exclude_dev_text(flags, raw_text, tmp_path):
    run, overlap_count = tmp_path / "run", sum(row["realCount"] for row in read_records("dev")[:10])
    settings = flags("fusion", raw_text_file=raw_text, raw_epochs=1, hold_out=False, logging_steps=1, output_dir=run)
    tiankong.train("fusion", **settings)
    log = (run / "train.log").read_text(encoding="utf-8")
    assert "mined 208 blanks from raw text" in log
    assert f"dropped excluded: {overlap_count}" in log
    steps = [record for _, record in read_json_records(run / "log.jsonl") if "loss" in record]
    assert [record["stage"] for record in steps] == ["cached"] * 3 + ["mined"] * (len(steps) - 7) + ["labelled"] * 4
    assert all((record["terms"]["candidates"] > 0) == (record["stage"] == "labelled") for record in steps)


def test_raw_text_without_idioms_is_rejected_before_run_starts(flags, tmp_path):
    (tmp_path / "raw.txt").write_text("这里一个成语也没有。", encoding="utf-8")
    with pytest.raises(TiankongError, match=r"no usable idiom .*raw\.txt"):
        tiankong.train("fusion", **flags("fusion", raw_text_file=tmp_path / "raw.txt", output_dir=tmp_path / "run"))
    assert not (tmp_path / "run").exists()


def test_table_flag_selects_vocabulary(flags):
    rows = read_records("train")[:1]
    assert set(create_test_model("fusion", flags("fusion"), rows)[0].vocabulary.index) == set(rows[0]["candidates"][0])
    dictionary = json.loads((SAMPLE / "idiom.json").read_bytes())
    assert len(create_test_model("fusion", flags("fusion", table="dictionary"), rows)[0].vocabulary) == len(dictionary)


def test_warm_start_keeps_embeddings_and_adds_new_ones(flags, runs):
    previous = tiankong.load(runs / "fusion")
    model, _ = create_calibrated_model(flags("fusion", model_name_or_path=runs / "fusion"), build_varied_records())
    previous_size = len(previous.vocabulary)
    assert len(model.vocabulary) > previous_size
    assert model.keys[previous_size:].flatten(1).any(1).all()
    for name, weight in get_head_state(previous).items():
        assert torch.equal(get_head_state(model)[name][: len(weight)], weight), name


@pytest.mark.parametrize(("name", "source"), [("fusion", "com"), ("com", "fusion")])
def test_run_of_another_model_is_used_as_backbone(flags, runs, name, source):
    model, _ = create_test_model(name, flags(name, model_name_or_path=runs / source), read_records("dev"))
    torch.testing.assert_close(model.backbone.state_dict(), tiankong.load(runs / source).backbone.state_dict())
