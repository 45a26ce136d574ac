"""The int8 matmul for Hopper, in Gluon.

One warp feeds a ring of stages in shared memory by TMA. Each of two or three warpgroups multiplies 64 rows
of the tile. They are tied only by that ring, so one dequantizes and stores while the others keep the tensor
cores busy.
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

from perfkernels.switchback._kernels import tile_position

BAND = gl.constexpr(64)  # rows of one wgmma
_SIZES = ["rows", "columns", "steps"]


def describer(block_shape, element_bits):
    """A function that makes the TMA descriptor of a matrix."""
    swizzle = min(block_shape[1] * element_bits // 8, 128)
    layout = gl.NVMMASharedLayout(swizzle_byte_width=swizzle, element_bitwidth=element_bits, rank=2)
    return lambda matrix: TensorDescriptor.from_tensor(matrix, block_shape, layout)


@gluon.jit
def _advance(stage, phase, STAGES: gl.constexpr):
    wraps = stage == STAGES - 1
    return gl.where(wraps, 0, stage + 1), gl.where(wraps, phase ^ 1, phase)


@gluon.jit
def _before(stage, STAGES: gl.constexpr):
    # Not `previous = stage` in the loop: Triton does not carry a variable whose new value is its first one.
    return gl.where(stage == 0, STAGES - 1, stage - 1)


@gluon.jit
def _load(a_desc, w_desc, ring, schedule, BANDS: gl.constexpr, GROUP: gl.constexpr):
    a_stages, w_stages, full, empty = ring
    row_tiles, column_tiles, steps = schedule
    BLOCK_N: gl.constexpr = w_desc.block_type.shape[0]
    BLOCK_K: gl.constexpr = w_desc.block_type.shape[1]
    stage, phase = 0, 1  # a new barrier counts as having passed phase 1, so the first round does not wait
    for tile in range(gl.program_id(0), row_tiles * column_tiles, gl.num_programs(0)):
        down, across = tile_position(tile, row_tiles, column_tiles, GROUP)
        for step in range(steps):
            mbarrier.wait(empty.index(stage), phase)
            arrived = full.index(stage)
            mbarrier.expect(arrived, (BANDS * BAND + BLOCK_N) * BLOCK_K)
            tma.async_copy_global_to_shared(
                w_desc, [across * BLOCK_N, step * BLOCK_K], arrived, w_stages.index(stage)
            )
            for band in gl.static_range(BANDS):
                origin = [(down * BANDS + band) * BAND, step * BLOCK_K]
                tma.async_copy_global_to_shared(a_desc, origin, arrived, a_stages.index(stage * BANDS + band))
            stage, phase = _advance(stage, phase, w_stages.shape[0])


@gluon.jit
def _slices(tile, WIDTH: gl.constexpr):
    """The tile as a tuple of column slices. Every value stays in its register."""
    if tile.shape[1] == WIDTH:
        return (tile,)
    else:
        left, right = tile.reshape([tile.shape[0], 2, tile.shape[1] // 2]).permute(0, 2, 1).split()
        return _slices(left, WIDTH) + _slices(right, WIDTH)


@gluon.jit
def _load_slices(vector_ptr, left, columns, BLOCK_N: gl.constexpr, SLICE: gl.constexpr):
    """A value for each column of the tile, in one register for each slice."""
    slices = ()
    for start in gl.static_range(0, BLOCK_N, SLICE):
        column = left + start + gl.arange(0, SLICE, gl.BlockedLayout([1], [32], [4], [0]))
        slices += (gl.load(vector_ptr + column, column < columns),)
    return slices


@gluon.jit
def _along_columns(vector, LAYOUT: gl.constexpr):
    return gl.convert_layout(vector.to(gl.float32), gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def _multiply(shared, INDEX: gl.constexpr, SETTINGS: gl.constexpr):
    BANDS: gl.constexpr = SETTINGS[0]
    GROUP: gl.constexpr = SETTINGS[1]
    STATE_PER_COLUMN: gl.constexpr = SETTINGS[2]
    HAS_BIAS: gl.constexpr = SETTINGS[3]
    out_desc, ring, staging, schedule, scales, limits = shared
    a_stages, w_stages, full, empty = ring
    row_tiles, column_tiles, steps = schedule
    state_x_ptr, state_w_ptr, bias_ptr = scales
    rows, columns = limits
    BLOCK_N: gl.constexpr = w_stages.shape[1]
    SLICE: gl.constexpr = out_desc.block_type.shape[1]
    BUFFERS: gl.constexpr = staging.shape[0] // BANDS
    TILE_LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 32])
    SLICE_LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, SLICE, 32])

    stage, phase = 0, 0
    for tile in range(gl.program_id(0), row_tiles * column_tiles, gl.num_programs(0)):
        down, across = tile_position(tile, row_tiles, column_tiles, GROUP)
        top, left = (down * BANDS + INDEX) * BAND, across * BLOCK_N
        row = top + gl.arange(0, BAND, gl.SliceLayout(1, SLICE_LAYOUT))
        # Loaded now, so that they have arrived by the end of the loop.
        state_x = gl.load(state_x_ptr + row, row < rows, 0.0)
        if STATE_PER_COLUMN:
            state_w = _load_slices(state_w_ptr, left, columns, BLOCK_N, SLICE)
        else:
            state_w = gl.load(state_w_ptr)
        if HAS_BIAS:
            bias = _load_slices(bias_ptr, left, columns, BLOCK_N, SLICE)

        total = gl.zeros([BAND, BLOCK_N], gl.int32, TILE_LAYOUT)
        for step in range(steps):
            mbarrier.wait(full.index(stage), phase)
            a, w = a_stages.index(stage * BANDS + INDEX), w_stages.index(stage).permute((1, 0))
            # This product stays in flight; the one before is done, and its stage can be filled again.
            total = warpgroup_mma_wait(1, (warpgroup_mma(a, w, total, use_acc=step > 0, is_async=True),))
            mbarrier.arrive(empty.index(_before(stage, w_stages.shape[0])), pred=step > 0)
            stage, phase = _advance(stage, phase, w_stages.shape[0])
        parts = _slices(warpgroup_mma_wait(0, (total,)), SLICE)
        mbarrier.arrive(empty.index(_before(stage, w_stages.shape[0])))

        row_scale = state_x.to(gl.float32) * (1 / (127 * 127))
        if not STATE_PER_COLUMN:
            row_scale *= state_w.to(gl.float32)
        for part in gl.static_range(BLOCK_N // SLICE):
            out = gl.convert_layout(parts[part], SLICE_LAYOUT, assert_trivial=True).to(gl.float32)
            out *= row_scale[:, None]
            if STATE_PER_COLUMN:
                out *= _along_columns(state_w[part], SLICE_LAYOUT)
            if HAS_BIAS:
                out += _along_columns(bias[part], SLICE_LAYOUT)
            buffer = staging.index(INDEX * BUFFERS + part % BUFFERS)
            result = out.to(out_desc.dtype)
            tma.store_wait(BUFFERS - 1)
            buffer.store(result)
            fence_async_shared()
            tma.async_copy_shared_to_global(out_desc, [top, left + part * SLICE], buffer)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=_SIZES)
def int8_matmul_hopper(
    a_desc, w_desc, out_desc, state_x_ptr, state_w_ptr, bias_ptr,
    rows: gl.int32, columns: gl.int32, steps: gl.int32,
    STATE_PER_COLUMN: gl.constexpr, GROUP: gl.constexpr, STAGES: gl.constexpr, BANDS: gl.constexpr,
    BUFFERS: gl.constexpr, BLOCK_N: gl.constexpr, BLOCK_K: gl.constexpr, SLICE: gl.constexpr,
):  # fmt: skip
    """One program stays on its SM and owns every n-th tile of BANDS · 64 rows and BLOCK_N columns.

    It reads a band of each operand for a tile, and writes the tile once.
    """
    a_stages = gl.allocate_shared_memory(gl.int8, [STAGES * BANDS, BAND, BLOCK_K], a_desc.layout)
    w_stages = gl.allocate_shared_memory(gl.int8, [STAGES, BLOCK_N, BLOCK_K], w_desc.layout)
    staging = gl.allocate_shared_memory(out_desc.dtype, [BANDS * BUFFERS, BAND, SLICE], out_desc.layout)
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), count=1)
        mbarrier.init(empty.index(stage), count=BANDS)
    fence_async_shared()

    HAS_BIAS: gl.constexpr = bias_ptr is not None
    ring = (a_stages, w_stages, full, empty)
    schedule = (gl.cdiv(rows, BANDS * BAND), gl.cdiv(columns, BLOCK_N), steps)
    scales = (state_x_ptr, state_w_ptr, bias_ptr if HAS_BIAS else state_w_ptr)
    limits = (rows, columns)
    shared = (out_desc, ring, staging, schedule, scales, limits)
    SETTINGS: gl.constexpr = (BANDS, GROUP, STATE_PER_COLUMN, HAS_BIAS)
    if BANDS == 2:
        gl.warp_specialize(
            [
                (_multiply, (shared, 0, SETTINGS)),
                (_multiply, (shared, 1, SETTINGS)),
                (_load, (a_desc, w_desc, ring, schedule, BANDS, GROUP)),
            ],
            [4, 1],
            [232, 40],
        )
    else:
        gl.warp_specialize(
            [
                (_multiply, (shared, 0, SETTINGS)),
                (_multiply, (shared, 1, SETTINGS)),
                (_multiply, (shared, 2, SETTINGS)),
                (_load, (a_desc, w_desc, ring, schedule, BANDS, GROUP)),
            ],
            [4, 4, 1],
            [160, 160, 32],
        )
