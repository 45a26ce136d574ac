"""Settings of the quantizers that rotate, and of a weight's own passes. The baseline is a copy."""

import functools
import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from perfkernels._runtime.launch import next_power_of_2
from perfkernels.activation import ops as gelu
from perfkernels.quantize import ops
from perfkernels.quantize._configs import RowTile, Tile
from scripts.tuning import blocks, quantize
from scripts.tuning.search import Search

_ROWS = 32768


def searches() -> Iterator[Search]:
    for sum_columns, dim in itertools.product((False, True), (1024, 1408, 2048, 4096, 5632, 8192, 16384)):
        run = functools.partial(_rows, sum_columns)
        label = "rows and sums" if sum_columns else "rows"
        yield quantize.search(label, "row_tile", _row_tiles(dim, sum_columns), (_ROWS, dim), 3, run)
    for dim in (4096, 5632, 8192):
        chooser = "activation._configs.row_chunks"
        yield blocks.search("gelu forward", chooser, blocks.chunks(dim, False), dim, 5, _gelu_forward)
        yield blocks.search("gelu backward", chooser, blocks.chunks(dim, True), dim, 7, _gelu_backward)
    for dim in (1024, 1408, 2048):
        yield blocks.search(
            "joined", "quantize._configs.joined_chunks", blocks.chunks(3 * dim, True), dim, 9, _joined
        )
    for shape in ((4096, 1024), (16384, 4096)):
        tiles = (Tile(*sizes) for sizes in itertools.product((32, 64, 128), (64, 128, 256), (4, 8)))
        yield quantize.search("squares", "squares_tile", tiles, shape, 2, ops.smoothing_of)
        tiles = (Tile(32 * warps, columns, warps) for warps in (2, 4, 8) for columns in (32, 64, 128))
        yield quantize.search("transposed", "transposed_tile", tiles, shape, 5, _transposed)
    for shape in ((_ROWS, 1024), (_ROWS, 4096)):
        tiles = (Tile(*sizes) for sizes in itertools.product((32, 64), (64, 128, 256), (4, 8), (2, 4, 8)))
        yield quantize.search("weighted absmax", "absmax_tile", tiles, shape, 5, _weighted_columns)


@functools.cache
def _ones(size: int, device: torch.device) -> Tensor:
    return torch.ones(size, device=device)


def _rows(sum_columns: bool, x: Tensor) -> object:
    return ops.quantize_rows(x, sum_columns, _ones(x.shape[1], x.device))


def _gelu_forward(x: Tensor, *_: Tensor) -> object:
    return gelu.gelu_quantize(x, "tanh", True, _ones(x.shape[1], x.device))


def _gelu_backward(x: Tensor, dy: Tensor, _: Tensor) -> object:
    return gelu.gelu_backward_quantize(dy, x, "tanh", False, _ones(x.shape[1], x.device))


def _joined(a: Tensor, b: Tensor, c: Tensor) -> object:
    return ops.quantize_joined(a, b, c, _ones(3 * a.shape[1], a.device))


def _transposed(weight: Tensor) -> object:
    return ops.quantize_transposed(weight, None, None, _ones(weight.shape[0], weight.device))


def _weighted_columns(x: Tensor) -> object:
    return ops.quantize_weighted_columns(x, _ones(x.shape[0], x.device))


def _row_tiles(dim: int, sum_columns: bool) -> Iterator[RowTile]:
    for warps, per_thread in itertools.product((1, 2, 4, 8, 16, 32), (8, 16, 32, 64)):
        if 1 <= (rows := warps * 32 * per_thread // next_power_of_2(dim)) <= 2:
            if not sum_columns:
                yield RowTile(rows, warps)
            for stages, resident_warps in itertools.product((3, 4), (8, 16, 24, 32)):
                if resident_warps >= warps:
                    yield RowTile(rows, warps, stages, resident_warps // warps)
