"""Two SwitchBack layers around a GELU, whose passes also quantize and sum the bias gradient."""

from typing import Any

import torch
from torch import Tensor

from perfkernels._runtime.autograd import first_order_only
from perfkernels._runtime.backend import is_traced, uses_triton
from perfkernels.activation.ops import (
    check_approximate,
    gelu_backward,
    gelu_backward_quantize,
    gelu_forward,
    gelu_quantize,
)
from perfkernels.quantize.ops import quantize_rows
from perfkernels.switchback import _launch_layer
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


def switchback_mlp(x: Tensor, first: Layer, second: Layer, approximate: str) -> Tensor:
    rows = as_rows(x, first)
    check_approximate(approximate)
    check_layer(second)
    if (second.weight.shape[1], second.weight.device) != (first.weight.shape[0], x.device):
        raise ValueError(
            f"linear2 takes {second.weight.shape[1]} features on {second.weight.device}, "
            f"but linear1 gives {first.weight.shape[0]} on {x.device}"
        )
    keep = torch.is_grad_enabled() and second.weight.requires_grad and not second.mem_efficient
    out = _Mlp.apply(rows, output_dtype(x, first), approximate, keep, *first, *second)
    return out.view(*x.shape[:-1], second.weight.shape[0])


def _is_worth_halving(hidden: Tensor) -> bool:
    return uses_triton(hidden) and not is_traced(hidden) and hidden.numel() >= _launch_layer.FEWEST_ELEMENTS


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
        if keep_activation and _is_worth_halving(hidden):
            weight, second_state = quantize_weight(second.weight, second.vector_wise)
            out, activation = _launch_layer.gelu_and_project(
                hidden, approximate, weight, second_state, second.bias
            )
        else:
            codes, state, activation = gelu_quantize(hidden, approximate, keep_activation)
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
        eager = not is_traced(dy, hidden)
        if eager:
            ctx.maybe_clear_saved_tensors()  # or they would stay until this returns
        dx = dweight1 = dweight2 = None

        if wants[9]:
            activation = gelu_forward(hidden, approximate) if activation is None else activation
            dweight2 = weight_gradient([dy], activation, None, weight2.dtype)
        del activation
        codes, state, dbias2 = quantize_rows(dy, wants[11])
        dhidden = input_gradient(codes, state, weight2, state2, vector_wise2, dy.dtype)
        del codes
        if mem_efficient:  # one more pass, so that the codes are made after `hidden` is freed
            dhidden = gelu_backward(dhidden, hidden, approximate, eager)
            del hidden
            codes, state, dbias1 = quantize_rows(dhidden, True)
        else:
            last_use = eager and not torch._C._autograd._get_current_graph_task_keep_graph()
            codes, state, dbias1, dhidden = gelu_backward_quantize(dhidden, hidden, approximate, last_use)
            del hidden
        if wants[4]:
            dweight1 = weight_gradient([dhidden], x, x_state, weight1.dtype)
        del dhidden
        if wants[0]:
            dx = input_gradient(codes, state, weight1, state1, vector_wise1, x_dtype)
        first = dweight1, None, dbias1 if wants[6] else None, None, None
        second = dweight2, None, dbias2 if wants[11] else None, None, None
        return dx, None, None, None, *first, *second
