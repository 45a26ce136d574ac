"""Allocates outputs and launches the kernels. Every tensor here is 3-D, and none is empty."""

from typing import Any

import torch
from torch import Tensor

from perfkernels._runtime.backend import import_kernels
from perfkernels._runtime.launch import Launch, common_alignment, next_power_of_2


def forward(
    x: Tensor, scale: Tensor, shift: Tensor, eps: float | None, out_dtype: torch.dtype, save_stats: bool
) -> tuple[Tensor, Tensor | None]:
    """The result, and each row's mean and reciprocal deviation if there are any to save."""
    x, scale, shift = map(_unit_stride, (x, scale, shift))
    y = x.new_empty(x.shape, dtype=out_dtype)
    stats = x.new_empty((*x.shape[:2], 2), dtype=torch.float32) if save_stats and eps is not None else None
    launch = _row_launch("modulate_forward", (x, scale, shift), eps or 0.0, NORM=eps is not None)
    launch(x, scale, shift, y, stats)
    return y, stats


def backward(
    dy: Tensor,
    x: Tensor,
    scale: Tensor,
    stats: Tensor | None,
    shift_shape: torch.Size,
    shift_dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor]:
    x, scale, dy = map(_unit_stride, (x, scale, dy))
    dx, product = x.new_empty(x.shape), x.new_empty(x.shape, dtype=torch.float32)
    _row_launch("modulate_backward", (x, scale, dy))(x, scale, dy, stats, dx, product)
    return dx, _sum_to(product, scale.shape, scale.dtype), _sum_to(dy, shift_shape, shift_dtype)


def _sum_to(values: Tensor, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    axes = [axis for axis in (0, 1) if shape[axis] != values.shape[axis]]
    summed = values.sum(axes, keepdim=True, dtype=torch.float32) if axes else values
    return summed.to(dtype, copy=True, memory_format=torch.contiguous_format)


def _unit_stride(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(2) == 1 else tensor.contiguous()


def _row_launch(name: str, tensors: tuple[Tensor, ...], *scalars: float, **constants: Any) -> Launch:
    batch, tokens, dim = tensors[0].shape
    strides = [0 if t.shape[axis] == 1 else t.stride(axis) for t in tensors for axis in (0, 1)]
    align, block = common_alignment(dim, *strides), next_power_of_2(dim)
    return Launch(
        getattr(import_kernels("perfkernels.modulate._kernels"), name),
        batch * tokens,
        (tokens, *(stride // align for stride in strides), *scalars),
        warps=4 if block <= 4096 else 16,
        DIM=dim,
        ALIGN=align,
        BLOCK_D=block,
        **constants,
    )
