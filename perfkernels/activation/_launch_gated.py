"""Allocates outputs and launches the activations between a block's two matmuls. No tensor is empty."""

from typing import Any

import torch
from torch import Tensor

from perfkernels._device.chunking import fewest_warps, looping, values_of_a_thread
from perfkernels._device.host import ROTATION_BLOCK, add_partial_sums, empty_rows, row_by_row, rows_ahead
from perfkernels._runtime.launch import Launch, ceil_div
from perfkernels._runtime.plans import plan_cache
from perfkernels._runtime.target import Feature, target_of
from perfkernels.activation import _configs
from perfkernels.quantize.ops import quantize_rows

_KERNELS = "activation._kernels_gated"
# The 16-bit values of each half of a row that a thread can hold.
_VALUES, _GATED_VALUES = 40, 32
# Column sums take two more arrays as large. With two halves, or with 16 warps, only so many fit in all.
_CROWDED_VALUES = 24
_CONVOLUTION_WARPS, _CONVOLUTION_THREAD_BYTES, _CONVOLUTION_STAGES = 2, 8, 3
# The SiLUs bound the convolution. Each program computes those of two more lines than it owns.
_CONVOLUTION_LINES = 4


def empty_forward(x: Tensor, smoothing: Tensor | None, kind: str, gated: bool) -> tuple[Any, ...]:
    like = x[:, : x.shape[1] // 2] if gated else x
    return (
        (like.new_empty(like.shape), None, None)
        if smoothing is None
        else (None, *empty_rows(like, smoothing))
    )


def activate(x: Tensor, smoothing: Tensor | None, kind: str, gated: bool) -> tuple[Any, ...]:
    x = x.contiguous()
    if smoothing is not None and (launch := _rows_launch(*_layout(x), kind, gated, False)):
        outputs = empty_forward(x, smoothing, kind, gated)
        launch(x, None, None, None, smoothing.contiguous(), *outputs[1:], None)
        return outputs
    y = empty_forward(x, None, kind, gated)[0]
    _blocks_launch(x.shape[0], x.shape[1], kind, gated)(x, None, y, None)
    return (y, None, None) if smoothing is None else (None, *quantize_rows(y, False, smoothing)[:2])


def empty_quantized(dy: Tensor, x: Tensor, smoothing: Tensor | None, *settings: Any) -> tuple[Any, ...]:
    if smoothing is None:
        return None, None, None
    return *empty_rows(x, smoothing), x.new_empty(x.shape[1], dtype=torch.float32) if settings[2] else None


def empty_floats(dy: Tensor, x: Tensor, keeps_y: bool, keeps_dx: bool) -> tuple[Any, ...]:
    return x.new_empty(dy.shape) if keeps_y else None, x.new_empty(x.shape) if keeps_dx else None


def activate_backward(dy: Tensor, x: Tensor, *arguments: Any) -> tuple[Any, ...]:
    y, dx = empty_floats(dy, x, *arguments[4:])
    return y, dx, *_backward_into(y, dx, dy.contiguous(), x.contiguous(), *arguments[:4])


def activate_backward_(dy: Tensor, x: Tensor, *arguments: Any) -> tuple[Any, ...]:
    keeps_y, keeps_dx = arguments[4:]
    return _backward_into(dy if keeps_y else None, x if keeps_dx else None, dy, x, *arguments[:4])


def activate_backward_over_dy(dy: Tensor, x: Tensor, *arguments: Any) -> tuple[Any, ...]:
    keeps_y, keeps_dx = arguments[4:]
    dx = empty_floats(dy, x, False, keeps_dx)[1]
    return dx, *_backward_into(dy if keeps_y else None, dx, dy, x.contiguous(), *arguments[:4])


def gated_convolution(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    y, taps = empty_convolution(x), weight.reshape(x.shape[3], 9).t().contiguous()
    _convolution_launch(y.device, y.element_size(), *y.shape)(x.contiguous(), taps, bias.contiguous(), y)
    return y


def empty_convolution(x: Tensor, *_: Tensor) -> Tensor:
    return x.new_empty((*x.shape[:3], x.shape[3] // 2))


def _backward_into(
    y: Tensor | None,
    dx: Tensor | None,
    dy: Tensor,
    x: Tensor,
    smoothing: Tensor | None,
    kind: str,
    gated: bool,
    sums: bool,
) -> tuple[Any, ...]:
    """The codes of dx, their state, and its column sums."""
    if smoothing is not None and (launch := _rows_launch(*_layout(x), kind, gated, sums)):
        codes, state = empty_rows(x, smoothing)
        partials = state.new_empty((launch.programs, x.shape[1])) if sums else None
        launch(x, dy, y, dx, smoothing.contiguous(), codes, state, partials)
        return codes, state, None if partials is None else add_partial_sums(partials)
    dx = torch.empty_like(x) if dx is None else dx
    _blocks_launch(x.shape[0], x.shape[1], kind, gated)(x, dy, y, dx)
    return (None, None, None) if smoothing is None else quantize_rows(dx, sums, smoothing)


def _layout(x: Tensor) -> tuple[torch.device, int, int, int]:
    return x.device, x.shape[0], x.shape[1], x.element_size()


@plan_cache
def _blocks_launch(rows: int, width: int, kind: str, gated: bool) -> Launch:
    dim, (block, warps) = width // (1 + gated), _configs.block()
    programs = rows * ceil_div(dim, block)
    return Launch(
        f"{_KERNELS}:activate_blocks", programs, warps, KIND=kind, GATED=gated, DIM=dim, BLOCK=block
    )


@plan_cache
def _rows_launch(
    device: torch.device, rows: int, width: int, size: int, kind: str, gated: bool, sums: bool
) -> Launch | None:
    """None where a row does not fit one program's registers, or a half is no whole number of blocks."""
    dim, target = width // (1 + gated), target_of(device)
    most = (_CROWDED_VALUES // 2 if sums else _GATED_VALUES) if gated else _VALUES
    chunks = fewest_warps(dim, most * 2 // size, 16 // size)
    held = values_of_a_thread(dim, chunks) * size // 2
    if dim % ROTATION_BLOCK or held > most or (sums and chunks.warps > 8 and held > _CROWDED_VALUES):
        return None
    if sums:
        is_light = held * (1 + gated) <= 16  # in 128 registers
        chunks = looping(target, chunks, dim, (2 + gated) * size, warps_per_sm=16 if is_light else 8)
    constants = {"KIND": kind, "GATED": gated, "AHEAD": rows_ahead(target, dim)}
    return row_by_row(f"{_KERNELS}:activate_rows", target, rows, dim, chunks, **constants)


@plan_cache
def _convolution_launch(
    device: torch.device, size: int, batch: int, height: int, width: int, dim: int
) -> Launch:
    per_thread = _CONVOLUTION_THREAD_BYTES // size
    block = _CONVOLUTION_WARPS * 32 * per_thread
    return Launch(
        f"{_KERNELS}:gated_convolution",
        batch * ceil_div(height, _CONVOLUTION_LINES) * ceil_div(dim, block),
        _CONVOLUTION_WARPS,
        height=height,
        width=width,
        DIM=dim,
        LINES=_CONVOLUTION_LINES,
        BLOCK=block,
        PER_THREAD=per_thread,
        STAGES=_CONVOLUTION_STAGES,
        HAS_TANH=Feature.TANH in target_of(device).features,
    )
