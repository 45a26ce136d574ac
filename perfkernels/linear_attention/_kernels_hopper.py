"""The input projections for Hopper, in Gluon, with the attention in their epilogues.

One warp feeds a ring of stages in shared memory by TMA. A stage holds four bands of 64 rows and one tile of
128, all 64 deep. Each of two warpgroups multiplies two of the bands by the tile. They are tied only by the
ring, so one can attend while the other keeps the tensor cores busy. `_kernels.py` describes the state.

Every tensor is described as 3-D, so that TMA clips a tile at the end of its sequence or its projection.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

_SIZES = ["units", "tokens", "chunks", "chunk_tokens", "pairs"]
_SHARED = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=3)
_WIDE = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 16]))
_SQUARE = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))
_OPERAND = gl.constexpr(gl.DotOperandLayout(0, _SQUARE.value, 2))
_BAND_BYTES = gl.constexpr(64 * 64 * 2)
_sync = getattr(gl, "barrier", None) or gl.thread_barrier  # renamed in Triton 3.7


def describer(rows):
    """A function that makes the TMA descriptor of a tensor, for blocks of these rows and 64 columns."""
    return lambda tensor: TensorDescriptor.from_tensor(tensor, [1, rows, 64], _SHARED)


@gluon.jit
def _make_ring(band_desc, STAGES: gl.constexpr):
    bands = gl.allocate_shared_memory(band_desc.dtype, [STAGES * 4, 1, 64, 64], band_desc.layout)
    tiles = gl.allocate_shared_memory(band_desc.dtype, [STAGES, 1, 128, 64], band_desc.layout)
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), count=1)
        mbarrier.init(empty.index(stage), count=2)
    fence_async_shared()
    return bands, tiles, full, empty


@gluon.jit
def _matrix(block):
    return block.reshape([block.shape[1], block.shape[2]])


@gluon.jit
def _claim(ring, turn, BANDS: gl.constexpr):
    """Waits until the turn's stage is empty. A new barrier counts as having passed phase 1."""
    _, tiles, full, empty = ring
    stage = turn % tiles.shape[0]
    mbarrier.wait(empty.index(stage), (turn // tiles.shape[0] & 1) ^ 1)
    mbarrier.expect(full.index(stage), BANDS * _BAND_BYTES)
    return stage, full.index(stage)


@gluon.jit
def _await(ring, turn):
    _, tiles, full, _ = ring
    stage = turn % tiles.shape[0]
    mbarrier.wait(full.index(stage), turn // tiles.shape[0] & 1)
    return stage


@gluon.jit
def _release(ring, turn, pred):
    _, tiles, _, empty = ring
    _sync()  # one thread arrives for all four warps
    mbarrier.arrive(empty.index(turn % tiles.shape[0]), pred=pred)


@gluon.jit
def _multiply(ring, turn, one, other, GROUP: gl.constexpr, STEPS: gl.constexpr, ADDS: gl.constexpr):
    """The products of this warpgroup's two bands with the tile, over the next STEPS turns."""
    bands, tiles = ring[:2]
    for step in range(STEPS):
        stage = _await(ring, turn + step)
        tile = _matrix(tiles.index(stage)).permute((1, 0))
        adds = (step > 0) | ADDS
        one = warpgroup_mma(_matrix(bands.index(stage * 4 + GROUP)), tile, one, use_acc=adds, is_async=True)
        other = warpgroup_mma(
            _matrix(bands.index(stage * 4 + 2 + GROUP)), tile, other, use_acc=adds, is_async=True
        )
        # These two stay in flight; those before are done, and their stage can be filled again.
        one, other = warpgroup_mma_wait(2, (one, other))
        _release(ring, turn + step + tiles.shape[0] - 1, step > 0)
    one, other = warpgroup_mma_wait(0, (one, other))
    _release(ring, turn + STEPS - 1, True)
    return one, other


@gluon.jit
def _stage_out(buffer, values):
    """Puts values where TMA and wgmma can read them, once the last store has left."""
    tma.store_wait(0)
    _sync()
    buffer.store(values)
    fence_async_shared()
    _sync()


@gluon.jit
def _chunk_of(unit, schedule, WIDTH: gl.constexpr):
    """A unit's chunk among all batches', its batch, its range of tokens and its first channel."""
    BLOCKS: gl.constexpr = (WIDTH + 127) // 128
    _, tokens, chunks, chunk_tokens = schedule
    chunk = unit // BLOCKS
    first = chunk % chunks * chunk_tokens
    return chunk, chunk // chunks, first, gl.minimum(first + chunk_tokens, tokens), unit % BLOCKS * 128


@gluon.jit
def _load_keys(x_desc, weight_desc, ring, schedule, WIDTH: gl.constexpr):
    bands, tiles = ring[:2]
    turn = 0
    for unit in range(gl.program_id(0), schedule[0], gl.num_programs(0)):
        _, batch, first, last, left = _chunk_of(unit, schedule, WIDTH)
        for top in range(first, last, 128):
            for depth in range(0, WIDTH, 64):
                stage, arrived = _claim(ring, turn, 6)
                tma.async_copy_global_to_shared(x_desc, [batch, top, depth], arrived, tiles.index(stage))
                for band in gl.static_range(4):
                    origin = [1 + band // 2, left + band % 2 * 64, depth]
                    tma.async_copy_global_to_shared(
                        weight_desc, origin, arrived, bands.index(stage * 4 + band)
                    )
                turn += 1


@gluon.jit
def _reduce(shared, GROUP: gl.constexpr, SETTINGS: gl.constexpr):
    HEADS: gl.constexpr = SETTINGS[0]
    DIM: gl.constexpr = SETTINGS[1]
    HAS_BIAS: gl.constexpr = SETTINGS[2]
    SAVES: gl.constexpr = SETTINGS[3]
    WIDTH: gl.constexpr = HEADS * DIM
    ring, staging, schedule, kv_desc, bias_ptr, partials_ptr = shared
    dtype: gl.constexpr = staging.dtype
    block = staging.index(GROUP)
    buffer = _matrix(block)
    turn = 0
    for unit in range(gl.program_id(0), schedule[0], gl.num_programs(0)):
        chunk, batch, first, last, left = _chunk_of(unit, schedule, WIDTH)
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
            k, v = _multiply(ring, turn, zeros, zeros, GROUP, WIDTH // 64, False)
            turn += WIDTH // 64
            if HAS_BIAS:
                token = top + gl.arange(0, 128, gl.SliceLayout(0, _WIDE))
                k = gl.where(token[None, :] < last, k + k_bias[:, None], 0.0)
                v += v_bias[:, None]
            keys = _rectified(k, dtype)
            if SAVES:
                _stage_out(buffer.permute((1, 0)), keys)
                tma.async_copy_shared_to_global(
                    kv_desc, [batch, top, gl.where(left < WIDTH, left, 2 * WIDTH)], block
                )
            mass += gl.sum(keys.to(gl.float32), 1)
            _stage_out(buffer.permute((1, 0)), v.to(dtype))
            if SAVES:
                tma.async_copy_shared_to_global(kv_desc, [batch, top, WIDTH + left], block)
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
def _rectified(x, dtype: gl.constexpr):
    """ReLU and rounding in one instruction for two values. It keeps NaN."""
    ASM: gl.constexpr = (
        "cvt.rn.relu.f16x2.f32 $0, $2, $1;" if dtype == gl.float16 else "cvt.rn.relu.bf16x2.f32 $0, $2, $1;"
    )
    return gl.inline_asm_elementwise(ASM, "=r,r,r", [x], dtype.value, True, 2)


@gluon.jit(do_not_specialize=_SIZES)
def project_and_reduce(
    x_desc, weight_desc, kv_desc, bias_ptr, partials_ptr,
    units: gl.int32, tokens: gl.int32, chunks: gl.int32, chunk_tokens: gl.int32,
    HEADS: gl.constexpr, DIM: gl.constexpr, STAGES: gl.constexpr,
):  # fmt: skip
    """One program stays on its SM and owns every n-th unit: 128 channels of k and v, for a chunk of tokens.

    It reads that chunk of x, and writes the unit's partial sums. Only training writes relu(k) and v.
    """
    ring = _make_ring(weight_desc, STAGES)
    staging = gl.allocate_shared_memory(x_desc.dtype, [2, 1, 128, 64], x_desc.layout)
    schedule = (units, tokens, chunks, chunk_tokens)
    HAS_BIAS: gl.constexpr = bias_ptr is not None
    SAVES: gl.constexpr = kv_desc is not None
    SETTINGS: gl.constexpr = (HEADS, DIM, HAS_BIAS, SAVES)
    shared = (
        ring,
        staging,
        schedule,
        kv_desc if SAVES else x_desc,
        bias_ptr if HAS_BIAS else partials_ptr,
        partials_ptr,
    )
    gl.warp_specialize(
        [
            (_reduce, (shared, 0, SETTINGS)),
            (_reduce, (shared, 1, SETTINGS)),
            (_load_keys, (x_desc, weight_desc, ring, schedule, HEADS * DIM)),
        ],
        [4, 1],
        [232, 40],
    )


@gluon.jit
def _tile_of(unit, pairs, WIDTH: gl.constexpr):
    """A unit's batch, first token and first channel."""
    BLOCKS: gl.constexpr = (WIDTH + 127) // 128
    return unit // BLOCKS // pairs, unit // BLOCKS % pairs * 256, unit % BLOCKS * 128


@gluon.jit
def _load_queries(x_desc, weight_desc, operands_desc, ring, units, pairs, WIDTH: gl.constexpr):
    bands, tiles = ring[:2]
    turn = 0
    for unit in range(gl.program_id(0), units, gl.num_programs(0)):
        batch, top, left = _tile_of(unit, pairs, WIDTH)
        for depth in range(0, WIDTH, 64):
            stage, arrived = _claim(ring, turn, 6)
            tma.async_copy_global_to_shared(weight_desc, [0, left, depth], arrived, tiles.index(stage))
            for band in gl.static_range(4):
                origin = [batch, top + band * 64, depth]
                tma.async_copy_global_to_shared(x_desc, origin, arrived, bands.index(stage * 4 + band))
            turn += 1
        # The state takes a turn of its own in the ring: for each half, numerators and then denominators.
        stage, arrived = _claim(ring, turn, 4)
        for band in gl.static_range(4):
            origin = [batch, 2 * left + band * 64, 0]
            tma.async_copy_global_to_shared(operands_desc, origin, arrived, bands.index(stage * 4 + band))
        turn += 1


@gluon.jit
def _halves(tile):
    """Every value stays in its register."""
    left, right = tile.reshape([64, 2, 64]).permute(0, 2, 1).split()
    return gl.convert_layout(left, _SQUARE, assert_trivial=True), gl.convert_layout(
        right, _SQUARE, assert_trivial=True
    )


@gluon.jit
def _begin_mixing(queries, bands, first, DIM: gl.constexpr):
    """Starts the products that give the numerators, and eight columns of each head's denominator."""
    COLUMNS: gl.constexpr = 64 // DIM * 8
    NARROW: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, COLUMNS, 16])
    numerators = warpgroup_mma(
        gl.convert_layout(queries, _OPERAND, assert_trivial=True),
        _matrix(bands.index(first)).permute((1, 0)),
        gl.zeros([64, 64], gl.float32, _SQUARE),
        use_acc=False,
        is_async=True,
    )
    denominators = warpgroup_mma(
        gl.convert_layout(queries, gl.DotOperandLayout(0, NARROW, 2), assert_trivial=True),
        _matrix(bands.index(first + 1)).slice(0, COLUMNS).permute((1, 0)),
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
    _sync()
    for half in gl.static_range(2):
        _matrix(staging.index(GROUP * 2 + half)).store(halves[half])
    fence_async_shared()
    _sync()
    for half in gl.static_range(2):
        tma.async_copy_shared_to_global(desc, [batch, top, left + half * 64], staging.index(GROUP * 2 + half))


@gluon.jit
def _mix(shared, GROUP: gl.constexpr, SETTINGS: gl.constexpr):
    HEADS: gl.constexpr = SETTINGS[0]
    DIM: gl.constexpr = SETTINGS[1]
    HAS_BIAS: gl.constexpr = SETTINGS[2]
    SAVES: gl.constexpr = SETTINGS[3]
    WIDTH: gl.constexpr = HEADS * DIM
    ring, staging, units, pairs, eps, outputs, bias_ptr, units_ptr = shared
    out_desc, q_desc = outputs
    dtype: gl.constexpr = staging.dtype
    NARROW: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64 // DIM * 8, 16])
    turn = 0
    for unit in range(gl.program_id(0), units, gl.num_programs(0)):
        batch, top, left = _tile_of(unit, pairs, WIDTH)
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
        upper, lower = _multiply(ring, turn, start, start, GROUP, WIDTH // 64, HAS_BIAS)
        turn += WIDTH // 64

        queries = _halves(_rectified(upper, dtype)), _halves(_rectified(lower, dtype))
        stage = _await(ring, turn)
        for band in gl.static_range(2):
            row = top + (band * 2 + GROUP) * 64
            products = _begin_mixing(queries[band][0], ring[0], stage * 4, DIM)
            products += _begin_mixing(queries[band][1], ring[0], stage * 4 + 2, DIM)
            if SAVES:
                _store_halves(q_desc, staging, queries[band], batch, row, left, GROUP)
            done = warpgroup_mma_wait(0, products)
            if band == 1:
                _release(ring, turn, True)
            one = _quotients(done[0], done[1], scales[0], eps, DIM).to(dtype)
            other = _quotients(done[2], done[3], scales[1], eps, DIM).to(dtype)
            _store_halves(out_desc, staging, (one, other), batch, row, left, GROUP)
        turn += 1
    tma.store_wait(0)


@gluon.jit(do_not_specialize=_SIZES)
def project_and_mix(
    x_desc, weight_desc, operands_desc, out_desc, q_desc, bias_ptr, units_ptr,
    units: gl.int32, pairs: gl.int32, eps: gl.float32,
    HEADS: gl.constexpr, DIM: gl.constexpr, STAGES: gl.constexpr,
):  # fmt: skip
    """One program stays on its SM and owns every n-th unit: 128 channels of q, for 256 tokens.

    It reads those tokens of x, and writes the unit's mixtures. Only training writes relu(q).
    """
    ring = _make_ring(x_desc, STAGES)
    staging = gl.allocate_shared_memory(x_desc.dtype, [4, 1, 64, 64], x_desc.layout)
    HAS_BIAS: gl.constexpr = bias_ptr is not None
    SAVES: gl.constexpr = q_desc is not None
    SETTINGS: gl.constexpr = (HEADS, DIM, HAS_BIAS, SAVES)
    outputs = (out_desc, q_desc if SAVES else out_desc)
    shared = (ring, staging, units, pairs, eps, outputs, bias_ptr if HAS_BIAS else units_ptr, units_ptr)
    gl.warp_specialize(
        [
            (_mix, (shared, 0, SETTINGS)),
            (_mix, (shared, 1, SETTINGS)),
            (_load_queries, (x_desc, weight_desc, operands_desc, ring, units, pairs, HEADS * DIM)),
        ],
        [4, 1],
        [232, 40],
    )
