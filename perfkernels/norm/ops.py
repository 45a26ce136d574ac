"""Checks, autograd and dispatch for LayerNorm."""

from typing import Any

import torch
from torch import Tensor

from perfkernels._runtime.autograd import first_order_only
from perfkernels._runtime.backend import is_traced, uses_triton
from perfkernels._runtime.checked_calls import CheckedCalls
from perfkernels._runtime.checks import check_eps, check_rank, check_tensor
from perfkernels._runtime.dispatch import primitive
from perfkernels.modulate import eager
from perfkernels.modulate._launch import ForwardPlan
from perfkernels.norm import _launch, reference
from perfkernels.quantize.ops import as_matrix

# On matrices, unchecked, and with no gradient: the steps that layers are made of.
normalize = primitive("layer_norm", _launch.normalize, reference.normalize, _launch.empty_normalized)
normalize_quantize = primitive(
    "layer_norm_quantize", _launch.normalize_quantize, reference.normalize_quantize, _launch.empty_quantized
)
_gradients = primitive("layer_norm_backward", _launch.gradients, reference.gradients, _launch.empty_gradients)
_checked_calls = CheckedCalls[ForwardPlan]()


def layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """torch's LayerNorm over the last dimension.

    The result is contiguous and has `x`'s dtype, except that under CUDA autocast it is float32.
    """
    check_eps(eps)
    eps, autocast = float(eps), torch.is_autocast_enabled("cuda")
    if weight is not None and bias is not None and (plan := _plan(x, weight, bias, eps, autocast)):
        return eager.run(plan, x, weight, bias)
    check_layer_norm(x, weight, bias, eps)
    arguments = as_matrix(x), weight, bias, eps, _out_dtype(x, autocast)
    if uses_triton(x) and torch.is_grad_enabled():
        y = _LayerNorm.apply(*arguments)
    else:
        y = normalize(*arguments)[0]
    return y if x.ndim == 2 else y.view(x.shape)


def _plan(x: Tensor, weight: Tensor, bias: Tensor, eps: float, autocast: bool) -> ForwardPlan | None:
    """For the usual eager call, which takes the host less time as a modulate."""
    if plan := _checked_calls.find((eps, autocast), x, weight, bias):
        return plan
    check_layer_norm(x, weight, bias, eps)
    if not uses_triton(x) or is_traced(x, weight, bias) or x.numel() == 0:
        return None
    if not (x.is_contiguous() and weight.is_contiguous() and bias.is_contiguous()):
        return None
    plan = _launch.plan_normalize(x, weight, bias, eps, _out_dtype(x, autocast))
    _checked_calls.remember(plan, (eps, autocast), x, weight, bias)
    return plan


def _out_dtype(x: Tensor, autocast: bool) -> torch.dtype:
    return torch.float32 if autocast and x.is_cuda else x.dtype


def check_layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> None:
    check_tensor("x", x)
    check_rank("x", x, 1)
    check_eps(eps)
    for name, vector in (("weight", weight), ("bias", bias)):
        if vector is not None:
            check_tensor(name, vector, x.device)
            if vector.shape != x.shape[-1:]:
                raise ValueError(f"{name} has shape {tuple(vector.shape)}, but x has {x.shape[-1]} features")


def layer_norm_gradients(
    dy: Tensor, x: Tensor, stats: Tensor, weight: Tensor | None, bias: Tensor | None, recompute: bool
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor]:
    """As `reference.gradients`, with None for an absent parameter."""
    dx, dweight, dbias, y = _gradients(dy, x, stats, weight, bias, recompute)
    return dx, None if weight is None else dweight, None if bias is None else dbias, y


class _LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, out_dtype: torch.dtype
    ) -> Tensor:
        y, stats = normalize(x, weight, bias, eps, out_dtype)
        ctx.save_for_backward(x, stats, weight, bias)
        return y

    @staticmethod
    @first_order_only
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, stats, weight, bias = ctx.saved_tensors
        return *layer_norm_gradients(dy, x, stats, weight, bias, False)[:3], None, None
