"""Row quantization as the last step of another kernel.

A row is held as a tuple of chunks, so that a width such as 5120 costs no lanes up to the next power of two.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from perfkernels.quantize._kernels import _codes, _magnitude_bits


@triton.jit
def row_absmax(x):
    return tl.max(_magnitude_bits(x), len(x.shape) - 1, keep_dims=True).to(tl.float32, bitcast=True)


@triton.jit
def codes_of_computed(value, absmax):
    """For fp32 values that were never rounded, whose ties mean nothing. Rows under 1e-36 lose digits."""
    # Adding 1.5 · 2^23 rounds to even and leaves the integer in the low byte.
    rounded = value * (127.0 / tl.maximum(absmax, 1e-36)) + 12582912.0
    return rounded.to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def load_chunks(row_ptr, DIM: tl.constexpr, CHUNK: tl.constexpr):
    chunks = ()
    for start in tl.static_range(0, DIM, CHUNK):
        columns = start + tl.arange(0, CHUNK)
        chunks += (tl.load(row_ptr + columns, columns < DIM, 0.0),)
    return chunks


@triton.jit
def store_chunks(row_ptr, chunks, DIM: tl.constexpr, PER_THREAD: tl.constexpr):
    CHUNK: tl.constexpr = chunks[0].shape[0]
    for index in tl.static_range(len(chunks)):
        # The hint keeps every dtype in one layout, so that nothing passes through shared memory.
        columns = tl.max_contiguous(index * CHUNK + tl.arange(0, CHUNK), PER_THREAD)
        tl.store(row_ptr + columns, chunks[index], columns < DIM)


@triton.jit
def zero_chunks(DIM: tl.constexpr, CHUNK: tl.constexpr):
    chunks = ()
    for _ in tl.static_range(0, DIM, CHUNK):
        chunks += (tl.zeros((CHUNK,), tl.float32),)
    return chunks


@triton.jit
def add_chunks(sums, chunks):
    added = ()
    for index in tl.static_range(len(chunks)):
        added += (sums[index] + chunks[index].to(tl.float32),)
    return added


@triton.jit
def chunks_absmax(chunks):
    largest = tl.abs(chunks[0].to(tl.float32))
    for index in tl.static_range(1, len(chunks)):
        largest = tl.maximum(largest, tl.abs(chunks[index].to(tl.float32)), tl.PropagateNan.ALL)
    return tl.max(_magnitude_bits(largest), 0).to(tl.float32, bitcast=True)


@triton.jit
def store_codes(row_ptr, chunks, absmax, DIM: tl.constexpr, PER_THREAD: tl.constexpr):
    codes = ()
    for index in tl.static_range(len(chunks)):
        if chunks[0].dtype == tl.float32:
            codes += (codes_of_computed(chunks[index], absmax),)
        else:
            codes += (_codes(chunks[index], absmax),)
    store_chunks(row_ptr, codes, DIM, PER_THREAD)


@triton.jit(do_not_specialize=["rows"])
def quantize_joined(
    a_ptr, b_ptr, c_ptr, codes_ptr, state_ptr, partials_ptr, rows: tl.int32,
    DIM: tl.constexpr, CHUNK: tl.constexpr, PER_THREAD: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """One program owns every n-th row of three matrices side by side.

    It reads them once, and writes their codes, their state and its share of each column's sum.
    """
    a_sums, b_sums, c_sums = zero_chunks(DIM, CHUNK), zero_chunks(DIM, CHUNK), zero_chunks(DIM, CHUNK)
    for row in tl.range(tl.program_id(0), rows, tl.num_programs(0), num_stages=STAGES):
        start = tl.cast(row, tl.int64) * DIM
        a = load_chunks(a_ptr + start, DIM, CHUNK)
        b = load_chunks(b_ptr + start, DIM, CHUNK)
        c = load_chunks(c_ptr + start, DIM, CHUNK)
        absmax = chunks_absmax(a + b + c)
        store_codes(codes_ptr + 3 * start, a, absmax, DIM, PER_THREAD)
        store_codes(codes_ptr + 3 * start + DIM, b, absmax, DIM, PER_THREAD)
        store_codes(codes_ptr + 3 * start + 2 * DIM, c, absmax, DIM, PER_THREAD)
        tl.store(state_ptr + row, absmax)
        a_sums, b_sums, c_sums = add_chunks(a_sums, a), add_chunks(b_sums, b), add_chunks(c_sums, c)
    partials_ptr += tl.program_id(0) * 3 * DIM
    store_chunks(partials_ptr, a_sums, DIM, PER_THREAD)
    store_chunks(partials_ptr + DIM, b_sums, DIM, PER_THREAD)
    store_chunks(partials_ptr + 2 * DIM, c_sums, DIM, PER_THREAD)


@triton.jit
def sum_rows(first_ptr, count, columns, DIM: tl.constexpr, STRIDE: tl.constexpr, BLOCK_P: tl.constexpr):
    total = tl.zeros((BLOCK_P, columns.shape[1]), tl.float32)
    for offset in range(0, count, BLOCK_P):
        part = offset + tl.arange(0, BLOCK_P)[:, None]
        total += tl.load(first_ptr + part * STRIDE + columns, (part < count) & (columns < DIM), 0.0)
    return tl.sum(total, 0, keep_dims=True)


@triton.jit(do_not_specialize=["parts"])
def column_sums(
    partials_ptr, sums_ptr, parts: tl.int32,
    DIM: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_D: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """One program owns some columns. It adds every program's share of them, in a fixed order."""
    columns = tl.program_id(0) * BLOCK_D + tl.arange(0, BLOCK_D)[None, :]
    if EARLY:
        gdc_wait()
    tl.store(sums_ptr + columns, sum_rows(partials_ptr, parts, columns, DIM, DIM, BLOCK_P), columns < DIM)
