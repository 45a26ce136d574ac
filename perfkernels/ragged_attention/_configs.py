"""Launch settings of ragged attention. `python -m scripts.tuning ragged_attention` finds Hopper's."""

from typing import NamedTuple

from perfkernels._runtime.backend import Target
from perfkernels._runtime.launch import for_width

WIDEST_HEAD = 512


class Tile(NamedTuple):
    rows: int
    """The queries that a program owns, or the keys, for their gradients."""
    step: int
    """Rows of the other side in one turn of its loop."""
    warps: int
    stages: int
    columns: int = WIDEST_HEAD
    """The most columns of a result that a program owns."""
    depth: int = WIDEST_HEAD
    """The most columns that it multiplies at once."""
    apart: bool = False
    """Whether dk and dv get a launch each, because both do not fit the registers."""


# For 16-bit inputs on Hopper: each entry serves the head sizes up to its key. Small tiles keep several
# programs on an SM, which short sequences need, and cost long ones about 5%.
_FORWARD = {
    64: Tile(64, 64, 4, 2),
    128: Tile(64, 32, 4, 2),
    256: Tile(64, 64, 4, 1),
    512: Tile(64, 64, 8, 1),
}
_QUERY_GRADIENT = {
    128: Tile(64, 32, 4, 3),
    256: Tile(128, 32, 8, 3),
    512: Tile(64, 64, 4, 1, 256, 64),
}
_KEY_GRADIENTS = {
    128: Tile(64, 32, 4, 3),
    256: Tile(128, 32, 8, 3, apart=True),
    512: Tile(64, 64, 4, 1, 256, 64, apart=True),
}


def forward_tile(dim: int) -> Tile:
    """Of the Gluon kernel."""
    return for_width(_FORWARD, dim)


def query_gradient_tile(target: Target, dim: int, itemsize: int) -> Tile:
    return _choose(_QUERY_GRADIENT, target, dim, itemsize)


def key_gradients_tile(target: Target, dim: int, itemsize: int) -> Tile:
    return _choose(_KEY_GRADIENTS, target, dim, itemsize)


def portable_tile(dim: int, itemsize: int) -> Tile:
    if itemsize == 4:
        return Tile(32, 32, 4, 2, 128, 64 if dim <= 64 else 32)
    return Tile(64, 32, 4, 2, 128, 128 if dim <= 128 else 64)


def _choose(tuned: dict[int, Tile], target: Target, dim: int, itemsize: int) -> Tile:
    return for_width(tuned, dim) if target.hopper and itemsize == 2 else portable_tile(dim, itemsize)
