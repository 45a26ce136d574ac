"""The int8 quantizers. Their codes must be exactly those of the maths."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from perftrack import Cost, KernelBenchmark, Shape, require


def quantize(x: Tensor, axes: int | tuple[int, int]) -> tuple[Tensor, Tensor]:
    absmax = x.abs().amax(axes, keepdim=True).to(torch.promote_types(x.dtype, torch.float32))
    return (127 * x.to(absmax.dtype) / absmax).round().to(torch.int8), absmax.flatten()


class QuantizeRowwise(KernelBenchmark):
    family = "quantize"
    version = "1"
    modes = ("forward",)
    shapes = [Shape(rows=128, dim=1024, small=True, launch_bound=True), Shape(rows=32768, dim=16384)]
    function = "quantize_rowwise"
    axes: int | tuple[int, int] = 1
    transposes = False

    def inputs(self, rows: int, dim: int) -> tuple[Tensor, ...]:
        self.tolerance = 1e-3 if self.dtype == torch.float32 else 0.0  # fp32 can round a near tie either way
        return (self.randn(rows, dim),)

    def kernel(self) -> Callable[..., Any]:
        return require("perfkernels", self.function)

    def reference(self, x: Tensor) -> tuple[Tensor, Tensor]:
        codes, state = quantize(x, self.axes)
        return codes.t().contiguous() if self.transposes else codes, state

    def limits(self) -> Mapping[str, Callable[..., Any]]:
        return {"copy_of_input": torch.clone}

    def cost(self, rows: int, dim: int) -> Cost:
        return Cost(3 * rows * dim, rows * dim * (self.dtype.itemsize + 1))


class QuantizeGlobal(QuantizeRowwise):
    shapes = [Shape(rows=128, dim=1024, small=True), Shape(rows=16384, dim=4096)]
    function = "quantize_global"
    axes: int | tuple[int, int] = (0, 1)


class QuantizeGlobalTranspose(QuantizeGlobal):
    function, transposes = "quantize_global_transpose", True


class QuantizeColumnwiseTranspose(QuantizeGlobalTranspose):
    function, axes = "quantize_columnwise_and_transpose", 0


class DequantizeRowwise(KernelBenchmark):
    family = "quantize"
    version = "1"
    modes = ("forward",)
    shapes = [Shape(rows=128, dim=1024, small=True), Shape(rows=32768, dim=4096)]

    def inputs(self, rows: int, dim: int) -> tuple[Any, ...]:
        return *quantize(self.randn(rows, dim), 1), self.dtype

    def kernel(self) -> Callable[..., Any]:
        return require("perfkernels", "dequantize_rowwise")

    def reference(self, codes: Tensor, state: Tensor, dtype: torch.dtype) -> Tensor:
        values = codes * (state[:, None] / 127)
        return values if state.dtype == torch.float64 else values.to(dtype)

    def cost(self, rows: int, dim: int) -> Cost:
        return Cost(rows * dim, rows * dim * (self.dtype.itemsize + 1))
