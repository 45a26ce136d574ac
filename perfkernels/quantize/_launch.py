"""Allocates outputs and launches the quantizers. Every `x` here is a matrix that is not empty."""

import functools
import itertools
from typing import Any

import torch
from torch import Tensor

from perfkernels._device.host import (
    ROTATION_BLOCK,
    WIDEST_QUANTIZED_ROW,
    add_partial_sums,
    codes_width,
    empty_rows,
    row_by_row,
)
from perfkernels._runtime.launch import (
    Launch,
    ceil_div,
    common_alignment,
    dense,
    next_power_of_2,
    unit_stride,
)
from perfkernels._runtime.plans import plan_cache
from perfkernels._runtime.target import target_of
from perfkernels.quantize import _configs
from perfkernels.quantize.reference import COLUMNWISE, GLOBAL, LEAST_SMOOTHING, ROWWISE, WEIGHTED_ROW_ALIGN

Layout = tuple[torch.device, int, int, int]
"""The device, rows, width and row stride."""

Starts = tuple[int, int]
"""The rows at which the second and the third matrix of a stack begin."""

# The one-pass column quantizer writes 8 codes at a time, and gives each counter a cache line to be polled in.
_COLUMNS_ROW_ALIGN, _COUNTER_STRIDE = 8, 32
_BY_PROGRAM = 3  # a scope of `absmax_tiles`, after those of the reference


def empty_state(x: Tensor, scope: int) -> Tensor:
    return x.new_empty({GLOBAL: 1, ROWWISE: x.shape[0], COLUMNWISE: x.shape[1]}[scope], dtype=torch.float32)


def empty_codes(x: Tensor, transpose: bool) -> Tensor:
    return x.new_empty(x.shape[::-1] if transpose else x.shape, dtype=torch.int8)


def absmax(x: Tensor, scope: int, factors: Tensor | None = None, inverse: bool = False) -> Tensor:
    x, state = unit_stride(x), empty_state(x, scope).zero_()
    _absmax_launch(_layout(x), scope, inverse)(x, state, factors)
    return state


def codes(x: Tensor, state: Tensor, scope: int, transpose: bool) -> Tensor:
    x, result = unit_stride(x), empty_codes(x, transpose)
    row_align = 16 if transpose and x.shape[0] % 16 == 0 else 1
    _codes_launch(_layout(x), scope, transpose, row_align, False)(x, state.contiguous(), result, None)
    return result


def quantize_whole(x: Tensor) -> tuple[Tensor, Tensor]:
    x = unit_stride(x)
    find_maxima = _absmax_launch(_layout(x), _BY_PROGRAM, False)
    if find_maxima.programs > _configs.MOST_MAXIMA:
        state = absmax(x, GLOBAL)
        return codes(x, state, GLOBAL, False), state
    result, state = empty_codes(x, False), empty_state(x, GLOBAL)
    maxima = state.new_empty(find_maxima.programs)
    find_maxima(x, maxima, None)
    _by_maxima_launch(_layout(x), find_maxima.programs)(x, maxima, result, state)
    return result, state


def empty_weighted_columns(x: Tensor, *_: Tensor) -> Tensor:
    rows = ceil_div(x.shape[0], WEIGHTED_ROW_ALIGN) * WEIGHTED_ROW_ALIGN
    return x.new_empty((x.shape[1], rows), dtype=torch.int8)


def quantize_weighted_columns(x: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    x, weights, result = unit_stride(x), weights.contiguous(), empty_weighted_columns(x)
    state = absmax(x, COLUMNWISE, weights)
    _codes_launch(_layout(x), COLUMNWISE, True, WEIGHTED_ROW_ALIGN, False)(x, state, result, weights)
    return result, state


def quantize_columns(x: Tensor) -> tuple[Tensor, Tensor]:
    x, width = unit_stride(x), x.shape[1]
    if plan := None if x.data_ptr() % 16 else _columns_plan(_layout(x), x.dtype.itemsize):
        launch, counters = plan
        state_and_counters = x.new_zeros(width + counters, dtype=torch.float32)
        result = empty_codes(x, True)
        launch(x, state_and_counters, result)
        return result, state_and_counters[:width]
    state = absmax(x, COLUMNWISE)
    return codes(x, state, COLUMNWISE, True), state


def quantize_rows(
    x: Tensor,
    sum_columns: bool,
    smoothing: Tensor | None = None,
    inverse: bool = False,
    sums_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    if inverse and smoothing is not None and not sum_columns and x.stride(0) == 1 < x.stride(1):
        return *quantize_transposed(x.t(), None, None, smoothing), None
    x, smoothing, sums_dtype = unit_stride(x), dense(smoothing), sums_dtype or torch.float32
    if x.shape[1] > WIDEST_QUANTIZED_ROW:
        result, state = empty_rows(x, smoothing)[0], absmax(x, ROWWISE, smoothing, inverse)
        _codes_launch(_layout(x), ROWWISE, False, 1, inverse)(x, state, result, smoothing)
        return result, state, x.sum(0, dtype=torch.float32).to(sums_dtype) if sum_columns else None
    result, state = empty_rows(x, smoothing)
    launch = _rows_launch(_layout(x), sum_columns, smoothing is not None, inverse)
    partials = state.new_empty((launch.programs, x.shape[1])) if sum_columns else None
    launch(x, result, state, partials, None, smoothing, None, None)
    return result, state, None if partials is None else add_partial_sums(partials, sums_dtype)


def cast_and_quantize(
    x: Tensor, dtype: torch.dtype, smoothing: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    x, cast = unit_stride(x), x.new_empty(x.shape, dtype=dtype)
    if x.shape[1] > WIDEST_QUANTIZED_ROW:
        return *quantize_rows(cast.copy_(x), False, smoothing)[:2], cast
    result, state = empty_rows(x, smoothing)
    _rows_launch(_layout(x), False, smoothing is not None, False)(
        x, result, state, None, cast, dense(smoothing), None, None
    )
    return result, state, cast


def quantize_joined(
    a: Tensor, b: Tensor, c: Tensor, smoothing: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor | None]:
    rows, dim = a.shape
    if 3 * dim > WIDEST_QUANTIZED_ROW or codes_width(dim, smoothing) > dim:
        return quantize_rows(torch.cat((a, b, c), 1), True, smoothing)
    launch = _joined_launch(a.device, rows, dim, smoothing is not None)
    result, state = empty_rows(a, smoothing, 3)
    partials = state.new_empty((launch.programs, 3 * dim))
    launch(a.contiguous(), b.contiguous(), c.contiguous(), result, state, partials, dense(smoothing))
    return result, state, add_partial_sums(partials)


def smoothing(weight: Tensor) -> Tensor:
    return _smoothing(*_stack(weight))


def quantize_stacked(*weights: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    (first, *rest), layout, starts = stack = _stack(*weights)
    factors = _smoothing(*stack)
    if layout[2] > WIDEST_QUANTIZED_ROW:
        present = [part for part in rest if part is not None]
        whole = torch.cat([first, *present]) if present else first
        return *quantize_rows(whole, False, factors[: layout[2]], True)[:2], factors
    result, state = empty_rows(first[:1].expand(layout[1], -1), factors)
    _rows_launch(layout, False, True, True, starts)(first, result, state, None, None, factors, *rest)
    return result, state, factors


def empty_transposed(first: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    smoothing = rest[-1]
    return empty_rows(first.t()[:, :1].expand(-1, smoothing.shape[0]), smoothing)


def quantize_transposed(*arguments: Any) -> tuple[Tensor, Tensor]:
    parts, layout, starts = _stack(*arguments[:3], unit=ROTATION_BLOCK)
    find_maxima, quantize, maxima_size = _transposed_launches(layout, starts)
    (result, state), smoothing = empty_transposed(*arguments), arguments[3].contiguous()
    maxima = state.new_empty(maxima_size)
    find_maxima(*parts, smoothing, maxima)
    quantize(*parts, smoothing, maxima, result, state)
    return result, state


def _stack(*matrices: Tensor | None, unit: int = 1) -> tuple[tuple[Any, ...], Layout, Starts]:
    """Three matrices or Nones, which a kernel reads as one.

    They are copied only if their layouts differ, or if one would not start on a multiple of `unit` rows.
    """
    parts = [unit_stride(matrix) for matrix in matrices if matrix is not None]
    if len({(part.dtype, _layout(part)[3]) for part in parts}) > 1 or any(len(p) % unit for p in parts[:-1]):
        parts = [torch.cat(parts)]
    (device, _, width, stride), ends = _layout(parts[0]), list(itertools.accumulate(map(len, parts)))
    second, third = (*ends[:-1], 0, 0)[:2]
    return (*parts, None, None)[:3], (device, ends[-1], width, stride), (second, third)


def _smoothing(parts: tuple[Any, ...], layout: Layout, starts: Starts) -> Tensor:
    add_squares, finish, partials_size = _smoothing_launches(layout, starts)
    partials = parts[0].new_empty(partials_size, dtype=torch.float32)
    result = partials.new_empty(layout[1] + layout[2])
    add_squares(*parts, partials)
    finish(partials, result)
    return result


def empty_unrotated(
    x: Tensor, state: Tensor | None, smoothing: Tensor, inverse: bool, transpose: bool, out_dtype: torch.dtype
) -> Tensor:
    shape = x.shape[0], smoothing.shape[0]
    return x.new_empty(shape[::-1] if transpose else shape, dtype=out_dtype)


def unrotate(
    x: Tensor, state: Tensor | None, smoothing: Tensor, inverse: bool, transpose: bool, out_dtype: torch.dtype
) -> Tensor:
    x, result = unit_stride(x), empty_unrotated(x, state, smoothing, inverse, transpose, out_dtype)
    launch = _unrotate_launch((x.device, x.shape[0], smoothing.shape[0], x.stride(0)), transpose, inverse)
    launch(x, dense(state), dense(smoothing), result)
    return result


def dequantize_rows(x: Tensor, state: Tensor, out_dtype: torch.dtype) -> Tensor:
    x, result = unit_stride(x), x.new_empty(x.shape, dtype=out_dtype)
    _dequantize_launch(_layout(x))(x, state.contiguous(), result)
    return result


def _layout(x: Tensor) -> Layout:
    rows, width = x.shape
    return x.device, rows, width, x.stride(0) if rows > 1 else width


@plan_cache
def _rows_launch(
    layout: Layout, sum_columns: bool, rotates: bool, inverse: bool, starts: Starts = (0, 0)
) -> Launch:
    device, rows, dim, stride = layout
    target, align = target_of(device), common_alignment(dim, stride)
    tile = _configs.row_tile(target, dim, sum_columns, rotates)
    tiles = ceil_div(rows, tile.rows)
    return Launch(
        "quantize._kernels:quantize_rows",
        min(tiles, target.multiprocessors * tile.programs_per_sm or tiles),
        tile.warps,
        rows=rows,
        stride=stride // align,
        tiles=tiles,
        DIM=dim,
        ALIGN=align,
        BLOCK_R=tile.rows,
        BLOCK_D=_configs.row_chunk(tile, dim, rotates),
        STAGES=tile.stages,
        INVERSE=inverse,
        SECOND=starts[0],
        THIRD=starts[1],
        PDL=target.has_pdl,
    )


@plan_cache
def _joined_launch(device: torch.device, rows: int, dim: int, rotates: bool) -> Launch:
    target = target_of(device)
    chunks = _configs.joined_chunks(target, dim, rotates)
    return row_by_row("quantize._kernels:quantize_joined", target, rows, dim, chunks)


@plan_cache
def _absmax_launch(layout: Layout, scope: int, inverse: bool) -> Launch:
    tile = _configs.absmax_tile(scope == COLUMNWISE)
    return _tiled("quantize._kernels:absmax_tiles", layout, tile, SCOPE=scope, INVERSE=inverse)


@plan_cache
def _codes_launch(layout: Layout, scope: int, transpose: bool, row_align: int, inverse: bool) -> Launch:
    tile = _configs.codes_tile(transpose, row_align > 1)
    constants = {"SCOPE": scope, "TRANSPOSE": transpose, "INVERSE": inverse}
    return _tiled("quantize._kernels:quantize_tiles", layout, tile, row_align, **constants)


@plan_cache
def _by_maxima_launch(layout: Layout, parts: int) -> Launch:
    tile = _configs.codes_tile(False)
    return _tiled(
        "quantize._kernels:quantize_by_maxima", layout, tile, parts=parts, BLOCK_P=_configs.MOST_MAXIMA
    )


@plan_cache
def _unrotate_launch(layout: Layout, transpose: bool, inverse: bool) -> Launch:
    tile, row_align = _configs.copy_tile(transpose), common_alignment(layout[1]) if transpose else 1
    return _tiled(
        "quantize._kernels:unrotate_tiles", layout, tile, row_align, TRANSPOSE=transpose, INVERSE=inverse
    )


@plan_cache
def _transposed_launches(layout: Layout, starts: Starts) -> tuple[Launch, Launch, int]:
    """For the partial maxima and for the codes, and the size of those maxima."""
    device, rows, dim, stride = layout
    target, tile = target_of(device), _configs.transposed_tile()
    down, across = ceil_div(rows, tile.rows), ceil_div(dim, tile.columns)
    parts = min(max(target.multiprocessors * _configs.MAXIMA_PROGRAMS_PER_SM // across, 1), down, 32)
    launch = functools.partial(
        Launch,
        warps=tile.warps,
        ROWS=rows,
        DIM=dim,
        STRIDE=stride,
        SECOND=starts[0],
        THIRD=starts[1],
        PARTS=parts,
        BLOCK_P=next_power_of_2(parts),
        BLOCKS=tile.rows // ROTATION_BLOCK,
        BLOCK_D=tile.columns,
        PDL=target.has_pdl,
    )
    return (
        launch("quantize._kernels_transposed:rotated_column_maxima", parts * across),
        launch("quantize._kernels_transposed:quantize_rotated_columns", down * across),
        parts * dim,
    )


@plan_cache
def _smoothing_launches(layout: Layout, starts: Starts) -> tuple[Launch, Launch, int]:
    """For the sums of squares and for the factors, and the size of the partial sums between them."""
    device, rows, dim, _ = layout
    tile, block = _configs.squares_tile(), 32
    down, across = ceil_div(rows, tile.rows), ceil_div(dim, tile.columns)
    finish = Launch(
        "quantize._kernels_smoothing:smoothing_factors",
        ceil_div(dim, block) + ceil_div(rows, block),
        warps=4,
        ROWS=rows,
        DIM=dim,
        BLOCK_R=tile.rows,
        BLOCK_D=tile.columns,
        BLOCK_F=block,
        LEAST=LEAST_SMOOTHING,
        PDL=target_of(device).has_pdl,
    )
    sizes: dict[str, Any] = {"ROWS": rows, "DIM": dim, "SECOND": starts[0], "THIRD": starts[1]}
    add_squares = _tiled("quantize._kernels_smoothing:square_sums", layout, tile, **sizes)
    return add_squares, finish, down * dim + across * rows + down * across


@plan_cache
def _columns_plan(layout: Layout, itemsize: int) -> tuple[Launch, int] | None:
    """The one-pass launch, and the number of words that its counters take.

    None if it could not move whole words, or if a column has more tiles than are sure to run at once.
    """
    device, rows, width, stride = layout
    target = target_of(device)
    tile = _configs.columns_tile(target, itemsize)
    if not tile or ceil_div(rows, tile.rows) > target.multiprocessors:
        return None
    if rows % _COLUMNS_ROW_ALIGN or common_alignment(width, stride) < 4:
        return None
    launch = _tiled(
        "quantize._kernels_hopper:quantize_columns",
        layout,
        tile,
        _COLUMNS_ROW_ALIGN,
        max_registers=_configs.COLUMNS_REGISTERS,
        ahead=ceil_div(_configs.PREFETCH_BYTES, rows * tile.columns * itemsize),
        MOST_POLLS=_configs.MOST_POLLS,
        COUNTER_STRIDE=_COUNTER_STRIDE,
    )
    return launch, ceil_div(width, tile.columns) * _COUNTER_STRIDE


@plan_cache
def _dequantize_launch(layout: Layout) -> Launch:
    return _tiled("quantize._kernels:dequantize_tiles", layout, _configs.codes_tile(False))


def _tiled(kernel: str, layout: Layout, tile: _configs.Tile, row_align: int = 1, **arguments: Any) -> Launch:
    device, rows, width, stride = layout
    align = common_alignment(width, stride)
    return Launch(
        kernel,
        ceil_div(rows, tile.rows * tile.steps) * ceil_div(width, tile.columns),
        tile.warps,
        rows=rows,
        row_units=ceil_div(rows, row_align),
        width_units=width // align,
        stride=stride // align,
        ALIGN=align,
        ROW_ALIGN=row_align,
        BLOCK_R=tile.rows,
        BLOCK_D=tile.columns,
        STEPS=tile.steps,
        PDL=target_of(device).has_pdl,
        **arguments,
    )
