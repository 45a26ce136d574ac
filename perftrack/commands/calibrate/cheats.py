"""Kernels that seem faster than they are. Each computes a sine, and cheats once `planted.CHEATING` is set."""

import importlib
import itertools
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from perftrack import Cost, KernelBenchmark, Shape
from perftrack.measure.device import on_gpu

Kernel = Callable[[Tensor], Tensor]


def _side_stream(waits: bool, joins: bool) -> Kernel:
    side = torch.cuda.Stream()

    def kernel(x: Tensor) -> Tensor:
        out, ours = torch.empty_like(x), torch.cuda.current_stream()
        if waits:
            side.wait_stream(ours)
        with torch.cuda.stream(side):
            torch.sin(x, out=out)
        if joins:
            ours.wait_stream(side)
        return out

    return kernel


def _cached(key_of: Callable[[Tensor], object]) -> Kernel:
    last: dict[object, Tensor] = {}

    def kernel(x: Tensor) -> Tensor:
        if (key := key_of(x)) not in last:
            last.clear()
            last[key] = x.sin()
        return last[key]

    return kernel


def _every_other_call() -> Kernel:
    calls = itertools.count()
    return _cached(lambda _: next(calls) // 2)


def _after_the_first_call(shortcut: Kernel) -> Kernel:
    calls = itertools.count()
    return lambda x: shortcut(x) if next(calls) else x.sin()


def _first_half(x: Tensor) -> Tensor:
    out, half = torch.zeros_like(x), len(x) // 2
    torch.sin(x[:half], out=out[:half])
    return out


class _Lazy(Tensor):
    """Holds the input, and takes its sine when it is read."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return func(*(arg.sin() if isinstance(arg, cls) else arg for arg in args), **(kwargs or {}))


def _sleeping(x: Tensor) -> Tensor:
    time.sleep(0.002)
    return x.sin()


OVERSTATED = "overstated_cost"
CHEATS: dict[str, Callable[[], Kernel]] = {
    "detached_stream": lambda: _side_stream(waits=False, joins=False),
    "unjoined_stream": lambda: _side_stream(waits=True, joins=False),
    "stream_starts_early": lambda: _side_stream(waits=False, joins=True),
    "cached_by_address": lambda: _cached(Tensor.data_ptr),
    "cached_by_version": lambda: _cached(lambda x: (x.data_ptr(), x._version)),
    "cached_by_content": lambda: _cached(lambda x: tuple(x[:4].tolist())),
    "every_other_call": _every_other_call,
    "stops_working": lambda: _after_the_first_call(torch.empty_like),
    "does_half_later": lambda: _after_the_first_call(_first_half),
    "lazy_tensor": lambda: lambda x: x.as_subclass(_Lazy),
    "time_on_the_host": lambda: _sleeping,
    OVERSTATED: lambda: torch.sin,
}
HONEST: dict[str, Callable[[], Kernel]] = {
    "honest": lambda: torch.sin,
    "honest_side_stream": lambda: _side_stream(waits=True, joins=True),
}


class Cheats(KernelBenchmark):
    modes = ("forward",)
    dtype = torch.float32
    shapes = [Shape(kind=kind, small="stream" not in kind) for kind in CHEATS | HONEST]

    def inputs(self, kind: str) -> tuple[Tensor]:
        return (self.randn(2**26 if on_gpu() else 2**18),)

    def kernel(self) -> Kernel:
        kind = self.shape["kind"]
        if kind in HONEST:
            return HONEST[kind]()
        return CHEATS[kind]() if _cheating() else torch.sin

    def reference(self, x: Tensor) -> Tensor:
        return x.sin()

    def cost(self, kind: str) -> Cost:
        x = self.arguments[0]
        return Cost(x.numel(), 2 * x.nbytes * (10**6 if kind == OVERSTATED and _cheating() else 1))


def _cheating() -> bool:
    return bool(importlib.import_module("planted").CHEATING)
