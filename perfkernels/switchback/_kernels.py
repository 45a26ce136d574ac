"""The portable int8 matmul. Both operands have K innermost, and strides in units of 16 bytes."""

import triton
import triton.language as tl


@triton.jit
def tile_position(tile, row_tiles, column_tiles, GROUP: tl.constexpr):
    """Tiles run down GROUP rows before they move right, so that those in flight share the L2 cache."""
    first = tile // (GROUP * column_tiles) * GROUP
    within, height = tile % (GROUP * column_tiles), min(row_tiles - first, GROUP)
    return first + within % height, within // height


@triton.jit(do_not_specialize=["rows", "column_units", "depth_units", "a_stride", "w_stride"])
def int8_matmul(
    a_ptr, w_ptr, out_ptr, state_x_ptr, state_w_ptr, bias_ptr,
    rows: tl.int32, column_units: tl.int32, depth_units: tl.int32, a_stride: tl.int64, w_stride: tl.int64,
    ALIGN: tl.constexpr, STATE_PER_COLUMN: tl.constexpr, GROUP: tl.constexpr, STAGES: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """One program owns one tile of the output: it reads its rows of a and w, and writes the tile once."""
    columns, depth = column_units * ALIGN, depth_units * 16
    down, across = tile_position(tl.program_id(0), tl.cdiv(rows, BLOCK_M), tl.cdiv(columns, BLOCK_N), GROUP)
    row = down.to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    column = across.to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    k = tl.arange(0, BLOCK_K)
    # Rows past the end repeat the last one, so that the loop needs no mask for them.
    a_ptr += tl.minimum(row, rows - 1) * a_stride * 16 + k[None, :]
    w_ptr += tl.minimum(column, columns - 1) * w_stride * 16 + k[:, None]
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.int32)
    for start in tl.range(0, depth, BLOCK_K, num_stages=STAGES):
        a = tl.load(a_ptr + start, k[None, :] < depth - start, 0)
        w = tl.load(w_ptr + start, k[:, None] < depth - start, 0)
        total = tl.dot(a, w, total, out_dtype=tl.int32)

    out = total.to(tl.float32) * (tl.load(state_x_ptr + row, row < rows, 0.0).to(tl.float32) / (127 * 127))
    if STATE_PER_COLUMN:
        out *= tl.load(state_w_ptr + column, column < columns, 0.0).to(tl.float32)
    else:
        out *= tl.load(state_w_ptr).to(tl.float32)
    if bias_ptr is not None:
        out += tl.load(bias_ptr + column, column < columns, 0.0).to(tl.float32)
    tl.store(out_ptr + row * columns + column, out, (row < rows) & (column < columns))
