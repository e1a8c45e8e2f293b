"""The packed encoder against stock transformers on padded batches."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from simulated_gpu import simulate_gpu
from support.models import assert_same_gradients, make_backbone
from torch._dynamo.testing import CompileCounterWithBackend

from tiankong.data.packing import pack_buckets, pack_varlen
from tiankong.modeling import layer
from tiankong.modeling.attention import attend_padded
from tiankong.modeling.backbone import load_masked_lm
from tiankong.modeling.dropout import add_with_dropout, apply_dropout
from tiankong.modeling.encoder import PackedEncoder

GRAPHED = ("flash_attention", "fused_qkv", "cuda_graphs")
SEQUENCES = [list(range(5, 5 + length)) for length in (30, 3, 28, 9)]
POSITIONS = [[0, 29], [1], [27], [4, 5]]


@pytest.fixture(scope="module", autouse=True)
def simulated_gpu():
    with simulate_gpu():
        yield


def load_base_model(directory):
    base_model = load_masked_lm(str(directory)).base_model.train()
    for parameter in base_model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    return base_model


@pytest.fixture(scope="module")
def base_model(backbone):
    return load_base_model(backbone)


def encode_padded(base_model, sequences, positions):
    input_ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(sequence) for sequence in sequences], batch_first=True)
    hidden_states = base_model(input_ids=input_ids, attention_mask=(input_ids != 0).long()).last_hidden_state
    return torch.cat([row[indices] for row, indices in zip(hidden_states, positions, strict=True)])


def compute_gradients(base_model, output):
    base_model.zero_grad(set_to_none=False)
    output.backward(torch.randn(output.shape, generator=torch.Generator().manual_seed(0)))
    return {name: parameter.grad.clone() for name, parameter in base_model.named_parameters()}


def assert_packed_matches_padded(encoder, batch, sequences, positions):
    actual, expected = encoder.encode(batch), encode_padded(encoder.base_model, sequences, positions)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    assert_same_gradients(*(compute_gradients(encoder.base_model, output) for output in (actual, expected)))


@st.composite
def draw_batch(draw):
    sequences = draw(st.lists(st.lists(st.integers(1, 500), min_size=1, max_size=40), min_size=1, max_size=6))
    return sequences, [draw(st.lists(st.integers(0, len(ids) - 1), min_size=1, max_size=4)) for ids in sequences]


@given(batch=draw_batch(), bucket_cost=st.sampled_from([0, 100, 2000, 10**9]), fused=st.booleans())
def test_buckets_match_padded(base_model, batch, bucket_cost, fused):
    encoder = PackedEncoder(base_model, 128, ["fused_qkv"] * fused)
    assert_packed_matches_padded(encoder, pack_buckets(*batch, bucket_cost=bucket_cost), *batch)


@given(batch=draw_batch(), filler_length=st.sampled_from([0, 40, 128]))
def test_filler_changes_no_output_or_gradient(base_model, batch, filler_length):
    packed = pack_varlen(*batch, filler_length=filler_length)
    assert packed.tokens.shape[1] % 128 == 0 if filler_length else packed.tokens.shape[1] == packed.token_count
    assert_packed_matches_padded(PackedEncoder(base_model, 128, ["flash_attention"]), packed, *batch)


def test_chid_sized_steps_have_few_shapes_and_little_filler():
    lengths = torch.randint(50, 280, (300, 52), generator=torch.Generator().manual_seed(0)).tolist()
    batches = [pack_varlen([range(n) for n in row], [[1]] * 52, filler_length=512) for row in lengths]
    assert len({(b.tokens.shape, b.layout.shape, b.output_indices.shape) for b in batches}) <= 12
    assert sum(b.tokens.shape[1] for b in batches) < 1.04 * sum(b.token_count for b in batches)


@pytest.mark.parametrize(
    ("model_type", "options", "optimizations"),
    [
        ("electra", {"embedding_size": 16}, ()),
        ("electra", {"embedding_size": 16}, GRAPHED),
        ("xlm-roberta", {}, ()),
        ("xlm-roberta", {}, GRAPHED),
        ("roformer", {}, ()),
    ],
)
def test_other_architectures_match_padded(tmp_path, model_type, options, optimizations):
    base_model = load_base_model(make_backbone(tmp_path, model_type, **options))
    encoder = PackedEncoder(base_model, 127, optimizations, segmented=True)
    assert_packed_matches_padded(encoder, encoder.pack(SEQUENCES, POSITIONS), SEQUENCES, POSITIONS)


def test_compiled_layer_matches_padded(base_model):
    encoder = PackedEncoder(base_model, 128, [*GRAPHED, "compile"])
    for sequences in (SEQUENCES, SEQUENCES * 3):
        positions = [list(range(len(ids))) for ids in sequences]
        assert_packed_matches_padded(encoder, encoder.pack(sequences, positions), sequences, positions)


def test_layer_compiles_once_on_meta_device_for_all_layers_and_sizes(dropout_backbone, monkeypatch):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(layer.run_layer, backend=counter, fullgraph=True, dynamic=False)
    monkeypatch.setattr(layer, "compile_layer", lambda: compiled)
    base_model = load_masked_lm(str(dropout_backbone)).base_model.train().to("meta", torch.bfloat16)
    encoder = PackedEncoder(base_model, 128, ["flash_attention", "fused_qkv", "compile"])
    for lengths in ([100, 20], [128] * 9, [7], [64] * 200):
        batch = pack_varlen([range(n) for n in lengths], [range(n) for n in lengths])
        batch.tokens, batch.layout, batch.output_indices = (
            tensor.to("meta") for tensor in (batch.tokens, batch.layout, batch.output_indices)
        )
        encoder.encode(batch).sum().backward()
    assert counter.frame_count == 1
    assert "_flash_attention_forward" in counter.graphs[0].code


def test_half_precision_is_close_to_fp32(base_model):
    encoder = PackedEncoder(base_model, 128)
    batch = encoder.pack([list(range(5, 40)), list(range(50, 82))], [[0, 7], [3]])
    with torch.autocast("cpu", torch.bfloat16):
        rounded = encoder.encode(batch)
    exact = encoder.encode(batch)
    assert 0 < (rounded - exact).norm() / exact.norm() < 0.05


def test_dropout_has_its_probability_keeps_the_mean_and_follows_the_seed():
    ones = torch.ones(1001, 999)
    torch.manual_seed(1)
    first, second = apply_dropout(ones, 0.1), apply_dropout(ones, 0.1)
    assert (first == 0).float().mean().item() == pytest.approx(0.1, abs=1e-3)
    assert first.mean() == pytest.approx(1, abs=1e-3)
    assert ((first == 0) & (second == 0)).float().mean() == pytest.approx(0.01, abs=1e-3)
    torch.manual_seed(1)
    assert torch.equal(apply_dropout(ones, 0.1), first)


def test_fused_residual_dropout_matches_separate_operators():
    residual, values = torch.randn(2, 50, 8)
    torch.manual_seed(1)
    expected = residual + apply_dropout(values, 0.25)
    torch.manual_seed(1)
    torch.testing.assert_close(add_with_dropout(residual, values, 0.25), expected)


def test_attention_with_dropout_matches_fused_attention():
    query, key, value = torch.randn(3, 2, 4, 6, 8, generator=torch.Generator().manual_seed(0))
    mask = (torch.arange(6) < torch.tensor([[6], [4]]))[:, None, None]
    torch.testing.assert_close(
        attend_padded(query, key, value, mask, 1e-9), attend_padded(query, key, value, mask, 0.0)
    )


@pytest.mark.parametrize("optimizations", [(), ("flash_attention", "fused_qkv")])
def test_training_variance_matches_stock_model(dropout_backbone, optimizations):
    """Fails if one of the dropout sites is missing."""
    encoder = PackedEncoder(load_base_model(dropout_backbone), 128, optimizations)
    sequences, positions = [list(range(5, 17))] * 3000, [[3]] * 3000
    torch.manual_seed(0)
    with torch.no_grad():
        actual = encoder.encode(encoder.pack(sequences, positions))
        expected = encode_padded(encoder.base_model, sequences, positions)
    assert actual.var(0).mean().item() == pytest.approx(expected.var(0).mean().item(), rel=0.04)
