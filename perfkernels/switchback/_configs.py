"""Launch settings of the int8 matmul. `python -m scripts.tuning switchback` finds Hopper's."""

from typing import NamedTuple


class PortableTile(NamedTuple):
    rows: int = 128
    columns: int = 128
    depth: int = 64
    warps: int = 4
    stages: int = 4
    group: int = 8


class HopperTile(NamedTuple):
    bands: int
    """Warpgroups, of 64 rows each."""
    columns: int
    depth: int
    stages: int
    slice_bytes: int
    """Of one row of the slices that the output is stored in."""
    buffers: int
    """Slices that each warpgroup can have on their way out."""
    group: int


def hopper_tile(columns: int, out_bytes: int, column_vectors: int) -> HopperTile:
    """Three bands load a quarter less for each product, but need many tiles to fill their last wave.

    They also have too few registers for an fp32 output, or for a state and a bias for each column.
    """
    if columns >= 3072 and out_bytes == 2 and column_vectors < 2:
        return HopperTile(3, 256, 128, 3, 128, 2, 8)
    return HopperTile(2, 256, 128, 4, 128, 2, 8)
