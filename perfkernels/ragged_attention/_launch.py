"""Allocates outputs and launches the kernels. No tensor here is empty.

The "sources" of a call are q, k and v, or one contiguous matrix whose rows hold all three.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from perfkernels._runtime.backend import import_kernels, plan_cache, target_of
from perfkernels._runtime.launch import Launch, ceil_div, common_alignment, next_power_of_2
from perfkernels.ragged_attention import _configs

Strides = tuple[tuple[int, ...], ...]
Bounds = tuple[Tensor, Tensor | None, Tensor | None]
"""The offsets, the key offsets and the key mask."""

# Addresses within a tile are 32-bit.
_LARGEST_TOKEN_STRIDE = 2**23 - 1


class Problem(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    sequences: int
    tokens: int
    key_tokens: int
    heads: int
    dim: int
    causal: bool
    scale: float
    """Positive."""


def forward(
    problem: Problem, sources: Sequence[Tensor], bounds: Bounds, save_lse: bool
) -> tuple[Tensor, Tensor | None]:
    q, k, v, strides = _operands(sources)
    tokens, heads, dim = problem.tokens, problem.heads, problem.dim
    y = q.new_empty((tokens, heads, dim) if strides else (tokens, heads * dim))
    lse = q.new_empty((heads, tokens), dtype=torch.float32) if save_lse else None
    _forward_launch(problem, strides)(q, k, v, *bounds, y, lse)
    return y, lse


def backward(
    problem: Problem, sources: Sequence[Tensor], bounds: Bounds, y: Tensor, lse: Tensor, dy: Tensor
) -> list[Tensor]:
    """The gradient of each source."""
    q, k, v, strides = _operands(sources)
    dy = _addressable(dy.unflatten(1, (problem.heads, problem.dim)) if dy.ndim == 2 else dy)
    gradients = [source.new_empty(source.shape) for source in sources]
    dq, dk, dv = gradients if strides else gradients * 3
    lse = lse.contiguous()  # hooks on saved tensors may hand them back with other strides
    shared = (q, k, v, *bounds, dy, lse, torch.empty_like(lse))
    for_queries, for_keys, apart = _backward_launches(problem, strides, dy.stride())
    for_queries(*shared, y.contiguous(), dq)
    for wanted in ((dk, None), (None, dv)) if apart else ((dk, dv),):
        for_keys(*shared, *wanted)
    return gradients


def _operands(sources: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor, Strides]:
    """A packed matrix stands for all three, which spares the host their views, and has no strides."""
    if len(sources) == 1:
        packed = sources[0].contiguous()
        return packed, packed, packed, ()
    q, k, v = map(_addressable, sources)
    return q, k, v, (q.stride(), k.stride(), v.stride())


def _addressable(tensor: Tensor) -> Tensor:
    token_stride, _, column_stride = tensor.stride()
    if column_stride == 1 and token_stride <= _LARGEST_TOKEN_STRIDE and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _kernels() -> Any:
    return import_kernels("perfkernels.ragged_attention._kernels")


@plan_cache
def _forward_launch(problem: Problem, strides: Strides) -> Launch:
    dim, itemsize = problem.dim, problem.dtype.itemsize
    kernel, tile = _kernels().attention_forward, _configs.portable_tile(dim, itemsize)
    align = common_alignment(dim, *(step for layout in strides for step in layout[:2]))
    # Its copies are of 16 bytes.
    if itemsize == 2 and align >= 8 and target_of(problem.device).has_hopper_features:
        kernel = import_kernels("perfkernels.ragged_attention._kernels_hopper").attention_forward_hopper
        tile = _configs.forward_tile(dim)
    return _launch(kernel, problem, tile, problem.tokens, strides)


@plan_cache
def _backward_launches(
    problem: Problem, strides: Strides, dy_strides: tuple[int, ...]
) -> tuple[Launch, Launch, bool]:
    sizes = target_of(problem.device), problem.dim, problem.dtype.itemsize
    query_tile, key_tile = _configs.query_gradient_tile(*sizes), _configs.key_gradients_tile(*sizes)
    return (
        _launch(_kernels().query_gradient, problem, query_tile, problem.tokens, strides, dy_strides),
        _launch(_kernels().key_gradients, problem, key_tile, problem.key_tokens, strides, dy_strides),
        key_tile.apart,
    )


def _launch(
    kernel: Any, problem: Problem, tile: _configs.Tile, owned: int, strides: Strides, *more: tuple[int, ...]
) -> Launch:
    """Programs share out `owned` tokens."""
    heads, dim = problem.heads, problem.dim
    layouts = (*(strides or [(3 * heads * dim, dim)] * 3), *more)
    steps = [step for layout in layouts for step in (layout[0], layout[1] if heads > 1 else 0)]
    align = common_alignment(dim, *steps)
    padded = max(next_power_of_2(dim), 16)
    columns = min(tile.columns, padded)
    slots = owned // tile.rows + problem.sequences + 2  # see `locate`
    return Launch(
        kernel,
        slots * heads * ceil_div(dim, columns),
        (problem.sequences, problem.tokens, problem.key_tokens, problem.scale, *(s // align for s in steps)),
        tile.warps,
        HEADS=heads,
        DIM=dim,
        ALIGN=align,
        PACKED=not strides,
        CAUSAL=problem.causal,
        EARLY=target_of(problem.device).has_hopper_features,
        BLOCK_M=tile.rows,
        BLOCK_N=tile.step,
        BLOCK_D=min(tile.depth, padded),
        BLOCK_C=columns,
        STAGES=tile.stages,
    )
