"""SwitchBack (Wortsman et al., 2023): int8 for the output and the input gradient, floats for the weight's."""

from typing import Any

import torch
from torch import Tensor

from perfkernels._runtime.autograd import first_order_only
from perfkernels._runtime.checks import check_rank, check_tensor
from perfkernels.quantize.ops import absmax, as_matrix, codes, dequantize_rows, quantize_rows
from perfkernels.quantize.reference import COLUMNWISE, GLOBAL
from perfkernels.switchback.ops import matmul_dequantize


def switchback_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, vector_wise: bool, mem_efficient: bool
) -> Tensor:
    check_tensor("weight", weight)
    rows = _input_rows(x, weight, bias)
    if rows.dtype != weight.dtype and not _autocasting(x):
        raise TypeError(f"x is {x.dtype}, but the weight is {weight.dtype}, and autocast is off")
    out = _SwitchBack.apply(rows, weight, bias, vector_wise, mem_efficient)
    return out.view(*x.shape[:-1], weight.shape[0])


def frozen_linear(x: Tensor, weight_codes: Tensor, weight_state: Tensor, bias: Tensor | None) -> Tensor:
    """With a weight that is already quantized. `x` and `bias` still get their gradients."""
    out = _Frozen.apply(_input_rows(x, weight_codes, bias), weight_codes, weight_state, bias)
    return out.view(*x.shape[:-1], weight_codes.shape[0])


def quantize_weight(weight: Tensor, vector_wise: bool) -> tuple[Tensor, Tensor]:
    if vector_wise:
        return quantize_rows(weight, False)[:2]
    state = absmax(weight, GLOBAL)
    return codes(weight, state, GLOBAL, False), state


def _autocasting(x: Tensor) -> bool:
    return not x.is_meta and torch.is_autocast_enabled(x.device.type)


def _input_rows(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`x` as a matrix in the dtype of the output. Weights are quantized from the dtype they have."""
    check_tensor("x", x, weight.device)
    check_rank("x", x, 1)
    if x.shape[-1] != weight.shape[1]:
        raise ValueError(f"x has shape {tuple(x.shape)}, but the layer takes {weight.shape[1]} features")
    if bias is not None:
        check_tensor("bias", bias, weight.device)
        if bias.shape != weight.shape[:1]:
            raise ValueError(
                f"bias has shape {tuple(bias.shape)}, but the layer has {weight.shape[0]} outputs"
            )
    return as_matrix(x.to(torch.get_autocast_dtype(x.device.type)) if _autocasting(x) else x)


class _SwitchBack(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, vector_wise: bool, mem_efficient: bool
    ) -> Tensor:
        x_codes, x_state, _ = quantize_rows(x, False)
        weight_codes, weight_state = quantize_weight(weight, vector_wise)
        kept: tuple[Tensor | None, ...] = (x_codes, x_state) if mem_efficient else (x, None)
        ctx.save_for_backward(*(kept if weight.requires_grad else (None, None)), weight, weight_state)
        ctx.vector_wise = vector_wise
        return matmul_dequantize(x_codes, weight_codes, x_state, weight_state, bias, x.dtype)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, x_state, weight, weight_state = ctx.saved_tensors
        wants_x, wants_weight, wants_bias = ctx.needs_input_grad[:3]
        dx = dweight = dbias = None
        if wants_x:
            scope = COLUMNWISE if ctx.vector_wise else GLOBAL
            state = absmax(weight, scope) if ctx.vector_wise else weight_state
            dx, dbias = _input_and_bias_gradients(dy, codes(weight, state, scope, True), state, wants_bias)
        elif wants_bias:
            dbias = dy.sum(0, dtype=torch.float32)
        if wants_weight:
            dweight = dy.t() @ (x if x_state is None else dequantize_rows(x, x_state, dy.dtype))
        return dx, dweight, dbias, None, None


class _Frozen(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight_codes: Tensor, weight_state: Tensor, bias: Tensor | None
    ) -> Tensor:
        x_codes, x_state, _ = quantize_rows(x, False)
        ctx.save_for_backward(weight_codes, weight_state)
        return matmul_dequantize(x_codes, weight_codes, x_state, weight_state, bias, x.dtype)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        weight_codes, state = ctx.saved_tensors
        transposed = weight_codes.t()
        if state.numel() > 1:  # by row, which the sum of this matmul runs over
            weight = dequantize_rows(weight_codes, state, torch.float32)
            state = absmax(weight, COLUMNWISE)
            transposed = codes(weight, state, COLUMNWISE, True)
        dx, dbias = _input_and_bias_gradients(dy, transposed, state, ctx.needs_input_grad[3])
        return dx, None, None, dbias


def _input_and_bias_gradients(
    dy: Tensor, transposed_codes: Tensor, weight_state: Tensor, wants_bias: bool
) -> tuple[Tensor, Tensor | None]:
    """The pass that quantizes `dy` sums its columns too."""
    dy_codes, dy_state, column_sums = quantize_rows(dy, wants_bias)
    dx = matmul_dequantize(dy_codes, transposed_codes, dy_state, weight_state, None, dy.dtype)
    return dx, column_sums if wants_bias else None
