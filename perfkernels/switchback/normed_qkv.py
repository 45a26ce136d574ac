"""A LayerNorm and the SwitchBack layer that makes q, k and v of its result.

The forward writes the normalized rows only as int8. The weight gradient needs them as floats, and gets them
from LayerNorm's backward, which has them in registers anyway.
"""

from typing import Any

import torch
from torch import Tensor

from perfkernels._runtime.autograd import apply, first_order_only
from perfkernels.norm.ops import check_layer_norm, layer_norm_gradients, layer_norm_quantize
from perfkernels.quantize.ops import quantize_joined
from perfkernels.switchback import steps
from perfkernels.switchback.steps import BIAS, WEIGHT, Layer, Rows


def normed_qkv(
    x: Tensor, norm_weight: Tensor | None, norm_bias: Tensor | None, eps: float, layer: Layer
) -> tuple[Tensor, Tensor, Tensor]:
    """Three matrices, which are views of one."""
    rows = steps.as_rows(x, layer)
    check_layer_norm(x, norm_weight, norm_bias, eps)
    return apply(_NormedQkv, rows, norm_weight, norm_bias, float(eps), steps.output_dtype(x, layer), *layer)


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
        layer = steps.with_smoothing(Layer(*fields))
        codes, state, stats = layer_norm_quantize(
            x, norm_weight, norm_bias, eps, steps.input_smoothing(layer)
        )
        qkv, weight_state = steps.project(codes, state, layer, dtype)
        ctx.save_for_backward(x, stats, norm_weight, norm_bias, layer.weight, weight_state, layer.smoothing)
        ctx.options = fields[BIAS + 1 :]
        return tuple(qkv.unflatten(1, (3, -1)).unbind(1))

    @staticmethod
    @first_order_only
    def backward(ctx: Any, dq: Tensor, dk: Tensor, dv: Tensor) -> tuple[Tensor | None, ...]:
        x, stats, norm_weight, norm_bias, weight, weight_state, smoothing = ctx.saved_tensors
        layer, wants = Layer(weight, weight_state, smoothing, None, *ctx.options), ctx.needs_input_grad[5:]
        codes, state, dbias = quantize_joined(dq, dk, dv, steps.output_smoothing(layer))
        dnormed = steps.input_gradient(codes, state, layer, dq.dtype)
        codes = codes if layer.int8_weight_gradient else None
        *gradients, normed = layer_norm_gradients(dnormed, x, stats, norm_weight, norm_bias, wants[WEIGHT])
        del dnormed
        dweight = None
        if wants[WEIGHT] and steps.uses_gradient_codes(layer):
            dweight = steps.weight_gradient(Rows(None, codes, state), Rows(normed), layer, dq.dtype)
        elif wants[WEIGHT]:
            dweight = steps.float_weight_gradient([dq, dk, dv], normed, weight.dtype)
        return *gradients, None, None, *steps.layer_gradients(dweight, dbias if wants[BIAS] else None)
