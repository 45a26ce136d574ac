"""Two SwitchBack layers around a GELU, whose passes also quantize and sum the bias gradient."""

from typing import Any

import torch
from torch import Tensor

from perfkernels._device.host import WIDEST_QUANTIZED_ROW
from perfkernels._runtime import compat
from perfkernels._runtime.autograd import first_order_only
from perfkernels._runtime.backend import is_traced, launches_directly
from perfkernels.activation import ops as activation_ops
from perfkernels.activation.reference import codes_within
from perfkernels.quantize.ops import quantize_rows
from perfkernels.switchback._launch import matmul_into
from perfkernels.switchback.linear import (
    Layer,
    as_rows,
    check_layer,
    input_gradient,
    output_dtype,
    project,
    quantize_input,
    quantize_weight,
    weight_gradient,
)

# From this many hidden values on, two more launches add no measurable time to a step.
FEWEST_ELEMENTS_TO_HALVE = 2**27


def switchback_mlp(x: Tensor, first: Layer, second: Layer, approximate: str) -> Tensor:
    rows = as_rows(x, first)
    activation_ops.check_approximate(approximate)
    check_layer(second)
    if (second.weight.shape[1], second.weight.device) != (first.weight.shape[0], x.device):
        raise ValueError(
            f"linear2 takes {second.weight.shape[1]} features on {second.weight.device}, "
            f"but linear1 gives {first.weight.shape[0]} on {x.device}"
        )
    keep = torch.is_grad_enabled() and second.weight.requires_grad and not second.mem_efficient
    out = _Mlp.apply(rows, output_dtype(x, first), approximate, keep, *first, *second)
    return out.view(*x.shape[:-1], second.weight.shape[0])


def _project_in_halves(hidden: Tensor, approximate: str, layer: Layer) -> tuple[Tensor, Tensor, Tensor]:
    """The output, the weight's state and the activation. Only half of the codes exist at any time."""
    weight, weight_state = quantize_weight(layer.weight, layer.vector_wise)
    out, activation = hidden.new_empty((len(hidden), len(weight))), hidden.new_empty(hidden.shape)
    middle = len(hidden) // 32 * 16  # keeps the second half aligned
    for rows in (slice(middle), slice(middle, None)) if middle else (slice(None),):
        codes, state = activation_ops.gelu_quantize_into(activation[rows], hidden[rows], approximate)
        matmul_into(out[rows], codes, weight, state, weight_state, layer.bias)
        del codes
    return out, weight_state, activation


class _Mlp(torch.autograd.Function):
    """Each `del` lowers the peak: tensors of the hidden width are freed before the next is made."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, dtype: torch.dtype, approximate: str, keep_activation: bool, *fields: Any
    ) -> Tensor:
        first, second = Layer(*fields[:5]), Layer(*fields[5:])
        codes, state, kept = quantize_input(x, dtype, first)
        hidden, first_state = project(codes, state, first, dtype)
        del codes
        if keep_activation and launches_directly(hidden) and hidden.numel() >= FEWEST_ELEMENTS_TO_HALVE:
            out, second_state, activation = _project_in_halves(hidden, approximate, second)
        else:
            codes, state, activation = activation_ops.gelu_quantize(hidden, approximate, keep_activation)
            out, second_state = project(codes, state, second, dtype)
        weights = first.weight, first_state, second.weight, second_state
        ctx.save_for_backward(*kept, hidden, activation if keep_activation else None, *weights)
        ctx.settings = approximate, x.dtype, first.vector_wise, second.vector_wise, second.mem_efficient
        return out

    @staticmethod
    @first_order_only
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, x_state, hidden, activation, weight1, state1, weight2, state2 = ctx.saved_tensors
        approximate, x_dtype, vector_wise1, vector_wise2, mem_efficient = ctx.settings
        wants = ctx.needs_input_grad
        is_last_use = not is_traced(dy, hidden) and compat.release_saved_tensors(ctx)
        in_place = launches_directly(hidden, dy)
        dx = dweight1 = dweight2 = None

        if wants[9]:
            activation = activation_ops.gelu(hidden, approximate) if activation is None else activation
            dweight2 = weight_gradient([dy], activation, None, weight2.dtype)
        del activation
        codes, state, dbias2 = quantize_rows(dy, wants[11])
        dhidden = input_gradient(codes, state, weight2, state2, vector_wise2, dy.dtype)
        del codes
        # With mem_efficient, one more pass lets `hidden` be freed before the codes are made.
        if mem_efficient or hidden.shape[1] > WIDEST_QUANTIZED_ROW:
            if in_place:
                activation_ops.gelu_backward_(dhidden, hidden, approximate)
            else:
                dhidden = activation_ops.gelu_backward(dhidden, hidden, approximate, False)
            del hidden
            codes, state, dbias1 = quantize_rows(dhidden, True)
        elif in_place and is_last_use and hidden.is_contiguous():
            state, dbias1 = activation_ops.gelu_backward_quantize_(dhidden, hidden, approximate)
            codes = codes_within(hidden)
        else:
            codes, state, dbias1, dhidden = activation_ops.gelu_backward_quantize(
                dhidden, hidden, approximate, False
            )
            del hidden
        if wants[4]:
            dweight1 = weight_gradient([dhidden], x, x_state, weight1.dtype)
        del dhidden
        if wants[0]:
            dx = input_gradient(codes, state, weight1, state1, vector_wise1, x_dtype)
        first = dweight1, None, dbias1 if wants[6] else None, None, None
        second = dweight2, None, dbias2 if wants[11] else None, None, None
        return dx, None, None, None, *first, *second
