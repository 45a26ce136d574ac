"""Checks, autograd and dispatch for GELU."""

from typing import Any

import torch
from torch import Tensor

from perfkernels._runtime.autograd import first_order_only
from perfkernels._runtime.backend import uses_triton
from perfkernels._runtime.checks import check_tensor
from perfkernels._runtime.dispatch import primitive
from perfkernels.activation import _launch, reference

# Unchecked, and with no gradient: the steps that layers are made of.
gelu_forward = primitive("gelu", _launch.gelu, reference.gelu, _launch.empty_result)
gelu_backward = primitive(
    "gelu_backward", _launch.gelu_backward, reference.gelu_backward, _launch.empty_result
)
gelu_quantize = primitive(
    "gelu_quantize", _launch.gelu_quantize, reference.gelu_quantize, _launch.empty_quantized
)
gelu_backward_quantize = primitive(
    "gelu_backward_quantize",
    _launch.gelu_backward_quantize,
    reference.gelu_backward_quantize,
    _launch.empty_quantized_gradient,
)


def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    """torch's GELU: `x · Φ(x)`, or with `approximate="tanh"` its tanh form. The result is contiguous."""
    check_tensor("x", x)
    check_approximate(approximate)
    if not uses_triton(x):
        return reference.gelu(x, approximate)
    if torch.is_grad_enabled() and x.requires_grad:
        return _Gelu.apply(x, approximate)
    return gelu_forward(x, approximate)


def check_approximate(approximate: str) -> None:
    if approximate not in ("none", "tanh"):
        raise ValueError(f"approximate must be 'none' or 'tanh', not {approximate!r}")


class _Gelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, approximate: str) -> Tensor:
        ctx.save_for_backward(x)
        ctx.approximate = approximate
        return gelu_forward(x, approximate)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        return gelu_backward(dy, ctx.saved_tensors[0], ctx.approximate, False), None
