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
    a_in_registers: bool = False
    head_start: int = 0
    """Steps that each warpgroup runs before the next begins."""
    prefetch: bool = False


def hopper_tile(columns: int, depth: int) -> HopperTile:
    return HopperTile(2, 256, 128, 4, 128, 2, 8)
