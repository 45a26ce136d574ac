"""Runs a plan outside torch.compile. Small calls wait for the host, so every line here counts."""

from typing import Any

import torch
from torch import Tensor

from perfkernels._runtime.autograd import first_order_only, quick_apply
from perfkernels._runtime.launch import unit_stride
from perfkernels.modulate._launch import ForwardPlan, plan_backward


def run(plan: ForwardPlan, x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    if (x.requires_grad or scale.requires_grad or shift.requires_grad) and torch.is_grad_enabled():
        return _apply(x, scale, shift, plan)
    return plan.run(x, scale, shift, False)[0]


def same_memory(view: Tensor, tensor: Tensor) -> bool:
    return view.data_ptr() == tensor.data_ptr() and view.numel() == tensor.numel()


class _Modulate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor, shift: Tensor, plan: ForwardPlan) -> Tensor:
        y, stats = plan.run(x, scale, shift, True)
        ctx.save_for_backward(x, scale, stats)
        ctx.layout = plan, shift.shape, shift.dtype
        return y

    @staticmethod
    @first_order_only
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, scale, stats = ctx.saved_tensors
        forward, *shift_layout = ctx.layout
        # Hooks on saved tensors may hand them back with other strides.
        key = dy.stride(), x.stride(), scale.stride()
        if plan := forward.backward_plans.get(key):
            return *plan.run(dy, x, scale, stats, *shift_layout), None

        x_rows, scale_rows, shift_rows = forward.shapes
        rows = [unit_stride(t) for t in (dy.reshape(x_rows), x.reshape(x_rows), scale.reshape(scale_rows))]
        plan = plan_backward(rows[0], rows[1], rows[2], stats is not None, shift_rows, forward.affine)
        if all(map(same_memory, rows, (dy, x, scale))):
            forward.backward_plans[key] = plan
        dx, dscale, dshift = plan.run(rows[0], rows[1], rows[2], stats, *shift_layout)
        return dx.view(x.shape), dscale.view(scale.shape), dshift, None


_apply = quick_apply(_Modulate)
