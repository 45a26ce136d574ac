"""The linear layer: int8 for the output and the input gradient, and floats or int8 for the weight's."""

from typing import Any

import torch
from torch import Tensor

from perfkernels._runtime.autograd import apply, first_order_only
from perfkernels.quantize.ops import quantize_rows
from perfkernels.switchback import steps
from perfkernels.switchback.steps import BIAS, WEIGHT, Layer, Rows


def switchback_linear(x: Tensor, layer: Layer) -> Tensor:
    out = apply(_SwitchBack, steps.as_rows(x, layer), steps.output_dtype(x, layer), *layer)
    return out.view(*x.shape[:-1], layer.weight.shape[0])


class _SwitchBack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dtype: torch.dtype, *fields: Any) -> Tensor:
        layer = steps.with_smoothing(Layer(*fields))
        codes, state, saved = steps.quantize_input(x, dtype, layer)
        out, weight_state = steps.project(codes, state, layer, dtype)
        ctx.save_for_backward(*saved, layer.weight, weight_state, layer.smoothing)
        ctx.options, ctx.x_dtype = fields[BIAS + 1 :], x.dtype
        return out

    @staticmethod
    @first_order_only
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        *x, weight, weight_state, smoothing = ctx.saved_tensors
        layer = Layer(weight, weight_state, smoothing, None, *ctx.options)
        wants_x, wants = ctx.needs_input_grad[0], ctx.needs_input_grad[2:]
        keeps_codes = wants[WEIGHT] and steps.uses_gradient_codes(layer)
        dx = codes = state = sums = None
        if wants_x or keeps_codes:
            codes, state, sums = quantize_rows(dy, wants[BIAS], steps.output_smoothing(layer))
            dx = steps.input_gradient(codes, state, layer, ctx.x_dtype) if wants_x else None
            codes = codes if keeps_codes else None
        elif wants[BIAS]:
            sums = dy.sum(0, dtype=torch.float32)
        dweight = (
            steps.weight_gradient(Rows(dy, codes, state), Rows(*x), layer, dy.dtype)
            if wants[WEIGHT]
            else None
        )
        return dx, None, *steps.layer_gradients(dweight, sums if wants[BIAS] else None)
