"""Launch settings of GELU. `python -m scripts.tuning blocks` finds Hopper's."""

from typing import NamedTuple

from perfkernels._device.host import Chunks, portable_chunks
from perfkernels._runtime.target import HOPPER, for_width, table


class Block(NamedTuple):
    elements: int
    warps: int


# Each entry serves the widths up to its key. For the column sums a program loops over many rows, and needs
# stages to keep loads in flight.
_HOPPER_BACKWARD = {4096: Chunks(8, 4, 1), 6144: Chunks(16, 4, 1), 8192: Chunks(16, 3, 1)}
_HOPPER_ROTATED_FORWARD = {6144: Chunks(8), 16384: Chunks(16)}


def block() -> Block:
    return Block(1024, 4)


def _hopper_chunks(dim: int, backward: bool, rotates: bool) -> Chunks | None:
    tiles = _HOPPER_BACKWARD if backward else _HOPPER_ROTATED_FORWARD if rotates else {}
    return for_width(tiles, dim) if dim >= 3072 else None


row_chunks = table({HOPPER: _hopper_chunks}, default=lambda dim, backward, _: portable_chunks(dim, backward))
