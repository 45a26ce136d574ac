"""Column sums in two steps, which give the same bits on every run, where atomics would not."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait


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
    DIM: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_D: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One program owns some columns. It reads all their partial sums, and adds them in a fixed order."""
    columns = tl.program_id(0) * BLOCK_D + tl.arange(0, BLOCK_D)[None, :]
    if PDL:
        gdc_wait()
    tl.store(sums_ptr + columns, sum_rows(partials_ptr, parts, columns, DIM, DIM, BLOCK_P), columns < DIM)
