from types import SimpleNamespace

import pytest
import torch
from transformers import BertConfig, RoFormerConfig

from tiankong.modeling import microbatch_size

BASE = BertConfig(vocab_size=21128)
LARGE = BertConfig(vocab_size=21128, hidden_size=1024, num_hidden_layers=24, num_attention_heads=16)


@pytest.mark.parametrize(
    ("config", "precision", "free_gigabytes", "expected"),
    [
        (BASE, "bf16", 0, 5120),
        (BASE, "fp32", 0, 3072),
        (BASE, "fp16", 1, 5120),
        (BASE, "fp16", 11, 5120),
        (BASE, "bf16", 24, 15360),
        (BASE, "fp32", 24, 9216),
        (BASE, "bf16", 80, 61440),
        (BASE, "bf16", 140, 61440),
        (LARGE, "bf16", 24, 5120),
        (LARGE, "bf16", 80, 20480),
        (RoFormerConfig(), "bf16", 80, 5120),  # it runs padded, so its memory use is unknown
    ],
)
def test_microbatch_grows_with_free_gpu_memory(monkeypatch, config, precision, free_gigabytes, expected):
    monkeypatch.setattr(microbatch_size, "get_free_gpu_bytes", lambda _: free_gigabytes * 10**9)
    backbone = SimpleNamespace(config=config, device=torch.device("cpu"))
    assert microbatch_size.estimate_microbatch_tokens(backbone, precision) == expected
