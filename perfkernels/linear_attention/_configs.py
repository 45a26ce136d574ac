"""Launch settings of linear attention. `python -m scripts.tuning linear_attention` finds Hopper's."""

from collections.abc import Callable
from typing import Any, NamedTuple

from perfkernels._runtime.launch import ceil_div
from perfkernels._runtime.target import HOPPER, Feature, table

WIDEST_HEAD = 128


class Tile(NamedTuple):
    tokens: int
    warps: int
    stages: int
    programs_per_sm: int
    """More balance the load, and fewer write fewer partial sums and load the state less often."""
    channels: int = 64
    """The fewest that a program takes, as whole heads."""
    fp32_precision: str = "tf32x3"
    """Three TF32 products are as accurate as one in fp32, but hold the state twice in shared memory."""


class Projections(NamedTuple):
    """For the kernels that compute the attention in the input projections' epilogues."""

    module: str
    stages: int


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


def _hopper_tile(kernel: str, padded_dim: int, itemsize: int) -> Tile:
    if itemsize == 4:
        return _portable_tile(kernel, padded_dim, itemsize)._replace(fp32_precision="tf32x3")
    return (_HOPPER if padded_dim <= 64 else _HOPPER_WIDE_HEADS)[kernel]


def _portable_tile(kernel: str, padded_dim: int, itemsize: int) -> Tile:
    if padded_dim > 64:
        return Tile(16, 8, 1 if itemsize == 4 else 2, 4, fp32_precision="ieee")
    return Tile(32, 4, 2, 8, 32) if itemsize == 4 else Tile(64, 4, 2, 8)


def _wgmma_projections(tokens: int, width: int, heads: int, itemsize: int) -> Projections | None:
    # A tile holds 256 tokens of one sequence, so short ones would leave it mostly empty.
    fills_tiles = tokens >= 0.85 * ceil_div(tokens, 256) * 256
    fits = itemsize == 2 and width % 64 == 0 and width // heads in (16, 32, 64)
    return Projections("_kernels_hopper", stages=4) if fills_tiles and fits else None


tile = table({HOPPER: _hopper_tile}, default=_portable_tile)
# Without them, the attention runs between cuBLAS matmuls.
projections: Callable[..., Any] = table(
    {Feature.TMA | Feature.WGMMA: _wgmma_projections}, default=lambda *_: None
)


def sums_tile() -> Tile:
    return Tile(64, 4, 3, 4)
