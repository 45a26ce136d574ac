"""SwitchBack's roundings, with everything else exact, to check the layers' results against."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad


def emulated_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    vector_wise: bool = False,
    mem_efficient: bool = False,
    rotate: bool = False,
    int8_gradient: bool = False,
) -> Tensor:
    return _Emulation.apply(x, weight, vector_wise, mem_efficient, rotate, int8_gradient) + bias


def _rounded(x: Tensor, axes: int | tuple[int, int]) -> Tensor:
    step = x.abs().amax(axes, keepdim=True).clamp(min=1e-30) / 127
    return (x / step).round_().mul_(step)


def _hadamard(x: Tensor) -> Tensor:
    """Orthogonal, and its own inverse."""
    matrix = x.new_ones(1, 1)
    while len(matrix) < 32:
        matrix = torch.kron(x.new_tensor([[1, 1], [1, -1]]), matrix)
    return (pad(x, (0, -x.shape[1] % 32)).unflatten(1, (-1, 32)) @ (matrix / 32**0.5)).flatten(1)


def _rounded_rows(x: Tensor, factors: Tensor | None) -> tuple[Tensor, Tensor]:
    """What the codes of the rows stand for, and each row's absmax where it was rounded."""
    if factors is None:
        return _rounded(x, 1), x.abs().amax(1, keepdim=True)
    rounded, absmax = _rounded_rows(_hadamard(x * factors), None)
    return _hadamard(rounded)[:, : x.shape[1]] / factors, absmax


def _operands(x: Tensor, weight: Tensor, vector_wise: bool, rotate: bool) -> tuple[Tensor, Tensor, Tensor]:
    """For `x @ weight.T`: `x` rounded, its rows' absmax, and the weight rounded."""
    if not rotate:
        return *_rounded_rows(x, None), _rounded(weight, 1 if vector_wise else (0, 1))
    factors = (weight.square().mean(0) / weight.square().mean()).sqrt().clamp(min=1 / 16)
    factors *= factors.new_tensor([(-1) ** (0x78887888 >> place % 32 & 1) for place in range(len(factors))])
    return *_rounded_rows(x, factors), _rounded_rows(weight, 1 / factors)[0]


class _Emulation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, *options: bool) -> Tensor:
        vector_wise, mem_efficient, rotate, int8_gradient = ctx.options = options
        rounded, absmax, rounded_weight = _operands(x, weight, vector_wise, rotate)
        saves_codes = mem_efficient or (int8_gradient and weight.shape[1] >= weight.shape[0])
        ctx.save_for_backward(rounded if saves_codes else x, absmax, weight)
        return rounded @ rounded_weight.t()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, x_absmax, weight), (vector_wise, _, rotate, int8_gradient) = ctx.saved_tensors, ctx.options
        rounded, dy_absmax, rounded_weight = _operands(dy, weight.t(), vector_wise, rotate)
        dx = rounded @ rounded_weight.t()
        if int8_gradient and weight.shape[1] >= weight.shape[0]:
            dy = _rounded(dy * x_absmax, 0) / x_absmax.clamp(min=1e-30)
        elif int8_gradient:
            dy, x = rounded, _rounded(x * dy_absmax, 0) / dy_absmax.clamp(min=1e-30)
        return dx, dy.t() @ x, None, None, None, None
