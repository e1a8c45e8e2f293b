"""Each backbone family in each task, and the rejection of the others."""

from unittest.mock import patch

import pytest
import torch
import transformers
from simulated_gpu import simulate_gpu
from support.data import ALL_TASKS, get_sample_file, read_json_lines, read_losses, write_records
from support.models import assert_same_gradients, compute_step_gradients, create_test_model, make_backbone

import tiankong
from tiankong import TiankongError
from tiankong.core.acceleration import enable_optimizations
from tiankong.modeling import encoder
from tiankong.modeling.backbone import get_lm_head, load_masked_lm
from tiankong.runtime.distributed import DistributedContext
from tiankong.tasks.mlm.words import WordSegmenter

DEBERTA = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "conv_kernel_size": 3}
FAMILIES = {
    "ernie": {"use_task_id": True},
    "megatron-bert": {},
    "modernbert": {"local_attention": 8},
    "deberta-v2": DEBERTA,
    "roformer": {},
}
PACKED_FAMILIES = ["ernie", "megatron-bert"]


@pytest.fixture(scope="module")
def backbones(tmp_path_factory):
    return {name: make_backbone(tmp_path_factory.mktemp(name), name, **options) for name, options in FAMILIES.items()}


@pytest.fixture(scope="module", autouse=True)
def shared_jieba():
    """Build jieba's dictionary once, instead of twice for each family."""
    with patch.object(WordSegmenter, "_jieba", WordSegmenter({})._jieba):
        yield


def read_short_sample(task):
    return read_json_lines(get_sample_file(task, "dev"))[:6]


@pytest.mark.parametrize("task", ALL_TASKS)
@pytest.mark.parametrize("family", FAMILIES)
def test_family_trains_saves_and_loads(tmp_path, flags, backbones, family, task):
    file = write_records(tmp_path / "dev.jsonl", read_short_sample(task))
    settings = flags(task, model_name_or_path=backbones[family], validation_file=file, max_steps=2, frozen_layers=1)
    metrics = tiankong.train(task, **settings, logging_steps=1, output_dir=tmp_path / "run")
    assert torch.tensor(read_losses(tmp_path / "run")).isfinite().tolist() == [True, True]
    model = tiankong.load(tmp_path / "run", precision="fp32")
    assert model.evaluate(file) == metrics["dev"]

    initial = load_masked_lm(str(backbones[family])).base_model.state_dict()
    updated = {name for name, value in model.backbone.base_model.state_dict().items() if not value.equal(initial[name])}
    trainable = {
        name for name in initial if name.startswith(("encoder.layer.1.", "encoder.ln.", "layers.1.", "final_"))
    }
    assert {name for name in trainable if name.endswith("weight")} <= updated <= trainable


@pytest.mark.parametrize("task", ALL_TASKS)
@pytest.mark.parametrize("family", PACKED_FAMILIES)
def test_packed_step_matches_padded_step(flags, backbones, family, task):
    model, examples = create_test_model(
        task, flags(task, model_name_or_path=backbones[family]), read_short_sample(task)
    )
    assert encoder.is_packable(model.backbone.config)
    with patch.object(encoder, "is_packable", return_value=False):
        expected_terms, expected_gradients = compute_step_gradients(model, examples)
    with simulate_gpu():
        for optimizations in ((), ("flash_attention", "fused_qkv", "cuda_graphs")):
            model.encoder = encoder.PackedEncoder(
                model.backbone.base_model, model.max_length, optimizations, segmented=True
            )
            terms, gradients = compute_step_gradients(model, examples)
            torch.testing.assert_close(terms, expected_terms, rtol=1e-4, atol=1e-4)
            assert_same_gradients(gradients, expected_gradients)


@pytest.mark.parametrize("family", PACKED_FAMILIES)
def test_gpu_optimizations_pass_startup_check(flags, backbones, monkeypatch, family):
    compiled = torch.compile(encoder.run_layer, backend="eager", fullgraph=True, dynamic=False)
    monkeypatch.setattr("tiankong.modeling.layer.compile_layer", lambda: compiled)
    settings = flags("baseline", model_name_or_path=backbones[family])
    model, _ = create_test_model("baseline", settings, read_short_sample("baseline"))
    with simulate_gpu():
        enabled = enable_optimizations(model, DistributedContext(), token_count=10**9, has_backward=True)
    assert set(enabled) == {"flash_attention", "fused_qkv", "cuda_graphs", "compile"}


@pytest.mark.parametrize(("family", "options"), [*FAMILIES.items(), ("deberta-v2", DEBERTA | {"legacy": False})])
def test_lm_logits_match_unbatched_stock_model(tmp_path, family, options):
    backbone = load_masked_lm(str(make_backbone(tmp_path, family, **options)))
    packed_encoder, sequences = encoder.PackedEncoder(backbone.base_model, 128), [range(5, 35), range(40, 49)]
    hidden_states = packed_encoder.encode(packed_encoder.pack(sequences, [range(len(ids)) for ids in sequences]))
    expected = torch.cat([backbone(torch.tensor([ids])).logits[0] for ids in sequences])
    torch.testing.assert_close(get_lm_head(backbone)(hidden_states), expected, rtol=1e-4, atol=1e-4)


def test_modernbert_qa_logits_match_stock_model(flags, backbones):
    settings = flags("qa", model_name_or_path=backbones["modernbert"])
    model, [example, *_] = create_test_model("qa", settings, read_short_sample("qa"))
    window = model.build_scoring_windows(example, model.text_tokenizer.tokenize([example.text])[0])[0]
    stock = model.backbone(torch.from_numpy(window.ids)[None])
    expected = torch.cat([stock.start_logits, stock.end_logits]).T[window.output_positions]
    torch.testing.assert_close(model(model.collate([[window]])), expected, rtol=1e-4, atol=1e-4)


def test_roformer_rotary_table_gets_no_gradient(flags, backbones):
    settings = flags("com", model_name_or_path=backbones["roformer"])
    _, gradients = compute_step_gradients(*create_test_model("com", settings, read_short_sample("com")))
    assert "backbone.roformer.embeddings.word_embeddings.weight" in gradients
    assert "backbone.roformer.encoder.embed_positions.weight" not in gradients


@pytest.mark.parametrize(
    ("model_type", "task", "settings", "message"),
    [
        ("xmod", "tag", {}, r"xmod models are not supported \(ValueError: Input language unknown"),
        ("albert", "baseline", {}, "the LM head of albert models is not supported"),
        ("albert", "com", {"frozen_layers": 1}, "--frozen_layers must be 0 for albert models, got 1"),
    ],
)
def test_unsupported_backbone_is_rejected_before_training(tmp_path, flags, model_type, task, settings, message):
    source = make_backbone(tmp_path / "backbone", model_type)
    with pytest.raises(TiankongError, match=message):
        tiankong.train(task, **flags(task, model_name_or_path=source, output_dir=tmp_path / "run", **settings))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("task", ["com", "qa"])
def test_model_type_without_masked_lm_is_rejected(tmp_path, flags, task):
    transformers.T5Config().save_pretrained(tmp_path / "backbone")
    with pytest.raises(TiankongError, match="is not a masked language model: its model_type is t5"):
        tiankong.train(task, **flags(task, model_name_or_path=tmp_path / "backbone", output_dir=tmp_path / "run"))
