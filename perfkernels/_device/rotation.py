"""Smoothing and the Hadamard rotation, as `quantize.reference.rotate` defines them."""

import triton
import triton.language as tl

BLOCK = tl.constexpr(32)


@triton.jit
def hadamard(x):
    """Multiplies each 32 values along the last axis by the Hadamard matrix, in five butterfly steps."""
    SHAPE: tl.constexpr = x.shape
    second = tl.arange(0, 2)[None, :, None] == 1
    for step in tl.static_range(5):
        pairs = x.reshape(x.numel // (2 << step), 2, 1 << step)
        total = tl.sum(pairs, 1, keep_dims=True)
        # Both forms give a + b and a - b. The first is shorter where one thread holds both a and b.
        if step < 3:
            x = tl.where(second, tl.fma(pairs, -2.0, total), total).reshape(SHAPE)
        else:
            x = tl.fma(pairs, tl.where(second, -2.0, 0.0), total).reshape(SHAPE)
    return x


@triton.jit
def load_factors(smoothing_ptr, columns, width, INVERSE: tl.constexpr):
    """What to multiply these columns by before `hadamard`."""
    smoothing = tl.load(smoothing_ptr + columns, columns < width, 1.0)
    if INVERSE:  # rsqrt is one instruction, where a division takes several
        root = tl.rsqrt(smoothing * smoothing)
        smoothing *= root * root * (1 / BLOCK)
    return smoothing


@triton.jit
def rotate_chunks(chunks, factors):
    rotated = ()
    for index in tl.static_range(len(chunks)):
        rotated += (hadamard(chunks[index].to(tl.float32) * factors[index]),)
    return rotated
