"""Kernels and settings of the int8 matmuls. `python -m scripts.tuning switchback` finds Hopper's."""

from typing import NamedTuple

from perfkernels._runtime.target import Feature, table

WARPGROUP_ROWS = 64
_HOPPER_FEATURES = Feature.TMA | Feature.WGMMA | Feature.PDL
HOPPER_KERNEL = "_kernels_hopper:int8_matmul_hopper"


class Tile(NamedTuple):
    kernel: str
    rows: int
    columns: int
    depth: int
    stages: int
    group: int = 8
    """Tiles down before the next one across."""
    persistent: bool = False
    """Whether one program on each SM loops over the tiles."""
    store_buffers: int = 2
    """Slices of the output, 128 bytes wide, that each warpgroup can have on their way out."""


def _wgmma_tile(columns: int, out_bytes: int, column_vectors: int) -> Tile | None:
    """Three warpgroups load a quarter less than two, but need many tiles to fill their last wave.

    They also have too few registers for an fp32 output, or for both a state and a bias for each column.
    """
    if columns * out_bytes % 16:  # TMA needs the output's rows to start on 16 bytes
        return None
    if columns >= 3072 and out_bytes == 2 and column_vectors < 2:
        return Tile(HOPPER_KERNEL, 3 * WARPGROUP_ROWS, 256, 128, stages=3, persistent=True)
    return Tile(HOPPER_KERNEL, 2 * WARPGROUP_ROWS, 256, 128, stages=4, persistent=True)


matmul_tile = table(
    {_HOPPER_FEATURES: _wgmma_tile},
    default=lambda *_: Tile("_kernels:int8_matmul", 128, 128, 64, stages=4),
)
gradient_tile = table(
    {
        _HOPPER_FEATURES: lambda: Tile(
            "_kernels_gradient_hopper:int8_matmul_transposed_hopper", 128, 256, 128, stages=4, persistent=True
        )
    },
    default=lambda: Tile("_kernels:int8_matmul_transposed", 128, 128, 64, stages=3),
)
