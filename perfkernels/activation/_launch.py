"""Allocates outputs and launches GELU's kernels. No tensor is empty, and the fused forms take matrices."""

from typing import Any

import torch
from torch import Tensor

from perfkernels._runtime.backend import import_kernels, plan_cache, target_of
from perfkernels._runtime.launch import Launch, ceil_div
from perfkernels.activation import _configs
from perfkernels.quantize._configs import WIDEST_ROW
from perfkernels.quantize._launch import (
    add_partials,
    empty_codes,
    empty_rows,
    empty_state,
    quantize_rows,
    row_by_row,
)
from perfkernels.quantize.reference import ROWWISE


def empty_result(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)


def empty_quantized(x: Tensor, approximate: str, keep: bool) -> tuple[Tensor, Tensor, Tensor]:
    return empty_codes(x), empty_state(x, ROWWISE), x.new_empty(x.shape if keep else 0)


def empty_quantized_gradient(dy: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return *empty_rows(dy, True), empty_result(dy)


def gelu(x: Tensor, approximate: str) -> Tensor:
    y = empty_result(x)
    _elements_launch(x.numel(), approximate)(x.contiguous(), None, y)
    return y


def gelu_backward(dy: Tensor, x: Tensor, approximate: str, overwrite: bool) -> Tensor:
    dy = dy.contiguous()
    dx = dy if overwrite else empty_result(dy)
    _elements_launch(x.numel(), approximate)(x.contiguous(), dy, dx)
    return dx


def gelu_quantize(x: Tensor, approximate: str, keep: bool) -> tuple[Tensor, Tensor, Tensor]:
    y = x.new_empty(x.shape if keep else 0)
    return *gelu_quantize_into(y if keep else None, x, approximate), y


def gelu_quantize_into(y: Tensor | None, x: Tensor, approximate: str) -> tuple[Tensor, Tensor]:
    if x.shape[1] > WIDEST_ROW:
        y = empty_result(x) if y is None else y
        _elements_launch(x.numel(), approximate)(x.contiguous(), None, y)
        return quantize_rows(y, False)[:2]
    codes, state = empty_codes(x), empty_state(x, ROWWISE)
    _rows_launch(x.device, x.shape, approximate, False, x.shape[1])(
        x.contiguous(), None, y, codes, state, None
    )
    return codes, state


def gelu_backward_quantize(
    dy: Tensor, x: Tensor, approximate: str, overwrite: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    if x.shape[1] > WIDEST_ROW:
        dx = gelu_backward(dy, x, approximate, overwrite)
        return *quantize_rows(dx, True), dx
    dy, x = dy.contiguous(), x.contiguous()
    dx = dy if overwrite else empty_result(dy)
    codes = x.view(torch.int8)[:, : x.shape[1]] if overwrite else empty_codes(x)
    state = empty_state(x, ROWWISE)
    launch = _rows_launch(x.device, x.shape, approximate, True, codes.stride(0))
    partials = state.new_empty((launch.programs, x.shape[1]))
    launch(x, dy, dx, codes, state, partials)
    return codes, state, add_partials(partials), dx


def _kernels() -> Any:
    return import_kernels("perfkernels.activation._kernels")


@plan_cache
def _elements_launch(size: int, approximate: str) -> Launch:
    elements, warps = _configs.block()
    programs = ceil_div(size, elements)
    return Launch(
        _kernels().gelu_elements, programs, (size,), warps, TANH=approximate == "tanh", BLOCK=elements
    )


@plan_cache
def _rows_launch(
    device: torch.device, shape: torch.Size, approximate: str, backward: bool, codes_row: int
) -> Launch:
    (rows, dim), target = shape, target_of(device)
    chunks = _configs.row_chunks(target, dim, backward)
    constants = {"TANH": approximate == "tanh", "CODES_ROW": codes_row}
    return row_by_row(_kernels().gelu_quantize_rows, target, rows, dim, chunks, **constants)
