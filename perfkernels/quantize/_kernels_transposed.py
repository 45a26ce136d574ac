"""Triton kernels that rotate and quantize a weight's columns, for the input gradient, with no copy of it.

The weight is a stack of matrices, each of whole blocks of rows but the last. A tile is BLOCKS such blocks,
held as one tensor for each place in a block, so that the rotation never leaves a thread.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from perfkernels._device.codes import fast_codes
from perfkernels._device.rotation import BLOCK, load_factors
from perfkernels._device.rows import first_axis_absmax, largest_of, row_starts


@triton.jit
def _rotated_tile(
    w_ptr, second_ptr, third_ptr, smoothing_ptr, top, columns,
    ROWS: tl.constexpr, DIM: tl.constexpr, STRIDE: tl.constexpr, SECOND: tl.constexpr, THIRD: tl.constexpr,
):  # fmt: skip
    sources = row_starts(w_ptr, second_ptr, third_ptr, top.to(tl.int64), STRIDE, SECOND, THIRD) + columns
    values = ()
    for place in tl.static_range(BLOCK):
        end = ROWS if ROWS // BLOCK * BLOCK == ROWS else ROWS - place  # one mask serves whole blocks
        w = tl.load(sources + place * STRIDE, (top < end) & (columns < DIM), 0.0)
        values += (w.to(tl.float32) * load_factors(smoothing_ptr + place, top, end, True),)
    for _ in tl.static_range(5):
        sums, differences = (), ()
        for place in tl.static_range(0, BLOCK, 2):
            sums += (values[place] + values[place + 1],)
            differences += (values[place] - values[place + 1],)
        values = sums + differences
    return values


@triton.jit
def _side_by_side(values):
    """Along new axes, which flatten to the tuple's order."""
    HALF: tl.constexpr = len(values) // 2
    if HALF == 0:
        return values[0]
    else:
        pairs = ()
        for place in tl.static_range(HALF):
            pairs += (tl.join(values[place], values[place + HALF]),)
        return _side_by_side(pairs)


@triton.jit
def rotated_column_maxima(
    w_ptr, second_ptr, third_ptr, smoothing_ptr, maxima_ptr,
    ROWS: tl.constexpr, DIM: tl.constexpr, STRIDE: tl.constexpr, SECOND: tl.constexpr, THIRD: tl.constexpr,
    PARTS: tl.constexpr, BLOCKS: tl.constexpr, BLOCK_D: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One program reads every n-th tile of a strip of columns, and writes one of the PARTS maxima of each."""
    if PDL:
        gdc_wait()
    ACROSS: tl.constexpr = (DIM + BLOCK_D - 1) // BLOCK_D
    part, columns = tl.program_id(0) // ACROSS, tl.program_id(0) % ACROSS * BLOCK_D + tl.arange(0, BLOCK_D)
    largest = tl.zeros((BLOCKS, BLOCK_D), tl.float32)
    for first in range(part * BLOCKS * BLOCK, ROWS, PARTS * BLOCKS * BLOCK):
        top = first + tl.arange(0, BLOCKS)[:, None] * BLOCK
        values = _rotated_tile(
            w_ptr,
            second_ptr,
            third_ptr,
            smoothing_ptr,
            top,
            columns[None, :],
            ROWS,
            DIM,
            STRIDE,
            SECOND,
            THIRD,
        )
        largest = largest_of(values + (largest,))  # noqa: RUF005
    tl.store(maxima_ptr + part * DIM + columns, first_axis_absmax(largest), columns < DIM)


@triton.jit
def quantize_rotated_columns(
    w_ptr, second_ptr, third_ptr, smoothing_ptr, maxima_ptr, codes_ptr, state_ptr,
    ROWS: tl.constexpr, DIM: tl.constexpr, STRIDE: tl.constexpr, SECOND: tl.constexpr, THIRD: tl.constexpr,
    PARTS: tl.constexpr, BLOCK_P: tl.constexpr, BLOCKS: tl.constexpr, BLOCK_D: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """One program reads one tile and its columns' maxima, and writes its codes, transposed."""
    if PDL:
        gdc_wait()
    ACROSS: tl.constexpr = (DIM + BLOCK_D - 1) // BLOCK_D
    HEIGHT: tl.constexpr = (ROWS + BLOCK - 1) // BLOCK * BLOCK
    # Last tile first: the pass for the maxima has just left the end of the weight in the L2 cache.
    tile = tl.num_programs(0) - 1 - tl.program_id(0)
    first, columns = tile // ACROSS * BLOCKS * BLOCK, tile % ACROSS * BLOCK_D + tl.arange(0, BLOCK_D)
    part = tl.arange(0, BLOCK_P)[:, None]
    maxima = tl.load(
        maxima_ptr + part * DIM + columns[None, :], (part < PARTS) & (columns[None, :] < DIM), 0.0
    )
    top = first + tl.arange(0, BLOCKS)[:, None] * BLOCK
    values = _rotated_tile(
        w_ptr, second_ptr, third_ptr, smoothing_ptr, top, columns[None, :], ROWS, DIM, STRIDE, SECOND, THIRD
    )
    absmax = first_axis_absmax(maxima)
    codes = ()
    for place in tl.static_range(BLOCK):
        codes += (fast_codes(values[place], absmax[None, :]),)
    lines = (
        _side_by_side(codes).reshape(BLOCKS, BLOCK_D, BLOCK).permute(1, 0, 2).reshape(BLOCK_D, BLOCKS * BLOCK)
    )
    rows = first + tl.arange(0, BLOCKS * BLOCK)[None, :]
    targets = columns[:, None].to(tl.int64) * HEIGHT + rows
    tl.store(codes_ptr + targets, lines, (columns[:, None] < DIM) & (rows < HEIGHT))
    tl.store(state_ptr + columns, absmax, (columns < DIM) & (first == 0))
