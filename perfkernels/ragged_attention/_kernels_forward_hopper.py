"""The forward for long sequences on Hopper, in Gluon, after FlashAttention-3 (Shah et al., 2024).

A warpgroup computes the softmax of one block of keys while the tensor cores multiply the values of the block
before. Unlike in that paper, the warpgroups do not wait for their turns: that costs more than it gains.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait

from perfkernels._device.ring import make_ring, next_stage, wait_for_stage
from perfkernels.ragged_attention._kernels import (
    INFINITY,
    LOG2_E,
    _span,
    in_reach,
    keys_in_reach,
    locate,
    needs_mask,
)
from perfkernels.ragged_attention._kernels_hopper import scale_rows, store_pieces, zero_pieces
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


@gluon.jit
def _load_block(descriptors, pipeline, position, head, start, keys, first_key):
    stages, ring = pipeline
    arrived = acquire(ring, position, descriptors, 1)
    start_load(descriptors, stages, position[0], arrived, head, start, keys, first_key)
    return next_stage(ring, *position)


@gluon.jit
def _produce(descriptors, shared, pointers, sizes, C: gl.constexpr):
    q, k, v = descriptors
    queue, query_pipeline, key_pipeline, value_pipeline = shared
    offsets_ptr, key_offsets_ptr, counter_ptr = pointers
    sequences, tokens, key_tokens, slots, heads_together = sizes
    BLOCK_N: gl.constexpr = k[0].block_type.shape[3]
    at_queue, at_queries = first_position(1), first_position(1)
    at_keys, at_values = first_position(1), first_position(1)
    work = gl.program_id(0)
    while work < slots * C.HEADS:
        # The last queries come first, since they have the most keys if causal.
        slot, head = slot_and_head(slots * C.HEADS - 1 - work, slots, heads_together)
        first_row, start, length, key_start, keys = locate(
            slot, gl.arange(0, 32, vector_layout(1)), offsets_ptr, key_offsets_ptr if C.CROSS else None,
            sequences, tokens, key_tokens, BLOCK_ROWS,
        )  # fmt: skip
        if first_row < length:
            start, rows = start + first_row, length - first_row
            first_row, key_start, keys = keys_in_reach(
                first_row, key_start, keys, BLOCK_ROWS, C.CAUSAL, C.WINDOW
            )
            at_queue = announce(queue, at_queue, (rows, start, head, first_row, keys))
            arrived = acquire(query_pipeline[1], at_queries, q, CONSUMERS)
            for consumer in gl.static_range(CONSUMERS):
                stage = at_queries[0] * CONSUMERS + consumer
                start_load(q, query_pipeline[0], stage, arrived, head, start, rows, consumer * ROWS)
            at_queries = next_stage(query_pipeline[1], *at_queries)
            # In the order of their use, so the keys are a block ahead of the values.
            at_keys = _load_block(k, key_pipeline, at_keys, head // C.GROUP, key_start, keys, 0)
            for first_key in range(0, gl.maximum(keys, 1), BLOCK_N):
                if first_key + BLOCK_N < keys:
                    ahead = first_key + BLOCK_N
                    at_keys = _load_block(k, key_pipeline, at_keys, head // C.GROUP, key_start, keys, ahead)
                at_values = _load_block(
                    v, value_pipeline, at_values, head // C.GROUP, key_start, keys, first_key
                )
        work = next_work(counter_ptr)
    announce(queue, at_queue, (0,))


@gluon.jit
def _softmax(scores, row_max, total, place, scale, MASKED: gl.constexpr, C: gl.constexpr):
    """The weights, the new row maximum and sum, and the factor for what was summed before."""
    first_row, first_key, keys = place
    if MASKED:
        key = first_key + gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))[None, :]
        seen = key < keys
        if C.CAUSAL or C.WINDOW:
            row = first_row + gl.arange(0, ROWS, row_max.type.layout)[:, None]
            seen &= in_reach(row, key, C.CAUSAL, C.WINDOW)
        scores = gl.where(seen, scores, -INFINITY)
    new_max = gl.maximum(row_max, gl.max(scores, 1) * (scale * LOG2_E))
    shift = gl.where(new_max == -INFINITY, 0.0, new_max)
    weights = gl.exp2(scores * (scale * LOG2_E) - shift[:, None])
    decay = gl.exp2(row_max - shift)
    return weights, new_max, total * decay + gl.sum(weights, 1), decay


@gluon.jit
def _step(state, shared, queries, place, scale, MASKED: gl.constexpr, C: gl.constexpr):
    """Takes the softmax of a block of keys, and adds the values of the block before."""
    y, softmax, at_keys, at_values = state
    weights, row_max, total, decay = softmax
    _, _, key_pipeline, value_pipeline = shared
    operand = as_operand(weights, queries[0].dtype)
    wait_for_stage(key_pipeline[1], *at_keys)
    scores = start_scores(queries, tiles_of(key_pipeline[0], at_keys[0]))
    pending = start_sums(scale_rows(y, decay), operand, tiles_of(value_pipeline[0], at_values[0]))
    scores = warpgroup_mma_wait(len(y), (scores,))
    at_keys = release(key_pipeline[1], at_keys)
    softmax = _softmax(scores, row_max, total, place, scale, MASKED, C)
    # For the next step. Without a wait here, the assembler would put the softmax after the one below.
    wait_for_stage(value_pipeline[1], *next_stage(value_pipeline[1], *at_values))
    y = finish_sums(pending)
    return y, softmax, at_keys, release(value_pipeline[1], at_values)


@gluon.jit
def _consume(shared, outputs, INDEX: gl.constexpr, C: gl.constexpr):
    queue, query_pipeline, key_pipeline, value_pipeline = shared
    y_ptr, lse_ptr, tokens, scale = outputs
    BLOCK_N: gl.constexpr = key_pipeline[0][0].shape[4]
    at_queries, at_keys, at_values = first_position(0), first_position(0), first_position(0)
    work, at_queue = receive(queue, first_position(0))
    while work[0] > 0:
        rows, start, head, first_row, keys = work[:5]
        rows, start, first_row = rows - INDEX * ROWS, start + INDEX * ROWS, first_row + INDEX * ROWS
        wait_for_stage(query_pipeline[1], *at_queries)
        queries = tiles_of(query_pipeline[0], at_queries[0] * CONSUMERS + INDEX)

        wait_for_stage(key_pipeline[1], *at_keys)
        scores = warpgroup_mma_wait(0, (start_scores(queries, tiles_of(key_pipeline[0], at_keys[0])),))
        at_keys = release(key_pipeline[1], at_keys)
        row_max = gl.full([ROWS], -INFINITY, gl.float32, gl.SliceLayout(1, scores.type.layout))
        total, place = gl.zeros_like(row_max), (first_row, 0, keys)
        if needs_mask(first_row, 0, keys, ROWS, BLOCK_N, C.CAUSAL, C.WINDOW):
            softmax = _softmax(scores, row_max, total, place, scale, True, C)
        else:
            softmax = _softmax(scores, row_max, total, place, scale, False, C)
        wait_for_stage(value_pipeline[1], *at_values)
        state = (zero_pieces(ROWS, C.BLOCK_D, C.TAIL), softmax, at_keys, at_values)

        first_key = BLOCK_N
        while ~needs_mask(first_row, first_key, keys, ROWS, BLOCK_N, C.CAUSAL, C.WINDOW):
            state = _step(state, shared, queries, (first_row, first_key, keys), scale, False, C)
            first_key += BLOCK_N
        for later_key in range(first_key, keys, BLOCK_N):
            state = _step(state, shared, queries, (first_row, later_key, keys), scale, True, C)
        y, softmax, at_keys, at_values = state
        at_queries = release(query_pipeline[1], at_queries)

        weights, row_max, total, decay = softmax
        operand = as_operand(weights, queries[0].dtype)
        y = finish_sums(start_sums(scale_rows(y, decay), operand, tiles_of(value_pipeline[0], at_values[0])))
        at_values = release(value_pipeline[1], at_values)
        head = head.to(gl.int64)
        y = scale_rows(y, gl.where(total == 0, 0.0, 1 / total))
        store_pieces(_span(y_ptr, start, rows, head, C.HEADS, 1, C.DIM), y, C.DIM)
        if C.SAVES_LSE:
            row = gl.arange(0, ROWS, total.type.layout)
            lse = gl.where(total == 0, INFINITY, row_max + gl.log2(total))
            gl.store(lse_ptr + head * tokens + start + row, lse, row < rows)
        work, at_queue = receive(queue, at_queue)


@gluon.jit(do_not_specialize=SIZES)
def long_attention_forward(
    q_desc, k_desc, v_desc, q_tail, k_tail, v_tail, offsets_ptr, key_offsets_ptr, counter_ptr, y_ptr, lse_ptr,
    sequences: gl.int32, tokens: gl.int32, key_tokens: gl.int32, slots: gl.int32, heads_together: gl.int32,
    scale, HEADS: gl.constexpr, GROUP: gl.constexpr, DIM: gl.constexpr, CAUSAL: gl.constexpr,
    WINDOW: gl.constexpr, BLOCK_D: gl.constexpr, TAIL: gl.constexpr, STAGES: gl.constexpr,
    BUFFERS: gl.constexpr,
):  # fmt: skip
    """One program takes block after block of 128 queries, each of one head of one sequence.

    For each, it reads them and that head's keys and values once, and writes their rows of y.
    """
    q, k, v = pieces_of(q_desc, q_tail), pieces_of(k_desc, k_tail), pieces_of(v_desc, v_tail)
    shared = (
        make_queue(),
        (allocate(q, BUFFERS * CONSUMERS), make_ring(BUFFERS, CONSUMERS)),
        (allocate(k, STAGES), make_ring(STAGES, CONSUMERS)),
        (allocate(v, STAGES), make_ring(STAGES, CONSUMERS)),
    )
    CROSS: gl.constexpr = key_offsets_ptr is not None
    SAVES_LSE: gl.constexpr = lse_ptr is not None
    C: gl.constexpr = constants(HEADS, GROUP, DIM, CAUSAL, WINDOW, BLOCK_D, TAIL, CROSS, SAVES_LSE=SAVES_LSE)
    pointers = (offsets_ptr, key_offsets_ptr if CROSS else offsets_ptr, counter_ptr)
    sizes = (sequences, tokens, key_tokens, slots, heads_together)
    outputs = (y_ptr, lse_ptr if SAVES_LSE else y_ptr, tokens, scale)
    gl.warp_specialize(
        [
            (_consume, (shared, outputs, 0, C)),
            (_consume, (shared, outputs, 1, C)),
            (_produce, ((q, k, v), shared, pointers, sizes, C)),
        ],
        [4, 1],
        [240, 24],
    )
