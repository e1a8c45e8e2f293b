"""The default number of tokens in a microbatch."""

from functools import cache

import torch

from tiankong.modeling.encoder import Backbone, is_packable

BYTES_PER_PARAMETER = 18  # with its gradient, AdamW's two moments and a copy in half precision
BYTES_PER_ACTIVATION = 60  # saved for the backward pass per token, layer and hidden unit, in half precision
MAX_MULTIPLE = 12  # enough for 256 blanks in one microbatch


def estimate_microbatch_tokens(backbone: Backbone, precision: str) -> int:
    """On a GPU, return what fills half of the free memory, since a small microbatch mostly waits for launches.

    It is a multiple of the minimum, so that a little more or less free memory seldom changes the dropout masks.
    """
    min_tokens, config = 3072 if precision == "fp32" else 5120, backbone.config
    free_bytes = get_free_gpu_bytes(backbone.device)
    if not free_bytes or not is_packable(config):
        return min_tokens
    unit_count = config.num_hidden_layers * config.hidden_size
    parameter_count = (12 * unit_count + config.vocab_size) * config.hidden_size  # counting would take 1 ms per step
    available_bytes = (free_bytes - BYTES_PER_PARAMETER * parameter_count) // 2
    token_bytes = BYTES_PER_ACTIVATION * unit_count * (2 if precision == "fp32" else 1)
    return min_tokens * min(max(available_bytes // (token_bytes * min_tokens), 1), MAX_MULTIPLE)


@cache
def get_free_gpu_bytes(device: torch.device) -> int:
    """Query once, before this process's own microbatches allocate memory."""
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 0
