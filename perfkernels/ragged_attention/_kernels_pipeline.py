"""What the two Hopper kernels for long sequences share: a queue of work, TMA loads, and products of pieces.

Each has one program on an SM. Its producer warp draws a block of rows from a counter, tells the consumer
warpgroups about it, and loads its tiles. "Stages" are a tuple with shared memory for each piece of a head. A
"position" is a stage and a phase of a ring.
"""

from dataclasses import dataclass

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma, warpgroup_mma_wait

from perfkernels._device.hopper import barrier, tma_load
from perfkernels._device.ring import acquire_stage, make_ring, next_stage, wait_for_stage
from perfkernels.ragged_attention._configs import RAGGED_ROWS
from perfkernels.ragged_attention._kernels_hopper import product_layout

SIZES = ["sequences", "tokens", "key_tokens", "slots", "heads_together"]
CONSUMERS = gl.constexpr(2)
ROWS = gl.constexpr(64)  # of one consumer
BLOCK_ROWS = gl.constexpr(128)  # of both
_RAGGED_ROWS = gl.constexpr(RAGGED_ROWS)
_FIELDS = gl.constexpr(6)


@dataclass(frozen=True)
class Constants:
    """A kernel's constants as one argument, since each warpgroup must be passed them."""

    HEADS: int
    GROUP: int
    DIM: int
    CAUSAL: bool
    WINDOW: int
    BLOCK_D: int
    TAIL: int
    CROSS: bool
    SAVES_LSE: bool = False
    PACKED: bool = False
    WITH_DQ: bool = False


@gluon.constexpr_function
def constants(*values, **named):
    return Constants(*values, **named)


@gluon.constexpr_function
def vector_layout(warps):
    return gl.BlockedLayout([1], [32], [warps], [0])


@gluon.jit
def first_position(PHASE: gl.constexpr):
    """Not constants, since a loop changes them."""
    return gl.to_tensor(0), gl.to_tensor(PHASE)


@gluon.jit
def make_queue():
    layout: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    return gl.allocate_shared_memory(gl.int32, [2 * _FIELDS, 1], layout), make_ring(2, CONSUMERS)


@gluon.jit
def slot_and_head(work, slots, heads_together):
    """Work runs through all slots for a few heads at a time, so that their keys stay in the L2 cache."""
    group = work // heads_together
    return group % slots, group // slots * heads_together + work % heads_together


@gluon.jit
def next_work(counter_ptr):
    return gl.num_programs(0) + gl.atomic_add(counter_ptr, 1, sem="relaxed")


@gluon.jit
def announce(queue, position, fields):
    """The producer hands the consumers some integers. A first one of 0 says that the work is done."""
    cells, ring = queue
    mbarrier.wait(ring[1].index(position[0]), position[1])
    for index in gl.static_range(len(fields)):
        cells.index(position[0] * _FIELDS + index).store(
            gl.full([1], fields[index], gl.int32, vector_layout(1))
        )
    barrier()
    mbarrier.arrive(ring[0].index(position[0]))
    return next_stage(ring, *position)


@gluon.jit
def receive(queue, position):
    cells, ring = queue
    wait_for_stage(ring, *position)
    fields = ()
    for index in gl.static_range(_FIELDS):
        fields += (gl.sum(cells.index(position[0] * _FIELDS + index).load(vector_layout(4)), 0),)
    return fields, release(ring, position)


@gluon.jit
def release(ring, position):
    """A consumer is done with a stage. Returns the next position."""
    barrier()  # one thread arrives for all four warps
    mbarrier.arrive(ring[1].index(position[0]))
    return next_stage(ring, *position)


@gluon.jit
def pieces_of(descriptor, tail):
    if tail is None:
        return (descriptor,)
    else:
        return (descriptor, tail)


@gluon.constexpr_function
def _staged(stages, shape):
    return [stages, *shape]


@gluon.jit
def allocate(descriptors, STAGES: gl.constexpr):
    stages = ()
    for index in gl.static_range(len(descriptors)):
        desc = descriptors[index]
        stages += (gl.allocate_shared_memory(desc.dtype, _staged(STAGES, desc.block_shape), desc.layout),)
    return stages


@gluon.jit
def acquire(ring, position, descriptors, TENSORS: gl.constexpr):
    """Waits for an empty stage. Returns the barrier for a tile of each of TENSORS tensors like this one."""
    TAIL: gl.constexpr = descriptors[len(descriptors) - 1].block_type.nbytes * (len(descriptors) - 1)
    return acquire_stage(ring, *position, TENSORS * (descriptors[0].block_type.nbytes + TAIL))


@gluon.jit
def start_load(descriptors, stages, stage, arrived, head, start, rows, first_row):
    """Loads from `first_row` on, of the `rows` rows at `start`. Any after those arrive as zeros."""
    for index in gl.static_range(len(descriptors)):
        left = index * descriptors[0].block_type.shape[4]
        origin = [_RAGGED_ROWS, start + rows, head, _RAGGED_ROWS - rows + first_row, left]
        tma_load(descriptors[index], origin, arrived, stages[index].index(stage))


@gluon.jit
def tiles_of(stages, stage):
    tiles = ()
    for index in gl.static_range(len(stages)):
        tile = stages[index].index(stage)
        tiles += (tile.reshape([tile.shape[3], tile.shape[4]]),)
    return tiles


@gluon.jit
def start_scores(a, b):
    """Starts a · bᵀ, summed over the pieces."""
    COLUMNS: gl.constexpr = b[0].shape[0]
    scores = gl.zeros([ROWS, COLUMNS], gl.float32, product_layout(ROWS, COLUMNS, 4))
    for index in gl.static_range(len(a)):
        scores = warpgroup_mma(a[index], b[index].permute((1, 0)), scores, use_acc=index > 0, is_async=True)
    return scores


@gluon.jit
def as_operand(weights, DTYPE: gl.constexpr):
    return gl.convert_layout(weights.to(DTYPE), gl.DotOperandLayout(0, weights.type.layout, 2))


@gluon.jit
def start_sums(totals, operand, tiles):
    """Starts adding operand · tile to each piece of the totals."""
    pending = ()
    for index in gl.static_range(len(totals)):
        left = gl.convert_layout(operand, gl.DotOperandLayout(0, totals[index].type.layout, 2), True)
        pending += (warpgroup_mma(left, tiles[index], totals[index], is_async=True),)
    return pending


@gluon.jit
def finish_sums(pending):
    """Waits for every product, and returns these."""
    if len(pending) == 1:
        return (warpgroup_mma_wait(0, pending),)
    else:
        return warpgroup_mma_wait(0, pending)
