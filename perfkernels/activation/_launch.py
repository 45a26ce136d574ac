"""Allocates outputs and launches GELU's kernels. No tensor is empty, and the fused forms take matrices."""

import torch
from torch import Tensor

from perfkernels._device.host import (
    WIDEST_QUANTIZED_ROW,
    add_partial_sums,
    codes_width,
    empty_rows,
    row_by_row,
)
from perfkernels._runtime.launch import Launch, ceil_div, dense
from perfkernels._runtime.plans import plan_cache
from perfkernels._runtime.target import target_of
from perfkernels.activation import _configs, reference
from perfkernels.quantize.ops import quantize_rows


def gelu(x: Tensor, approximate: str, *_: bool) -> Tensor:
    return _elements(x, None, x.new_empty(x.shape), approximate)


def gelu_backward(dy: Tensor, x: Tensor, approximate: str, *_: bool) -> Tensor:
    return _elements(x, dy.contiguous(), dy.new_empty(dy.shape), approximate)


def gelu_backward_(dy: Tensor, x: Tensor, approximate: str) -> None:
    _elements(x, dy, dy, approximate)


def gelu_quantize(
    x: Tensor, approximate: str, keep: bool, smoothing: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor | None]:
    y = x.new_empty(x.shape) if keep else None
    return *gelu_quantize_into(y, x, approximate, smoothing), y


def gelu_quantize_into(
    y: Tensor | None, x: Tensor, approximate: str, smoothing: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    if x.shape[1] > WIDEST_QUANTIZED_ROW:
        y = _elements(x, None, x.new_empty(x.shape) if y is None else y, approximate)
        return quantize_rows(y, False, smoothing)[:2]
    codes, state = empty_rows(x, smoothing)
    launch = _rows_launch(x.device, x.shape, approximate, False, smoothing is not None, codes.shape[1])
    launch(x.contiguous(), None, y, codes, state, None, dense(smoothing))
    return codes, state


def gelu_backward_quantize(
    dy: Tensor, x: Tensor, approximate: str, _: bool, smoothing: Tensor | None = None
) -> tuple[Tensor, ...]:
    if x.shape[1] > WIDEST_QUANTIZED_ROW:
        dx = gelu_backward(dy, x, approximate)
        return *quantize_rows(dx, True, smoothing), dx
    dx, codes = (
        dy.new_empty(dy.shape),
        x.new_empty((x.shape[0], codes_width(x.shape[1], smoothing)), dtype=torch.int8),
    )
    return codes, *_backward_into(dx, codes, dy.contiguous(), x.contiguous(), approximate, smoothing), dx


def has_room_for_codes(x: Tensor, smoothing: Tensor | None) -> bool:
    return x.is_contiguous() and codes_width(x.shape[1], smoothing) == x.shape[1] <= WIDEST_QUANTIZED_ROW


def gelu_backward_quantize_(
    dy: Tensor, x: Tensor, approximate: str, smoothing: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    if not has_room_for_codes(x, smoothing):
        raise ValueError(f"x has {x.shape[1]} columns, which cannot be quantized in place")
    return _backward_into(dy, reference.codes_within(x), dy, x, approximate, smoothing)


def _backward_into(
    dx: Tensor, codes: Tensor, dy: Tensor, x: Tensor, approximate: str, smoothing: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The state and the column sums."""
    launch = _rows_launch(x.device, x.shape, approximate, True, smoothing is not None, codes.stride(0))
    state = x.new_empty(x.shape[0], dtype=torch.float32)
    partials = state.new_empty((launch.programs, x.shape[1]))
    launch(x, dy, dx, codes, state, partials, dense(smoothing))
    return state, add_partial_sums(partials)


def _elements(x: Tensor, dy: Tensor | None, out: Tensor, approximate: str) -> Tensor:
    _elements_launch(x.numel(), approximate)(x.contiguous(), dy, out)
    return out


@plan_cache
def _elements_launch(size: int, approximate: str) -> Launch:
    elements, warps = _configs.block()
    kernel, programs = "activation._kernels:gelu_elements", ceil_div(size, elements)
    return Launch(kernel, programs, warps, size=size, TANH=approximate == "tanh", BLOCK=elements)


@plan_cache
def _rows_launch(
    device: torch.device,
    shape: torch.Size,
    approximate: str,
    backward: bool,
    rotates: bool,
    codes_stride: int,
) -> Launch:
    (rows, dim), target = shape, target_of(device)
    kernel, chunks = (
        "activation._kernels:gelu_quantize_rows",
        _configs.row_chunks(target, dim, backward, rotates),
    )
    return row_by_row(
        kernel, target, rows, dim, chunks, TANH=approximate == "tanh", CODES_STRIDE=codes_stride
    )
