"""Replaying a function's forward and backward pass from CUDA graphs, one pair per input shape.

Unlike `torch.cuda.make_graphed_callables`, the backward graph adds into each parameter's existing `.grad`. The host
then does no work per parameter, and gradient accumulation needs no copies.
"""

import gc
import weakref
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tiankong.data.packing import round_up_size

type Action = Callable[[], None]

ROW_MULTIPLE = 64


class GraphRunner:
    """A function of tensors that uses the parameters of `modules`. Only its first input may require a gradient."""

    def __init__(self, function: Callable[..., Tensor], modules: Sequence[nn.Module]) -> None:
        self.function = _FunctionModule(function, modules)
        self.parameters = dict(self.function.named_parameters())
        self.trainable = {name: parameter for name, parameter in self.parameters.items() if parameter.requires_grad}
        self._first_module = modules[0]
        self._pools: dict[bool, list[_Pool]] = {True: [], False: []}  # by whether they have backward graphs
        self._seen_keys: set[Hashable] = set()

    def __call__(self, *inputs: Tensor) -> Tensor:
        anchor = next(iter(self.trainable.values()), None)
        has_backward = torch.is_grad_enabled() and (anchor is not None or inputs[0].requires_grad)
        if has_backward and anchor is not None and anchor.grad is None:  # there is no buffer to add into
            return self.function(*inputs)
        device_type, is_training = inputs[0].device.type, self._first_module.training
        key = (
            *((tensor.shape, tensor.dtype, tensor.requires_grad) for tensor in inputs),
            is_training,
            torch.is_autocast_enabled(device_type) and torch.get_autocast_dtype(device_type),
            next(iter(self.parameters.values())).data_ptr(),
            has_backward and anchor is not None and anchor.grad is not None and anchor.grad.data_ptr(),
        )
        if not is_training and not has_backward and key not in self._seen_keys:  # one use doesn't repay a capture
            self._seen_keys.add(key)
            return self.function(*inputs)
        pool = self._acquire_pool(has_backward)
        if key not in pool.graphs:
            pool.reserve(inputs[0].numel())
            pool.graphs[key] = _Graph(self, inputs, pool, has_backward)
        graph = pool.graphs[key]
        return _Replay.apply(graph, pool, anchor, *inputs) if has_backward else graph.run_forward(inputs)

    def _acquire_pool(self, has_backward: bool) -> _Pool:
        """Return a pool whose activations no pending backward pass needs."""
        pools = self._pools[has_backward]
        if all(pool.is_leased for pool in pools):
            pools.append(_Pool())
        return next(pool for pool in pools if not pool.is_leased)


def graph_rowwise_module(module: nn.Module) -> None:
    """Make `module`, which maps each row of one tensor independently, run from CUDA graphs."""
    forward = module.forward
    runner = GraphRunner(forward, [module])

    def replay_forward(rows: Tensor) -> Tensor:
        filler_count = round_up_size(len(rows), ROW_MULTIPLE) - len(rows)
        return runner(F.pad(rows, (0, 0, 0, filler_count), value=1.0))[: len(rows)]

    module.forward = replay_forward


def alias_parameter(parameter: nn.Parameter) -> nn.Parameter:
    """Share its storage but not its autograd node, which may belong to a stream outside the capture."""
    return nn.Parameter(parameter.detach(), parameter.requires_grad)


class _Lease:
    """Held by an autograd node while its activations are in a pool."""


class _Pool:
    """Graphs that share their memory, so only one of them can be between its forward and its backward pass."""

    def __init__(self) -> None:
        self.graphs: dict[Hashable, _Graph] = {}
        self.lease: Callable[[], _Lease | None] = lambda: None
        self.handle: Any = None
        self._max_size = 0
        self._buffers: dict[Hashable, Tensor] = {}

    @property
    def is_leased(self) -> bool:
        return self.lease() is not None

    def reserve(self, size: int) -> None:
        """Reset the pool for a new largest size: smaller graphs reuse a larger one's blocks, but not vice versa."""
        if size > self._max_size:
            self.graphs.clear()
            self.handle, self._max_size = create_pool_handle(), size

    def get_buffer(self, name: Hashable, template: Tensor) -> Tensor:
        """Return a static tensor like `template`, in storage that the pool's graphs share."""
        key = name, template.dtype, template.device
        if key not in self._buffers or len(self._buffers[key]) < template.numel():
            self._buffers[key] = template.new_zeros(template.numel())
        return self._buffers[key][: template.numel()].view(template.shape).detach()


class _Graph:
    """The forward and backward graphs for one shape, and their static tensors."""

    def __init__(self, runner: GraphRunner, inputs: Sequence[Tensor], pool: _Pool, has_backward: bool) -> None:
        device = inputs[0].device
        dtype, is_autocast = torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type)
        self.inputs = [pool.get_buffer(index, tensor).copy_(tensor.detach()) for index, tensor in enumerate(inputs)]
        self.input_gradient = pool.get_buffer("input_gradient", inputs[0]) if inputs[0].requires_grad else None
        aliases: dict[str, Tensor] = {name: alias_parameter(parameter) for name, parameter in runner.parameters.items()}
        gradients: list[Any] = [parameter.grad for parameter in runner.trainable.values()]
        self._captured_tensors = aliases, gradients  # the kernels hold their addresses
        pending: list[tuple[Tensor, list[Tensor]]] = []

        def compute_output() -> Tensor:
            first = self.inputs[0].detach().requires_grad_(self.input_gradient is not None)
            with (
                torch.set_grad_enabled(has_backward),
                torch.autocast(device.type, dtype, is_autocast, cache_enabled=False),
            ):
                output = torch.func.functional_call(runner.function, aliases, (first, *self.inputs[1:]))
            pending[:] = [(output, [*(aliases[name] for name in runner.trainable), *[first] * first.requires_grad])]
            return output.detach()

        def compute_gradients(output_gradient: Tensor) -> list[Any]:
            with torch.autocast(device.type, enabled=False):
                return list(torch.autograd.grad(*pending.pop(), output_gradient, materialize_grads=True))

        def warm_up() -> None:
            output = compute_output()
            self.output = pool.get_buffer("output", output)
            if has_backward:
                self.output_gradient = pool.get_buffer("output_gradient", output)
                compute_gradients(self.output_gradient)

        def run_forward() -> None:
            self.output.copy_(compute_output())

        def run_backward() -> None:
            results = compute_gradients(self.output_gradient)
            if self.input_gradient is not None:
                self.input_gradient.copy_(results.pop())
            if gradients:
                torch._foreach_add_(gradients, results)

        with torch.random.fork_rng([device] if device.type == "cuda" else []):  # so a capture changes no dropout mask
            run_on_capture_stream(warm_up)
            pending.clear()
            self._replay_forward = capture_graph(run_forward, pool.handle)
            self._replay_backward = capture_graph(run_backward, pool.handle) if has_backward else lambda: None
            pending.clear()

    def run_forward(self, inputs: Sequence[Tensor]) -> Tensor:
        for static, tensor in zip(self.inputs, inputs, strict=True):
            static.copy_(tensor)
        self._replay_forward()
        return self.output.clone()

    def run_backward(self, output_gradient: Tensor) -> Tensor | None:
        self.output_gradient.copy_(output_gradient)
        self._replay_backward()
        return None if self.input_gradient is None else self.input_gradient.clone()


class _Replay(torch.autograd.Function):
    """`anchor` is a trainable parameter, which makes the output require a gradient when no input does."""

    @staticmethod
    def forward(context: Any, graph: _Graph, pool: _Pool, anchor: Tensor | None, *inputs: Tensor) -> Tensor:
        context.graph, context.lease, context.input_count = graph, _Lease(), len(inputs)
        pool.lease = weakref.ref(context.lease)
        return graph.run_forward(inputs)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if context.lease is None or torch.is_grad_enabled():
            raise RuntimeError("CUDA graphs support one first-order backward pass; use --optimizations without them")
        graph, context.graph, context.lease = context.graph, None, None
        return None, None, None, graph.run_backward(gradient), *[None] * (context.input_count - 1)


class _FunctionModule(nn.Module):
    def __init__(self, function: Callable[..., Tensor], modules: Sequence[nn.Module]) -> None:
        super().__init__()
        self.function, self.submodules = function, nn.ModuleList(modules)

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.function(*inputs)


# The three functions below are all that touches CUDA, so tests can simulate graphs on a CPU.


def create_pool_handle() -> Any:
    return torch.cuda.graph_pool_handle()


def run_on_capture_stream(action: Action) -> None:
    stream = _get_capture_stream(torch.cuda.current_device())
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        action()
    torch.cuda.current_stream().wait_stream(stream)


def capture_graph(action: Action, pool_handle: Any) -> Action:
    """Record the kernels of `action` without running them, and return a function that replays them."""
    graph, stream = torch.cuda.CUDAGraph(), _get_capture_stream(torch.cuda.current_device())
    was_collecting = gc.isenabled()
    gc.disable()  # collecting an unreachable graph during a capture would invalidate the capture
    # cuBLAS then allocates its workspace in this graph's pool. A cached one could be freed while the graph uses it.
    torch._C._cuda_clearCublasWorkspaces()
    try:
        # thread_local, since the prefetch thread pins memory and NCCL's watchdog polls events meanwhile.
        with torch.cuda.graph(graph, pool_handle, stream, capture_error_mode="thread_local"):
            action()
    finally:
        torch._C._cuda_clearCublasWorkspaces()
        if was_collecting:
            gc.enable()
    return graph.replay


@cache
def _get_capture_stream(device_index: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device_index)
