"""Settings of GELU and of the fused quantizers. The baseline is a copy of the same bytes."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from perfkernels._device.host import Chunks
from perfkernels.activation import _launch as activation
from perfkernels.activation._configs import Block
from perfkernels.norm.ops import layer_norm, layer_norm_gradients
from perfkernels.quantize._launch import quantize_joined
from perftrack.measure.ceilings import copy_call
from scripts.tuning.norm import tiles
from scripts.tuning.search import Search

_ROWS = 32768
_DIMS = (1024, 1408, 2048)


def searches() -> Iterator[Search]:
    blocks = [Block(32 * warps * each, warps) for warps in (4, 8) for each in (8, 16, 32)]
    yield search(
        "gelu forward", "activation._configs.block", blocks, 4096, 4, lambda x, *_: activation.gelu(x, "none")
    )
    yield search(
        "gelu backward",
        "activation._configs.block",
        blocks,
        4096,
        6,
        lambda x, dy, _: activation.gelu_backward(dy, x, "none", False),
    )
    for dim in (4 * dim for dim in _DIMS):
        chooser = "activation._configs.row_chunks"
        yield search("fused forward", chooser, chunks(dim, False), dim, 5, _fused_forward)
        yield search("fused backward", chooser, chunks(dim, True), dim, 7, _fused_backward)
    for dim in _DIMS:
        yield search(
            "joined", "quantize._configs.joined_chunks", chunks(3 * dim, True), dim, 9, quantize_joined
        )
        yield search(
            "norm forward",
            "norm._configs.forward_tile",
            list(tiles(dim, True, False)),
            dim,
            4,
            _norm_forward,
        )
        yield search(
            "norm backward",
            "norm._configs.backward_tile",
            list(tiles(dim, True, True)),
            dim,
            6,
            _norm_backward,
        )


def _fused_forward(x: Tensor, *_: Tensor) -> object:
    return activation.gelu_quantize(x, "tanh", True)


def _fused_backward(x: Tensor, dy: Tensor, _: Tensor) -> object:
    return activation.gelu_backward_quantize(dy, x, "tanh", False)


def _norm_forward(x: Tensor, affine: Tensor, _: Tensor) -> object:
    return layer_norm(x, affine[0], affine[1])


def _norm_backward(x: Tensor, dy: Tensor, other: Tensor) -> object:
    stats = other.view(torch.float32).flatten()[: 2 * _ROWS].view(_ROWS, 2)
    return layer_norm_gradients(dy, x, stats, other[0], other[1], False)


def chunks(width: int, sum_columns: bool) -> list[Chunks]:
    found = []
    for warps in (2, 4, 8, 16, 32):
        if 8 <= width / (32 * warps) <= 64:
            found += [] if sum_columns else [Chunks(warps)]
            for stages, resident_warps in itertools.product((1, 2, 3, 4), (8, 16, 24, 32)):
                if resident_warps >= warps:
                    found.append(Chunks(warps, stages, resident_warps // warps))
    return list(dict.fromkeys(found))


def search(
    label: str,
    chooser: str,
    candidates: Sequence[Any],
    dim: int,
    bytes_per_element: int,
    run: Callable[..., object],
) -> Search:
    def make_call(device: str) -> Callable[[], object]:
        fill = torch.randn if device == "cuda" else torch.empty
        return functools.partial(
            run, *(fill(_ROWS, dim, dtype=torch.float16, device=device) for _ in range(3))
        )

    baseline = functools.partial(copy_call, _ROWS * dim * bytes_per_element)
    return Search(f"{label} {dim}", f"perfkernels.{chooser}", candidates, make_call, baseline)
