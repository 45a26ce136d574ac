"""Launch settings of linear attention. `python -m scripts.tuning linear_attention` finds Hopper's."""

from typing import NamedTuple

from perfkernels._runtime.backend import Target

WIDEST_HEAD = 128
# Of a projection with the attention in its epilogue: as many as shared memory holds.
RING_STAGES = 4


class Tile(NamedTuple):
    tokens: int
    warps: int
    stages: int
    programs_per_sm: int
    """More balance the load, and fewer write fewer partial sums and load the state less often."""
    channels: int = 64
    """The least that a program takes, as whole heads."""


_HOPPER = {
    "state_partials": Tile(64, 4, 3, 8),
    "mix": Tile(64, 4, 3, 16),
    "query_gradient": Tile(64, 4, 3, 8),
    "key_value_gradient": Tile(64, 4, 4, 16),
}
_HOPPER_WIDE_HEADS = {
    "state_partials": Tile(64, 8, 2, 4),
    "mix": Tile(128, 8, 3, 8),
    "query_gradient": Tile(32, 8, 3, 8),
    "key_value_gradient": Tile(32, 8, 3, 8),
}


def tile(kernel: str, target: Target, padded_dim: int, itemsize: int) -> Tile:
    if itemsize == 4:
        return Tile(32, 4, 2, 8, 32) if padded_dim <= 64 else Tile(16, 8, 1, 4)
    if padded_dim > 64:
        return _HOPPER_WIDE_HEADS[kernel] if target.hopper else Tile(16, 8, 2, 4)
    return _HOPPER[kernel] if target.hopper else Tile(64, 4, 2, 8)


def fp32_precision(target: Target, padded_dim: int) -> str:
    """Three TF32 products are as accurate as one in fp32, but hold the state twice in shared memory."""
    return "tf32x3" if target.hopper or padded_dim <= 64 else "ieee"


def sums_tile() -> Tile:
    return Tile(64, 4, 3, 4)
