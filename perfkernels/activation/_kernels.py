"""Triton kernels of GELU. Tensors are contiguous. Given `dy_ptr`, a kernel computes the gradient instead."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from perfkernels._device.rotation import BLOCK as ROTATION
from perfkernels._device.rotation import rotate_chunks
from perfkernels._device.rows import (
    add_chunks,
    chunks_absmax,
    load_chunks,
    store_chunks,
    store_codes,
    zero_chunks,
)

LOG2_E = tl.constexpr(1.4426950408889634)
# The tanh form is x · sigmoid(x · (LINEAR + CUBIC · x²)).
LINEAR = tl.constexpr(1.5957691216057308)
CUBIC = tl.constexpr(1.5957691216057308 * 0.044715)


@triton.jit
def _normal_tail(a):
    """Φ(-a), for 16-bit results. `erf` would make those kernels compute-bound.

    A minimax fit of log2 Φ(-a): the relative error is under 3e-6 up to 3.7, and under 3e-5 up to 5.
    """
    power = -1.35146001e-06 * a + 5.36552980e-05
    power = power * a - 8.79801111e-04
    power = power * a + 8.34859069e-03
    power = power * a - 5.37038185e-02
    power = power * a - 4.58663493e-01
    power = power * a - 1.15118885
    return tl.exp2(power * a - 1)


@triton.jit
def _value_and_slope(x, TANH: tl.constexpr):
    """In fp32. The compiler drops the one that is not used."""
    FULL_PRECISION: tl.constexpr = x.dtype == tl.float32
    x = x.to(tl.float32)
    if TANH:
        square = x * x
        odds = tl.exp2(x * (-LINEAR * LOG2_E - CUBIC * LOG2_E * square))
        if FULL_PRECISION:
            gate = 1 / (1 + odds)
            complement = tl.where(x > 0, odds * gate, 1 - gate)
        else:
            root = tl.rsqrt(1 + odds)  # one instruction, where a division takes several
            gate = root * root
            complement = 1 - gate
        return x * gate, gate + x * gate * complement * (LINEAR + 3 * CUBIC * square)
    else:
        x_density = x * 0.3989422804014327 * tl.exp2(x * x * (-0.5 * LOG2_E))
        if FULL_PRECISION:
            gate = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
            return x * gate, gate + x_density
        else:
            magnitude = tl.minimum(tl.abs(x), 14.0)
            tail = _normal_tail(magnitude)
            value = tl.maximum(x, 0.0, tl.PropagateNan.ALL) - magnitude * tail
            return value, tl.where(x > 0, 1 - tail, tail) + x_density


@triton.jit(do_not_specialize=["size"])
def gelu_elements(x_ptr, dy_ptr, out_ptr, size: tl.int64, TANH: tl.constexpr, BLOCK: tl.constexpr):
    """One program owns one block: it reads it of x and dy, and writes it of the output."""
    start = tl.program_id(0).to(tl.int64) * BLOCK
    offsets = start + tl.arange(0, BLOCK)
    # Only the last block is masked, since a mask by a size of unknown alignment prevents vectorized loads.
    if start + BLOCK <= size:
        _gelu_block(x_ptr, dy_ptr, out_ptr, offsets, None, TANH)
    else:
        _gelu_block(x_ptr, dy_ptr, out_ptr, offsets, offsets < size, TANH)


@triton.jit
def _gelu_block(x_ptr, dy_ptr, out_ptr, offsets, inside, TANH: tl.constexpr):
    value, slope = _value_and_slope(tl.load(x_ptr + offsets, inside), TANH)
    if dy_ptr is not None:
        value = slope * tl.load(dy_ptr + offsets, inside).to(tl.float32)
    tl.store(out_ptr + offsets, value, inside)


@triton.jit(do_not_specialize=["rows"])
def gelu_quantize_rows(
    x_ptr, dy_ptr, out_ptr, codes_ptr, state_ptr, partials_ptr, smoothing_ptr, rows: tl.int32,
    TANH: tl.constexpr, DIM: tl.constexpr, CHUNK: tl.constexpr, PER_THREAD: tl.constexpr,
    STAGES: tl.constexpr, CODES_STRIDE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One program owns every n-th row. It reads x and dy once, and writes the codes and the state.

    With `out_ptr` it writes the values too, and with `partials_ptr` a partial sum of each column. A row's
    codes may overwrite its x. With `smoothing_ptr`, they are those of the rotated row.
    """
    if PDL:
        gdc_wait()
    sums = zero_chunks(DIM, CHUNK)
    if smoothing_ptr is not None:
        factors = load_chunks(smoothing_ptr, DIM, CHUNK)
    WIDTH: tl.constexpr = DIM if smoothing_ptr is None else (DIM + ROTATION - 1) // ROTATION * ROTATION
    for row in tl.range(tl.program_id(0), rows, tl.num_programs(0), num_stages=STAGES):
        start = tl.cast(row, tl.int64) * DIM
        x = load_chunks(x_ptr + start, DIM, CHUNK)
        if dy_ptr is not None:
            dy = load_chunks(dy_ptr + start, DIM, CHUNK)
        values = ()
        for index in tl.static_range(len(x)):
            value, slope = _value_and_slope(x[index], TANH)
            values += (value if dy_ptr is None else slope * dy[index].to(tl.float32),)
        if out_ptr is not None:
            store_chunks(out_ptr + start, values, DIM, PER_THREAD)
        quantized = values if smoothing_ptr is None else rotate_chunks(values, factors)
        absmax = chunks_absmax(quantized)
        store_codes(codes_ptr + tl.cast(row, tl.int64) * CODES_STRIDE, quantized, absmax, WIDTH, PER_THREAD)
        tl.store(state_ptr + row, absmax)
        if partials_ptr is not None:
            sums = add_chunks(sums, values)
    if partials_ptr is not None:
        store_chunks(partials_ptr + tl.program_id(0) * DIM, sums, DIM, PER_THREAD)
