"""Triton kernels of the modulate family. Strides are in units of ALIGN elements."""

import triton
import triton.language as tl

_SIZES = ["tokens", "x_batch", "x_token", "scale_batch", "scale_token", "other_batch", "other_token"]


@triton.jit(do_not_specialize=_SIZES)
def modulate_forward(
    x_ptr, scale_ptr, shift_ptr, y_ptr, stats_ptr,
    tokens: tl.int64, x_batch: tl.int64, x_token: tl.int64,
    scale_batch: tl.int64, scale_token: tl.int64, other_batch: tl.int64, other_token: tl.int64, eps,
    DIM: tl.constexpr, ALIGN: tl.constexpr, NORM: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """One program owns one row: it reads that row of x, scale and shift, and writes it of y."""
    row = tl.program_id(0).to(tl.int64)
    batch, token = row // tokens, row % tokens
    columns = tl.arange(0, BLOCK_D)
    inside = columns < DIM
    x = tl.load(x_ptr + (batch * x_batch + token * x_token) * ALIGN + columns, inside, 0.0).to(tl.float32)
    if NORM:
        mean = tl.sum(x) / DIM
        x = tl.where(inside, x - mean, 0.0)
        rstd = tl.rsqrt(tl.sum(x * x) / DIM + eps)
        x *= rstd
        if stats_ptr is not None:
            tl.store(stats_ptr + 2 * row, mean)
            tl.store(stats_ptr + 2 * row + 1, rstd)
    scale = tl.load(scale_ptr + (batch * scale_batch + token * scale_token) * ALIGN + columns, inside)
    shift = tl.load(shift_ptr + (batch * other_batch + token * other_token) * ALIGN + columns, inside)
    tl.store(y_ptr + row * DIM + columns, x * (1 + scale.to(tl.float32)) + shift.to(tl.float32), inside)


@triton.jit(do_not_specialize=_SIZES)
def modulate_backward(
    x_ptr, scale_ptr, dy_ptr, stats_ptr, dx_ptr, product_ptr,
    tokens: tl.int64, x_batch: tl.int64, x_token: tl.int64,
    scale_batch: tl.int64, scale_token: tl.int64, other_batch: tl.int64, other_token: tl.int64,
    DIM: tl.constexpr, ALIGN: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """One program owns one row: it reads x and dy, and writes dx and the product that sums to dscale."""
    row = tl.program_id(0).to(tl.int64)
    batch, token = row // tokens, row % tokens
    columns = tl.arange(0, BLOCK_D)
    inside = columns < DIM
    x = tl.load(x_ptr + (batch * x_batch + token * x_token) * ALIGN + columns, inside, 0.0).to(tl.float32)
    dy = tl.load(dy_ptr + (batch * other_batch + token * other_token) * ALIGN + columns, inside, 0.0)
    scale = tl.load(scale_ptr + (batch * scale_batch + token * scale_token) * ALIGN + columns, inside, 0.0)
    dy = dy.to(tl.float32)
    dx = dy * (1 + scale.to(tl.float32))
    if stats_ptr is not None:
        rstd = tl.load(stats_ptr + 2 * row + 1)
        x = (x - tl.load(stats_ptr + 2 * row)) * rstd
        dx = (dx - tl.sum(dx) / DIM - x * (tl.sum(dx * x) / DIM)) * rstd
    tl.store(dx_ptr + row * DIM + columns, dx, inside)
    tl.store(product_ptr + row * DIM + columns, dy * x, inside)
