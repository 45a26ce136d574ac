"""The TMA ring: stages of shared memory that one producer warp fills and consumer warpgroups read.

A ring is two barriers for each stage, "full" and "empty". The kernel allocates the stages themselves. Each
side counts its own stage and phase. Consumers start at phase 0. The producer starts at phase 1, which a new
barrier counts as passed, so that its first round does not wait.

Make no ring that goes unused. Triton would give its memory to other data, and the card may write a barrier
back over that data when it switches between processes.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier


@gluon.jit
def make_ring(STAGES: gl.constexpr, CONSUMERS: gl.constexpr, PRODUCERS: gl.constexpr = 1):
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), count=PRODUCERS)
        mbarrier.init(empty.index(stage), count=CONSUMERS)
    fence_async_shared()
    return full, empty


@gluon.jit
def acquire_stage(ring, stage, phase, BYTES: gl.constexpr):
    """The producer waits until the stage is empty. Returns the barrier for copies of BYTES in all."""
    full, empty = ring
    mbarrier.wait(empty.index(stage), phase)
    arrived = full.index(stage)
    mbarrier.expect(arrived, BYTES)
    return arrived


@gluon.jit
def wait_for_stage(ring, stage, phase):
    mbarrier.wait(ring[0].index(stage), phase)


@gluon.jit
def next_stage(ring, stage, phase):
    wraps = stage == ring[0].shape[0] - 1
    return gl.where(wraps, 0, stage + 1), gl.where(wraps, phase ^ 1, phase)


@gluon.jit
def release_previous_stage(ring, stage, pred=True):
    """A consumer is done with the stage before this one."""
    # Computed here, because Triton would not carry a `previous = stage` through the caller's loop.
    previous = gl.where(stage == 0, ring[1].shape[0] - 1, stage - 1)
    mbarrier.arrive(ring[1].index(previous), pred=pred)
