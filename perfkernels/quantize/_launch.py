"""Allocates outputs and launches the quantizers. Every `x` here is a matrix that is not empty."""

from typing import Any

import torch
from torch import Tensor

from perfkernels._runtime.backend import Target, import_kernels, plan_cache, target_of
from perfkernels._runtime.launch import Launch, ceil_div, common_alignment, next_power_of_2, unit_stride
from perfkernels.quantize import _configs
from perfkernels.quantize.reference import COLUMNWISE, GLOBAL, ROWWISE

Layout = tuple[torch.device, int, int, int]
"""The device, rows, width and row stride."""


def empty_state(x: Tensor, scope: int) -> Tensor:
    return x.new_empty({GLOBAL: 1, ROWWISE: x.shape[0], COLUMNWISE: x.shape[1]}[scope], dtype=torch.float32)


def empty_codes(
    x: Tensor, state: Tensor | None = None, scope: int = ROWWISE, transpose: bool = False
) -> Tensor:
    return x.new_empty(x.shape[::-1] if transpose else x.shape, dtype=torch.int8)


def empty_rows(x: Tensor, sum_columns: bool) -> tuple[Tensor, Tensor, Tensor]:
    state = empty_state(x, ROWWISE)
    return empty_codes(x), state, state.new_empty(x.shape[1] if sum_columns else 0)


def empty_columns(x: Tensor) -> tuple[Tensor, Tensor]:
    return empty_codes(x, transpose=True), empty_state(x, COLUMNWISE)


def empty_cast(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    return empty_codes(x), empty_state(x, ROWWISE), x.new_empty(x.shape, dtype=dtype)


def empty_joined(a: Tensor, b: Tensor, c: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    state, width = empty_state(a, ROWWISE), 3 * a.shape[1]
    return a.new_empty((a.shape[0], width), dtype=torch.int8), state, state.new_empty(width)


def empty_dequantized(x: Tensor, state: Tensor, out_dtype: torch.dtype) -> Tensor:
    return x.new_empty(x.shape, dtype=out_dtype)


def absmax(x: Tensor, scope: int) -> Tensor:
    x, state = unit_stride(x), empty_state(x, scope).zero_()
    _absmax_launch(_layout(x), scope)(x, state)
    return state


def codes(x: Tensor, state: Tensor, scope: int, transpose: bool) -> Tensor:
    x, result = unit_stride(x), empty_codes(x, transpose=transpose)
    _codes_launch(_layout(x), scope, transpose)(x, state.contiguous(), result)
    return result


def quantize_columns(x: Tensor) -> tuple[Tensor, Tensor]:
    """The transposed codes, and the state."""
    x, width = unit_stride(x), x.shape[1]
    plan = None if x.data_ptr() % 16 else _columns_plan(_layout(x), x.dtype.itemsize)
    if plan is None:
        state = absmax(x, COLUMNWISE)
        return codes(x, state, COLUMNWISE, True), state
    launch, counters = plan
    state_and_counters = x.new_zeros(width + counters, dtype=torch.float32)
    result = empty_codes(x, transpose=True)
    launch(x, state_and_counters, result)
    return result, state_and_counters[:width]


def quantize_rows(x: Tensor, sum_columns: bool) -> tuple[Tensor, Tensor, Tensor]:
    x = unit_stride(x)
    if x.shape[1] > _configs.WIDEST_ROW:
        state = absmax(x, ROWWISE)
        sums = x.sum(0, dtype=torch.float32) if sum_columns else state.new_empty(0)
        return codes(x, state, ROWWISE, False), state, sums
    launch = _rows_launch(_layout(x), sum_columns)
    result, state = empty_codes(x), empty_state(x, ROWWISE)
    partials = state.new_empty((launch.programs, x.shape[1])) if sum_columns else None
    launch(x, result, state, partials, None)
    return result, state, state.new_empty(0) if partials is None else add_partials(partials)


def cast_and_quantize(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    x = unit_stride(x)
    result, state, cast = empty_cast(x, dtype)
    if x.shape[1] > _configs.WIDEST_ROW:
        return *quantize_rows(cast.copy_(x), False)[:2], cast
    _rows_launch(_layout(x), False)(x, result, state, None, cast)
    return result, state, cast


def quantize_joined(a: Tensor, b: Tensor, c: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    rows, dim = a.shape
    if 3 * dim > _configs.WIDEST_ROW:
        return quantize_rows(torch.cat((a, b, c), 1), True)
    launch = _joined_launch(a.device, rows, dim)
    result, state = a.new_empty((rows, 3 * dim), dtype=torch.int8), empty_state(a, ROWWISE)
    partials = state.new_empty((launch.programs, 3 * dim))
    launch(a.contiguous(), b.contiguous(), c.contiguous(), result, state, partials)
    return result, state, add_partials(partials)


def add_partials(partials: Tensor) -> Tensor:
    """`partials.sum(0)`, in a third of the time."""
    sums = partials.new_empty(partials.shape[1])
    _sums_launch(partials.device, *partials.shape)(partials, sums)
    return sums


def dequantize_rows(x: Tensor, state: Tensor, out_dtype: torch.dtype) -> Tensor:
    x, result = unit_stride(x), empty_dequantized(x, state, out_dtype)
    _dequantize_launch(_layout(x))(x, state.contiguous(), result)
    return result


def _kernels() -> Any:
    return import_kernels("perfkernels.quantize._kernels")


def _fused_kernels() -> Any:
    return import_kernels("perfkernels.quantize._kernels_fused")


def _layout(x: Tensor) -> Layout:
    rows, width = x.shape
    return x.device, rows, width, x.stride(0) if rows > 1 else width


@plan_cache
def _rows_launch(layout: Layout, sum_columns: bool) -> Launch:
    device, rows, dim, stride = layout
    target, align = target_of(device), common_alignment(dim, stride)
    tile = _configs.row_tile(target, dim, sum_columns)
    tiles = ceil_div(rows, tile.rows)
    return Launch(
        _kernels().quantize_rows,
        min(tiles, target.multiprocessors * tile.programs_per_sm or tiles),
        (rows, stride // align, tiles),
        tile.warps,
        DIM=dim,
        ALIGN=align,
        BLOCK_R=tile.rows,
        BLOCK_D=next_power_of_2(max(dim, 16)),
        STAGES=tile.stages,
    )


def row_by_row(
    kernel: Any, target: Target, rows: int, dim: int, tile: _configs.Chunks, **constants: Any
) -> Launch:
    """Of a kernel that holds one contiguous row at a time, as chunks."""
    programs = min(rows, target.multiprocessors * tile.programs_per_sm or rows)
    constants |= {"CHUNK": tile.warps * 32 * tile.per_thread, "PER_THREAD": tile.per_thread}
    return Launch(kernel, programs, (rows,), tile.warps, DIM=dim, STAGES=tile.stages, **constants)


@plan_cache
def _joined_launch(device: torch.device, rows: int, dim: int) -> Launch:
    target = target_of(device)
    return row_by_row(
        _fused_kernels().quantize_joined, target, rows, dim, _configs.joined_chunks(target, dim)
    )


@plan_cache
def _sums_launch(device: torch.device, parts: int, dim: int) -> Launch:
    target = target_of(device)
    tile = _configs.sums_tile(target, dim)
    return Launch(
        _fused_kernels().column_sums,
        ceil_div(dim, tile.columns),
        (parts,),
        tile.warps,
        DIM=dim,
        BLOCK_P=tile.rows,
        BLOCK_D=tile.columns,
        EARLY=target.has_hopper_features,
    )


@plan_cache
def _absmax_launch(layout: Layout, scope: int) -> Launch:
    tile = _configs.absmax_tile(scope == COLUMNWISE)
    return _tiled(_kernels().absmax_tiles, layout, tile, SCOPE=scope, STEPS=tile.steps)


@plan_cache
def _codes_launch(layout: Layout, scope: int, transpose: bool) -> Launch:
    row_align = 16 if transpose and layout[1] % 16 == 0 else 1
    tile = _configs.codes_tile(transpose, row_align > 1)
    return _tiled(
        _kernels().quantize_tiles, layout, tile, ROW_ALIGN=row_align, SCOPE=scope, TRANSPOSE=transpose
    )


@plan_cache
def _columns_plan(layout: Layout, itemsize: int) -> tuple[Launch, int] | None:
    """The one-pass launch, and the room for its counters.

    None where it could not move whole words, or a strip has more tiles than the card is sure to hold.
    """
    device, rows, width, stride = layout
    target, tile = target_of(device), _configs.columns_tile(itemsize)
    if not target.has_hopper_features or ceil_div(rows, tile.rows) > target.multiprocessors:
        return None
    kernels = import_kernels("perfkernels.quantize._kernels_hopper")
    if rows % kernels.RUN.value or common_alignment(width, stride) < 4:
        return None
    launch = _tiled(
        kernels.quantize_columns,
        layout,
        tile,
        ceil_div(_configs.PREFETCH_BYTES, rows * tile.columns * itemsize),
        ROW_ALIGN=kernels.RUN.value,
        PATIENCE=_configs.PATIENCE,
        EARLY=True,
    )
    launch.options["maxnreg"] = _configs.COLUMNS_REGISTERS
    return launch, ceil_div(width, tile.columns) * kernels.COUNTER_STRIDE.value


@plan_cache
def _dequantize_launch(layout: Layout) -> Launch:
    return _tiled(_kernels().dequantize_tiles, layout, _configs.codes_tile(False))


def _tiled(kernel: Any, layout: Layout, tile: _configs.Tile, *scalars: int, **constants: Any) -> Launch:
    _, rows, width, stride = layout
    align = common_alignment(width, stride)
    return Launch(
        kernel,
        ceil_div(rows, tile.rows * tile.steps) * ceil_div(width, tile.columns),
        (rows // constants.get("ROW_ALIGN", 1), width // align, stride // align, *scalars),
        tile.warps,
        ALIGN=align,
        BLOCK_R=tile.rows,
        BLOCK_D=tile.columns,
        **constants,
    )
