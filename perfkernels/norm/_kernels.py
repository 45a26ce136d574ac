"""Triton kernels of LayerNorm and modulate: `y = x * gain + shift`, after normalizing x if NORM.

The gain is 1 + scale. With AFFINE it is scale itself, which is then LayerNorm's weight, and shift its bias.
Either of those may be None.

Inputs are (batch, tokens, DIM) with unit stride along DIM, and their other strides in units of ALIGN
elements. Outputs are contiguous. A normalized row that is wider than BLOCK_D gets its sums from a pass
before, `row_statistics` or `row_gradient_means`.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from perfkernels._device.codes import fast_codes, row_absmax
from perfkernels._device.prefetch import prefetch_rows
from perfkernels._device.rotation import BLOCK, hadamard, load_factors
from perfkernels._device.sums import sum_rows

# Not specialized, so that a new batch size or length compiles nothing.
_SIZES = [
    "tokens", "chunks", "multiplier", "exponent", "parts", "height", "scale_groups", "shift_groups", "rows",
    "x_batch", "x_token", "scale_batch", "scale_token", "shift_batch", "shift_token", "dy_batch", "dy_token",
]  # fmt: skip


@triton.jit
def _locate(DIM: tl.constexpr, BLOCK_D: tl.constexpr):
    """Which group of rows this program has, and its columns. Neighbours in launch order share rows."""
    TILES: tl.constexpr = (DIM + BLOCK_D - 1) // BLOCK_D
    program = tl.program_id(0)
    return program // TILES, (program % TILES) * BLOCK_D + tl.arange(0, BLOCK_D)[None, :]


@triton.jit
def _load(pointer, row_offset, columns, mask, ALIGN: tl.constexpr):
    return tl.load(pointer + row_offset * ALIGN + columns, mask, 0.0).to(tl.float32)


@triton.jit
def _load_gain(scale_ptr, row_offset, columns, mask, ALIGN: tl.constexpr, AFFINE: tl.constexpr):
    if scale_ptr is None:
        return 1.0
    elif AFFINE:
        return _load(scale_ptr, row_offset, columns, mask, ALIGN)
    else:
        return 1 + _load(scale_ptr, row_offset, columns, mask, ALIGN)


@triton.jit(do_not_specialize=_SIZES)
def modulate_forward(
    x_ptr, scale_ptr, shift_ptr, y_ptr, stats_ptr, state_ptr, smoothing_ptr,
    tokens: tl.int64, chunks: tl.int32, multiplier: tl.int64, exponent: tl.int32,
    x_batch: tl.int64, x_token: tl.int64,
    scale_batch: tl.int64, scale_token: tl.int64, shift_batch: tl.int64, shift_token: tl.int64, eps,
    rows: tl.int64,
    DIM: tl.constexpr, ALIGN: tl.constexpr, NORM: tl.constexpr, AFFINE: tl.constexpr,
    SCALE_PER_TOKEN: tl.constexpr, SHIFT_PER_TOKEN: tl.constexpr,
    BLOCK_T: tl.constexpr, BLOCK_D: tl.constexpr, AHEAD: tl.constexpr,
):  # fmt: skip
    """One program owns one tile of one batch: it reads the tile of x once and writes it of y.

    With `state_ptr`, y is the int8 codes of the rows, which `smoothing_ptr` rotates first. It prefetches
    the tile AHEAD rows on, within the first `rows`, which are contiguous.
    """
    group, columns = _locate(DIM, BLOCK_D)
    # This is group // chunks. A real division would delay the first load, and these programs are short.
    batch = (group.to(tl.int64) * multiplier >> exponent).to(tl.int32)
    first = (group - batch * chunks).to(tl.int64) * BLOCK_T
    token = first + tl.arange(0, BLOCK_T)[:, None]
    row = batch * tokens + token
    inside = (token < tokens) & (columns < DIM)
    sources = x_ptr + (batch * x_batch + token * x_token) * ALIGN + columns
    # Whole rows bypass the L1 cache, which then keeps the gain and the shift.
    x = tl.load(sources, inside, 0.0, cache_modifier=".cg" if NORM else "").to(tl.float32)
    if AHEAD > 0:
        prefetch_rows(x_ptr, batch * tokens + first + AHEAD, rows, DIM, BLOCK_T)
    if SCALE_PER_TOKEN:
        gain = _load_gain(
            scale_ptr, batch * scale_batch + token * scale_token, columns, inside, ALIGN, AFFINE
        )
    else:
        gain = _load_gain(scale_ptr, batch * scale_batch, columns, columns < DIM, ALIGN, AFFINE)
    if shift_ptr is None:
        shift = 0.0
    elif SHIFT_PER_TOKEN:
        shift = _load(shift_ptr, batch * shift_batch + token * shift_token, columns, inside, ALIGN)
    else:
        shift = _load(shift_ptr, batch * shift_batch, columns, columns < DIM, ALIGN)

    if NORM:
        if BLOCK_D >= DIM:
            mean = tl.sum(x, 1, keep_dims=True) / DIM
            x = tl.where(columns < DIM, x - mean, 0.0)
            rstd = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / DIM + eps)
        else:
            x -= tl.load(stats_ptr + 2 * row, token < tokens)
            rstd = tl.load(stats_ptr + 2 * row + 1, token < tokens)
        x *= rstd
    y = x * gain + shift
    if state_ptr is None:
        tl.store(y_ptr + row * DIM + columns, y, inside)
    else:
        WIDTH: tl.constexpr = DIM if smoothing_ptr is None else (DIM + BLOCK - 1) // BLOCK * BLOCK
        if smoothing_ptr is not None:
            y = hadamard(y * load_factors(smoothing_ptr, columns, DIM, False))
        absmax = row_absmax(y)
        # The hint keeps the codes in the layout of x, so that they need not pass through shared memory.
        targets = tl.max_contiguous(
            row * WIDTH + columns, (1, 128 // x_ptr.dtype.element_ty.primitive_bitwidth)
        )
        tl.store(y_ptr + targets, fast_codes(y, absmax), (token < tokens) & (columns < WIDTH))
        tl.store(state_ptr + row, absmax, token < tokens)
    # Last, so that y does not wait for these narrow stores.
    if NORM and BLOCK_D >= DIM and stats_ptr is not None:
        tl.store(stats_ptr + 2 * row, mean, token < tokens)
        tl.store(stats_ptr + 2 * row + 1, rstd, token < tokens)


@triton.jit
def _add_rows(sums, tile):
    return sums + (tl.sum(tile, 0, keep_dims=True) if sums.shape[0] == 1 else tile)


@triton.jit
def _sum_all_tokens(
    x_ptr, dy_ptr, stats_ptr, dweight_ptr, dbias_ptr, program, tokens, x_token, dy_token,
    DIM: tl.constexpr, ALIGN: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    token = tl.arange(0, TILE[0])[:, None].to(tl.int64)
    columns = program * TILE[1] + tl.arange(0, TILE[1])[None, :]
    inside = (token < tokens) & (columns < DIM)
    x = _load(x_ptr, token * x_token, columns, inside, ALIGN)
    dy = _load(dy_ptr, token * dy_token, columns, inside, ALIGN)
    mean = tl.load(stats_ptr + 2 * token, token < tokens, 0.0)
    x = (x - mean) * tl.load(stats_ptr + 2 * token + 1, token < tokens, 0.0)
    tl.store(dweight_ptr + columns, tl.sum(dy * x, 0, keep_dims=True), columns < DIM)
    tl.store(dbias_ptr + columns, tl.sum(dy, 0, keep_dims=True), columns < DIM)


@triton.jit(do_not_specialize=_SIZES)
def modulate_backward(
    x_ptr, scale_ptr, dy_ptr, stats_ptr, means_ptr, dx_ptr, dscale_ptr, dbias_ptr, partials_ptr, bias_ptr,
    y_ptr,
    tokens: tl.int64, chunks: tl.int32, x_batch: tl.int64, x_token: tl.int64,
    scale_batch: tl.int64, scale_token: tl.int64, dy_batch: tl.int64, dy_token: tl.int64,
    DIM: tl.constexpr, ALIGN: tl.constexpr, AFFINE: tl.constexpr, SCALE_PER_TOKEN: tl.constexpr,
    BLOCK_T: tl.constexpr, BLOCK_D: tl.constexpr, SUM_ROWS: tl.constexpr, STAGES: tl.constexpr,
    SUMS_TILE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One program owns some columns of every n-th tile of one batch, so that programs read nearby memory.

    It reads x and dy once and writes dx. Its sums over tokens stay in registers, and end as one fp32 row
    of partial dscale and one of partial dshift. With `y_ptr` it also writes LayerNorm's output again.

    A LayerNorm whose tokens fit SUMS_TILE needs no second launch. It gets further programs, which each read
    a few columns of all tokens and write their whole sums, and then no program writes partial ones.
    """
    group, columns = _locate(DIM, BLOCK_D)
    batch, chunk = (group // chunks).to(tl.int64), group % chunks
    if PDL:
        gdc_wait()
    if dbias_ptr is not None:
        row_programs = chunks * ((DIM + BLOCK_D - 1) // BLOCK_D)
        if tl.program_id(0) >= row_programs:
            _sum_all_tokens(
                x_ptr, dy_ptr, stats_ptr, dscale_ptr, dbias_ptr, tl.program_id(0) - row_programs, tokens,
                x_token, dy_token, DIM, ALIGN, SUMS_TILE,
            )  # fmt: skip
            return
    if not SCALE_PER_TOKEN:
        gain = _load_gain(scale_ptr, batch * scale_batch, columns, columns < DIM, ALIGN, AFFINE)
    bias = 0.0 if bias_ptr is None else _load(bias_ptr, 0, columns, columns < DIM, ALIGN)
    dscale = tl.zeros((SUM_ROWS, BLOCK_D), tl.float32)
    dshift = tl.zeros((SUM_ROWS, BLOCK_D), tl.float32)

    tiles = tl.cdiv(tokens, BLOCK_T).to(tl.int32)
    for tile in tl.range(chunk, tiles, chunks, num_stages=STAGES):
        # Last tile first: the kernel before this one has left its last rows in the L2 cache.
        token = tl.cast(tiles - 1 - tile, tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
        row = batch * tokens + token
        inside = (token < tokens) & (columns < DIM)
        x = _load(x_ptr, batch * x_batch + token * x_token, columns, inside, ALIGN)
        dy = _load(dy_ptr, batch * dy_batch + token * dy_token, columns, inside, ALIGN)
        if SCALE_PER_TOKEN:
            gain = 1 + _load(scale_ptr, batch * scale_batch + token * scale_token, columns, inside, ALIGN)
        dx = dy * gain
        if stats_ptr is not None:
            rstd = tl.load(stats_ptr + 2 * row + 1, token < tokens, 0.0)
            x = (x - tl.load(stats_ptr + 2 * row, token < tokens, 0.0)) * rstd
            if y_ptr is not None:
                tl.store(y_ptr + row * DIM + columns, x * gain + bias, inside)
        if SCALE_PER_TOKEN:
            tl.store(dscale_ptr + row * DIM + columns, dy * x, inside)
        else:
            dscale = _add_rows(dscale, dy * x)
        dshift = _add_rows(dshift, dy)
        if stats_ptr is not None:
            if BLOCK_D >= DIM:
                mean = tl.sum(dx, 1, keep_dims=True) / DIM
                slope = tl.sum(dx * x, 1, keep_dims=True) / DIM
            else:
                mean = tl.load(means_ptr + 2 * row, token < tokens)
                slope = tl.load(means_ptr + 2 * row + 1, token < tokens)
            dx = (dx - mean - x * slope) * rstd
        tl.store(dx_ptr + row * DIM + columns, dx, inside)

    if partials_ptr is not None:
        partials_ptr += (batch * chunks + chunk) * 2 * DIM + columns
        wanted = columns < DIM if dbias_ptr is None else (columns < DIM) & (tokens > SUMS_TILE[0])
        tl.store(partials_ptr, tl.sum(dscale, 0, keep_dims=True), wanted)
        tl.store(partials_ptr + DIM, tl.sum(dshift, 0, keep_dims=True), wanted)


@triton.jit
def _sum_group(partials_ptr, out_ptr, group, count, columns, DIM: tl.constexpr, BLOCK_P: tl.constexpr):
    total = sum_rows(partials_ptr + group * count * 2 * DIM, count, columns, DIM, 2 * DIM, BLOCK_P)
    tl.store(out_ptr + group * DIM + columns, total, columns < DIM)


@triton.jit
def _sum_tile(
    partials_ptr, dscale_ptr, dshift_ptr, parts, scale_groups, shift_groups,
    DIM: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    group, columns = _locate(DIM, BLOCK_D)
    group = group.to(tl.int64)
    if group < scale_groups:
        _sum_group(partials_ptr, dscale_ptr, group, parts // scale_groups, columns, DIM, BLOCK_P)
    else:
        _sum_group(
            partials_ptr + DIM, dshift_ptr, group - scale_groups, parts // shift_groups, columns, DIM, BLOCK_P
        )


@triton.jit(do_not_specialize=_SIZES)
def sum_partials(
    partials_ptr, dscale_ptr, dshift_ptr,
    parts: tl.int32, scale_groups: tl.int32, shift_groups: tl.int32, height: tl.int32,
    DIM: tl.constexpr, HEIGHTS: tl.constexpr, AREA: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One program owns some columns of one row of dscale or dshift, and adds in a fixed order.

    The best height of its tile depends on the batch size, so one binary holds all HEIGHTS.
    """
    if PDL:
        gdc_wait()
    for i in tl.static_range(len(HEIGHTS)):
        if height == HEIGHTS[i]:
            _sum_tile(
                partials_ptr, dscale_ptr, dshift_ptr, parts, scale_groups, shift_groups,
                DIM, HEIGHTS[i], AREA // HEIGHTS[i],
            )  # fmt: skip


@triton.jit(do_not_specialize=_SIZES)
def row_statistics(
    x_ptr, stats_ptr, tokens: tl.int64, x_batch: tl.int64, x_token: tl.int64, eps,
    DIM: tl.constexpr, ALIGN: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """One program owns one wide row. It reads the row twice, the second time from cache."""
    row = tl.program_id(0).to(tl.int64)
    x_row = row // tokens * x_batch + row % tokens * x_token
    total = tl.zeros((BLOCK_D,), tl.float32)
    for start in range(0, DIM, BLOCK_D):
        columns = start + tl.arange(0, BLOCK_D)
        total += _load(x_ptr, x_row, columns, columns < DIM, ALIGN)
    mean = tl.sum(total) / DIM
    total = tl.zeros((BLOCK_D,), tl.float32)
    for start in range(0, DIM, BLOCK_D):
        columns = start + tl.arange(0, BLOCK_D)
        centered = tl.where(columns < DIM, _load(x_ptr, x_row, columns, columns < DIM, ALIGN) - mean, 0.0)
        total += centered * centered
    tl.store(stats_ptr + 2 * row, mean)
    tl.store(stats_ptr + 2 * row + 1, tl.rsqrt(tl.sum(total) / DIM + eps))


@triton.jit(do_not_specialize=_SIZES)
def row_gradient_means(
    x_ptr, scale_ptr, dy_ptr, stats_ptr, means_ptr,
    tokens: tl.int64, x_batch: tl.int64, x_token: tl.int64,
    scale_batch: tl.int64, scale_token: tl.int64, dy_batch: tl.int64, dy_token: tl.int64,
    DIM: tl.constexpr, ALIGN: tl.constexpr, AFFINE: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """One program owns one wide row. It reads x and dy for the two means that LayerNorm's dx needs."""
    row = tl.program_id(0).to(tl.int64)
    batch, token = row // tokens, row % tokens
    mean, rstd = tl.load(stats_ptr + 2 * row), tl.load(stats_ptr + 2 * row + 1)
    total = tl.zeros((BLOCK_D,), tl.float32)
    slope = tl.zeros((BLOCK_D,), tl.float32)
    for start in range(0, DIM, BLOCK_D):
        columns = start + tl.arange(0, BLOCK_D)
        inside = columns < DIM
        gain = _load_gain(
            scale_ptr, batch * scale_batch + token * scale_token, columns, inside, ALIGN, AFFINE
        )
        scaled = gain * _load(dy_ptr, batch * dy_batch + token * dy_token, columns, inside, ALIGN)
        total += scaled
        slope += scaled * (_load(x_ptr, batch * x_batch + token * x_token, columns, inside, ALIGN) - mean)
    tl.store(means_ptr + 2 * row, tl.sum(total) / DIM)
    tl.store(means_ptr + 2 * row + 1, tl.sum(slope) * rstd / DIM)
