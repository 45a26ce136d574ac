"""Launch settings of GELU. `python -m scripts.tuning blocks` finds Hopper's."""

from typing import NamedTuple

from perfkernels._runtime.backend import Target
from perfkernels.quantize._configs import Chunks, portable_chunks


class Block(NamedTuple):
    elements: int
    warps: int


def block(backward: bool) -> Block:
    return Block(2048, 4)


def row_chunks(target: Target, dim: int, backward: bool) -> Chunks:
    chunks = portable_chunks(dim, sum_columns=backward)
    return chunks._replace(stages=3) if target.hopper and backward and dim <= 8192 else chunks
