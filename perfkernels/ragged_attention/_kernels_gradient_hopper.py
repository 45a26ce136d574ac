"""The backward for long sequences on Hopper, in Gluon. Each of two warpgroups owns 64 keys.

With a workspace, it computes dq too, in five products where two kernels need seven. Both warpgroups put the
gradients of their scores in shared memory. They take turns to multiply those by the keys, one step late, so
that neither waits for the other. The results are added to the workspace in no fixed order.

The workspace is fp32, and (HEADS, tokens, BLOCK_D + TAIL). Within each 16 columns, it has side by side the
four that one thread holds of a product, so that one instruction adds them.
"""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from perfkernels._device.hopper import barrier, copy_to_shared
from perfkernels._device.ring import make_ring, next_stage, wait_for_stage
from perfkernels.ragged_attention._kernels import (
    LOG2_E,
    _load,
    _span,
    _store,
    in_reach,
    locate,
    needs_mask,
    queries_in_reach,
    scaled,
)
from perfkernels.ragged_attention._kernels_hopper import product_layout, store_pieces, zero_pieces
from perfkernels.ragged_attention._kernels_pipeline import (
    BLOCK_ROWS,
    CONSUMERS,
    ROWS,
    SIZES,
    acquire,
    allocate,
    announce,
    as_operand,
    constants,
    finish_sums,
    first_position,
    make_queue,
    next_work,
    pieces_of,
    receive,
    release,
    slot_and_head,
    start_load,
    start_scores,
    start_sums,
    tiles_of,
    vector_layout,
)


@triton.jit
def _block_of_rows(tokens, HEADS: tl.constexpr, BLOCK_M: tl.constexpr):
    """This program's first token, how many follow it, and its head."""
    start = tl.program_id(0) // HEADS * BLOCK_M
    return start, tokens - start, (tl.program_id(0) % HEADS).to(tl.int64)


@triton.jit(do_not_specialize=["tokens", "dy_token", "dy_head"])
def prepare_gradients(
    y_ptr, dy_ptr, delta_ptr, workspace_ptr, tokens: tl.int32, dy_token: tl.int32, dy_head: tl.int64,
    HEADS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    """One program owns BLOCK_M tokens of a head. It reads y and dy, writes delta and clears the workspace."""
    start, rows, head = _block_of_rows(tokens, HEADS, BLOCK_M)
    y = _load(_span(y_ptr, start, rows, head, HEADS, 1, DIM), 0, BLOCK_M, BLOCK_C, DIM)
    dy = _load(_span(dy_ptr, start, rows, head, dy_token, dy_head, 8), 0, BLOCK_M, BLOCK_C, DIM)
    row = tl.arange(0, BLOCK_M)
    tl.store(delta_ptr + head * tokens + start + row, tl.sum(y.to(tl.float32) * dy, 1), row < rows)
    zeros = tl.zeros((BLOCK_M, BLOCK_C), tl.float32)
    _store(_span(workspace_ptr, start, rows, head, 1, tokens, WIDTH), 0, (zeros,), WIDTH)


@triton.jit(do_not_specialize=["tokens"])
def finish_query_gradient(
    workspace_ptr, dq_ptr, tokens: tl.int32, scale, HEADS: tl.constexpr, DIM: tl.constexpr,
    PACKED: tl.constexpr, WIDTH: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    """One program owns BLOCK_M tokens of one head. It reads them from the workspace, and writes dq."""
    start, rows, head = _block_of_rows(tokens, HEADS, BLOCK_M)
    sums = _load(_span(workspace_ptr, start, rows, head, 1, tokens, WIDTH), 0, BLOCK_M, BLOCK_C, WIDTH)
    dq = sums.reshape(BLOCK_M, BLOCK_C // 16, 4, 2, 2).permute(0, 1, 3, 2, 4).reshape(BLOCK_M, BLOCK_C)
    _store(_span(dq_ptr, start, rows, head, (3 if PACKED else 1) * HEADS, 1, DIM), 0, (dq * scale,), DIM)


@gluon.jit
def _produce(descriptors, shared, pointers, sizes, C: gl.constexpr):
    q, k, v, dy = descriptors
    queue, key_pipeline, query_pipeline = shared
    key_stages, value_stages, key_ring = key_pipeline
    query_stages, dy_stages, lse_stages, delta_stages, query_ring = query_pipeline
    offsets_ptr, key_offsets_ptr, counter_ptr, lse_ptr, delta_ptr = pointers
    sequences, tokens, key_tokens, slots, heads_together = sizes
    at_queue, at_keys, at_queries = first_position(1), first_position(1), first_position(1)
    work = gl.program_id(0)
    while work < slots * (C.HEADS // C.GROUP):
        slot, key_head = slot_and_head(work, slots, heads_together)
        first_key, key_start, key_length, start, rows = locate(
            slot, gl.arange(0, 32, vector_layout(1)), key_offsets_ptr, offsets_ptr if C.CROSS else None,
            sequences, key_tokens, tokens, BLOCK_ROWS,
        )  # fmt: skip
        if first_key < key_length:
            key_start, keys = key_start + first_key, key_length - first_key
            first_key, start, rows = queries_in_reach(first_key, start, rows, BLOCK_ROWS, C.CAUSAL, C.WINDOW)
            at_queue = announce(queue, at_queue, (keys, key_start, key_head, first_key, start, rows))
            arrived = acquire(key_ring, at_keys, k, 2)
            start_load(k, key_stages, at_keys[0], arrived, key_head, key_start, keys, 0)
            start_load(v, value_stages, at_keys[0], arrived, key_head, key_start, keys, 0)
            at_keys = next_stage(key_ring, *at_keys)
            blocks = gl.cdiv(gl.maximum(rows, 0), ROWS)
            for step in range(C.GROUP * blocks):
                head, first_row = _head_and_row(step, blocks, key_head, C.GROUP)
                stage, arrived = at_queries[0], acquire(query_ring, at_queries, q, 2)
                row = first_row + gl.arange(0, ROWS, vector_layout(1))
                at = head.to(gl.int64) * tokens + start + row
                copy_to_shared(lse_stages.index(stage), lse_ptr + at, row < rows)
                copy_to_shared(delta_stages.index(stage), delta_ptr + at, row < rows)
                async_copy.mbarrier_arrive(arrived)
                barrier()  # every lane's copies must count before the tiles can complete the stage
                start_load(q, query_stages, stage, arrived, head, start, rows, first_row)
                start_load(dy, dy_stages, stage, arrived, head, start, rows, first_row)
                at_queries = next_stage(query_ring, *at_queries)
        work = next_work(counter_ptr)
    announce(queue, at_queue, (0,))


@gluon.jit
def _head_and_row(step, blocks, key_head, GROUP: gl.constexpr):
    if GROUP == 1:
        return key_head, step * ROWS
    else:
        return key_head * GROUP + step // blocks, step % blocks * ROWS


@gluon.jit
def _own_half(tiles, INDEX: gl.constexpr):
    halves = ()
    for index in gl.static_range(len(tiles)):
        halves += (tiles[index].slice(INDEX * ROWS, ROWS),)
    return halves


@gluon.constexpr_function
def _workspace_layout(columns):
    """A product's layout, once each thread's four columns of 16 are side by side."""
    groups = [[0, 16 << bit] for bit in range((columns // 16).bit_length() - 1)]
    lanes = [[0, 4], [0, 8], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(
        [[0, 1], [0, 2], [8, 0], *groups], lanes, [[16, 0], [32, 0]], [], [64, columns]
    )


@gluon.jit
def _add_to_workspace(pointer, rows, product, WIDTH: gl.constexpr):
    COLUMNS: gl.constexpr = product.shape[1]
    LAYOUT: gl.constexpr = _workspace_layout(COLUMNS)
    values = product.reshape([ROWS, COLUMNS // 16, 2, 4, 2]).permute(0, 1, 3, 2, 4).reshape([ROWS, COLUMNS])
    row = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
    column = gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))[None, :]
    values = gl.convert_layout(values, LAYOUT, assert_trivial=True)
    if rows >= ROWS:  # a mask costs a branch for each instruction
        gl.atomic_add(pointer + row * WIDTH + column, values, sem="relaxed")
    else:
        gl.atomic_add(pointer + row * WIDTH + column, values, row < rows, sem="relaxed")


@gluon.jit
def _query_gradient(
    dscores_pipeline, position, keys, step, work, workspace, INDEX: gl.constexpr, C: gl.constexpr
):
    """On this warpgroup's turn, adds a step's share of dq to the workspace. Returns the next position."""
    WIDTH: gl.constexpr = C.BLOCK_D + C.TAIL
    stages, ring = dscores_pipeline
    _, _, key_head, _, start, rows = work
    workspace_ptr, tokens = workspace
    if step % 2 == INDEX:
        head, first_row = _head_and_row(step, gl.cdiv(rows, ROWS), key_head, C.GROUP)
        pointer = workspace_ptr + (head.to(gl.int64) * tokens + start + first_row) * WIDTH
        wait_for_stage(ring, *position)
        dscores, products = stages.index(position[0]).permute((1, 0)), ()
        zeros = zero_pieces(ROWS, C.BLOCK_D, C.TAIL)
        for index in gl.static_range(len(keys)):
            products += (warpgroup_mma(dscores, keys[index], zeros[index], use_acc=False),)
        release(ring, position)
        for index in gl.static_range(len(keys)):
            _add_to_workspace(pointer + index * C.BLOCK_D, rows - first_row, products[index], WIDTH)
    return next_stage(ring, *position)


@gluon.jit
def _consume(shared, dscores_pipeline, outputs, INDEX: gl.constexpr, C: gl.constexpr):
    LAYOUT: gl.constexpr = product_layout(ROWS, ROWS, 4)
    QUERIES: gl.constexpr = gl.SliceLayout(0, LAYOUT)
    queue, key_pipeline, query_pipeline = shared
    key_stages, value_stages, key_ring = key_pipeline
    query_stages, dy_stages, lse_stages, delta_stages, query_ring = query_pipeline
    dscores_stages, dscores_ring = dscores_pipeline
    dk_ptr, dv_ptr, workspace, scale = outputs
    DTYPE: gl.constexpr = dk_ptr.dtype.element_ty
    at_keys, at_queries, at_reading = first_position(0), first_position(0), first_position(0)
    at_writing = first_position(1)
    work, at_queue = receive(queue, first_position(0))
    while work[0] > 0:
        keys, key_start, key_head, first_key, _, rows = work
        keys, key_start, first_key = keys - INDEX * ROWS, key_start + INDEX * ROWS, first_key + INDEX * ROWS
        wait_for_stage(key_ring, *at_keys)
        dk, dv = zero_pieces(ROWS, C.BLOCK_D, C.TAIL), zero_pieces(ROWS, C.BLOCK_D, C.TAIL)
        blocks = gl.cdiv(gl.maximum(rows, 0), ROWS)
        for step in range(C.GROUP * blocks):
            stage, first_row = at_queries[0], _head_and_row(step, blocks, key_head, C.GROUP)[1]
            wait_for_stage(query_ring, *at_queries)
            # `stage >> 8` is 0. It keeps the compiler from holding the keys' addresses in scarce registers.
            all_keys = tiles_of(key_stages, at_keys[0] + (stage >> 8))
            k = _own_half(all_keys, INDEX)
            v = _own_half(tiles_of(value_stages, at_keys[0] + (stage >> 8)), INDEX)
            q, dy = tiles_of(query_stages, stage), tiles_of(dy_stages, stage)
            scores, dweights = start_scores(k, q), start_scores(v, dy)
            lse = lse_stages.index(stage).load(QUERIES)
            scores = warpgroup_mma_wait(len(k), (scores,))
            # Queries past the end need no mask: their q and dy are 0.
            weights = gl.exp2(scores * (scale * LOG2_E) - lse[None, :])
            if needs_mask(first_row, first_key, first_key + keys, ROWS, ROWS, C.CAUSAL, C.WINDOW):
                key = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
                seen = key < keys
                if C.CAUSAL or C.WINDOW:
                    row = first_row + gl.arange(0, ROWS, QUERIES)[None, :]
                    seen &= in_reach(row, first_key + key, C.CAUSAL, C.WINDOW)
                weights = gl.where(seen, weights, 0.0)
            dweights, weights = warpgroup_mma_wait(0, (dweights, weights))
            dscores = as_operand(
                weights * (dweights - delta_stages.index(stage).load(QUERIES)[None, :]), DTYPE
            )
            pending_dv = start_sums(dv, as_operand(weights, DTYPE), dy)
            pending_dk = start_sums(dk, dscores, q)
            if C.WITH_DQ:
                mbarrier.wait(dscores_ring[1].index(at_writing[0]), at_writing[1])
                dscores_stages.index(at_writing[0]).slice(INDEX * ROWS, ROWS).store(dscores)
                fence_async_shared()
                barrier()
                mbarrier.arrive(dscores_ring[0].index(at_writing[0]))
                at_writing = next_stage(dscores_ring, *at_writing)
            dv, dk = finish_sums(pending_dv), finish_sums(pending_dk)
            at_queries = release(query_ring, at_queries)
            if C.WITH_DQ and step > 0:
                at_reading = _query_gradient(
                    dscores_pipeline, at_reading, all_keys, step - 1, work, workspace, INDEX, C
                )
        if C.WITH_DQ and blocks > 0:
            all_keys = tiles_of(key_stages, at_keys[0])
            at_reading = _query_gradient(
                dscores_pipeline, at_reading, all_keys, C.GROUP * blocks - 1, work, workspace, INDEX, C
            )
        at_keys = release(key_ring, at_keys)

        ROW: gl.constexpr = 3 * C.HEADS if C.PACKED else C.HEADS // C.GROUP
        THIRD: gl.constexpr = C.HEADS * C.DIM if C.PACKED else 0
        key_head = key_head.to(gl.int64)
        store_pieces(
            _span(dk_ptr + THIRD, key_start, keys, key_head, ROW, 1, C.DIM), scaled(dk, scale), C.DIM
        )
        store_pieces(_span(dv_ptr + 2 * THIRD, key_start, keys, key_head, ROW, 1, C.DIM), dv, C.DIM)
        work, at_queue = receive(queue, at_queue)


@gluon.jit(do_not_specialize=SIZES)
def long_attention_backward(
    q_desc, k_desc, v_desc, dy_desc, q_tail, k_tail, v_tail, dy_tail,
    offsets_ptr, key_offsets_ptr, counter_ptr, lse_ptr, delta_ptr, workspace_ptr, dk_ptr, dv_ptr,
    sequences: gl.int32, tokens: gl.int32, key_tokens: gl.int32, slots: gl.int32, heads_together: gl.int32,
    scale, HEADS: gl.constexpr, GROUP: gl.constexpr, DIM: gl.constexpr, PACKED: gl.constexpr,
    CAUSAL: gl.constexpr, WINDOW: gl.constexpr, BLOCK_D: gl.constexpr, TAIL: gl.constexpr,
    STAGES: gl.constexpr, BUFFERS: gl.constexpr,
):  # fmt: skip
    """One program takes block after block of 128 keys, each of one head of one sequence.

    For each, it reads their k and v, and the q and dy of the heads that share them. It writes dk and dv.
    """
    q, k, v = pieces_of(q_desc, q_tail), pieces_of(k_desc, k_tail), pieces_of(v_desc, v_tail)
    dy = pieces_of(dy_desc, dy_tail)
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    lse_stages = gl.allocate_shared_memory(gl.float32, [STAGES, ROWS], PLAIN)
    delta_stages = gl.allocate_shared_memory(gl.float32, [STAGES, ROWS], PLAIN)
    shared = (
        make_queue(),
        (allocate(k, BUFFERS), allocate(v, BUFFERS), make_ring(BUFFERS, CONSUMERS)),
        (allocate(q, STAGES), allocate(dy, STAGES), lse_stages, delta_stages, make_ring(STAGES, CONSUMERS)),
    )
    CROSS: gl.constexpr = key_offsets_ptr is not None
    WITH_DQ: gl.constexpr = workspace_ptr is not None
    C: gl.constexpr = constants(
        HEADS, GROUP, DIM, CAUSAL, WINDOW, BLOCK_D, TAIL, CROSS, PACKED=PACKED, WITH_DQ=WITH_DQ
    )
    if WITH_DQ:
        stages = gl.allocate_shared_memory(
            q_desc.dtype, [3, BLOCK_ROWS, ROWS], gl.NVMMASharedLayout(128, 16, rank=2)
        )
        dscores_pipeline = (stages, make_ring(3, 1, PRODUCERS=CONSUMERS))
    else:
        dscores_pipeline = shared[0]  # unused, but a warpgroup cannot be passed None
    pointers = (offsets_ptr, key_offsets_ptr if CROSS else offsets_ptr, counter_ptr, lse_ptr, delta_ptr)
    sizes = (sequences, tokens, key_tokens, slots, heads_together)
    outputs = (dk_ptr, dv_ptr, (workspace_ptr if WITH_DQ else lse_ptr, tokens), scale)
    gl.warp_specialize(
        [
            (_consume, (shared, dscores_pipeline, outputs, 0, C)),
            (_consume, (shared, dscores_pipeline, outputs, 1, C)),
            (_produce, ((q, k, v, dy), shared, pointers, sizes, C)),
        ],
        [4, 1],
        [240, 24],
    )
