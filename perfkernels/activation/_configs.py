"""Launch settings of GELU. `python -m scripts.tuning blocks` finds Hopper's."""

from typing import NamedTuple

from perfkernels._runtime.backend import Target
from perfkernels._runtime.launch import for_width
from perfkernels.quantize._configs import Chunks, portable_chunks


class Block(NamedTuple):
    elements: int
    warps: int


# Each entry serves the widths up to its key. A program stays for its column sums, and needs stages to keep
# loads in flight.
_HOPPER_BACKWARD = {4096: Chunks(8, 4, 1), 6144: Chunks(16, 4, 1), 8192: Chunks(16, 3, 1)}


def block() -> Block:
    return Block(1024, 4)


def row_chunks(target: Target, dim: int, backward: bool) -> Chunks:
    if target.hopper and backward and 3072 <= dim <= 8192:
        return for_width(_HOPPER_BACKWARD, dim)
    return portable_chunks(dim, sum_columns=backward)
