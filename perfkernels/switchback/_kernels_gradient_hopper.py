"""The int8 weight gradient for Hopper, in Gluon. It takes the arguments of `int8_matmul_transposed`.

wgmma wants the summed dimension innermost, and the codes in `a` have it outermost. So `a` goes through
registers: it is described as pairs of codes, which `ldmatrix` can transpose, and then the pairs are split.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma
from triton.language.extra.cuda import gdc_wait

from perfkernels._device.hopper import barrier, tma_load
from perfkernels._device.ring import (
    acquire_stage,
    make_ring,
    next_stage,
    release_previous_stage,
    wait_for_stage,
)
from perfkernels.switchback._kernels import split_position, store_gradient

_RESULT = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 32]))
# 32 pairs of features by 128 tokens. A thread has four consecutive tokens, as in wgmma's left operand.
_PAIRS = gl.constexpr(
    gl.DistributedLinearLayout(
        [[0, 1], [0, 2], [0, 16], [0, 32], [0, 64]],
        [[0, 4], [0, 8], [1, 0], [2, 0], [4, 0]],
        [[8, 0], [16, 0]],
        [],
        [32, 128],
    )
)
_SPLIT_PAIRS = gl.constexpr("prmt.b32 $0, $2, $3, 0x6420; prmt.b32 $1, $2, $3, 0x7531;")


@gluon.jit
def _produce(a_desc, b_desc, pipeline, schedule, GROUP: gl.constexpr):
    a_stages, b_stages, ring = pipeline
    stage, phase = 0, 1
    for work in range(gl.program_id(0), schedule[0], gl.num_programs(0)):
        _, down, across, first, last = split_position(work, schedule, 128, 256, GROUP)
        for token in range(first, last, 128):
            arrived = acquire_stage(ring, stage, phase, (128 + 256) * 128)
            tma_load(b_desc, [across * 256, token], arrived, b_stages.index(stage))
            for half in gl.static_range(2):
                tma_load(a_desc, [token, down * 64 + half * 32], arrived, a_stages.index(stage * 2 + half))
            stage, phase = next_stage(ring, stage, phase)


@gluon.jit
def _transposed_codes(pairs):
    """64 features by 128 tokens. Of each 16 rows, the first 8 have the even features."""
    even, odd = gl.inline_asm_elementwise(
        _SPLIT_PAIRS, "=&r,=r,r,r", [pairs.permute((1, 0)).load(_PAIRS)], (gl.int8, gl.int8), True, 4
    )
    codes = gl.join(even, odd).reshape([4, 8, 128, 2]).permute(0, 3, 1, 2).reshape([64, 128])
    return gl.convert_layout(codes, gl.DotOperandLayout(0, _RESULT, 4), assert_trivial=True)


@gluon.jit
def _consume(pipeline, schedule, outputs, HALF: gl.constexpr, GROUP: gl.constexpr, TRANSPOSE: gl.constexpr):
    a_stages, b_stages, ring = pipeline
    stage, phase = 0, 0
    for work in range(gl.program_id(0), schedule[0], gl.num_programs(0)):
        split, down, across, first, last = split_position(work, schedule, 128, 256, GROUP)
        total = gl.zeros([64, 256], gl.int32, _RESULT)
        for _ in range(first, last, 128):
            wait_for_stage(ring, stage, phase)
            # The other warpgroup keeps the tensor cores busy while this one loads.
            a = _transposed_codes(a_stages.index(stage * 2 + HALF))
            total = warpgroup_mma(a, b_stages.index(stage).permute((1, 0)), total)
            stage, phase = next_stage(ring, stage, phase)
            barrier()  # one thread arrives for all four warps
            release_previous_stage(ring, stage)
        row = gl.arange(0, 64, gl.SliceLayout(1, _RESULT))
        row = down * 128 + HALF * 64 + row // 16 * 16 + row % 8 * 2 + row // 8 % 2
        column = across * 256 + gl.arange(0, 256, gl.SliceLayout(0, _RESULT))
        store_gradient(outputs[0], outputs[1], total, split, row, column, schedule, TRANSPOSE)


@gluon.jit(do_not_specialize=["work_items", "tokens", "split_tokens"])
def int8_matmul_transposed_hopper(
    a_desc, b_desc, out_ptr, state_ptr, work_items: gl.int32, tokens: gl.int32, split_tokens: gl.int32,
    ROWS: gl.constexpr, COLUMNS: gl.constexpr, TRANSPOSE: gl.constexpr, GROUP: gl.constexpr,
    STAGES: gl.constexpr, PDL: gl.constexpr,
):  # fmt: skip
    """One program stays on its SM and owns every n-th work item: a tile of 128 × 256, for a split of tokens.

    It reads the tile's columns of a and rows of b, and writes the tile once.
    """
    a_stages = gl.allocate_shared_memory(gl.int16, [STAGES * 2, 128, 32], a_desc.layout)
    b_stages = gl.allocate_shared_memory(gl.int8, [STAGES, 256, 128], b_desc.layout)
    pipeline = (a_stages, b_stages, make_ring(STAGES, 2))
    gdc_wait()
    schedule = (work_items, tokens, split_tokens, ROWS, COLUMNS)
    gl.warp_specialize(
        [
            (_consume, (pipeline, schedule, (out_ptr, state_ptr), 0, GROUP, TRANSPOSE)),
            (_consume, (pipeline, schedule, (out_ptr, state_ptr), 1, GROUP, TRANSPOSE)),
            (_produce, (a_desc, b_desc, pipeline, schedule, GROUP)),
        ],
        [4, 1],
        [232, 40],
    )
