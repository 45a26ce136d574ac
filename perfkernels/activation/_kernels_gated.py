"""Triton kernels of the activations between a block's two matmuls. Tensors are contiguous.

With GATED a row of x has two halves of DIM values, and y is the first's activation times the second. Given
`dy_ptr`, a kernel's result is dx and not y. It can then write y too, so that the forward need not keep that.
y may overwrite dy, and dx may overwrite x.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from perfkernels._device.prefetch import prefetch_rows
from perfkernels._device.rotation import hadamard
from perfkernels._device.rows import (
    add_chunks,
    chunks_absmax,
    load_chunks,
    store_chunks,
    store_codes,
    zero_chunks,
)
from perfkernels.activation._kernels import LOG2_E, _value_and_slope


@triton.jit
def _swish(x, FACTOR: tl.constexpr, FULL_PRECISION: tl.constexpr):
    """`x · sigmoid(FACTOR · x)` and its slope."""
    odds = tl.exp2(x * (-FACTOR * LOG2_E))
    if FULL_PRECISION:
        gate = 1 / (1 + odds)
    else:
        root = tl.rsqrt(1 + odds)  # one instruction, where a division takes several
        gate = root * root
    return x * gate, gate + x * gate * (1 - gate) * FACTOR


@triton.jit
def _activation(x, KIND: tl.constexpr):
    """The value and the slope, in fp32."""
    if KIND == "relu":
        return tl.maximum(x.to(tl.float32), 0.0, tl.PropagateNan.ALL), tl.where(x > 0, 1.0, 0.0)
    elif KIND == "silu":
        return _swish(x.to(tl.float32), 1.0, x.dtype == tl.float32)
    elif KIND == "quick_gelu":
        return _swish(x.to(tl.float32), 1.702, x.dtype == tl.float32)
    else:
        return _value_and_slope(x, KIND == "gelu_tanh")


@triton.jit
def _compute(x, up, dy, KIND: tl.constexpr, GATED: tl.constexpr):
    """y, and the gradients of both halves. The compiler drops what is not used."""
    value, slope = _activation(x, KIND)
    dy = dy.to(tl.float32)
    if GATED:
        return value * up.to(tl.float32), dy * up.to(tl.float32) * slope, dy * value
    else:
        return value, dy * slope, dy


@triton.jit
def activate_blocks(
    x_ptr, dy_ptr, y_ptr, dx_ptr,
    KIND: tl.constexpr, GATED: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """One program owns one block of a row. It reads that of x and dy once, and writes it of y and dx."""
    BLOCKS: tl.constexpr = (DIM + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) // BLOCKS).to(tl.int64)
    columns = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    inside, narrow, wide = columns < DIM, row * DIM + columns, row * (2 * DIM if GATED else DIM) + columns
    x = tl.load(x_ptr + wide, inside, 0.0)
    up = tl.load(x_ptr + wide + DIM, inside, 0.0) if GATED else x
    dy = x if dy_ptr is None else tl.load(dy_ptr + narrow, inside, 0.0)
    y, dx, dup = _compute(x, up, dy, KIND, GATED)
    if y_ptr is not None:
        tl.store(y_ptr + narrow, y, inside)
    if dx_ptr is not None:
        tl.store(dx_ptr + wide, dx, inside)
        if GATED:
            tl.store(dx_ptr + wide + DIM, dup, inside)


@triton.jit
def _store(row_ptr, columns, values, DIM: tl.constexpr, PER_THREAD: tl.constexpr):
    tl.store(row_ptr + tl.max_contiguous(columns + 0, PER_THREAD), values, columns < DIM)


@triton.jit(do_not_specialize=["rows"])
def activate_rows(
    x_ptr, dy_ptr, y_ptr, dx_ptr, smoothing_ptr, codes_ptr, state_ptr, partials_ptr, rows: tl.int32,
    KIND: tl.constexpr, GATED: tl.constexpr, DIM: tl.constexpr, CHUNK: tl.constexpr,
    PER_THREAD: tl.constexpr, STAGES: tl.constexpr, AHEAD: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One program owns every n-th row. It reads x and dy once, and writes the codes of the rotated result.

    With `partials_ptr` it also writes a partial sum of each column of dx, which is a bias gradient.
    """
    if PDL:
        gdc_wait()
    WIDTH: tl.constexpr = 2 * DIM if GATED else DIM
    HALVES: tl.constexpr = GATED and dy_ptr is not None
    sums, up_sums = zero_chunks(DIM, CHUNK), zero_chunks(DIM, CHUNK)
    if partials_ptr is not None:  # other programs own one row, and have no registers to spare for these
        all_factors = load_chunks(smoothing_ptr, DIM, CHUNK)
        all_up_factors = load_chunks(smoothing_ptr + DIM, DIM, CHUNK) if HALVES else all_factors
    for token in tl.range(tl.program_id(0), rows, tl.num_programs(0), num_stages=STAGES):
        row = tl.cast(token, tl.int64)
        x = load_chunks(x_ptr + row * WIDTH, DIM, CHUNK)
        up = load_chunks(x_ptr + row * WIDTH + DIM, DIM, CHUNK) if GATED else x
        dy = x if dy_ptr is None else load_chunks(dy_ptr + row * DIM, DIM, CHUNK)
        if AHEAD > 0 and dy_ptr is None:
            prefetch_rows(x_ptr, row + AHEAD, rows, WIDTH, 1)
        dxs, dups, rotated, up_rotated = (), (), (), ()
        for index in tl.static_range(len(x)):
            columns = index * CHUNK + tl.arange(0, CHUNK)
            y, dx, dup = _compute(x[index], up[index], dy[index], KIND, GATED)
            dxs, dups = dxs + (dx,), dups + (dup,)  # noqa: RUF005
            if y_ptr is not None:
                _store(y_ptr + row * DIM, columns, y, DIM, PER_THREAD)
            if dx_ptr is not None:
                _store(dx_ptr + row * WIDTH, columns, dx, DIM, PER_THREAD)
                if GATED:
                    _store(dx_ptr + row * WIDTH + DIM, columns, dup, DIM, PER_THREAD)
            if partials_ptr is None:
                factors = tl.load(smoothing_ptr + columns, columns < DIM, 0.0)
                up_factors = tl.load(smoothing_ptr + DIM + columns, columns < DIM, 0.0) if HALVES else factors
            else:
                factors, up_factors = all_factors[index], all_up_factors[index]
            rotated += (hadamard((y if dy_ptr is None else dx) * factors),)
            if HALVES:
                up_rotated += (hadamard(dup * up_factors),)
        absmax = chunks_absmax(rotated + up_rotated)
        store_codes(codes_ptr + row * (WIDTH if HALVES else DIM), rotated, absmax, DIM, PER_THREAD)
        if HALVES:
            store_codes(codes_ptr + row * WIDTH + DIM, up_rotated, absmax, DIM, PER_THREAD)
        tl.store(state_ptr + row, absmax)
        if partials_ptr is not None:
            sums = add_chunks(sums, dxs)
            if HALVES:
                up_sums = add_chunks(up_sums, dups)
    if partials_ptr is not None:
        store_chunks(partials_ptr + tl.program_id(0) * WIDTH, sums, DIM, PER_THREAD)
        if HALVES:
            store_chunks(partials_ptr + tl.program_id(0) * WIDTH + DIM, up_sums, DIM, PER_THREAD)


@triton.jit
def _silu(x, like, HAS_TANH: tl.constexpr):
    """In fp32. The card's tanh takes half the time of a sigmoid, and is finer than bf16's rounding."""
    if HAS_TANH and like == tl.bfloat16:
        half = 0.5 * x.to(tl.float32)
        tanh = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=r,r", [half], tl.float32, True, 1)
        return half * tanh + half
    else:
        return _swish(x.to(tl.float32), 1.0, like == tl.float32)[0]


@triton.jit
def _load_taps(taps_ptr, inside, STRIDE: tl.constexpr):
    taps = ()
    for tap in tl.static_range(9):
        taps += (tl.load(taps_ptr + tap * STRIDE, inside, 0.0).to(tl.float32),)
    return taps


@triton.jit
def _repeated(value, COUNT: tl.constexpr):
    copies = ()
    for _ in tl.static_range(COUNT):
        copies += (value,)
    return copies


@triton.jit
def _slide(x_ptr, pitch, inside, top, height, taps, bias, unfinished, HAS_TANH: tl.constexpr):
    """Takes in one column of pixels, from the line above `top` on.

    For each line it gives the finished sum to the left of that column, and the next two unfinished ones.
    """
    LINES: tl.constexpr = len(unfinished[0])
    values = ()
    for index in tl.static_range(LINES + 2):
        exists = (top + index > 0) & (top + index <= height)
        x = tl.load(x_ptr + (index - 1) * pitch, inside & exists, 0.0)
        values += (_silu(x, x.dtype, HAS_TANH),)
    finished, current, following = (), (), ()
    for line in tl.static_range(LINES):
        left, middle, right = unfinished[0][line], unfinished[1][line], bias
        for tap in tl.static_range(3):
            left += taps[3 * tap + 2] * values[line + tap]
            middle += taps[3 * tap + 1] * values[line + tap]
            right += taps[3 * tap] * values[line + tap]
        finished += (left,)
        current += (middle,)
        following += (right,)
    return finished, (current, following)


@triton.jit(do_not_specialize=["height", "width"])
def gated_convolution(
    x_ptr, taps_ptr, bias_ptr, y_ptr, height: tl.int32, width: tl.int32, DIM: tl.constexpr,
    LINES: tl.constexpr, BLOCK: tl.constexpr, PER_THREAD: tl.constexpr, STAGES: tl.constexpr,
    HAS_TANH: tl.constexpr,
):  # fmt: skip
    """One program owns some channels of a band of an image's lines, and slides along it.

    It reads those lines of x and their two neighbours, which other programs keep in the cache, and writes y.
    """
    BLOCKS: tl.constexpr = (DIM + BLOCK - 1) // BLOCK
    band, bands = tl.program_id(0) // BLOCKS, tl.cdiv(height, LINES)
    top = band % bands * LINES
    channels = tl.max_contiguous(tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK), PER_THREAD)
    inside = channels < DIM
    taps = _load_taps(taps_ptr + channels, inside, 2 * DIM)
    gate_taps = _load_taps(taps_ptr + DIM + channels, inside, 2 * DIM)
    bias = tl.load(bias_ptr + channels, inside, 0.0).to(tl.float32)
    gate_bias = tl.load(bias_ptr + DIM + channels, inside, 0.0).to(tl.float32)
    sums, gate_sums = _repeated(_repeated(bias, LINES), 2), _repeated(_repeated(gate_bias, LINES), 2)
    first_pixel, pitch = ((band // bands).to(tl.int64) * height + top) * width, width.to(tl.int64) * DIM
    for column in tl.range(0, width + 1, num_stages=STAGES):
        pixel = first_pixel + column
        source, exists = x_ptr + pixel * (2 * DIM) + channels, inside & (column < width)
        values, sums = _slide(source, 2 * pitch, exists, top, height, taps, bias, sums, HAS_TANH)
        gates, gate_sums = _slide(
            source + DIM, 2 * pitch, exists, top, height, gate_taps, gate_bias, gate_sums, HAS_TANH
        )
        for line in tl.static_range(LINES):
            y = values[line] * _silu(gates[line], x_ptr.dtype.element_ty, HAS_TANH)
            is_pixel = (column > 0) & (top + line < height)
            tl.store(y_ptr + (pixel - 1) * DIM + line * pitch + channels, y, inside & is_pixel)
