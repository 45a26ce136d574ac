"""A row held in registers as a tuple of chunks. A width such as 5120 is then not padded to a power of two."""

import triton
import triton.language as tl

from perfkernels._device.codes import exact_codes, fast_codes, magnitude_bits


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
def largest_of(chunks):
    """The largest magnitude at each place of a chunk. A NaN wins."""
    largest = tl.abs(chunks[0].to(tl.float32))
    for index in tl.static_range(1, len(chunks)):
        largest = tl.maximum(largest, tl.abs(chunks[index].to(tl.float32)), tl.PropagateNan.ALL)
    return largest


@triton.jit
def first_axis_absmax(values):
    return tl.max(magnitude_bits(values), 0).to(tl.float32, bitcast=True)


@triton.jit
def chunks_absmax(chunks):
    return first_axis_absmax(largest_of(chunks))


@triton.jit
def store_codes(row_ptr, chunks, absmax, DIM: tl.constexpr, PER_THREAD: tl.constexpr):
    codes = ()
    for index in tl.static_range(len(chunks)):
        if chunks[0].dtype == tl.float32:
            codes += (fast_codes(chunks[index], absmax),)
        else:
            codes += (exact_codes(chunks[index], absmax),)
    store_chunks(row_ptr, codes, DIM, PER_THREAD)


@triton.jit
def row_starts(first_ptr, second_ptr, third_ptr, row, stride, SECOND: tl.constexpr, THIRD: tl.constexpr):
    """In up to three matrices, as if stacked. The later ones begin at the rows SECOND and THIRD."""
    starts = first_ptr + row * stride
    if second_ptr is not None:
        starts = tl.where(row < SECOND, starts, second_ptr + (row - SECOND) * stride)
    if third_ptr is not None:
        starts = tl.where(row < THIRD, starts, third_ptr + (row - THIRD) * stride)
    return starts
