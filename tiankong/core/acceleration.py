"""Enabling the GPU optimizations that the hardware supports and that pass the start-up check on every rank."""

import gc
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch

from tiankong.config.settings import OPTIMIZATIONS
from tiankong.errors import get_first_line
from tiankong.io.log import logger
from tiankong.modeling.cuda_graphs import graph_rowwise_module
from tiankong.modeling.encoder import PackedEncoder, is_packable
from tiankong.modeling.probe import MismatchError, validate_encoder, validate_rowwise_module
from tiankong.runtime.device import DTYPES
from tiankong.runtime.distributed import DistributedContext

if TYPE_CHECKING:
    from tiankong.core.model import AnyModel

REQUIRE_FLASH_ATTENTION = ("cuda_graphs", "compile")  # padded buckets have a new shape in every batch
MIN_TOKENS_TO_COMPILE = 100_000_000  # per process; about where the time saved equals a cold compilation


def enable_optimizations(
    model: AnyModel, context: DistributedContext, *, token_count: int, has_backward: bool
) -> list[str]:
    """Enable what --optimizations selects for work of `token_count` tokens per process, and return the names."""
    proposals = context.gather(_list_candidates(model, token_count))
    candidates = [name for name in OPTIMIZATIONS if all(name in proposal for proposal in proposals)]
    if model.checked_optimizations and set(candidates) <= set(model.checked_optimizations):
        return sorted(model.encoder.optimizations)
    model.checked_optimizations = candidates
    base_model, dtype, segmented = model.backbone.base_model, DTYPES[model.precision], context.size > 1
    for module in model.get_rowwise_modules():
        vars(module).pop("forward", None)  # the check needs the plain module

    def validate(names: Sequence[str]) -> None:
        if set(names) - {"projection_graphs"}:
            probed = PackedEncoder(base_model, model.max_length, names, segmented=segmented)
            validate_encoder(probed, dtype, has_backward=has_backward)
        for module in model.get_rowwise_modules() if "projection_graphs" in names else ():
            validate_rowwise_module(module, base_model.config.hidden_size, dtype, has_backward=has_backward)

    enabled = _select_passing(candidates, validate, context)
    model.encoder = PackedEncoder(base_model, model.max_length, enabled, segmented=segmented)
    for module in model.get_rowwise_modules() if "projection_graphs" in enabled else ():
        graph_rowwise_module(module)
    if candidates and model.device.type == "cuda":
        gc.collect()  # the probes' copies and graphs
        torch.cuda.empty_cache()
    return enabled


def list_supported_optimizations(device: torch.device, precision: str) -> list[str]:
    if device.type != "cuda":
        return []
    has_flash_attention = precision != "fp32" and torch.cuda.get_device_capability(device) >= (8, 0)
    return list(OPTIMIZATIONS) if has_flash_attention else ["fused_qkv", "projection_graphs"]


def _list_candidates(model: AnyModel, token_count: int) -> list[str]:
    if model.settings.optimizations == "auto":
        names = list_supported_optimizations(model.device, model.precision)
        names = [name for name in names if name != "compile" or token_count >= MIN_TOKENS_TO_COMPILE]
    else:
        names = [name for name in OPTIMIZATIONS if name in model.settings.optimizations.split(",")]
    has_projection = any(list(module.parameters()) for module in model.get_rowwise_modules())
    has_encoder = is_packable(model.backbone.config)
    return [name for name in names if (has_projection if name == "projection_graphs" else has_encoder)]


def _select_passing(
    candidates: list[str], validate: Callable[[Sequence[str]], None], context: DistributedContext
) -> list[str]:
    """Check all candidates together and, only if that fails on some rank, add them one at a time."""

    def find_failure(names: list[str]) -> str | None:
        cause = None
        try:
            validate(names)
        except MismatchError as error:
            cause = str(error)
        except Exception as error:  # kernels, compilers and drivers each raise their own types
            cause = f"{type(error).__name__}: {get_first_line(error)}"
        causes = (f"{f'on rank {rank}, ' * (context.size > 1)}{c}" for rank, c in enumerate(context.gather(cause)) if c)
        return next(causes, None)

    if not candidates or find_failure(candidates) is None:
        return candidates
    enabled: list[str] = []
    for name in candidates:
        if name in REQUIRE_FLASH_ATTENTION and "flash_attention" not in enabled:
            cause: str | None = "it requires flash_attention"
        else:
            cause = find_failure([*enabled, name])
        if cause:
            logger.warning(f"the optimization {name} is off: {cause}")
        else:
            enabled.append(name)
    return enabled
