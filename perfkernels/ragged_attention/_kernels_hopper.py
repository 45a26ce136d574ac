"""The forward for 16-bit inputs on Hopper, in Gluon. It takes the arguments of `attention_forward`.

A short sequence gives a program only two or three steps, so it mostly waits for its first tiles. Triton
would wait for the queries before it loads any key. This kernel starts all those copies at once.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared, warpgroup_mma
from triton.language.extra.cuda import gdc_wait

from perfkernels._device.hopper import copy_to_shared
from perfkernels._device.prefetch import prefetch_rows
from perfkernels.ragged_attention._kernels import (
    INFINITY,
    LOG2_E,
    SIZES,
    _assignment,
    _key_bias,
    _operands,
    _skip,
    _span,
    _without_padding,
    in_reach,
    keys_in_reach,
    locate,
)


@gluon.constexpr_function
def _copy_layout(columns, warps):
    across = min(columns // 8, 8)
    return gl.BlockedLayout([1, 8], [32 // across, across], [warps, 1], [1, 0])


@gluon.constexpr_function
def product_layout(rows, columns, warps):
    across = warps * 16 // rows
    return gl.NVMMADistributedLayout([3, 0], [rows // 16, across], [16, columns // across, 16])


@gluon.constexpr_function
def _shared_layout(columns):
    return gl.NVMMASharedLayout(min(2 * columns, 128), 16, rank=2)


@gluon.jit
def _addresses(span, LEFT: gl.constexpr, ROWS: gl.constexpr, COLUMNS: gl.constexpr, DIM: gl.constexpr):
    LAYOUT: gl.constexpr = _copy_layout(COLUMNS, gl.num_warps())
    row = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
    column = gl.arange(LEFT, LEFT + COLUMNS, gl.SliceLayout(0, LAYOUT))[None, :]
    inside = row < span[2]
    if DIM < LEFT + COLUMNS:
        inside &= column < DIM
    return span[0] + row * span[1] + column, inside


@gluon.jit
def _allocate(
    DTYPE: gl.constexpr, STAGES: gl.constexpr, ROWS: gl.constexpr, WIDTH: gl.constexpr, TAIL: gl.constexpr
):
    """Stages of shared memory for each piece of a head."""
    pieces = (gl.allocate_shared_memory(DTYPE, [STAGES, ROWS, WIDTH], _shared_layout(WIDTH)),)
    if TAIL:
        pieces += (gl.allocate_shared_memory(DTYPE, [STAGES, ROWS, TAIL], _shared_layout(TAIL)),)
    return pieces


@gluon.jit
def zero_pieces(ROWS: gl.constexpr, WIDTH: gl.constexpr, TAIL: gl.constexpr):
    pieces = (gl.zeros([ROWS, WIDTH], gl.float32, product_layout(ROWS, WIDTH, gl.num_warps())),)
    if TAIL:
        pieces += (gl.zeros([ROWS, TAIL], gl.float32, product_layout(ROWS, TAIL, gl.num_warps())),)
    return pieces


@gluon.jit
def scale_rows(pieces, factors):
    result = ()
    for index in gl.static_range(len(pieces)):
        result += (
            pieces[index] * gl.convert_layout(factors, gl.SliceLayout(1, pieces[index].type.layout))[:, None],
        )
    return result


@gluon.jit
def store_pieces(span, pieces, DIM: gl.constexpr):
    for index in gl.static_range(len(pieces)):
        tile = pieces[index].to(span[0].dtype.element_ty)
        pointers, inside = _addresses(span, index * pieces[0].shape[1], tile.shape[0], tile.shape[1], DIM)
        gl.store(pointers, gl.convert_layout(tile, pointers.type.layout), inside)


@gluon.jit
def _start_copy(stages, stage, span, DIM: gl.constexpr):
    """Rows past the span's end arrive as zeros."""
    for index in gl.static_range(len(stages)):
        buffer = stages[index].index(stage)
        copy_to_shared(
            buffer, *_addresses(span, index * stages[0].shape[2], buffer.shape[0], buffer.shape[1], DIM)
        )


@gluon.jit
def _start_block_copy(stages, span, block, wanted, DIM: gl.constexpr):
    """Commits a group even if it copies nothing, since `wait_group` counts groups."""
    if wanted & (block * stages[0].shape[1] < span[2]):
        _start_copy(stages, block % stages[0].shape[0], _skip(span, block * stages[0].shape[1]), DIM)
    async_copy.commit_group()


@gluon.jit
def _step(
    state, shared, block, mask_ptr, WIDTH: gl.constexpr, MASKED: gl.constexpr, LAST: gl.constexpr,
    DIM: gl.constexpr, CAUSAL: gl.constexpr, WINDOW: gl.constexpr,
):  # fmt: skip
    """Adds the first WIDTH keys of a block. A buffer is refilled once every warp has passed the next wait."""
    row_max, total, y = state
    queries, key_stages, value_stages, k, v, first_row, scale = shared
    DTYPE: gl.constexpr = queries[0].dtype
    STAGES: gl.constexpr = key_stages[0].shape[0]
    BLOCK_M: gl.constexpr = queries[0].shape[1]
    BLOCK_N: gl.constexpr = key_stages[0].shape[1]
    LAYOUT: gl.constexpr = product_layout(BLOCK_M, WIDTH, gl.num_warps())
    ROWS: gl.constexpr = gl.SliceLayout(1, LAYOUT)
    Y_ROWS: gl.constexpr = gl.SliceLayout(1, y[0].type.layout)

    async_copy.wait_group(2 * STAGES - 2)
    _start_block_copy(value_stages, v, block + STAGES - 1, block > 0, DIM)
    scores = gl.zeros([BLOCK_M, WIDTH], gl.float32, LAYOUT)
    for index in gl.static_range(len(y)):
        keys = key_stages[index].index(block % STAGES).slice(0, WIDTH)
        scores = warpgroup_mma(queries[index].index(0), keys.permute((1, 0)), scores, use_acc=index > 0)
    key = block * BLOCK_N + gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))
    if mask_ptr is not None:
        scores += (_key_bias(mask_ptr, key, k[2]) / scale)[None, :]
    if MASKED:
        seen = key[None, :] < k[2]
        if CAUSAL or WINDOW:
            seen &= in_reach(first_row + gl.arange(0, BLOCK_M, ROWS)[:, None], key[None, :], CAUSAL, WINDOW)
        scores = gl.where(seen, scores, -INFINITY)
    previous = gl.convert_layout(row_max, ROWS)
    row_max = gl.maximum(previous, gl.max(scores, 1) * (scale * LOG2_E))
    shift = row_max
    if mask_ptr is not None or WINDOW:
        shift = gl.where(row_max == -INFINITY, 0.0, row_max)
    weights = gl.exp2(scores * (scale * LOG2_E) - shift[:, None])
    decay = gl.convert_layout(gl.exp2(previous - shift), Y_ROWS)
    total = total * decay + gl.convert_layout(gl.sum(weights, 1), Y_ROWS)
    y = scale_rows(y, decay)
    rounded = weights.to(DTYPE)
    if gl.num_warps() * 16 == BLOCK_M:
        operand = gl.convert_layout(rounded, gl.DotOperandLayout(0, y[0].type.layout, 2))
    else:
        operand = gl.allocate_shared_memory(DTYPE, [BLOCK_M, WIDTH], _shared_layout(WIDTH), rounded)
        fence_async_shared()

    async_copy.wait_group(2 * STAGES - 2)
    if not LAST:
        _start_block_copy(key_stages, k, block + STAGES, True, DIM)
    sums = (warpgroup_mma(operand, value_stages[0].index(block % STAGES).slice(0, WIDTH), y[0]),)
    if len(y) == 2:
        operand = gl.convert_layout(operand, gl.DotOperandLayout(0, y[1].type.layout, 2))
        sums += (warpgroup_mma(operand, value_stages[1].index(block % STAGES).slice(0, WIDTH), y[1]),)
    return gl.convert_layout(row_max, Y_ROWS), total, sums


@gluon.jit(do_not_specialize=SIZES)
def attention_forward_hopper(
    q_ptr, k_ptr, v_ptr, offsets_ptr, key_offsets_ptr, mask_ptr, y_ptr, lse_ptr,
    sequences: gl.int32, tokens: gl.int32, key_tokens: gl.int32, scale, q_token: gl.int32, q_head: gl.int64,
    k_token: gl.int32, k_head: gl.int64, v_token: gl.int32, v_head: gl.int64,
    HEADS: gl.constexpr, GROUP: gl.constexpr, DIM: gl.constexpr, ALIGN: gl.constexpr, PACKED: gl.constexpr,
    CAUSAL: gl.constexpr, WINDOW: gl.constexpr, PDL: gl.constexpr, BLOCK_M: gl.constexpr,
    BLOCK_N: gl.constexpr, BLOCK_D: gl.constexpr, TAIL: gl.constexpr, STAGES: gl.constexpr,
    AHEAD: gl.constexpr,
):  # fmt: skip
    """One program owns BLOCK_M queries of one head of one sequence.

    It reads them and that head's keys and values once, and writes their rows of y. The heads of a block
    share the prefetch of as many packed rows, AHEAD rows earlier, where later programs will be.
    """
    slot, head, _ = _assignment(HEADS, DIM, DIM, True)
    gdc_wait()
    lanes = gl.arange(0, 128, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    first_row, start, length, key_start, keys = locate(
        slot, lanes, offsets_ptr, key_offsets_ptr, sequences, tokens, key_tokens, BLOCK_M
    )
    if first_row >= length:
        return
    start, rows = start + first_row, length - first_row
    first_row, key_start, keys = keys_in_reach(first_row, key_start, keys, BLOCK_M, CAUSAL, WINDOW)
    if mask_ptr is not None:
        mask_ptr += key_start
        keys = _without_padding(mask_ptr, keys, lanes)
    strides = q_token, q_head, k_token, k_head, v_token, v_head
    q, k, v = _operands(
        q_ptr, k_ptr, v_ptr, strides, head, start, rows, key_start, keys, HEADS, GROUP, DIM, ALIGN, PACKED
    )

    DTYPE: gl.constexpr = q_ptr.dtype.element_ty
    queries = _allocate(DTYPE, 1, BLOCK_M, BLOCK_D, TAIL)
    key_stages = _allocate(DTYPE, STAGES, BLOCK_N, BLOCK_D, TAIL)
    value_stages = _allocate(DTYPE, STAGES, BLOCK_N, BLOCK_D, TAIL)
    _start_copy(queries, 0, q, DIM)
    for stage in gl.static_range(STAGES):
        _start_block_copy(key_stages, k, stage, True, DIM)
        if stage < STAGES - 1:
            _start_block_copy(value_stages, v, stage, True, DIM)
        elif stage * BLOCK_N < keys:  # the first step closes this group
            _start_copy(value_stages, stage, _skip(v, stage * BLOCK_N), DIM)
    if AHEAD > 0:
        share = head.to(gl.int32) * (BLOCK_M // HEADS)
        if start >= AHEAD and share < rows:
            prefetch_rows(q_ptr, start - AHEAD + share, tokens, 3 * HEADS * DIM, BLOCK_M // HEADS)

    LAYOUT: gl.constexpr = product_layout(BLOCK_M, BLOCK_D, gl.num_warps())
    ROWS: gl.constexpr = gl.SliceLayout(1, LAYOUT)
    state = (
        gl.full([BLOCK_M], -INFINITY, gl.float32, ROWS),
        gl.zeros([BLOCK_M], gl.float32, ROWS),
        zero_pieces(BLOCK_M, BLOCK_D, TAIL),
    )
    shared = (queries, key_stages, value_stages, k, v, first_row, scale)
    whole = 0 if WINDOW else (gl.minimum(keys, first_row + 1) if CAUSAL else keys) // BLOCK_N
    for block in range(whole):
        state = _step(state, shared, block, mask_ptr, BLOCK_N, False, False, DIM, CAUSAL, WINDOW)
    if gl.num_warps() * 16 > BLOCK_M:  # two warpgroups cannot share a step of 16 keys
        for block in range(whole, gl.cdiv(keys, BLOCK_N)):
            state = _step(state, shared, block, mask_ptr, BLOCK_N, True, False, DIM, CAUSAL, WINDOW)
    else:  # a few keys past a whole block get a short step
        blocks = gl.maximum(gl.cdiv(keys - 16, BLOCK_N), whole)
        for block in range(whole, blocks):
            state = _step(state, shared, block, mask_ptr, BLOCK_N, True, False, DIM, CAUSAL, WINDOW)
        if blocks * BLOCK_N < keys:
            state = _step(state, shared, blocks, mask_ptr, 16, True, True, DIM, CAUSAL, WINDOW)
    async_copy.wait_group(0)

    row_max, total, y = state
    y = scale_rows(y, gl.where(total == 0, 0.0, 1 / total))
    store_pieces(_span(y_ptr, start, rows, head, HEADS, 1, DIM), y, DIM)
    if lse_ptr is not None:
        row = gl.arange(0, BLOCK_M, ROWS)
        lse = gl.where(total == 0, INFINITY, row_max + gl.log2(total))
        gl.store(lse_ptr + head * tokens + start + row, lse, row < rows)
