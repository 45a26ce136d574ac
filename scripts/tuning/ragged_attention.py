"""Tiles and pipelines of the ragged attention kernels. The baseline is the checked-in choice.

Short sequences are timed between the two projections, which decide what the L2 cache holds. The length at
which a pipeline first beats the baseline is the threshold for the kernels for long sequences.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.nn.functional import linear

from benchmarks.mha import draw_lengths
from perfkernels._runtime.plans import clear_plans
from perfkernels.ragged_attention import _launch
from perfkernels.ragged_attention._configs import HOPPER_FORWARD, Pipeline, Tile, head_pieces
from perftrack.measure.timers import Call
from scripts.tuning.search import Search

_WIDTH = 1024
_BATCHES = ((64, 64, "half"), (64, 128, "half"), (64, 256, "half"), (64, 256, "uniform"), (4, 4096, "full"))
_LONG_BATCHES = ((64, 256, "half"), (128, 257, "full"), (64, 512, "full"), (16, 1024, "full"), _BATCHES[-1])
_PIPELINES = [Pipeline(*sizes) for sizes in itertools.product((2, 3, 4), (1, 2))]


def searches() -> Iterator[Search]:
    for kernel, dim, batch in itertools.product(
        ("forward", "query_gradient", "key_gradients"), (32, 64, 80, 96, 128, 256, 512), _BATCHES
    ):
        make = functools.partial(make_call, kernel != "forward", dim, batch)
        yield _search(f"{kernel} dim={dim} {batch}", f"{kernel}_tile", _tiles(kernel, dim), make)
    for kernel, dim, batch, causal in itertools.product(
        ("forward", "backward", "any_order"), (64, 80, 128), _LONG_BATCHES, (False, True)
    ):
        backward, ordered = kernel != "forward", kernel != "any_order"
        make = functools.partial(make_call, backward, dim, batch, causal=causal, deterministic=ordered)
        chooser = "backward_pipeline" if backward else "forward_pipeline"
        yield _search(f"long {kernel} dim={dim} {batch} {causal=}", chooser, _PIPELINES, make)


def _search(label: str, chooser: str, candidates: Iterable[object], make: Callable[..., Any]) -> Search:
    chooser = f"perfkernels.ragged_attention._configs.{chooser}"
    return Search(label, chooser, list(candidates), make, lambda: Call(make("cuda"), prepare=clear_plans))


def _tiles(kernel: str, dim: int) -> Iterator[Tile]:
    name = HOPPER_FORWARD if kernel == "forward" else ""
    for rows, step, stages in itertools.product((64, 128), (32, 64), (1, 2, 3)):
        if tail := head_pieces(dim)[1]:
            yield Tile(rows, step, rows // 16, stages, 64, 64, kernel=name, tail=tail)
        elif dim <= 256:
            yield Tile(
                rows,
                step,
                rows // 16,
                stages,
                two_launches=kernel == "key_gradients" and dim > 128,
                kernel=name,
            )
        elif kernel != "forward":
            yield Tile(rows, step, rows // 16, stages, 256, 64, two_launches=True)
        elif rows == 64:
            yield Tile(rows, step, 8, stages, kernel=name)


def make_call(
    backward: bool,
    dim: int,
    batch: tuple[int, int, str],
    device: str,
    causal: bool = False,
    deterministic: bool = True,
) -> Callable[[], object]:
    lengths = draw_lengths(*batch)
    offsets = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)
    tokens, heads, bounds = sum(lengths), _WIDTH // dim, (offsets, None, None)
    fill = functools.partial(
        torch.randn if device == "cuda" else torch.empty, dtype=torch.half, device=device
    )
    width = heads * dim
    x, qkv = fill(tokens, width), fill(tokens, 3 * width)
    settings = _launch.Settings(heads, causal, deterministic=deterministic)
    if backward:
        y, lse = _launch.forward([qkv], bounds, settings, True)
        assert lse is not None
        return functools.partial(_launch.backward, [qkv], bounds, settings, y, lse, x)
    if device == "cpu" or max(lengths) > 256:
        return lambda: _launch.forward([qkv], bounds, settings, False)[0]
    inner, outer = ((fill(n, width) / width**0.5, fill(n)) for n in (3 * width, width))
    return lambda: linear(_launch.forward([linear(x, *inner)], bounds, settings, False)[0], *outer)
