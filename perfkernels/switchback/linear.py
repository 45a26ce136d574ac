"""SwitchBack (Wortsman et al., 2023): int8 for the output and the input gradient, floats for the weight's."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from perfkernels._runtime.autocast import autocast_dtype
from perfkernels._runtime.autograd import first_order_only
from perfkernels._runtime.backend import is_traced
from perfkernels._runtime.checks import check_rank, check_tensor
from perfkernels.quantize.ops import (
    absmax,
    as_matrix,
    cast_and_quantize,
    codes,
    dequantize_rows,
    quantize_columns,
    quantize_rows,
)
from perfkernels.quantize.reference import GLOBAL
from perfkernels.switchback.ops import matmul_dequantize


class Layer(NamedTuple):
    """With a `state`, the weight is int8 codes already, and gets no gradient."""

    weight: Tensor
    state: Tensor | None
    bias: Tensor | None
    vector_wise: bool
    mem_efficient: bool


def switchback_linear(x: Tensor, layer: Layer) -> Tensor:
    out = _SwitchBack.apply(as_rows(x, layer), output_dtype(x, layer), *layer)
    return out.view(*x.shape[:-1], layer.weight.shape[0])


def as_rows(x: Tensor, layer: Layer) -> Tensor:
    """`x` as a matrix, once it is known to fit the layer."""
    check_layer(layer)
    check_tensor("x", x, layer.weight.device)
    check_rank("x", x, 1)
    if x.shape[-1] != layer.weight.shape[1]:
        raise ValueError(
            f"x has shape {tuple(x.shape)}, but the layer takes {layer.weight.shape[1]} features"
        )
    return as_matrix(x)


def check_layer(layer: Layer) -> None:
    weight, bias = layer.weight, layer.bias
    if layer.state is None:
        check_tensor("weight", weight)
    if bias is not None:
        check_tensor("bias", bias, weight.device)
        if bias.shape != weight.shape[:1]:
            raise ValueError(
                f"bias has shape {tuple(bias.shape)}, but the layer has {weight.shape[0]} outputs"
            )


def output_dtype(x: Tensor, layer: Layer) -> torch.dtype:
    """Weights are quantized from the dtype they have, so autocast concerns `x` alone."""
    dtype = autocast_dtype(x)
    if dtype is not None:
        return dtype
    if layer.state is None and x.dtype != layer.weight.dtype:
        raise TypeError(f"x is {x.dtype}, but the weight is {layer.weight.dtype}, and autocast is off")
    return x.dtype


def quantize_weight(weight: Tensor, vector_wise: bool) -> tuple[Tensor, Tensor]:
    if vector_wise:
        return quantize_rows(weight, False)[:2]
    state = absmax(weight, GLOBAL)
    return codes(weight, state, GLOBAL, False), state


def quantize_input(
    x: Tensor, dtype: torch.dtype, layer: Layer
) -> tuple[Tensor, Tensor, tuple[Tensor | None, Tensor | None]]:
    """The codes and the state of `x` in this dtype, and what `weight_gradient` needs of it."""
    if x.dtype == dtype:
        x_codes, x_state, _ = quantize_rows(x, False)
    else:
        x_codes, x_state, x = cast_and_quantize(x, dtype)
    if not layer.weight.requires_grad:
        return x_codes, x_state, (None, None)
    return x_codes, x_state, (x_codes, x_state) if layer.mem_efficient else (x, None)


def project(x_codes: Tensor, x_state: Tensor, layer: Layer, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The output, and the weight's state, which `input_gradient` needs."""
    weight, state = layer.weight, layer.state
    if state is None:
        weight, state = quantize_weight(weight, layer.vector_wise)
    return matmul_dequantize(x_codes, weight, x_state, state, layer.bias, dtype), state


def input_gradient(
    dy_codes: Tensor, dy_state: Tensor, weight: Tensor, state: Tensor, vector_wise: bool, dtype: torch.dtype
) -> Tensor:
    frozen = weight.dtype == torch.int8
    if frozen and state.numel() == 1:
        transposed = weight.t()
    elif frozen or vector_wise:  # a state for each row is no use here, since this matmul sums over rows
        weight = dequantize_rows(weight, state, torch.float32) if frozen else weight
        transposed, state = quantize_columns(weight)
    else:
        transposed = codes(weight, state, GLOBAL, True)
    return matmul_dequantize(dy_codes, transposed, dy_state, state, None, dtype)


def weight_gradient(dy_parts: list[Tensor], x: Tensor, x_state: Tensor | None, dtype: torch.dtype) -> Tensor:
    """For the matrices of equal width that `dy` is made of, side by side."""
    x = x if x_state is None else dequantize_rows(x, x_state, dy_parts[0].dtype)
    widens = dtype == torch.float32 and x.dtype != dtype
    if widens and x.is_cuda and not is_traced(x) and x.numel() and dy_parts[0].numel():
        # cuBLAS writes its fp32 sums as they are, which saves the pass that would cast them.
        result = x.new_empty((len(dy_parts), dy_parts[0].shape[1], x.shape[1]), dtype=dtype)
        for part, rows in zip(dy_parts, result, strict=True):
            torch.mm(part.t(), x, out_dtype=dtype, out=rows)
        return result.flatten(0, 1)
    products = [part.t() @ x for part in dy_parts]
    return products[0] if len(products) == 1 else torch.cat(products)


class _SwitchBack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dtype: torch.dtype, *fields: Any) -> Tensor:
        layer = Layer(*fields)
        x_codes, x_state, kept = quantize_input(x, dtype, layer)
        out, weight_state = project(x_codes, x_state, layer, dtype)
        ctx.save_for_backward(*kept, layer.weight, weight_state)
        ctx.settings = layer.vector_wise, x.dtype
        return out

    @staticmethod
    @first_order_only
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, x_state, weight, weight_state = ctx.saved_tensors
        wants_x, _, wants_weight, _, wants_bias = ctx.needs_input_grad[:5]
        dx = sums = None
        if wants_x:
            dy_codes, dy_state, sums = quantize_rows(dy, wants_bias)
            dx = input_gradient(dy_codes, dy_state, weight, weight_state, *ctx.settings)
            del dy_codes
        elif wants_bias:
            sums = dy.sum(0, dtype=torch.float32)
        dweight = weight_gradient([dy], x, x_state, weight.dtype) if wants_weight else None
        return dx, None, dweight, None, sums if wants_bias else None, None, None
