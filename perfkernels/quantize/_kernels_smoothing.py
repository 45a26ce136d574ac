"""Triton kernels that find a weight's smoothing factors. Its row stride is in units of ALIGN elements."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from perfkernels._device.rows import row_starts
from perfkernels._device.sums import sum_rows
from perfkernels.quantize import reference

SIGN_BITS = tl.constexpr(reference.SIGN_BITS)


@triton.jit(do_not_specialize=["stride"])
def square_sums(
    w_ptr, second_ptr, third_ptr, partials_ptr, stride: tl.int64, SECOND: tl.constexpr, THIRD: tl.constexpr,
    ROWS: tl.constexpr, DIM: tl.constexpr, ALIGN: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_D: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """One program reads one tile, and writes the sum of squares of each column, of each row, and of all.

    The partial sums are three arrays in a row: (DOWN, DIM), (ACROSS, ROWS) and (DOWN, ACROSS).
    """
    if PDL:
        gdc_wait()
    DOWN: tl.constexpr = (ROWS + BLOCK_R - 1) // BLOCK_R
    ACROSS: tl.constexpr = (DIM + BLOCK_D - 1) // BLOCK_D
    down, across = tl.program_id(0) // ACROSS, tl.program_id(0) % ACROSS
    row, column = down * BLOCK_R + tl.arange(0, BLOCK_R), across * BLOCK_D + tl.arange(0, BLOCK_D)
    inside = (row[:, None] < ROWS) & (column[None, :] < DIM)
    starts = row_starts(w_ptr, second_ptr, third_ptr, row[:, None], stride * ALIGN, SECOND, THIRD)
    w = tl.load(starts + column[None, :], inside, 0.0).to(tl.float32)
    of_rows = tl.sum(w * w, 1)
    tl.store(partials_ptr + down * DIM + column, tl.sum(w * w, 0), column < DIM)
    tl.store(partials_ptr + DOWN * DIM + across * ROWS + row, of_rows, row < ROWS)
    tl.store(partials_ptr + DOWN * DIM + ACROSS * ROWS + tl.program_id(0), tl.sum(of_rows))


@triton.jit
def _store_factors(
    partials_ptr, out_ptr, block, total,
    PARTS: tl.constexpr, COUNT: tl.constexpr, LEAST: tl.constexpr, BLOCK_F: tl.constexpr,
):  # fmt: skip
    index = block * BLOCK_F + tl.arange(0, BLOCK_F)[None, :]
    sums = sum_rows(partials_ptr, PARTS, index, COUNT, COUNT, 64)
    usable = (total > 0) & (total < float("inf"))
    factors = tl.maximum(tl.sqrt(sums / tl.where(usable, total, 1.0) * COUNT), LEAST)
    signs = 1 - 2 * ((SIGN_BITS >> (index % 32)) & 1)
    tl.store(out_ptr + index, tl.where(usable, factors, 1.0) * signs, index < COUNT)


@triton.jit
def smoothing_factors(
    partials_ptr, smoothing_ptr,
    ROWS: tl.constexpr, DIM: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_D: tl.constexpr,
    BLOCK_F: tl.constexpr, LEAST: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One program owns BLOCK_F columns or rows. It reads their partial sums, and every tile's total."""
    if PDL:
        gdc_wait()
    DOWN: tl.constexpr = (ROWS + BLOCK_R - 1) // BLOCK_R
    ACROSS: tl.constexpr = (DIM + BLOCK_D - 1) // BLOCK_D
    COLUMN_BLOCKS: tl.constexpr = (DIM + BLOCK_F - 1) // BLOCK_F
    totals = tl.zeros((2048,), tl.float32)
    for start in range(0, DOWN * ACROSS, 2048):
        tile = start + tl.arange(0, 2048)
        totals += tl.load(partials_ptr + DOWN * DIM + ACROSS * ROWS + tile, tile < DOWN * ACROSS, 0.0)
    block, total = tl.program_id(0), tl.sum(totals)
    if block < COLUMN_BLOCKS:
        _store_factors(partials_ptr, smoothing_ptr, block, total, DOWN, DIM, LEAST, BLOCK_F)
    else:
        partials_ptr, smoothing_ptr = partials_ptr + DOWN * DIM, smoothing_ptr + DIM
        _store_factors(
            partials_ptr, smoothing_ptr, block - COLUMN_BLOCKS, total, ACROSS, ROWS, LEAST, BLOCK_F
        )
