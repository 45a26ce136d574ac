"""Tiles of the quantizers. The baseline is a copy of the same bytes."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from perfkernels._runtime.launch import next_power_of_2
from perfkernels.quantize import _launch
from perfkernels.quantize._configs import RowTile, Tile
from perfkernels.quantize.reference import COLUMNWISE, GLOBAL
from perftrack.measure.ceilings import copy_call
from scripts.tuning.search import Search


def searches() -> Iterator[Search]:
    for sum_columns, dim in itertools.product((False, True), (1024, 1408, 2048, 4096, 5632, 8192, 16384)):
        run = functools.partial(_launch.quantize_rows, sum_columns=sum_columns)
        label = "rows and sums" if sum_columns else "rows"
        yield search(label, "row_tile", _row_tiles(dim, sum_columns), (32768, dim), 3, run)
    for shape in ((16384, 4096), (4096, 1024)):
        for name, scope in (("global", GLOBAL), ("columns", COLUMNWISE)):
            tiles = _tiles((8, 16, 32), (64, 256, 1024), (1, 4, 8))
            yield search(
                f"absmax {name}",
                "absmax_tile",
                tiles,
                shape,
                2,
                functools.partial(_launch.absmax, scope=scope),
            )
        tiles = (Tile(rows, 64, 4) for rows in (128, 256, 512))
        yield search("columns", "columns_tile", tiles, shape, 3, _launch.quantize_columns)
        for name, transpose in (("plain", False), ("transposed", True)):
            tiles = (
                _tiles((64, 128, 256), (64, 128), (1,)) if transpose else _tiles((4, 16), (256, 1024), (1,))
            )
            yield search(f"codes {name}", "codes_tile", tiles, shape, 3, functools.partial(_codes, transpose))


def _codes(transpose: bool, x: torch.Tensor) -> object:
    return _launch.codes(x, _state(x.device), GLOBAL, transpose)


@functools.cache
def _state(device: torch.device) -> torch.Tensor:
    return torch.full((1,), 7.0, device=device)


def _row_tiles(dim: int, sum_columns: bool) -> Iterator[RowTile]:
    for warps, per_thread in itertools.product((2, 4, 8, 16, 32), (16, 32, 64)):
        if rows := warps * 32 * per_thread // next_power_of_2(dim):
            if not sum_columns:
                yield RowTile(rows, warps)
            elif rows <= 4 and per_thread <= 32 and warps >= 4:
                for stages, resident_warps in itertools.product((1, 3, 4), (8, 16, 32)):
                    if resident_warps >= warps:
                        yield RowTile(rows, warps, stages, resident_warps // warps)


def _tiles(*axes: tuple[int, ...]) -> Iterator[Tile]:
    for rows, columns, steps, warps in itertools.product(*axes, (4, 8)):
        if 8 <= rows * columns // (32 * warps) <= (128 if len(axes[2]) == 1 else 32):
            yield Tile(rows, columns, warps, steps)


def search(
    label: str,
    chooser: str,
    candidates: Iterator[Any],
    shape: tuple[int, int],
    bytes_per_element: int,
    run: Callable[[torch.Tensor], object],
) -> Search:
    def make_call(device: str) -> Callable[[], object]:
        fill = torch.randn if device == "cuda" else torch.empty
        return functools.partial(run, fill(shape, dtype=torch.float16, device=device))

    baseline = functools.partial(copy_call, shape[0] * shape[1] * bytes_per_element)
    return Search(
        f"{label} {shape}", f"perfkernels.quantize._configs.{chooser}", list(candidates), make_call, baseline
    )
