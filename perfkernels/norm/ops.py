"""Checks, autograd and dispatch for LayerNorm."""

from typing import Any

import torch
from torch import Tensor

from perfkernels._runtime.autograd import first_order_only
from perfkernels._runtime.backend import uses_triton
from perfkernels._runtime.checks import check_eps, check_rank, check_tensor
from perfkernels._runtime.dispatch import primitive
from perfkernels.norm import _launch, reference
from perfkernels.quantize.ops import as_matrix

# On matrices, unchecked, and with no gradient: the steps that layers are made of.
normalize = primitive("layer_norm", _launch.normalize, reference.normalize, _launch.empty_normalized)
normalize_quantize = primitive(
    "layer_norm_quantize", _launch.normalize_quantize, reference.normalize_quantize, _launch.empty_quantized
)
_gradients = primitive("layer_norm_backward", _launch.gradients, reference.gradients, _launch.empty_gradients)


def layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """torch's LayerNorm over the last dimension.

    The result is contiguous and has `x`'s dtype, except that under CUDA autocast it is float32.
    """
    check_layer_norm(x, weight, bias, eps)
    out_dtype = torch.float32 if x.is_cuda and torch.is_autocast_enabled("cuda") else x.dtype
    arguments = as_matrix(x), weight, bias, float(eps), out_dtype
    if uses_triton(x) and torch.is_grad_enabled():
        y = _LayerNorm.apply(*arguments)
    else:
        y = normalize(*arguments)[0]
    return y if x.ndim == 2 else y.view(x.shape)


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
