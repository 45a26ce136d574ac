"""Tiles of linear attention. The baseline is a copy of the same bytes."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator

import torch

from perfkernels.linear_attention import _launch, _launch_layer
from perfkernels.linear_attention._configs import Tile
from perftrack.measure.ceilings import copy_call
from scripts.tuning.search import Search

Shape = tuple[int, int, int, int]

_CONFIGS = "perfkernels.linear_attention._configs"
_PASSES = {"state_partials": 2, "mix": 2, "query_gradient": 3, "key_value_gradient": 4}
_SHAPES = [(16, 4096, 36, 32), (1, 16384, 70, 32), (16, 4096, 9, 128)]


def searches() -> Iterator[Search]:
    for shape, (kernel, passes) in itertools.product(_SHAPES, _PASSES.items()):
        yield Search(
            f"{kernel} {shape}",
            f"{_CONFIGS}.tile",
            list(_tiles(shape[3])),
            functools.partial(_make_call, kernel, shape),
            functools.partial(copy_call, passes * 2 * math.prod(shape)),
        )
    for kernel, passes in (("column_sums", 1), ("unclip", 2)):
        yield Search(
            f"{kernel} {_SHAPES[0]}",
            f"{_CONFIGS}.sums_tile",
            [Tile(*sizes) for sizes in itertools.product((32, 64, 128), (4,), (1, 3), (4, 8, 16, 64))],
            functools.partial(_make_call, kernel, _SHAPES[0]),
            functools.partial(copy_call, passes * 2 * math.prod(_SHAPES[0])),
        )


def _tiles(dim: int) -> Iterator[Tile]:
    sizes = [(32, 4), (64, 4), (64, 8), (128, 8)] if dim <= 64 else [(32, 8), (64, 8), (128, 8)]
    for (tokens, warps), stages, programs in itertools.product(sizes, (2, 3, 4), (2, 4, 8, 16, 32)):
        yield Tile(tokens, warps, stages, programs)


def _filled(device: str, *size: int) -> torch.Tensor:
    return (torch.randn if device == "cuda" else torch.empty)(size, dtype=torch.float16, device=device)


def _make_call(kernel: str, shape: Shape, device: str) -> Callable[[], object]:
    a, b, c, d = (_filled(device, *shape) for _ in range(4))
    state = _launch.empty_state(a, shape[0], *shape[2:]).uniform_()
    matrix = a.flatten(2).flatten(0, 1)
    clipped = _launch_layer.empty_clip_masks(a.flatten(2)).zero_()
    calls: dict[str, Callable[[], object]] = {
        "state_partials": lambda: _launch.add_partials(_launch.state_partials(a, b), True),
        "mix": lambda: _launch.mix(a, state, b, 1e-8),
        "query_gradient": lambda: _launch.query_gradient(a, b, state, c, 1e-8),
        "key_value_gradient": lambda: _launch.key_value_gradient(a, b, state, state, c, d),
        "column_sums": lambda: _launch_layer.column_sums(matrix),
        "unclip": lambda: _launch_layer.unclip(matrix, clipped),
    }
    return calls[kernel]
