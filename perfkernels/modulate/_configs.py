"""Launch settings of the modulate family. `python -m scripts.tuning modulate` finds Hopper's."""

from typing import NamedTuple

from perfkernels._runtime.backend import Target
from perfkernels._runtime.launch import for_width, next_power_of_2

# A wider row does not fit one program's registers, and is normalized in two passes.
WIDEST_ROW = 8192
# The tiles that add up the backward's partial sums.
PARTIALS_HEIGHTS, PARTIALS_AREA = (8, 32, 128), 1024


class Tile(NamedTuple):
    tokens: int
    columns: int
    warps: int
    stages: int = 1
    """Backward only: how many tiles are in flight."""
    programs_per_sm: int = 4
    """Backward only: more hide latency, and fewer write fewer partial sums."""


# Normalized rows on Hopper: each entry serves the widths up to its key. The forward wants about 32 real
# elements to a thread; the backward wants loads in flight, which registers alone cannot give it.
_HOPPER_NORM_FORWARD = {
    256: Tile(16, 256, 8),
    512: Tile(4, 512, 4),
    768: Tile(2, 1024, 2),
    1024: Tile(4, 1024, 4),
    1792: Tile(2, 2048, 2),
    2048: Tile(2, 2048, 4),
    4096: Tile(1, 4096, 4),
    6144: Tile(1, 8192, 4),
    8192: Tile(1, 8192, 8),
}
_HOPPER_NORM_BACKWARD = {
    256: Tile(2, 256, 1, 4, 8),
    512: Tile(4, 512, 2, 4, 2),
    1024: Tile(4, 1024, 4, 3, 2),
    1280: Tile(1, 2048, 4, 4, 3),
    1792: Tile(2, 2048, 4, 3, 2),
    2048: Tile(1, 2048, 2, 4, 2),
    3072: Tile(1, 4096, 4, 3, 2),
    4096: Tile(1, 4096, 4, 4, 1),
    8192: Tile(1, 8192, 8, 3, 1),
}


def forward_tile(target: Target, dim: int, norm: bool) -> Tile:
    if not target.hopper or dim <= 128:
        return _portable_tile(dim, norm)
    return for_width(_HOPPER_NORM_FORWARD, dim) if norm and dim <= WIDEST_ROW else Tile(32, 128, 8)


def backward_tile(target: Target, dim: int, norm: bool) -> Tile:
    if not target.hopper or dim <= 128:
        return _portable_tile(dim, norm)
    if dim <= (WIDEST_ROW if norm else 512):
        return for_width(_HOPPER_NORM_BACKWARD, dim)
    return Tile(4, 1024, 4, stages=4, programs_per_sm=2)


def partials_height(parts: int) -> int:
    """One long sequence has hundreds of partial sums, and each sample of a large batch as few as one."""
    return PARTIALS_HEIGHTS[(parts > 8) + (parts > 64)]


def _portable_tile(dim: int, norm: bool) -> Tile:
    columns = next_power_of_2(dim)
    if not norm or dim > WIDEST_ROW:
        columns = min(columns, 256)
    return Tile(tokens=max(2048 // columns, 1), columns=columns, warps=max(columns // 512, 4))
