"""Launch settings of the quantizers. `python -m scripts.tuning quantize` finds Hopper's."""

from typing import NamedTuple

from perfkernels._runtime.backend import Target
from perfkernels._runtime.launch import for_width, next_power_of_2

# A wider row does not fit one program's registers, and is read twice.
WIDEST_ROW = 16384
# How often a program asks whether the others have arrived. That is about a millisecond.
PATIENCE = 2048
# How far ahead it prefetches meanwhile: a quarter of Hopper's L2.
PREFETCH_BYTES = 12 * 2**20
# With more, fewer programs would fit an SM's registers than fit its shared memory.
COLUMNS_REGISTERS = 80


class RowTile(NamedTuple):
    rows: int
    warps: int
    stages: int = 1
    programs_per_sm: int = 0
    """0 gives each tile a program of its own."""


class Chunks(NamedTuple):
    """For a kernel that holds a row as chunks."""

    warps: int
    stages: int = 1
    programs_per_sm: int = 0
    """0 gives each row a program of its own."""
    per_thread: int = 8
    """Elements of one chunk."""


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int
    steps: int = 1


# Each entry serves the widths up to its key. A plain row wants few warps, so that its maximum is found
# with few barriers. With column sums a program stays, and needs stages to keep loads in flight.
_HOPPER_ROWS = {1024: RowTile(2, 2), 2048: RowTile(1, 2), 8192: RowTile(1, 4), 16384: RowTile(1, 16)}
_HOPPER_ROWS_WITH_SUMS = {
    1024: RowTile(2, 4, 3, 8),
    2048: RowTile(1, 4, 3, 8),
    4096: RowTile(1, 4, 4, 2),
    6144: RowTile(1, 8, 4, 2),
    8192: RowTile(2, 16, 3, 1),
    16384: RowTile(1, 32, 3, 1),
}


def row_tile(target: Target, dim: int, sum_columns: bool) -> RowTile:
    if target.hopper and dim > 512:
        return for_width(_HOPPER_ROWS_WITH_SUMS if sum_columns else _HOPPER_ROWS, dim)
    columns = next_power_of_2(max(dim, 16))
    warps = max(columns // 1024, 4)
    return RowTile(max(1024 // columns, 1), warps, programs_per_sm=16 // warps if sum_columns else 0)


def portable_chunks(width: int, sum_columns: bool) -> Chunks:
    warps = next_power_of_2(width // 1024)
    return Chunks(warps, programs_per_sm=max(16 // warps, 1) if sum_columns else 0)


def joined_chunks(target: Target, dim: int) -> Chunks:
    if target.hopper and 512 < dim <= 2048:
        return Chunks(2, 1, 8) if dim <= 1024 else Chunks(4, 4, 2)
    return portable_chunks(3 * dim, sum_columns=True)


def sums_tile(target: Target, dim: int) -> Tile:
    """About one program for each SM, with 32 values to a thread in flight."""
    columns = min(max(next_power_of_2(dim // target.multiprocessors), 8), 1024)
    return Tile(8192 // columns, columns, 8)


def absmax_tile(by_column: bool) -> Tile:
    """Narrow for columns, since every column of a tile costs an atomic."""
    return Tile(32, 64, 4, steps=4) if by_column else Tile(8, 256, 8, steps=4)


def columns_tile(itemsize: int) -> Tile:
    """It waits in shared memory for its columns' absmax. The kernel fixes all but the rows."""
    return Tile(256, 128 // itemsize, 4)


def codes_tile(transpose: bool, aligned: bool = True) -> Tile:
    """Unaligned codes are stored a byte at a time, and each byte's address takes registers."""
    return Tile(128, 64 if aligned else 16, 4) if transpose else Tile(16, 256, 4)
