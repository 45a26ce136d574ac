"""Kernels and settings of ragged attention. `python -m scripts.tuning ragged_attention` finds Hopper's."""

from collections.abc import Callable
from typing import NamedTuple

from perfkernels._runtime.launch import next_power_of_2
from perfkernels._runtime.target import HOPPER, Feature, for_width, table

WIDEST_HEAD = 512
# Three TF32 products are as accurate as one in fp32.
FP32_PRECISION = "tf32x3"
HOPPER_FORWARD = "_kernels_hopper:attention_forward_hopper"
# The mean lengths from which a call takes the kernels for long sequences, and may sum dq in any order.
LONG_FORWARD, LONG_BACKWARD, ANY_ORDER = 128, 128, 512
# Under this mean length, much of a step of 64 keys would be padding.
SHORT_FORWARD = 96
# A wider head's own copies keep the memory busy.
WIDEST_PREFETCHED_HEAD = 64
# The most tokens that those kernels can address, and the bytes of L2 cache that they plan to fill.
RAGGED_ROWS = 2**30
L2_SHARE = 8 * 2**20


class Tile(NamedTuple):
    rows: int
    """The queries that a program owns, or the keys, for their gradients."""
    step: int
    """Rows of the other side in one iteration of its loop."""
    warps: int
    stages: int
    columns: int = WIDEST_HEAD
    """The most columns of a result that a program owns."""
    depth: int = WIDEST_HEAD
    """The most columns that it multiplies at once."""
    two_launches: bool = False
    """Whether dk and dv get a launch each, because together they do not fit the registers."""
    kernel: str = ""
    """One that replaces the portable kernel, and takes its arguments."""
    tail: int = 0
    """Columns of a head after the first `columns`, which are multiplied as a second piece."""


class Pipeline(NamedTuple):
    """Settings of a kernel for long sequences."""

    stages: int
    """Tiles in shared memory of the side that a program loops over."""
    buffers: int
    """Tiles of the side that it owns. With two, the next block's arrives early."""


# For 16-bit inputs on Hopper: each entry serves the head sizes up to its key. Small tiles keep several
# programs on an SM, which short sequences need, and cost long ones about 5%.
_FORWARD = {
    64: Tile(64, 64, 4, 2),
    80: Tile(64, 64, 4, 2, 64, 64, tail=16),
    96: Tile(64, 32, 4, 2, 64, 64, tail=32),
    128: Tile(64, 32, 4, 2),
    256: Tile(64, 64, 4, 1),
    512: Tile(64, 64, 8, 1),
}
_SHORT_FORWARD = {64: Tile(64, 32, 4, 3)}
_NARROW_GRADIENTS = {
    64: Tile(64, 32, 4, 3),
    80: Tile(64, 32, 4, 3, 64, 64, tail=16),
    96: Tile(64, 32, 4, 3, 64, 64, tail=32),
    128: Tile(64, 32, 4, 3),
}
_QUERY_GRADIENT = {
    **_NARROW_GRADIENTS,
    256: Tile(128, 32, 8, 3),
    512: Tile(64, 64, 4, 1, 256, 64),
}
_KEY_GRADIENTS = {
    **_NARROW_GRADIENTS,
    256: Tile(128, 32, 8, 3, two_launches=True),
    512: Tile(64, 64, 4, 1, 256, 64, two_launches=True),
}

_LONG_FORWARD = {80: Pipeline(4, 2), 96: Pipeline(3, 2), 128: Pipeline(2, 2)}
_LONG_BACKWARD = {80: Pipeline(4, 2), 128: Pipeline(3, 1)}
# Up to these lengths, a step takes no longer than SDPA's. Of the wider heads, only 128 and 256 keep up.
_LEVEL_WITH_SDPA = {80: 512, 120: 0, 128: 256, 248: 0, 256: 256}


def head_pieces(dim: int) -> tuple[int, int]:
    """The columns of a head's first piece, and of any second."""
    return (64, max(next_power_of_2(dim - 64), 16)) if 64 < dim <= 96 else (next_power_of_2(dim), 0)


def _long_forward(dim: int, mean_length: float) -> Pipeline | None:
    """Narrower heads are bound by the softmax. Shorter sequences gain only if they fill the tiles of 128."""
    is_long = mean_length >= (3 if mean_length % 128 else 1) * LONG_FORWARD
    return for_width(_LONG_FORWARD, dim) if dim > 64 and is_long else None


def _long_backward(dim: int, mean_length: float) -> Pipeline | None:
    return for_width(_LONG_BACKWARD, dim) if dim > 32 and mean_length >= LONG_BACKWARD else None


def _is_level_with_sdpa(dim: int, itemsize: int, length: int) -> bool:
    return itemsize == 2 and dim % 8 == 0 and length <= (for_width(_LEVEL_WITH_SDPA, dim) or 0)


def _wgmma_forward_tile(dim: int, itemsize: int, align: int, mean_length: float) -> Tile | None:
    if itemsize != 2 or align < 8:  # it copies 16 bytes at a time
        return None
    tile = for_width(_FORWARD | _SHORT_FORWARD if mean_length < SHORT_FORWARD else _FORWARD, dim)
    return tile and tile._replace(kernel=HOPPER_FORWARD)


def _portable_tile(dim: int, itemsize: int, *_: float) -> Tile:
    if itemsize == 4:
        return Tile(32, 32, 4, 2, 128, 64 if dim <= 64 else 32)
    return Tile(64, 32, 4, 2, 128, 128 if dim <= 128 else 64)


def _for_16_bits(tiles: dict[int, Tile]) -> Callable[[int, int], Tile | None]:
    return lambda dim, itemsize: for_width(tiles, dim) if itemsize == 2 else None


forward_tile = table({Feature.WGMMA | Feature.PDL: _wgmma_forward_tile}, default=_portable_tile)
query_gradient_tile = table({HOPPER: _for_16_bits(_QUERY_GRADIENT)}, default=_portable_tile)
key_gradients_tile = table({HOPPER: _for_16_bits(_KEY_GRADIENTS)}, default=_portable_tile)
forward_pipeline = table({Feature.TMA | Feature.WGMMA: _long_forward}, default=lambda *_: None)
backward_pipeline = table({Feature.TMA | Feature.WGMMA: _long_backward}, default=lambda *_: None)
level_with_sdpa = table({HOPPER: _is_level_with_sdpa}, default=lambda *_: False)
