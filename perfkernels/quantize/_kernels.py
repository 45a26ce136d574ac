"""Triton kernels of the quantizers. Row strides are in units of ALIGN elements; outputs are contiguous.

With `smoothing_ptr`, a kernel quantizes the rotated rows, which are padded to whole blocks. With `second_ptr`
and `third_ptr`, its input is a stack of matrices, as `row_starts` finds them.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from perfkernels._device.codes import exact_codes, fast_codes, magnitude_bits, row_absmax
from perfkernels._device.rotation import BLOCK, hadamard, load_factors, rotate_chunks
from perfkernels._device.rows import (
    add_chunks,
    chunks_absmax,
    largest_of,
    load_chunks,
    row_starts,
    store_chunks,
    store_codes,
    zero_chunks,
)

_SIZES = ["rows", "row_units", "width_units", "stride", "tiles", "parts"]
GLOBAL, ROWWISE, COLUMNWISE, BY_PROGRAM = (tl.constexpr(scope) for scope in range(4))


@triton.jit(do_not_specialize=_SIZES)
def quantize_rows(
    x_ptr, codes_ptr, state_ptr, partials_ptr, cast_ptr, smoothing_ptr, second_ptr, third_ptr,
    rows: tl.int64, stride: tl.int64, tiles: tl.int32,
    DIM: tl.constexpr, ALIGN: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_D: tl.constexpr,
    STAGES: tl.constexpr, INVERSE: tl.constexpr, SECOND: tl.constexpr, THIRD: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One program owns every n-th tile of whole rows. It reads them once, and writes codes and state.

    It holds them in chunks of BLOCK_D columns. With `partials_ptr` it also writes a partial sum of each
    column, which is a bias gradient. With `cast_ptr` it first rounds the rows to that dtype, and writes them.
    """
    if PDL:
        gdc_wait()
    WIDTH: tl.constexpr = DIM if smoothing_ptr is None else (DIM + BLOCK - 1) // BLOCK * BLOCK
    columns, factors, sums = (), (), ()
    for start in tl.static_range(0, DIM, BLOCK_D):
        columns += (start + tl.arange(0, BLOCK_D)[None, :],)
        sums += (tl.zeros((1, BLOCK_D), tl.float32),)
        if smoothing_ptr is not None:
            factors += (load_factors(smoothing_ptr, columns[start // BLOCK_D], DIM, INVERSE),)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), num_stages=STAGES):
        row = tl.cast(tile, tl.int64) * BLOCK_R + tl.arange(0, BLOCK_R)[:, None]
        starts = row_starts(x_ptr, second_ptr, third_ptr, row, stride * ALIGN, SECOND, THIRD)
        chunks, totals = (), ()
        for index in tl.static_range(len(columns)):
            chunks += (tl.load(starts + columns[index], (row < rows) & (columns[index] < DIM), 0.0),)
        values = ()
        for index in tl.static_range(len(columns)):
            x = chunks[index]
            if cast_ptr is not None:
                x = x.to(cast_ptr.dtype.element_ty)
                tl.store(cast_ptr + row * DIM + columns[index], x, (row < rows) & (columns[index] < DIM))
            values += (x if smoothing_ptr is None else hadamard(x.to(tl.float32) * factors[index]),)
            totals += (tl.sum(x.to(tl.float32), 0, keep_dims=True),)
        absmax = row_absmax(largest_of(values))
        for index in tl.static_range(len(columns)):
            # The hint keeps the codes in the layout of x, so that they need not pass through shared memory.
            targets = tl.max_contiguous(row * WIDTH + columns[index], (1, 8))
            value = values[index]
            codes = exact_codes(value, absmax) if smoothing_ptr is None else fast_codes(value, absmax)
            tl.store(codes_ptr + targets, codes, (row < rows) & (columns[index] < WIDTH))
        tl.store(state_ptr + row, absmax, row < rows)
        if partials_ptr is not None:
            sums = add_chunks(sums, totals)
    if partials_ptr is not None:
        for index in tl.static_range(len(columns)):
            tl.store(
                partials_ptr + tl.program_id(0) * DIM + columns[index], sums[index], columns[index] < DIM
            )


@triton.jit(do_not_specialize=["rows"])
def quantize_joined(
    a_ptr, b_ptr, c_ptr, codes_ptr, state_ptr, partials_ptr, smoothing_ptr, rows: tl.int32,
    DIM: tl.constexpr, CHUNK: tl.constexpr, PER_THREAD: tl.constexpr, STAGES: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One program owns every n-th row of three matrices side by side.

    It reads them once, and writes their codes, their state and a partial sum of each column.
    """
    if PDL:
        gdc_wait()
    a_sums, b_sums, c_sums = zero_chunks(DIM, CHUNK), zero_chunks(DIM, CHUNK), zero_chunks(DIM, CHUNK)
    if smoothing_ptr is not None:
        a_factors = load_chunks(smoothing_ptr, DIM, CHUNK)
        b_factors = load_chunks(smoothing_ptr + DIM, DIM, CHUNK)
        c_factors = load_chunks(smoothing_ptr + 2 * DIM, DIM, CHUNK)
    for row in tl.range(tl.program_id(0), rows, tl.num_programs(0), num_stages=STAGES):
        start = tl.cast(row, tl.int64) * DIM
        a = load_chunks(a_ptr + start, DIM, CHUNK)
        b = load_chunks(b_ptr + start, DIM, CHUNK)
        c = load_chunks(c_ptr + start, DIM, CHUNK)
        if smoothing_ptr is None:
            q, k, v = a, b, c
        else:
            q, k, v = rotate_chunks(a, a_factors), rotate_chunks(b, b_factors), rotate_chunks(c, c_factors)
        absmax = chunks_absmax(q + k + v)
        store_codes(codes_ptr + 3 * start, q, absmax, DIM, PER_THREAD)
        store_codes(codes_ptr + 3 * start + DIM, k, absmax, DIM, PER_THREAD)
        store_codes(codes_ptr + 3 * start + 2 * DIM, v, absmax, DIM, PER_THREAD)
        tl.store(state_ptr + row, absmax)
        a_sums, b_sums, c_sums = add_chunks(a_sums, a), add_chunks(b_sums, b), add_chunks(c_sums, c)
    partials_ptr += tl.program_id(0) * 3 * DIM
    store_chunks(partials_ptr, a_sums, DIM, PER_THREAD)
    store_chunks(partials_ptr + DIM, b_sums, DIM, PER_THREAD)
    store_chunks(partials_ptr + 2 * DIM, c_sums, DIM, PER_THREAD)


@triton.jit
def _tile(tile, width, BLOCK_R: tl.constexpr, BLOCK_D: tl.constexpr, STEPS: tl.constexpr = 1):
    across = tl.cdiv(width, BLOCK_D).to(tl.int32)
    row = (tile // across).to(tl.int64) * (STEPS * BLOCK_R) + tl.arange(0, BLOCK_R)[:, None]
    return row, (tile % across).to(tl.int64) * BLOCK_D + tl.arange(0, BLOCK_D)[None, :]


@triton.jit
def _with_factors(x, factors_ptr, row, column, rows, width, SCOPE: tl.constexpr, INVERSE: tl.constexpr):
    """Factors lie along what is quantized together: smoothing for a row, and plain weights for a column."""
    if factors_ptr is None:
        return x
    elif SCOPE == ROWWISE:
        return hadamard(x.to(tl.float32) * load_factors(factors_ptr, column, width, INVERSE))
    else:
        return x.to(tl.float32) * tl.load(factors_ptr + row, row < rows, 0.0)


@triton.jit(do_not_specialize=_SIZES)
def absmax_tiles(
    x_ptr, state_ptr, factors_ptr, rows: tl.int64, width_units: tl.int64, stride: tl.int64,
    ALIGN: tl.constexpr, SCOPE: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_D: tl.constexpr,
    STEPS: tl.constexpr, INVERSE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One program reads STEPS tiles, one below the other, and updates a zeroed state by atomic max.

    With BY_PROGRAM it writes a maximum of its own instead, so the state need not be zeroed.
    """
    if PDL:
        gdc_wait()
    width = width_units * ALIGN
    row, column = _tile(tl.program_id(0), width, BLOCK_R, BLOCK_D, STEPS)
    state_ptr = state_ptr.to(tl.pointer_type(tl.int32))
    bits = tl.zeros((BLOCK_R, BLOCK_D), tl.int32)
    for step in tl.static_range(STEPS):
        below = row + step * BLOCK_R
        x = tl.load(x_ptr + below * stride * ALIGN + column, (below < rows) & (column < width), 0.0)
        x = _with_factors(x, factors_ptr, below, column, rows, width, SCOPE, INVERSE)
        if SCOPE == ROWWISE:
            tl.atomic_max(
                state_ptr + below, tl.max(magnitude_bits(x), 1, keep_dims=True), below < rows, "relaxed"
            )
        bits = tl.maximum(bits, magnitude_bits(x))
    if SCOPE == COLUMNWISE:
        tl.atomic_max(state_ptr + column, tl.max(bits, 0, keep_dims=True), column < width, "relaxed")
    elif SCOPE == GLOBAL:
        tl.atomic_max(state_ptr, tl.max(bits), sem="relaxed")
    elif SCOPE == BY_PROGRAM:
        tl.store(state_ptr + tl.program_id(0), tl.max(bits))


@triton.jit(do_not_specialize=_SIZES)
def quantize_by_maxima(
    x_ptr, maxima_ptr, codes_ptr, state_ptr, rows: tl.int64, width_units: tl.int64, stride: tl.int64,
    parts: tl.int32, ALIGN: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_P: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """One program reads all the maxima of BY_PROGRAM and one tile of x, and writes that tile's codes."""
    if PDL:
        gdc_wait()
    width, part = width_units * ALIGN, tl.arange(0, BLOCK_P)
    row, column = _tile(tl.program_id(0), width, BLOCK_R, BLOCK_D)
    inside = (row < rows) & (column < width)
    x = tl.load(x_ptr + row * stride * ALIGN + column, inside, 0.0)
    absmax = tl.max(magnitude_bits(tl.load(maxima_ptr + part, part < parts, 0.0))).to(
        tl.float32, bitcast=True
    )
    tl.store(codes_ptr + (row * width + column), exact_codes(x, absmax), inside)
    tl.store(state_ptr, absmax, tl.program_id(0) == 0)


@triton.jit(do_not_specialize=_SIZES)
def quantize_tiles(
    x_ptr, state_ptr, codes_ptr, factors_ptr,
    row_units: tl.int64, width_units: tl.int64, stride: tl.int64, rows: tl.int64,
    ALIGN: tl.constexpr, ROW_ALIGN: tl.constexpr, SCOPE: tl.constexpr, TRANSPOSE: tl.constexpr,
    BLOCK_R: tl.constexpr, BLOCK_D: tl.constexpr, INVERSE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One program owns one tile: it reads it of x and writes it of the codes, transposed if need be.

    With factors, what is quantized together is padded with zeros: to ROW_ALIGN rows, or to whole blocks.
    """
    if PDL:
        gdc_wait()
    height, width = row_units * ROW_ALIGN, width_units * ALIGN
    if factors_ptr is None:
        rows = height
    # Last tile first: the pass for the absmax has just left the end of x in the L2 cache.
    row, column = _tile(tl.num_programs(0) - 1 - tl.program_id(0), width, BLOCK_R, BLOCK_D)
    inside = (row < rows) & (column < width)
    x = tl.load(x_ptr + row * stride * ALIGN + column, inside, 0.0)
    if SCOPE == GLOBAL:
        absmax = tl.load(state_ptr)
    elif SCOPE == ROWWISE:
        absmax = tl.load(state_ptr + row, row < rows, 1.0)
    else:
        absmax = tl.load(state_ptr + column, column < width, 1.0)
    if factors_ptr is None:
        targets = column * rows + row if TRANSPOSE else row * width + column
        tl.store(codes_ptr + targets, exact_codes(x, absmax), inside)
    else:
        codes = fast_codes(_with_factors(x, factors_ptr, row, column, rows, width, SCOPE, INVERSE), absmax)
        if TRANSPOSE:
            tl.store(codes_ptr + (column * height + row), codes, (row < height) & (column < width))
        else:
            width = tl.cdiv(width, BLOCK) * BLOCK
            tl.store(
                codes_ptr + tl.max_contiguous(row * width + column, (1, 8)),
                codes,
                (row < rows) & (column < width),
            )


@triton.jit(do_not_specialize=_SIZES)
def dequantize_tiles(
    codes_ptr, state_ptr, out_ptr, rows: tl.int64, width_units: tl.int64, stride: tl.int64,
    ALIGN: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """One program owns one tile: it reads it of the codes and writes it of the output."""
    width = width_units * ALIGN
    row, column = _tile(tl.program_id(0), width, BLOCK_R, BLOCK_D)
    inside = (row < rows) & (column < width)
    codes = tl.load(codes_ptr + tl.max_contiguous(row * stride * ALIGN + column, (1, 8)), inside)
    step = tl.div_rn(tl.load(state_ptr + row, row < rows).to(tl.float32), 127.0)
    tl.store(out_ptr + row * width + column, codes.to(tl.float32) * step, inside)


@triton.jit(do_not_specialize=_SIZES)
def unrotate_tiles(
    x_ptr, state_ptr, smoothing_ptr, out_ptr, row_units: tl.int64, width_units: tl.int64, stride: tl.int64,
    ALIGN: tl.constexpr, ROW_ALIGN: tl.constexpr, TRANSPOSE: tl.constexpr, INVERSE: tl.constexpr,
    BLOCK_R: tl.constexpr, BLOCK_D: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One program reads one tile of x, and writes it once: dequantized by any state, and rotated back."""
    if PDL:
        gdc_wait()
    rows, width = row_units * ROW_ALIGN, width_units * ALIGN
    row, column = _tile(tl.program_id(0), width, BLOCK_R, BLOCK_D)
    padded = tl.cdiv(width, BLOCK) * BLOCK
    sources = tl.max_contiguous(row * stride * ALIGN + column, (1, 8))
    x = tl.load(x_ptr + sources, (row < rows) & (column < padded), 0)
    if state_ptr is not None:
        x = x.to(tl.float32) * tl.div_rn(tl.load(state_ptr + row, row < rows, 0.0), 127.0)
    x = hadamard(x.to(tl.float32)) * load_factors(smoothing_ptr, column, width, not INVERSE)
    targets = column * rows + row if TRANSPOSE else row * width + column
    tl.store(out_ptr + targets, x, (row < rows) & (column < width))
