"""Allocates outputs and launches modulate's kernels on one batch of rows. `x` is a matrix, and not empty."""

import torch
from torch import Tensor

from perfkernels._runtime.launch import unit_stride
from perfkernels.modulate._configs import WIDEST_ROW
from perfkernels.modulate._launch import ForwardPlan, backward_launches, forward_launches, plan_forward
from perfkernels.quantize._launch import empty_codes, empty_state, quantize_rows
from perfkernels.quantize.reference import ROWWISE

_VECTOR_STRIDES = (0, 0, 1)


def empty_normalized(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, out_dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape, dtype=out_dtype), _empty_stats(x)


def empty_quantized(x: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    return empty_codes(x), empty_state(x, ROWWISE), _empty_stats(x)


def empty_gradients(
    dy: Tensor, x: Tensor, stats: Tensor, weight: Tensor | None, bias: Tensor | None, recompute: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    dweight, dbias = (
        x.new_empty(0) if given is None else given.new_empty(given.shape) for given in (weight, bias)
    )
    return x.new_empty(x.shape), dweight, dbias, dy.new_empty(x.shape if recompute else 0)


def normalize(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, out_dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    y, stats = empty_normalized(x, weight, bias, eps, out_dtype)
    _forward(x, weight, bias, eps, y, stats, None)
    return y, stats


def plan_normalize(
    x: Tensor, weight: Tensor, bias: Tensor, eps: float, out_dtype: torch.dtype
) -> ForwardPlan:
    """For contiguous tensors. `x` may have any rank."""
    rows, weight, bias = (tensor.view(1, -1, x.shape[-1]) for tensor in (x, weight, bias))
    return plan_forward(rows, weight, bias, eps, out_dtype, affine=True)


def normalize_quantize(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    if x.shape[1] > WIDEST_ROW:
        y, stats = normalize(x, weight, bias, eps, torch.float32)
        return *quantize_rows(y, False)[:2], stats
    codes, state, stats = empty_quantized(x)
    _forward(x, weight, bias, eps, codes, stats, state)
    return codes, state, stats


def gradients(
    dy: Tensor, x: Tensor, stats: Tensor, weight: Tensor | None, bias: Tensor | None, recompute: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    dx, dweight, dbias, y = empty_gradients(dy, x, stats, weight, bias, recompute)
    dy, x, stats, weight, bias = (
        unit_stride(dy),
        unit_stride(x),
        stats.contiguous(),
        _dense(weight),
        _dense(bias),
    )
    vector = (1, 1, x.shape[1])
    plan = backward_launches(
        x.device,
        True,
        (1, *x.shape),
        (0, *x.stride()),
        vector,
        _VECTOR_STRIDES,
        (0, *dy.stride()),
        vector,
        True,
    )
    means = partials = None
    if plan.means:
        means = torch.empty_like(stats)
        plan.means(x, weight, dy, stats, means)
    if weight is not None or bias is not None:
        partials = stats.new_empty(plan.partials_size)
    plan.gradients(
        x, weight, dy, stats, means, dx, None, partials, *((bias, y) if recompute else (None, None))
    )
    if plan.sums and partials is not None:
        # The kernel writes both sums, so an absent one needs somewhere to go.
        plan.sums(partials, *(out if out.numel() else stats.new_empty(vector) for out in (dweight, dbias)))
    return dx, dweight, dbias, y


def _forward(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    y: Tensor,
    stats: Tensor,
    state: Tensor | None,
) -> None:
    x = unit_stride(x)
    vector = (1, 1, x.shape[1]), _VECTOR_STRIDES
    rows, statistics = forward_launches(
        x.device, eps, (1, *x.shape), (0, *x.stride()), *vector, *vector, True
    )
    if statistics:
        statistics(x, stats)
    rows(x, _dense(weight), _dense(bias), y, stats, state)


def _empty_stats(x: Tensor) -> Tensor:
    return x.new_empty((x.shape[0], 2), dtype=torch.float32)


def _dense(vector: Tensor | None) -> Tensor | None:
    return None if vector is None else vector.contiguous()
