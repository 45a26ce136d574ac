"""Launch settings of LayerNorm and modulate. `python -m scripts.tuning norm` finds Hopper's."""

from typing import NamedTuple

from perfkernels._runtime.launch import next_power_of_2
from perfkernels._runtime.target import HOPPER, for_width, table

# A wider row does not fit one program's registers, and is normalized in two passes.
WIDEST_ROW = 8192
# With fewer tokens to a program, the backward's partial sums are larger than its input.
FEWEST_CHUNK_TOKENS = 8
# The tiles that add up the backward's partial sums.
PARTIALS_HEIGHTS, PARTIALS_AREA = (8, 64, 512), 4096


class Tile(NamedTuple):
    tokens: int
    columns: int
    warps: int
    stages: int = 1
    """Backward only: how many tiles are in flight."""
    programs_per_sm: int = 4
    """Backward only: more hide latency, and fewer write fewer partial sums."""


# Normalized rows on Hopper: each entry serves the widths up to its key. The forward is fastest with about 32
# elements to a thread. The backward needs more loads in flight than its registers hold, so it has stages.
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
# LayerNorm's programs all share one weight and one bias, and it gains from other tiles at these widths.
_HOPPER_AFFINE_FORWARD = _HOPPER_NORM_FORWARD | {2048: Tile(1, 2048, 2)}
_HOPPER_AFFINE_BACKWARD = _HOPPER_NORM_BACKWARD | {
    768: _HOPPER_NORM_BACKWARD[1024],
    1024: Tile(2, 1024, 2, 3, 4),
    2048: Tile(2, 2048, 4, 3, 2),
}


def _hopper_forward_tile(dim: int, norm: bool, affine: bool) -> Tile | None:
    tiles = _HOPPER_AFFINE_FORWARD if affine else _HOPPER_NORM_FORWARD
    whole_rows = for_width(tiles, dim) if norm else None
    return (whole_rows or Tile(32, 128, 8)) if dim > 128 else None


def _hopper_backward_tile(dim: int, norm: bool, affine: bool) -> Tile | None:
    tiles = _HOPPER_AFFINE_BACKWARD if affine else _HOPPER_NORM_BACKWARD
    whole_rows = for_width(tiles, dim) if norm or dim <= 512 else None
    return (whole_rows or Tile(4, 1024, 4, stages=4, programs_per_sm=2)) if dim > 128 else None


def sums_tile(warps: int) -> tuple[int, int]:
    """The tokens and the columns of a program that sums all tokens: 32 elements to a thread."""
    return 64 * warps, 16


def partials_height(parts: int) -> int:
    """One long sequence has hundreds of partial sums, and each sample of a large batch as few as one."""
    return PARTIALS_HEIGHTS[(parts > 8) + (parts > 64)]


def _portable_tile(dim: int, norm: bool, _affine: bool) -> Tile:
    columns = next_power_of_2(dim)
    if not norm or dim > WIDEST_ROW:
        columns = min(columns, 256)
    return Tile(tokens=max(2048 // columns, 1), columns=columns, warps=max(columns // 512, 4))


forward_tile = table({HOPPER: _hopper_forward_tile}, default=_portable_tile)
backward_tile = table({HOPPER: _hopper_backward_tile}, default=_portable_tile)
