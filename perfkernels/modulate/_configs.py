"""Launch settings of the modulate family."""

from typing import NamedTuple

from perfkernels._runtime.backend import Target
from perfkernels._runtime.launch import next_power_of_2

# A wider row does not fit one program's registers, and is normalized in two passes.
WIDEST_ROW = 8192


class Tile(NamedTuple):
    tokens: int
    columns: int
    warps: int
    stages: int = 1
    """Backward only: how many tiles are in flight."""
    programs_per_sm: int = 4
    """Backward only: more hide latency, and fewer write fewer partial sums."""


def forward_tile(target: Target, dim: int, norm: bool) -> Tile:
    return _portable_tile(dim, norm)


def backward_tile(target: Target, dim: int, norm: bool) -> Tile:
    return _portable_tile(dim, norm)


def _portable_tile(dim: int, norm: bool) -> Tile:
    columns = next_power_of_2(dim)
    if not norm or dim > WIDEST_ROW:
        columns = min(columns, 256)
    return Tile(tokens=max(2048 // columns, 1), columns=columns, warps=max(columns // 512, 4))
