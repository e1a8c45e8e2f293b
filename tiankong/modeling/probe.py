"""The start-up check: an optimized function must match the plain one on probe batches.

It works on copies and forks the random state, so the model and its training are unaffected.
"""

import copy
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from tiankong.data.batching import move_to_device
from tiankong.modeling.cuda_graphs import graph_rowwise_module
from tiankong.modeling.encoder import PackedEncoder
from tiankong.runtime.seeding import seed_device

type ProbeFunction = Callable[[int], Tensor]  # from the index of a probe batch to its output
type Results = dict[str, Tensor]

SEQUENCE_LENGTHS = ([200, 150, 131, 97, 64, 33, 5], [140, 61, 17])
ROW_COUNTS = (100, 37)
GRADIENT_SCALE = 0.05  # keeps gradients within the range of fp16
# Allowed error against fp32: a multiple of the plain path's own rounding error, plus a ratio of the expected norm.
ROUNDING_MULTIPLIER, RELATIVE_TOLERANCE = 4.0, 0.03
NEGLIGIBLE_RATIO = 1e-3  # of the largest gradient norm; the key bias, for one, has a true gradient of zero


class MismatchError(Exception):
    """An optimization computes something other than the plain path."""


@dataclass
class Probe:
    module: nn.Module
    build_function: Callable[[nn.Module, bool], ProbeFunction]  # from a copy of `module`, and whether to optimize
    dtype: torch.dtype
    has_backward: bool

    def validate(self) -> None:
        """Raise `MismatchError`, or whatever the optimized function raises."""
        with torch.random.fork_rng([self._device] if self._device.type == "cuda" else []):
            expected = self._collect_results(optimized=False, dtype=torch.float32)
            plain = self._collect_results(optimized=False, dtype=self.dtype)
            _compare_results(self._collect_results(optimized=True, dtype=self.dtype), plain, expected)
            if self.has_backward:
                self._validate_dropout()

    @property
    def _device(self) -> torch.device:
        return next(self.module.parameters()).device

    def _copy_module(self) -> nn.Module:
        module = copy.deepcopy(self.module).train(self.has_backward)
        for parameter in module.parameters():
            parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad and self.has_backward else None
        return module

    def _call(self, function: ProbeFunction, index: int, dtype: torch.dtype, *, grad: bool) -> Tensor:
        with torch.set_grad_enabled(grad), torch.autocast(self._device.type, dtype, dtype != torch.float32):
            return function(index).float()

    def _collect_results(self, *, optimized: bool, dtype: torch.dtype) -> Results:
        """Run two sizes in turn, accumulating gradients, before and after a weight update. Dropout is off."""
        module, results = self._copy_module(), {}
        for dropout in _find_dropouts(module):
            dropout.p = 0.0
        function = self.build_function(module, optimized)
        generator = torch.Generator(self._device).manual_seed(0)
        for round_index in range(3):
            if round_index == 2:
                _perturb_parameters(module, generator)
            outputs = [self._call(function, index, dtype, grad=self.has_backward) for index in (0, 1)]
            for index, output in enumerate(outputs):  # both are alive at once, as CoMEK's two encoder calls are
                results[f"output {index} of round {round_index}"] = output.detach()
                if self.has_backward:
                    output.backward(
                        GRADIENT_SCALE * torch.randn(output.shape, generator=generator, device=self._device)
                    )
        if self.has_backward:
            module.eval()
            results["output in evaluation"] = [self._call(function, 0, dtype, grad=False) for _ in range(2)][-1]
        return results | {f"gradient of {name}": p.grad for name, p in module.named_parameters() if p.grad is not None}

    def _validate_dropout(self) -> None:
        module = self._copy_module()
        if not any(dropout.p for dropout in _find_dropouts(module)):
            return
        function, outputs = self.build_function(module, True), []
        for seed in (1, None, 2, 1):
            if seed is not None:
                seed_device(self._device, seed)
            output = self._call(function, 0, self.dtype, grad=True)
            output.sum().backward()
            outputs.append(output.detach())
        if not outputs[0].equal(outputs[3]) or outputs[0].equal(outputs[1]) or outputs[0].equal(outputs[2]):
            raise MismatchError("dropout doesn't follow the seed")


def validate_encoder(encoder: PackedEncoder, dtype: torch.dtype, *, has_backward: bool) -> None:
    generator, vocabulary_size = np.random.default_rng(0), encoder.config.vocab_size
    batches = [
        [generator.integers(vocabulary_size, size=min(length, encoder.max_length)) for length in lengths]
        for lengths in SEQUENCE_LENGTHS
    ]

    def build_function(module: nn.Module, optimized: bool) -> ProbeFunction:
        optimizations = encoder.optimizations if optimized else ()
        probed = PackedEncoder(module, encoder.max_length, optimizations, segmented=encoder.segmented)

        def encode(index: int) -> Tensor:
            sequences = batches[index]
            positions = [range(0, len(ids), 1 if index else 8) for ids in sequences]  # the last layer has two paths
            batch = probed.pack(sequences, positions, [len(ids) // 2 for ids in sequences])
            return probed.encode(move_to_device(batch, probed.base_model.device))

        return encode

    Probe(encoder.base_model, build_function, dtype, has_backward).validate()


def validate_rowwise_module(module: nn.Module, width: int, dtype: torch.dtype, *, has_backward: bool) -> None:
    device, generator = next(module.parameters()).device, torch.Generator().manual_seed(0)
    batches = [torch.randn(row_count, width, generator=generator).to(device) for row_count in ROW_COUNTS]

    def build_function(probed: nn.Module, optimized: bool) -> ProbeFunction:
        if optimized:
            with _reject_synchronization(device), torch.no_grad():  # a failed capture would leave CUDA unusable
                copy.deepcopy(probed)(batches[0])
            graph_rowwise_module(probed)
        return lambda index: probed(batches[index].clone().requires_grad_(torch.is_grad_enabled()))

    Probe(module, build_function, dtype, has_backward).validate()


def _compare_results(actual: Results, plain: Results, expected: Results) -> None:
    rows = [
        torch.stack([(actual[name] - value).norm(), (plain[name] - value).norm(), value.norm()])
        for name, value in expected.items()
    ]
    norms = dict(zip(expected, torch.stack(rows).tolist(), strict=True))
    floor = NEGLIGIBLE_RATIO * max((row[2] for name, row in norms.items() if name.startswith("gradient")), default=0)
    for name, (error, rounding_error, norm) in norms.items():
        scale = max(norm, floor if name.startswith("gradient") else 0, 1e-30)
        if not error <= ROUNDING_MULTIPLIER * rounding_error + RELATIVE_TOLERANCE * scale:
            raise MismatchError(
                f"the {name} has a relative error of {error / scale:.2g}, "
                f"against {rounding_error / scale:.2g} on the plain path"
            )


@torch.no_grad()
def _perturb_parameters(module: nn.Module, generator: torch.Generator) -> None:
    """Update in place, by enough that an output from stale weights exceeds the tolerance."""
    for parameter in module.parameters():
        noise = torch.randn(parameter.shape, generator=generator, device=parameter.device)
        parameter.add_(noise * 0.2 * parameter.square().mean().sqrt().clamp(min=0.01))


def _find_dropouts(module: nn.Module) -> list[nn.Dropout]:
    return [submodule for submodule in module.modules() if isinstance(submodule, nn.Dropout)]


@contextmanager
def _reject_synchronization(device: torch.device) -> Iterator[None]:
    if device.type != "cuda":
        yield
        return
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous_mode)
