"""One implementation bound to its inputs, and the calls that are measured on it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch

from perftrack.measure.accuracy import relative_rms_error
from perftrack.measure.timers import Call

Mode = Literal["forward", "backward", "step"]
MODES: tuple[Mode, ...] = ("forward", "backward", "step")


class Workload:
    """`function(*inputs)` returns a tensor or several. A backward starts from the first of them."""

    def __init__(self, function: Callable[..., Any], inputs: Sequence[Any]) -> None:
        self._function = function
        self._inputs = tuple(inputs)
        self._leaves = {
            position: value
            for position, value in enumerate(inputs)
            if isinstance(value, torch.Tensor) and value.requires_grad
        }

    def call(self, mode: Mode, wall: bool = False) -> Call:
        """A forward runs without autograd, except for wall time, where recording the graph matters."""
        forward = functools.partial(self._function, *self._inputs)
        if mode == "forward":
            return Call(forward if wall else torch.no_grad()(forward))
        leaves, gradient = list(self._leaves.values()), self._output_gradient
        if mode == "step":
            return Call(lambda: _backward(_first(forward()), leaves, gradient))
        pending: list[torch.Tensor] = []
        return Call(
            run=lambda: _backward(pending.pop(), leaves, gradient),
            prepare=lambda: pending.append(_first(forward())),
        )

    def errors(self, reference: Callable[..., Any], gradients: bool) -> dict[str, float]:
        """Relative RMS error of each output, and of each gradient, against `reference` run in float64."""
        exact = Workload(reference, [_to_float64(value) for value in self._inputs])
        seed = self._output_gradient if gradients else None
        actual, expected = self._results(seed), exact._results(seed)
        return {
            name: relative_rms_error(actual[name], value) if name in actual else float("inf")
            for name, value in expected.items()
        }

    def _results(self, gradient: torch.Tensor | None) -> dict[str, torch.Tensor]:
        with torch.set_grad_enabled(gradient is not None):
            returned = self._function(*self._inputs)
        outputs = [returned] if isinstance(returned, torch.Tensor) else returned
        results = {f"output {index}": value for index, value in enumerate(outputs) if value is not None}
        if gradient is not None:
            output = outputs[0]
            found = torch.autograd.grad(output, list(self._leaves.values()), gradient.to(output.dtype))
            results |= {f"gradient {index}": value for index, value in zip(self._leaves, found, strict=True)}
        return results

    @functools.cached_property
    def _output_gradient(self) -> torch.Tensor:
        output = _first(self._function(*self._inputs))
        generator = torch.Generator(output.device).manual_seed(1)
        return torch.randn(output.shape, dtype=output.dtype, device=output.device, generator=generator)


def as_cuda_graph(call: Call) -> Call:
    """The same call, captured once and replayed."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(2):
            call()
    pool = torch.cuda.graph_pool_handle()

    def capture(function: Callable[[], object]) -> Callable[[], object]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=pool, stream=stream):
            function()
        return graph.replay

    prepare = capture(call.prepare) if call.prepare else None
    return Call(capture(call.run), prepare)


def _backward(output: torch.Tensor, leaves: list[torch.Tensor], gradient: torch.Tensor) -> object:
    # On the calling thread. A model wakes autograd's thread once for its whole backward, and in a
    # virtual machine that takes several times as long as a small kernel's step.
    with torch.autograd.set_multithreading_enabled(False):
        return torch.autograd.grad(output, leaves, gradient)


def _first(returned: Any) -> torch.Tensor:
    return returned if isinstance(returned, torch.Tensor) else returned[0]


def _to_float64(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and value.is_floating_point():
        return value.detach().double().requires_grad_(value.requires_grad)
    return value
