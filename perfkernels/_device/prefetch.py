"""Asks for a later program's rows now, so that the memory stays busy while this one computes."""

import triton
import triton.language as tl

_BULK = tl.constexpr(
    "{ .reg .pred first; .reg .u32 thread; mov.u32 thread, %tid.x; setp.eq.u32 first, thread, 0;"
    " @first cp.async.bulk.prefetch.L2.global [$1], $2; }"
)


@triton.jit
def prefetch_rows(matrix_ptr, row, rows, DIM: tl.constexpr, COUNT: tl.constexpr):
    """Into the L2 cache by TMA, if they exist. The matrix is contiguous, and `row` is far from its start."""
    BYTES: tl.constexpr = COUNT * DIM * matrix_ptr.dtype.element_ty.primitive_bitwidth // 128 * 16
    if BYTES > 0 and row + COUNT <= rows:
        address = (matrix_ptr + row.to(tl.int64) * DIM).to(tl.int64) & -16
        tl.inline_asm_elementwise(_BULK, "=r,l,r", [address, BYTES], tl.int32, False, 1)
