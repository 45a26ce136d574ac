"""Scale and shift, alone and after a LayerNorm, as in the blocks of a diffusion transformer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from perftrack import Cost, KernelBenchmark, Shape, grid, require


class Modulate(KernelBenchmark):
    family = "modulate"
    version = "1"
    dtype = torch.bfloat16
    shapes = [
        Shape(batch=1, tokens=128, dim=768, small=True, launch_bound=True),
        Shape(batch=8, tokens=512, dim=1024),
        Shape(batch=32, tokens=1024, dim=2048),
    ]
    full_grid = grid(batch=[1, 8, 32], tokens=[128, 512, 1024], dim=[768, 1024, 2048])
    flops_per_element = (3, 5)

    def inputs(self, batch: int, tokens: int, dim: int) -> tuple[Tensor, ...]:
        shift, scale, *_ = self.randn(batch, 1, 6 * dim).chunk(6, dim=-1)
        x = self.randn(batch, tokens, dim, grad=True)
        return x, scale.detach().requires_grad_(), shift.detach().requires_grad_()

    def kernel(self) -> Callable[..., Any]:
        return require("perfkernels", "fused_modulate")

    def reference(self, x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        return x * (1 + scale) + shift

    def cost(self, batch: int, tokens: int, dim: int) -> tuple[Cost, Cost]:
        elements = batch * tokens * dim
        size = elements * self.dtype.itemsize
        forward, backward = self.flops_per_element
        return Cost(forward * elements, 2 * size), Cost(backward * elements, 3 * size)


class LayerNormModulate(Modulate):
    flops_per_element = (8, 14)

    def kernel(self) -> Callable[..., Any]:
        return require("perfkernels", "layer_norm_modulate")

    def reference(self, x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        return torch.nn.functional.layer_norm(x, x.shape[-1:], eps=1e-6) * (1 + scale) + shift
