"""The int8 matmul for Hopper, in Gluon.

One producer warp fills a TMA ring. Each of two or three warpgroups multiplies 64 rows of the tile. Only the
ring synchronizes them, so one can dequantize and store while the others keep the tensor cores busy.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.language.extra.cuda import gdc_wait

from perfkernels._device.hopper import column_slices, tma_load, tma_store
from perfkernels._device.ring import (
    acquire_stage,
    make_ring,
    next_stage,
    release_previous_stage,
    wait_for_stage,
)
from perfkernels.switchback._kernels import tile_position

ROWS = gl.constexpr(64)  # of one warpgroup
_SIZES = ["rows", "columns", "steps"]


@gluon.jit
def _produce(a_desc, w_desc, pipeline, schedule, CONSUMERS: gl.constexpr, GROUP: gl.constexpr):
    a_stages, w_stages, ring = pipeline
    row_tiles, column_tiles, steps = schedule
    BLOCK_N: gl.constexpr = w_desc.block_type.shape[0]
    BLOCK_K: gl.constexpr = w_desc.block_type.shape[1]
    stage, phase = 0, 1
    for tile in range(gl.program_id(0), row_tiles * column_tiles, gl.num_programs(0)):
        down, across = tile_position(tile, row_tiles, column_tiles, GROUP)
        for step in range(steps):
            arrived = acquire_stage(ring, stage, phase, (CONSUMERS * ROWS + BLOCK_N) * BLOCK_K)
            tma_load(w_desc, [across * BLOCK_N, step * BLOCK_K], arrived, w_stages.index(stage))
            for consumer in gl.static_range(CONSUMERS):
                origin = [(down * CONSUMERS + consumer) * ROWS, step * BLOCK_K]
                tma_load(a_desc, origin, arrived, a_stages.index(stage * CONSUMERS + consumer))
            stage, phase = next_stage(ring, stage, phase)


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
def _consume(shared, INDEX: gl.constexpr, SETTINGS: gl.constexpr):
    CONSUMERS: gl.constexpr = SETTINGS[0]
    GROUP: gl.constexpr = SETTINGS[1]
    STATE_PER_COLUMN: gl.constexpr = SETTINGS[2]
    HAS_BIAS: gl.constexpr = SETTINGS[3]
    out_desc, pipeline, staging, schedule, scales, limits = shared
    a_stages, w_stages, ring = pipeline
    row_tiles, column_tiles, steps = schedule
    state_x_ptr, state_w_ptr, bias_ptr = scales
    rows, columns = limits
    BLOCK_N: gl.constexpr = w_stages.shape[1]
    SLICE: gl.constexpr = out_desc.block_type.shape[1]
    BUFFERS: gl.constexpr = staging.shape[0] // CONSUMERS
    TILE_LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 32])
    SLICE_LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, SLICE, 32])

    stage, phase = 0, 0
    for tile in range(gl.program_id(0), row_tiles * column_tiles, gl.num_programs(0)):
        down, across = tile_position(tile, row_tiles, column_tiles, GROUP)
        top, left = (down * CONSUMERS + INDEX) * ROWS, across * BLOCK_N
        row = top + gl.arange(0, ROWS, gl.SliceLayout(1, SLICE_LAYOUT))
        # Loaded now, so that they have arrived by the end of the loop.
        state_x = gl.load(state_x_ptr + row, row < rows, 0.0)
        if STATE_PER_COLUMN:
            state_w = _load_slices(state_w_ptr, left, columns, BLOCK_N, SLICE)
        else:
            state_w = gl.load(state_w_ptr)
        if HAS_BIAS:
            bias = _load_slices(bias_ptr, left, columns, BLOCK_N, SLICE)

        total = gl.zeros([ROWS, BLOCK_N], gl.int32, TILE_LAYOUT)
        for step in range(steps):
            wait_for_stage(ring, stage, phase)
            a, w = a_stages.index(stage * CONSUMERS + INDEX), w_stages.index(stage).permute((1, 0))
            # This product stays in flight; the one before is done, and its stage can be filled again.
            total = warpgroup_mma_wait(1, (warpgroup_mma(a, w, total, use_acc=step > 0, is_async=True),))
            release_previous_stage(ring, stage, step > 0)
            stage, phase = next_stage(ring, stage, phase)
        parts = column_slices(warpgroup_mma_wait(0, (total,)), SLICE)
        release_previous_stage(ring, stage)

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
            tma_store(out_desc, [top, left + part * SLICE], buffer)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=_SIZES)
def int8_matmul_hopper(
    a_desc, w_desc, out_desc, state_x_ptr, state_w_ptr, bias_ptr,
    rows: gl.int32, columns: gl.int32, steps: gl.int32,
    STATE_PER_COLUMN: gl.constexpr, GROUP: gl.constexpr, STAGES: gl.constexpr, BUFFERS: gl.constexpr,
    BLOCK_M: gl.constexpr, BLOCK_N: gl.constexpr, BLOCK_K: gl.constexpr, PDL: gl.constexpr,
):  # fmt: skip
    """One program stays on its SM and owns every n-th tile of the output.

    For each, it reads the tile's rows of a and w, and writes the tile once.
    """
    CONSUMERS: gl.constexpr = BLOCK_M // ROWS
    SLICE: gl.constexpr = out_desc.block_type.shape[1]
    a_stages = gl.allocate_shared_memory(gl.int8, [STAGES * CONSUMERS, ROWS, BLOCK_K], a_desc.layout)
    w_stages = gl.allocate_shared_memory(gl.int8, [STAGES, BLOCK_N, BLOCK_K], w_desc.layout)
    staging = gl.allocate_shared_memory(out_desc.dtype, [CONSUMERS * BUFFERS, ROWS, SLICE], out_desc.layout)
    pipeline = (a_stages, w_stages, make_ring(STAGES, CONSUMERS))
    gdc_wait()

    HAS_BIAS: gl.constexpr = bias_ptr is not None
    schedule = (gl.cdiv(rows, BLOCK_M), gl.cdiv(columns, BLOCK_N), steps)
    scales = (state_x_ptr, state_w_ptr, bias_ptr if HAS_BIAS else state_w_ptr)
    limits = (rows, columns)
    shared = (out_desc, pipeline, staging, schedule, scales, limits)
    SETTINGS: gl.constexpr = (CONSUMERS, GROUP, STATE_PER_COLUMN, HAS_BIAS)
    if CONSUMERS == 2:
        gl.warp_specialize(
            [
                (_consume, (shared, 0, SETTINGS)),
                (_consume, (shared, 1, SETTINGS)),
                (_produce, (a_desc, w_desc, pipeline, schedule, CONSUMERS, GROUP)),
            ],
            [4, 1],
            [232, 40],
        )
    else:
        gl.warp_specialize(
            [
                (_consume, (shared, 0, SETTINGS)),
                (_consume, (shared, 1, SETTINGS)),
                (_consume, (shared, 2, SETTINGS)),
                (_produce, (a_desc, w_desc, pipeline, schedule, CONSUMERS, GROUP)),
            ],
            [4, 4, 1],
            [160, 160, 32],
        )
