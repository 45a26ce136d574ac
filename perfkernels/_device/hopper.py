"""Gluon's builtins under one name each, and what kernels do with a warpgroup's tile."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from perfkernels._runtime.compat import gluon_builtins

_builtins = gluon_builtins()
barrier, copy_to_shared = _builtins.barrier, _builtins.copy_to_shared
tma_load, tma_store = _builtins.tma_load, _builtins.tma_store


@gluon.jit
def column_slices(tile, WIDTH: gl.constexpr):
    """The tile as a tuple of slices, from left to right. Every value stays in its register."""
    if tile.shape[1] == WIDTH:
        return (tile,)
    else:
        left, right = tile.reshape([tile.shape[0], 2, tile.shape[1] // 2]).permute(0, 2, 1).split()
        return column_slices(left, WIDTH) + column_slices(right, WIDTH)
