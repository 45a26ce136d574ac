"""Checks, custom ops and dispatch for the modulate family."""

import math
from typing import Any

import torch
from torch import Tensor

from perfkernels._runtime.backend import is_traced, uses_triton
from perfkernels._runtime.checked_calls import CheckedCalls
from perfkernels._runtime.checks import check_eps, check_tensor
from perfkernels._runtime.launch import unit_stride
from perfkernels.modulate import _launch, eager, reference


def fused_modulate(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """`x * (1 + scale) + shift` in one pass over `x`.

    `x` is (B, ..., D). `scale` and `shift` are each (B, D), (D,), or of `x`'s rank with any of the leading
    sizes 1, such as (B, 1, D). The result is contiguous, and has the dtype that torch would promote to.
    """
    return _modulate(x, scale, shift, None)


def layer_norm_modulate(x: Tensor, scale: Tensor, shift: Tensor, eps: float = 1e-6) -> Tensor:
    """`fused_modulate` of `x` after a LayerNorm without weights over its last dimension.

    Under CUDA autocast the result is float32, as that of torch's LayerNorm is.
    """
    check_eps(eps)
    return _modulate(x, scale, shift, float(eps))


_checked_calls = CheckedCalls[_launch.ForwardPlan]()


def _modulate(x: Tensor, scale: Tensor, shift: Tensor, eps: float | None) -> Tensor:
    autocast = eps is not None and torch.is_autocast_enabled("cuda")
    if plan := _checked_calls.find((eps, autocast), x, scale, shift):
        return eager.run(plan, x, scale, shift)

    check_tensor("x", x)
    check_tensor("scale", scale, x.device)
    check_tensor("shift", shift, x.device)
    if x.ndim == 0:
        raise ValueError("x must have at least one dimension")
    rows = x.reshape(_rows_shape(x.shape)), _as_rows("scale", scale, x), _as_rows("shift", shift, x)
    out_dtype = x.dtype
    if (autocast and x.is_cuda) or not out_dtype == scale.dtype == shift.dtype:
        out_dtype = torch.float32

    if not uses_triton(x) or x.numel() == 0:
        return reference.modulate(*rows, eps, out_dtype).contiguous().view(x.shape)
    if is_traced(x, scale, shift):
        return _forward_op(*rows, eps, out_dtype)[0].view(x.shape)
    rows = unit_stride(rows[0]), unit_stride(rows[1]), unit_stride(rows[2])
    plan = _launch.plan_forward(*rows, eps, out_dtype)
    if not all(map(eager.same_memory, rows, (x, scale, shift))):
        return eager.run(plan, *rows).view(x.shape)
    _checked_calls.remember(plan, (eps, autocast), x, scale, shift)
    return eager.run(plan, x, scale, shift)


def _rows_shape(shape: torch.Size) -> tuple[int, int, int]:
    if len(shape) < 3:
        return 1, math.prod(shape[:-1]), shape[-1]
    return shape[0], math.prod(shape[1:-1]), shape[-1]


def _as_rows(name: str, modifier: Tensor, x: Tensor) -> Tensor:
    """As (1, 1, D), (B, 1, D) or (B, T, D), where `x` is seen as (B, T, D)."""
    given, full = modifier.shape, x.shape
    shape = tuple(given)
    if len(shape) in (1, 2) and len(shape) < len(full):
        shape = (*shape[:-1], *[1] * (len(full) - len(shape)), shape[-1])
    fits = len(shape) == len(full) and shape[-1] == full[-1]
    if not fits or any(size != 1 and size != wanted for size, wanted in zip(shape, full, strict=True)):
        raise ValueError(
            f"{name} has shape {tuple(given)}, which does not fit x of shape {tuple(full)}: it must be "
            "(batch, dim), (dim,), or have x's shape with some of the leading sizes 1"
        )
    batch, tokens, dim = _rows_shape(torch.Size(shape))
    if tokens == 1:
        return modifier.reshape(batch, 1, dim)
    return modifier.reshape(shape).expand(full).reshape(_rows_shape(full))


@torch.library.custom_op("perfkernels::modulate", mutates_args=())
def _forward_op(
    x: Tensor, scale: Tensor, shift: Tensor, eps: float | None, out_dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    y, stats = _launch.forward(x, scale, shift, eps, out_dtype, save_stats=True)
    return y, x.new_empty(0, dtype=torch.float32) if stats is None else stats


@_forward_op.register_fake
def _(
    x: Tensor, scale: Tensor, shift: Tensor, eps: float | None, out_dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    stats_shape = (0,) if eps is None else (x.shape[0], x.shape[1], 2)
    return x.new_empty(x.shape, dtype=out_dtype), x.new_empty(stats_shape, dtype=torch.float32)


@torch.library.custom_op("perfkernels::modulate_backward", mutates_args=())
def _backward_op(
    dy: Tensor,
    x: Tensor,
    scale: Tensor,
    stats: Tensor | None,
    shift_shape: list[int],
    shift_dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor]:
    return _launch.backward(dy, x, scale, stats, tuple(shift_shape), shift_dtype)


@_backward_op.register_fake
def _(
    dy: Tensor,
    x: Tensor,
    scale: Tensor,
    stats: Tensor | None,
    shift_shape: list[int],
    shift_dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor]:
    return x.new_empty(x.shape), scale.new_empty(scale.shape), x.new_empty(shift_shape, dtype=shift_dtype)


def _save_for_op(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, scale, shift, eps, _ = inputs
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(x, scale, None if eps is None else output[1])
    ctx.shift_layout = list(shift.shape), shift.dtype


def _differentiate_op(ctx: Any, dy: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return *_backward_op(dy, *ctx.saved_tensors, *ctx.shift_layout), None, None


_forward_op.register_autograd(_differentiate_op, setup_context=_save_for_op)
