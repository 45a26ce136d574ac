"""Launch settings of the quantizers. `python -m scripts.tuning quantize` and `rotation` find Hopper's."""

from typing import NamedTuple

from perfkernels._device.host import ROTATION_BLOCK, Chunks, portable_chunks
from perfkernels._runtime.launch import next_power_of_2
from perfkernels._runtime.target import HOPPER, Feature, for_width, table

# The one-pass column quantizer polls for the other programs of its columns for about a millisecond.
MOST_POLLS = 2048
# Meanwhile it prefetches this far ahead, a quarter of Hopper's L2 cache.
PREFETCH_BYTES = 12 * 2**20
# With more registers, they and not shared memory would limit how many of its programs fit an SM.
COLUMNS_REGISTERS = 80


class RowTile(NamedTuple):
    rows: int
    warps: int
    stages: int = 1
    programs_per_sm: int = 0
    """0 gives each tile a program of its own."""


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int
    steps: int = 1


# Each entry serves the widths up to its key. Few warps find a row's maximum with few barriers. With column
# sums a program loops over many rows, and needs stages to keep loads in flight.
_HOPPER_ROWS = {1024: RowTile(2, 2), 2048: RowTile(1, 2), 16384: RowTile(1, 4)}
_HOPPER_ROWS_WITH_SUMS = {
    1024: RowTile(2, 4, 3, 8),
    2048: RowTile(1, 4, 3, 8),
    4096: RowTile(1, 4, 4, 2),
    6144: RowTile(1, 8, 4, 2),
    8192: RowTile(2, 16, 3, 1),
    16384: RowTile(1, 32, 3, 1),
}
# Rotating takes twice the instructions, so loads must be in flight while a row is computed.
_HOPPER_ROTATED_ROWS = {
    768: RowTile(1, 1, 3, 16),
    1024: RowTile(2, 2),
    1536: RowTile(1, 1, 3, 16),
    3072: RowTile(1, 2, 3, 8),
    6144: RowTile(1, 4, 3, 4),
    8192: RowTile(1, 4, 3, 6),
    14336: RowTile(1, 8, 3, 2),
    16384: RowTile(1, 16, 4, 1),
}
_HOPPER_ROTATED_ROWS_WITH_SUMS = {
    1024: RowTile(1, 2, 4, 8),
    1536: RowTile(1, 1, 3, 8),
    2048: RowTile(1, 2, 4, 8),
    3072: RowTile(1, 4, 3, 4),
    3584: RowTile(1, 2, 3, 4),
    4096: RowTile(1, 4, 3, 4),
    6144: RowTile(1, 4, 3, 2),
    8192: RowTile(2, 8, 4, 1),
    16384: RowTile(1, 16, 4, 1),
}


def _hopper_row_tile(dim: int, sum_columns: bool, rotates: bool) -> RowTile | None:
    if rotates:
        tiles = _HOPPER_ROTATED_ROWS_WITH_SUMS if sum_columns else _HOPPER_ROTATED_ROWS
    else:
        tiles = _HOPPER_ROWS_WITH_SUMS if sum_columns else _HOPPER_ROWS
    return for_width(tiles, dim) if dim > 512 else None


def _padded(dim: int, rotates: bool) -> int:
    return next_power_of_2(max(dim, ROTATION_BLOCK if rotates else 16))


def _portable_row_tile(dim: int, sum_columns: bool, rotates: bool) -> RowTile:
    columns = _padded(dim, rotates)
    warps = max(columns // 1024, 4)
    return RowTile(max(1024 // columns, 1), warps, programs_per_sm=16 // warps if sum_columns else 0)


def row_chunk(tile: RowTile, dim: int, rotates: bool) -> int:
    """Rotating is bound by arithmetic, so such a row is not padded to a power of two."""
    padded = _padded(dim, rotates)
    return min(padded, tile.warps * 32 * 8) if rotates and dim < padded else padded


def _hopper_joined_chunks(dim: int, rotates: bool) -> Chunks | None:
    narrow = Chunks(4, 3, 4) if rotates else Chunks(2, 1, 8)
    return for_width({1024: narrow, 2048: Chunks(4, 4, 2)}, dim) if dim > 512 else None


def _one_pass_columns_tile(itemsize: int) -> Tile:
    """The kernel fixes all but the rows."""
    return Tile(256, 128 // itemsize, 4)


row_tile = table({HOPPER: _hopper_row_tile}, default=_portable_row_tile)
joined_chunks = table({HOPPER: _hopper_joined_chunks}, default=lambda dim, _: portable_chunks(3 * dim, True))
# Without a tile, columns are quantized in two passes.
columns_tile = table({Feature.PDL: _one_pass_columns_tile}, default=lambda itemsize: None)


def absmax_tile(by_column: bool) -> Tile:
    """Narrow for columns, since every column of a tile costs an atomic."""
    return Tile(32, 64, 4, steps=4) if by_column else Tile(8, 256, 8, steps=4)


MOST_MAXIMA = 512
"""Every program of the second pass reads them all, so a larger matrix has its maximum found by atomics."""


def codes_tile(transpose: bool, aligned: bool = True) -> Tile:
    """Unaligned codes are stored a byte at a time, and each byte's address takes registers."""
    return Tile(128, 64 if aligned else 16, 4) if transpose else Tile(16, 256, 4)


def copy_tile(transpose: bool) -> Tile:
    return Tile(64, 64, 4) if transpose else Tile(16, 256, 4)


def squares_tile() -> Tile:
    return Tile(128, 64, 4)


def transposed_tile() -> Tile:
    """A thread holds a rotation's block of two columns."""
    return Tile(128, 64, 4)


MAXIMA_PROGRAMS_PER_SM = 12
"""Of the first pass over such tiles. Every program of the second reads a maximum from each in its strip."""
