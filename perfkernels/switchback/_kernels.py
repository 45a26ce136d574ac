"""The portable int8 matmuls. Strides are in units of 16 bytes."""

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


@triton.jit
def split_position(work, schedule, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, GROUP: tl.constexpr):
    """A work item's split, its tile, and the split's range of tokens."""
    _, tokens, split_tokens, rows, columns = schedule
    row_tiles, column_tiles = (rows + BLOCK_M - 1) // BLOCK_M, (columns + BLOCK_N - 1) // BLOCK_N
    split = work // (row_tiles * column_tiles)
    down, across = tile_position(work % (row_tiles * column_tiles), row_tiles, column_tiles, GROUP)
    first = split * split_tokens
    return split, down, across, first, first + tl.minimum(tokens - first, split_tokens)


@triton.jit
def store_gradient(out_ptr, state_ptr, total, split, row, column, schedule, TRANSPOSE: tl.constexpr):
    rows, columns = schedule[3], schedule[4]
    out = total.to(tl.float32) * (tl.load(state_ptr + column, column < columns, 0.0) / (127 * 127))[None, :]
    row, column = row[:, None].to(tl.int64), column[None, :].to(tl.int64)
    out_ptr += split.to(tl.int64) * rows * columns
    targets = column * rows + row if TRANSPOSE else row * columns + column
    tl.store(out_ptr + targets, out, (row < rows) & (column < columns))


@triton.jit(do_not_specialize=["tokens", "split_tokens", "a_stride", "b_stride"])
def int8_matmul_transposed(
    a_ptr, b_ptr, out_ptr, state_ptr,
    tokens: tl.int32, split_tokens: tl.int32, a_stride: tl.int64, b_stride: tl.int64,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, TRANSPOSE: tl.constexpr, GROUP: tl.constexpr,
    STAGES: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """One program owns one tile of `a.T @ b.T`, for one split of the tokens.

    It reads the tile's columns of a (tokens, ROWS) and rows of b (COLUMNS, tokens), and writes the tile once.
    """
    schedule = (0, tokens, split_tokens, ROWS, COLUMNS)
    split, down, across, first, last = split_position(tl.program_id(0), schedule, BLOCK_M, BLOCK_N, GROUP)
    row, column = down * BLOCK_M + tl.arange(0, BLOCK_M), across * BLOCK_N + tl.arange(0, BLOCK_N)
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.int32)
    # Both operands are padded to 16 bytes, which lets the masks keep the loads wide.
    for step in tl.range(first // BLOCK_K, tl.cdiv(last, BLOCK_K), num_stages=STAGES):
        token = (step * BLOCK_K + tl.arange(0, BLOCK_K))[:, None]
        a_inside = (token < tokens) & (row[None, :] < (ROWS + 15) // 16 * 16)
        a = tl.load(a_ptr + token * a_stride * 16 + row[None, :], a_inside, 0)
        b_inside = (token < tl.cdiv(tokens, 16) * 16) & (column[None, :] < COLUMNS)
        b = tl.load(b_ptr + column[None, :] * b_stride * 16 + token, b_inside, 0)
        total = tl.dot(a.T, b, total, out_dtype=tl.int32)
    store_gradient(out_ptr, state_ptr, total, split, row, column, schedule, TRANSPOSE)
