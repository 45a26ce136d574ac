"""LayerNorm and GELU, the memory-bound parts of a transformer block."""

import importlib.util
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn import functional

from perftrack import Cost, KernelBenchmark, Shape, require


class LayerNorm(KernelBenchmark):
    family = "blocks"
    version = "1"
    modes = ("step",)
    shapes = [
        Shape(tokens=128, dim=768, small=True, launch_bound=True),
        *(Shape(tokens=32768, dim=dim) for dim in (1024, 1408, 2048)),
    ]

    def inputs(self, tokens: int, dim: int) -> tuple[Tensor, ...]:
        return self.randn(tokens, dim, grad=True), self.randn(dim, grad=True), self.randn(dim, grad=True)

    def kernel(self) -> Callable[..., Any]:
        return require("perfkernels", "layer_norm")

    def reference(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return functional.layer_norm(x, x.shape[-1:], weight, bias)

    def peers(self) -> Mapping[str, Callable[..., Any]]:
        peers = dict(super().peers())
        if self.device.type == "cuda" and importlib.util.find_spec("liger_kernel"):
            peers["liger"] = _liger_layer_norm
        return peers

    def cost(self, tokens: int, dim: int) -> tuple[Cost, Cost]:
        size = tokens * dim * self.dtype.itemsize
        return Cost(8 * tokens * dim, 2 * size), Cost(14 * tokens * dim, 3 * size)


def _liger_layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    from liger_kernel.ops.layer_norm import LigerLayerNormFunction

    return LigerLayerNormFunction.apply(x, weight, bias, 1e-5)


class Gelu(KernelBenchmark):
    family = "blocks"
    version = "1"
    shapes = [
        Shape(tokens=128, dim=1024, approximate="none", small=True),
        *(Shape(tokens=32768, dim=4096, approximate=form) for form in ("none", "tanh")),
    ]

    def inputs(self, tokens: int, dim: int, approximate: str) -> tuple[Tensor, ...]:
        self.approximate = approximate
        return (self.randn(tokens, dim, grad=True),)

    def kernel(self) -> Callable[..., Any]:
        return partial(require("perfkernels", "gelu"), approximate=self.approximate)

    def reference(self, x: Tensor) -> Tensor:
        return functional.gelu(x, approximate=self.approximate)

    def cost(self, tokens: int, dim: int, approximate: str) -> tuple[Cost, Cost]:
        size = tokens * dim * self.dtype.itemsize
        return Cost(10 * tokens * dim, 2 * size), Cost(16 * tokens * dim, 3 * size)
