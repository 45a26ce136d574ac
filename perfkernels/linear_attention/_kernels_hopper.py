"""The input projections for Hopper, in Gluon, with the attention in their epilogues.

One producer warp fills a TMA ring. A stage holds four blocks of 64 rows and one tile of 128, all 64 deep.
Each of two warpgroups multiplies two of the blocks by the tile. Only the ring synchronizes them, so one can
run its epilogue while the other keeps the tensor cores busy. `_kernels.py` describes the state.

Every tensor is described as 3-D, so that TMA clips a tile at the end of its sequence or its projection.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from perfkernels._device.hopper import barrier, column_slices, tma_load, tma_store
from perfkernels._device.ring import (
    acquire_stage,
    make_ring,
    next_stage,
    release_previous_stage,
    wait_for_stage,
)

_SIZES = ["work_items", "tokens", "chunks", "chunk_tokens", "token_tiles"]
_WIDE = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 16]))
_SQUARE = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))
_OPERAND = gl.constexpr(gl.DotOperandLayout(0, _SQUARE.value, 2))
_BLOCK_BYTES = gl.constexpr(64 * 64 * 2)


@gluon.jit
def _make_pipeline(block_desc, STAGES: gl.constexpr):
    blocks = gl.allocate_shared_memory(block_desc.dtype, [STAGES * 4, 1, 64, 64], block_desc.layout)
    tiles = gl.allocate_shared_memory(block_desc.dtype, [STAGES, 1, 128, 64], block_desc.layout)
    return blocks, tiles, make_ring(STAGES, 2)


@gluon.jit
def _matrix(block):
    return block.reshape([block.shape[1], block.shape[2]])


@gluon.jit
def _release_previous(ring, stage, pred):
    barrier()  # one thread arrives for all four warps
    release_previous_stage(ring, stage, pred)


@gluon.jit
def _multiply(pipeline, stage, phase, start, GROUP: gl.constexpr, STEPS: gl.constexpr, ADDS: gl.constexpr):
    """The products of this warpgroup's two blocks with the tile over STEPS stages, and where that ends."""
    blocks, tiles, ring = pipeline
    one, other = start, start
    for step in range(STEPS):
        wait_for_stage(ring, stage, phase)
        tile = _matrix(tiles.index(stage)).permute((1, 0))
        adds = (step > 0) | ADDS
        one = warpgroup_mma(_matrix(blocks.index(stage * 4 + GROUP)), tile, one, use_acc=adds, is_async=True)
        other = warpgroup_mma(
            _matrix(blocks.index(stage * 4 + 2 + GROUP)), tile, other, use_acc=adds, is_async=True
        )
        # These two stay in flight; those before are done, and their stage can be filled again.
        one, other = warpgroup_mma_wait(2, (one, other))
        _release_previous(ring, stage, step > 0)
        stage, phase = next_stage(ring, stage, phase)
    one, other = warpgroup_mma_wait(0, (one, other))
    _release_previous(ring, stage, True)
    return one, other, stage, phase


@gluon.jit
def _to_shared(buffer, values):
    """Puts values where TMA and wgmma can read them, once the last store has left."""
    tma.store_wait(0)
    barrier()
    buffer.store(values)
    fence_async_shared()
    barrier()


@gluon.jit
def _chunk_of(work, schedule, WIDTH: gl.constexpr):
    """A work item's chunk among all batches', its batch, its range of tokens and its first channel."""
    BLOCKS: gl.constexpr = (WIDTH + 127) // 128
    _, tokens, chunks, chunk_tokens = schedule
    chunk = work // BLOCKS
    first = chunk % chunks * chunk_tokens
    return chunk, chunk // chunks, first, gl.minimum(first + chunk_tokens, tokens), work % BLOCKS * 128


@gluon.jit
def _produce_keys(x_desc, weight_desc, pipeline, schedule, WIDTH: gl.constexpr):
    blocks, tiles, ring = pipeline
    stage, phase = 0, 1
    for work in range(gl.program_id(0), schedule[0], gl.num_programs(0)):
        _, batch, first, last, left = _chunk_of(work, schedule, WIDTH)
        for top in range(first, last, 128):
            for depth in range(0, WIDTH, 64):
                arrived = acquire_stage(ring, stage, phase, 6 * _BLOCK_BYTES)
                tma_load(x_desc, [batch, top, depth], arrived, tiles.index(stage))
                for block in gl.static_range(4):
                    origin = [1 + block // 2, left + block % 2 * 64, depth]
                    tma_load(weight_desc, origin, arrived, blocks.index(stage * 4 + block))
                stage, phase = next_stage(ring, stage, phase)


@gluon.jit
def _reduce(shared, GROUP: gl.constexpr, SETTINGS: gl.constexpr):
    HEADS: gl.constexpr = SETTINGS[0]
    DIM: gl.constexpr = SETTINGS[1]
    HAS_BIAS: gl.constexpr = SETTINGS[2]
    SAVES: gl.constexpr = SETTINGS[3]
    WIDTH: gl.constexpr = HEADS * DIM
    pipeline, staging, schedule, kv_desc, bias_ptr, partials_ptr = shared
    dtype: gl.constexpr = staging.dtype
    own_staging = staging.index(GROUP)
    buffer = _matrix(own_staging)
    stage, phase = 0, 0
    for work in range(gl.program_id(0), schedule[0], gl.num_programs(0)):
        chunk, batch, first, last, left = _chunk_of(work, schedule, WIDTH)
        left += GROUP * 64
        channel = left + gl.arange(0, 64, gl.SliceLayout(1, _WIDE))
        if HAS_BIAS:
            k_bias = gl.load(bias_ptr + WIDTH + channel, channel < WIDTH, 0.0).to(gl.float32)
            v_bias = gl.load(bias_ptr + 2 * WIDTH + channel, channel < WIDTH, 0.0).to(gl.float32)
        sums = gl.zeros([64, 64], gl.float32, _SQUARE)
        mass = gl.zeros([64], gl.float32, gl.SliceLayout(1, _WIDE))
        for top in range(first, last, 128):
            # Channels run down and tokens across, so the keys are already the next product's left operand.
            zeros = gl.zeros([64, 128], gl.float32, _WIDE)
            k, v, stage, phase = _multiply(pipeline, stage, phase, zeros, GROUP, WIDTH // 64, False)
            if HAS_BIAS:
                token = top + gl.arange(0, 128, gl.SliceLayout(0, _WIDE))
                k = gl.where(token[None, :] < last, k + k_bias[:, None], 0.0)
                v += v_bias[:, None]
            keys = _relu(k, dtype)
            if SAVES:
                _to_shared(buffer.permute((1, 0)), keys)
                tma_store(kv_desc, [batch, top, gl.where(left < WIDTH, left, 2 * WIDTH)], own_staging)
            mass += gl.sum(keys.to(gl.float32), 1)
            _to_shared(buffer.permute((1, 0)), v.to(dtype))
            if SAVES:
                tma_store(kv_desc, [batch, top, WIDTH + left], own_staging)
            product = warpgroup_mma(
                gl.convert_layout(keys, _OPERAND, assert_trivial=True), buffer, sums, is_async=True
            )
            sums = warpgroup_mma_wait(0, (product,))

        heads_ptr = partials_ptr + chunk.to(gl.int64) * (WIDTH * (DIM + 1))
        row = left + gl.arange(0, 64, gl.SliceLayout(1, _SQUARE))[:, None]
        column = left + gl.arange(0, 64, gl.SliceLayout(0, _SQUARE))[None, :]
        diagonal = (row // DIM == column // DIM) & (row < WIDTH)
        gl.store(heads_ptr + (row + row // DIM) * DIM + column % DIM, sums, diagonal)
        gl.store(heads_ptr + (channel // DIM + 1) * DIM * DIM + channel, mass, channel < WIDTH)
    tma.store_wait(0)


@gluon.jit
def _relu(x, dtype: gl.constexpr):
    """ReLU and rounding in one instruction for two values. It keeps NaN."""
    ASM: gl.constexpr = (
        "cvt.rn.relu.f16x2.f32 $0, $2, $1;" if dtype == gl.float16 else "cvt.rn.relu.bf16x2.f32 $0, $2, $1;"
    )
    return gl.inline_asm_elementwise(ASM, "=r,r,r", [x], dtype.value, True, 2)


@gluon.jit(do_not_specialize=_SIZES)
def project_and_reduce(
    x_desc, weight_desc, kv_desc, bias_ptr, partials_ptr,
    work_items: gl.int32, tokens: gl.int32, chunks: gl.int32, chunk_tokens: gl.int32,
    HEADS: gl.constexpr, DIM: gl.constexpr, STAGES: gl.constexpr,
):  # fmt: skip
    """One program stays on its SM and owns every n-th work item: 128 channels of k and v for a token chunk.

    It reads that chunk of x, and writes the item's partial sums. Only training writes relu(k) and v.
    """
    pipeline = _make_pipeline(weight_desc, STAGES)
    staging = gl.allocate_shared_memory(x_desc.dtype, [2, 1, 128, 64], x_desc.layout)
    schedule = (work_items, tokens, chunks, chunk_tokens)
    HAS_BIAS: gl.constexpr = bias_ptr is not None
    SAVES: gl.constexpr = kv_desc is not None
    SETTINGS: gl.constexpr = (HEADS, DIM, HAS_BIAS, SAVES)
    bias = bias_ptr if HAS_BIAS else partials_ptr
    shared = (pipeline, staging, schedule, kv_desc if SAVES else x_desc, bias, partials_ptr)
    gl.warp_specialize(
        [
            (_reduce, (shared, 0, SETTINGS)),
            (_reduce, (shared, 1, SETTINGS)),
            (_produce_keys, (x_desc, weight_desc, pipeline, schedule, HEADS * DIM)),
        ],
        [4, 1],
        [232, 40],
    )


@gluon.jit
def _tile_of(work, token_tiles, WIDTH: gl.constexpr):
    """A work item's batch, first token and first channel."""
    BLOCKS: gl.constexpr = (WIDTH + 127) // 128
    return work // BLOCKS // token_tiles, work // BLOCKS % token_tiles * 256, work % BLOCKS * 128


@gluon.jit
def _produce_queries(
    x_desc, weight_desc, operands_desc, pipeline, work_items, token_tiles, WIDTH: gl.constexpr
):
    blocks, tiles, ring = pipeline
    stage, phase = 0, 1
    for work in range(gl.program_id(0), work_items, gl.num_programs(0)):
        batch, top, left = _tile_of(work, token_tiles, WIDTH)
        for depth in range(0, WIDTH, 64):
            arrived = acquire_stage(ring, stage, phase, 6 * _BLOCK_BYTES)
            tma_load(weight_desc, [0, left, depth], arrived, tiles.index(stage))
            for block in gl.static_range(4):
                origin = [batch, top + block * 64, depth]
                tma_load(x_desc, origin, arrived, blocks.index(stage * 4 + block))
            stage, phase = next_stage(ring, stage, phase)
        # The state takes a stage of its own: for each half, numerators and then denominators.
        arrived = acquire_stage(ring, stage, phase, 4 * _BLOCK_BYTES)
        for block in gl.static_range(4):
            origin = [batch, 2 * left + block * 64, 0]
            tma_load(operands_desc, origin, arrived, blocks.index(stage * 4 + block))
        stage, phase = next_stage(ring, stage, phase)


@gluon.jit
def _begin_mixing(queries, blocks, first, DIM: gl.constexpr):
    """Starts the products that give the numerators, and eight columns of each head's denominator."""
    COLUMNS: gl.constexpr = 64 // DIM * 8
    NARROW: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, COLUMNS, 16])
    numerators = warpgroup_mma(
        gl.convert_layout(queries, _OPERAND, assert_trivial=True),
        _matrix(blocks.index(first)).permute((1, 0)),
        gl.zeros([64, 64], gl.float32, _SQUARE),
        use_acc=False,
        is_async=True,
    )
    denominators = warpgroup_mma(
        gl.convert_layout(queries, gl.DotOperandLayout(0, NARROW, 2), assert_trivial=True),
        _matrix(blocks.index(first + 1)).slice(0, COLUMNS).permute((1, 0)),
        gl.zeros([64, COLUMNS], gl.float32, NARROW),
        use_acc=False,
        is_async=True,
    )
    return numerators, denominators


@gluon.jit
def _quotients(numerators, denominators, units, eps, DIM: gl.constexpr):
    """Every thread holds the denominators of its own numerators, so nothing is shuffled."""
    total = denominators * units[1][None, :] + eps
    reciprocal = gl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=r,r", [total], gl.float32, True, 1)
    scale = (
        gl.where(total < 1e-37, 0.0, reciprocal * units[0][None, :]).reshape([64, 64 // DIM, 4, 2]).split()[0]
    )
    grouped = numerators.reshape([64, 64 // DIM, DIM // 8, 4, 2])
    ACROSS: gl.constexpr = gl.SliceLayout(2, gl.SliceLayout(4, grouped.type.layout))
    scale = gl.expand_dims(gl.expand_dims(gl.convert_layout(scale, ACROSS, assert_trivial=True), 2), 4)
    return gl.convert_layout((grouped * scale).reshape([64, 64]), _SQUARE, assert_trivial=True)


@gluon.jit
def _store_halves(desc, staging, halves, batch, top, left, GROUP: gl.constexpr):
    tma.store_wait(0)
    barrier()
    for half in gl.static_range(2):
        _matrix(staging.index(GROUP * 2 + half)).store(halves[half])
    fence_async_shared()
    barrier()
    for half in gl.static_range(2):
        tma_store(desc, [batch, top, left + half * 64], staging.index(GROUP * 2 + half))


@gluon.jit
def _mix(shared, GROUP: gl.constexpr, SETTINGS: gl.constexpr):
    HEADS: gl.constexpr = SETTINGS[0]
    DIM: gl.constexpr = SETTINGS[1]
    HAS_BIAS: gl.constexpr = SETTINGS[2]
    SAVES: gl.constexpr = SETTINGS[3]
    WIDTH: gl.constexpr = HEADS * DIM
    pipeline, staging, work_items, token_tiles, eps, outputs, bias_ptr, units_ptr = shared
    out_desc, q_desc = outputs
    dtype: gl.constexpr = staging.dtype
    NARROW: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64 // DIM * 8, 16])
    stage, phase = 0, 0
    for work in range(gl.program_id(0), work_items, gl.num_programs(0)):
        batch, top, left = _tile_of(work, token_tiles, WIDTH)
        start = gl.zeros([64, 128], gl.float32, _WIDE)
        if HAS_BIAS:
            column = left + gl.arange(0, 128, gl.SliceLayout(0, _WIDE))
            start += gl.load(bias_ptr + column, column < WIDTH, 0.0).to(gl.float32)[None, :]
        # Loaded now, so that they have arrived by the end of the product.
        scales = ()
        for half in gl.static_range(2):
            head = (left + half * 64) // DIM + gl.arange(0, 64 // DIM * 8, gl.SliceLayout(0, NARROW)) // 8
            place = units_ptr + (batch.to(gl.int64) * HEADS + head) * 2
            scales += ((gl.load(place, head < HEADS, 0.0), gl.load(place + 1, head < HEADS, 0.0)),)
        upper, lower, stage, phase = _multiply(pipeline, stage, phase, start, GROUP, WIDTH // 64, HAS_BIAS)

        queries = column_slices(_relu(upper, dtype), 64), column_slices(_relu(lower, dtype), 64)
        wait_for_stage(pipeline[2], stage, phase)
        first_block = stage * 4
        stage, phase = next_stage(pipeline[2], stage, phase)
        for block in gl.static_range(2):
            row = top + (block * 2 + GROUP) * 64
            products = _begin_mixing(queries[block][0], pipeline[0], first_block, DIM)
            products += _begin_mixing(queries[block][1], pipeline[0], first_block + 2, DIM)
            if SAVES:
                _store_halves(q_desc, staging, queries[block], batch, row, left, GROUP)
            done = warpgroup_mma_wait(0, products)
            if block == 1:
                _release_previous(pipeline[2], stage, True)
            one = _quotients(done[0], done[1], scales[0], eps, DIM).to(dtype)
            other = _quotients(done[2], done[3], scales[1], eps, DIM).to(dtype)
            _store_halves(out_desc, staging, (one, other), batch, row, left, GROUP)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=_SIZES)
def project_and_mix(
    x_desc, weight_desc, operands_desc, out_desc, q_desc, bias_ptr, units_ptr,
    work_items: gl.int32, token_tiles: gl.int32, eps: gl.float32,
    HEADS: gl.constexpr, DIM: gl.constexpr, STAGES: gl.constexpr,
):  # fmt: skip
    """One program stays on its SM and owns every n-th work item: 128 channels of q, for 256 tokens.

    It reads those tokens of x, and writes the item's outputs. Only training writes relu(q).
    """
    pipeline = _make_pipeline(x_desc, STAGES)
    staging = gl.allocate_shared_memory(x_desc.dtype, [4, 1, 64, 64], x_desc.layout)
    HAS_BIAS: gl.constexpr = bias_ptr is not None
    SAVES: gl.constexpr = q_desc is not None
    SETTINGS: gl.constexpr = (HEADS, DIM, HAS_BIAS, SAVES)
    outputs = (out_desc, q_desc if SAVES else out_desc)
    bias = bias_ptr if HAS_BIAS else units_ptr
    shared = (pipeline, staging, work_items, token_tiles, eps, outputs, bias, units_ptr)
    gl.warp_specialize(
        [
            (_mix, (shared, 0, SETTINGS)),
            (_mix, (shared, 1, SETTINGS)),
            (
                _produce_queries,
                (x_desc, weight_desc, operands_desc, pipeline, work_items, token_tiles, HEADS * DIM),
            ),
        ],
        [4, 1],
        [232, 40],
    )
