"""A LayerNorm and the SwitchBack layer that makes q, k and v of its result.

The forward writes the normalized rows only as int8. The weight gradient needs them as floats, and gets them
from LayerNorm's backward, which has them in registers anyway.
"""

from typing import Any

import torch
from torch import Tensor

from perfkernels._runtime.autograd import first_order_only
from perfkernels.norm.ops import check_layer_norm, layer_norm_gradients, layer_norm_quantize
from perfkernels.quantize.ops import quantize_joined
from perfkernels.switchback.linear import (
    Layer,
    as_rows,
    input_gradient,
    output_dtype,
    project,
    weight_gradient,
)


def normed_qkv(
    x: Tensor, norm_weight: Tensor | None, norm_bias: Tensor | None, eps: float, layer: Layer
) -> tuple[Tensor, Tensor, Tensor]:
    """Three matrices, which are views of one."""
    rows = as_rows(x, layer)
    check_layer_norm(x, norm_weight, norm_bias, eps)
    return _NormedQkv.apply(rows, norm_weight, norm_bias, float(eps), output_dtype(x, layer), *layer)


class _NormedQkv(torch.autograd.Function):
    """It has three outputs, so that autograd never copies their gradients into one tensor."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        norm_weight: Tensor | None,
        norm_bias: Tensor | None,
        eps: float,
        dtype: torch.dtype,
        *fields: Any,
    ) -> tuple[Tensor, ...]:
        layer = Layer(*fields)
        codes, state, stats = layer_norm_quantize(x, norm_weight, norm_bias, eps)
        qkv, weight_state = project(codes, state, layer, dtype)
        ctx.save_for_backward(x, stats, norm_weight, norm_bias, layer.weight, weight_state)
        ctx.vector_wise = layer.vector_wise
        return tuple(qkv.unflatten(1, (3, -1)).unbind(1))

    @staticmethod
    @first_order_only
    def backward(ctx: Any, dq: Tensor, dk: Tensor, dv: Tensor) -> tuple[Tensor | None, ...]:
        x, stats, norm_weight, norm_bias, weight, weight_state = ctx.saved_tensors
        wants_weight, _, wants_bias = ctx.needs_input_grad[5:8]
        codes, state, dbias = quantize_joined(dq, dk, dv)
        dnormed = input_gradient(codes, state, weight, weight_state, ctx.vector_wise, dq.dtype)
        del codes
        *gradients, normed = layer_norm_gradients(dnormed, x, stats, norm_weight, norm_bias, wants_weight)
        del dnormed
        dweight = weight_gradient([dq, dk, dv], normed, None, weight.dtype) if wants_weight else None
        return *gradients, None, None, dweight, None, dbias if wants_bias else None, None, None
