"""Tiles of LayerNorm and modulate. The baseline is a copy of the same bytes."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from perfkernels._runtime.launch import next_power_of_2
from perfkernels.norm import _launch
from perfkernels.norm._configs import PARTIALS_HEIGHTS, Tile
from perftrack.measure.ceilings import copy_call
from scripts.tuning.search import Search

_WIDTHS = {False: (1152, 2048), True: (256, 512, 768, 1024, 1152, 1536, 2048, 3072, 4096, 5120, 8192)}
_AFFINE_ROWS = 32768


def searches() -> Iterator[Search]:
    for norm, backward in itertools.product((False, True), repeat=2):
        shapes = [(32, 2**21 // dim, dim) for dim in _WIDTHS[norm]] + [(8, 512, 1024), (1, 1024, 2048)]
        for shape in shapes:
            make_call = functools.partial(_make_call, shape, norm, backward)
            yield _tile_search("norm" if norm else "plain", shape, backward, make_call)
    for backward, dim in itertools.product((False, True), (1024, 1408, 2048)):
        make_call = functools.partial(_make_affine_call, dim, backward)
        yield _tile_search("affine", (_AFFINE_ROWS, dim), backward, make_call)
    for shape in ((32, 1024, 2048), (8, 512, 1024), (1, 1024, 2048), (1, 128, 768)):
        yield Search(
            f"partials {shape}",
            "perfkernels.norm._configs.partials_height",
            PARTIALS_HEIGHTS,
            functools.partial(_make_call, shape, True, True),
            functools.partial(copy_call, shape[0] * shape[1] * shape[2] * 2 * 3),
        )


def _tile_search(kind: str, shape: tuple[int, ...], backward: bool, make_call: Callable[..., Any]) -> Search:
    direction = "backward" if backward else "forward"
    return Search(
        f"{kind} {direction} {shape}",
        f"perfkernels.norm._configs.{direction}_tile",
        list(tiles(shape[-1], kind != "plain", backward)),
        make_call,
        functools.partial(copy_call, math.prod(shape) * 2 * (3 if backward else 2)),
    )


def tiles(dim: int, norm: bool, backward: bool) -> Iterator[Tile]:
    widths = [next_power_of_2(dim)] if norm else [128, 256, 1024]
    for columns, warps, per_thread in itertools.product(widths, (1, 2, 4, 8, 16), (8, 16, 32, 64)):
        tokens = warps * 32 * per_thread // columns
        if not tokens or (not norm and warps not in (4, 8)):
            continue
        if not backward:
            yield Tile(tokens, columns, warps)
        elif per_thread <= 32:
            for stages, resident_warps in itertools.product((1, 3, 4), (4, 8, 12, 16, 32)):
                if resident_warps % warps == 0:
                    yield Tile(tokens, columns, warps, stages, resident_warps // warps)


def _make_call(shape: tuple[int, int, int], norm: bool, backward: bool, device: str) -> Callable[[], object]:
    fill = torch.randn if device == "cuda" else torch.empty
    x, dy = (fill(shape, dtype=torch.bfloat16, device=device) for _ in range(2))
    scale = fill((shape[0], 1, shape[2]), dtype=x.dtype, device=device)
    if not backward:
        arguments: tuple[Any, ...] = x, scale, scale, 1e-6 if norm else None, x.dtype, True
        return lambda: _launch.modulate(*arguments)
    arguments = dy, x, scale, fill((*shape[:2], 2), device=device) if norm else None, scale.shape, scale.dtype
    return lambda: _launch.modulate_backward(*arguments)


def _make_affine_call(dim: int, backward: bool, device: str) -> Callable[[], object]:
    fill = functools.partial(torch.randn if device == "cuda" else torch.empty, device=device)
    x, dy = (fill((_AFFINE_ROWS, dim), dtype=torch.float16) for _ in range(2))
    weight, stats = fill(dim, dtype=x.dtype), fill((_AFFINE_ROWS, 2))
    if backward:
        return lambda: _launch.layer_norm_backward(dy, x, stats, weight, weight, False)
    return lambda: _launch.layer_norm(x, weight, weight, 1e-5, x.dtype, True)
