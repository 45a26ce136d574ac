"""Allocates outputs and launches the kernels. No tensor here is empty.

The "sources" of a call are q, k and v, or one contiguous matrix whose rows hold all three.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from perfkernels._device.host import rows_ahead
from perfkernels._runtime.launch import Launch, ceil_div, common_alignment, next_power_of_2
from perfkernels._runtime.plans import plan_cache
from perfkernels._runtime.target import target_of
from perfkernels.ragged_attention import _configs, _launch_long
from perfkernels.ragged_attention._problem import Problem
from perfkernels.ragged_attention.reference import Bounds

Strides = tuple[tuple[int, ...], ...]

# Addresses within a tile are 32-bit.
_LARGEST_TOKEN_STRIDE = 2**23 - 1


class Settings(NamedTuple):
    heads: int
    """Of q."""
    causal: bool
    scale: float | None = None
    """Positive, or None for the default."""
    window: int = 0
    """0 is no limit."""
    deterministic: bool = True


def forward(
    sources: Sequence[Tensor], bounds: Bounds, settings: Settings, save_lse: bool
) -> tuple[Tensor, Tensor | None]:
    q, k, v, strides, problem = _operands(sources, bounds, settings)
    tokens, heads, dim = problem.tokens, problem.heads, problem.dim
    y = q.new_empty((tokens, heads, dim) if strides else (tokens, heads * dim))
    lse = q.new_empty((heads, tokens), dtype=torch.float32) if save_lse else None
    plan = _forward_plan(problem, strides)
    if isinstance(plan, Launch):
        plan(q, k, v, *bounds, y, lse)
    else:
        _launch_long.forward(problem, plan, _by_head(problem, q, k, v), bounds, y, lse)
    return y, lse


def backward(
    sources: Sequence[Tensor], bounds: Bounds, settings: Settings, y: Tensor, lse: Tensor, dy: Tensor
) -> list[Tensor]:
    """The gradient of each source."""
    q, k, v, strides, problem = _operands(sources, bounds, settings)
    dy = _addressable(dy.unflatten(1, (problem.heads, problem.dim)) if dy.ndim == 2 else dy)
    gradients = [source.new_empty(source.shape) for source in sources]
    dq, dk, dv = gradients if strides else gradients * 3
    lse = lse.contiguous()  # hooks on saved tensors may hand them back with other strides
    pipeline = _backward_pipeline(problem, (*strides, dy.stride()))
    in_order = settings.deterministic or torch.are_deterministic_algorithms_enabled()
    if pipeline and not in_order and problem.mean_length >= _configs.ANY_ORDER:
        operands = *_by_head(problem, q, k, v), dy
        _launch_long.all_gradients(problem, pipeline, operands, bounds, (y.contiguous(), lse), (dq, dk, dv))
        return gradients
    row_values = lse, torch.empty_like(lse)
    for_queries, for_keys, two_launches = _backward_launches(problem, strides, dy.stride())
    for_queries(q, k, v, *bounds, dy, *row_values, y.contiguous(), dq)
    if pipeline:
        operands = *_by_head(problem, q, k, v), dy
        _launch_long.key_gradients(problem, pipeline, operands, bounds, row_values, (dk, dv))
    else:
        for wanted in ((dk, None), (None, dv)) if two_launches else ((dk, dv),):
            for_keys(q, k, v, *bounds, dy, *row_values, *wanted)
    return gradients


def _by_head(problem: Problem, *qkv: Tensor) -> tuple[Tensor, ...]:
    return qkv[0].unflatten(1, (3, problem.heads, problem.dim)).unbind(1) if problem.packed else qkv


def _operands(
    sources: Sequence[Tensor], bounds: Bounds, settings: Settings
) -> tuple[Tensor, Tensor, Tensor, Strides, Problem]:
    heads, causal, scale, window, _ = settings
    if len(sources) == 1:  # a packed matrix stands for all three, which saves the host their views
        q = k = v = sources[0].contiguous()
        strides, key_heads, dim = cast(Strides, ()), heads, q.shape[1] // (3 * heads)
    else:
        q, k, v = map(_addressable, sources)
        strides, key_heads, dim = (q.stride(), k.stride(), v.stride()), k.shape[1], q.shape[2]
    sizes = bounds[0].shape[0] - 1, q.shape[0], k.shape[0], heads, key_heads, dim
    options = not strides, bounds[2] is not None, causal, scale or dim**-0.5, window
    return q, k, v, strides, Problem(q.device, q.dtype, *sizes, *options)


def _addressable(tensor: Tensor) -> Tensor:
    token_stride, _, column_stride = tensor.stride()
    if column_stride == 1 and token_stride <= _LARGEST_TOKEN_STRIDE and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _long_pipeline(
    choose: Callable[..., _configs.Pipeline | None], problem: Problem, strides: Strides
) -> _configs.Pipeline | None:
    """The settings of the kernel for long sequences, if it serves this problem."""
    steps = [problem.dim, *(step for layout in strides for step in layout[:2])]
    if problem.masked or problem.dtype.itemsize != 2 or not all(steps) or common_alignment(*steps) < 8:
        return None
    if max(problem.tokens, problem.key_tokens) > _configs.RAGGED_ROWS:
        return None
    return choose(target_of(problem.device), problem.dim, problem.mean_length)


@plan_cache
def _backward_pipeline(problem: Problem, strides: Strides) -> _configs.Pipeline | None:
    return _long_pipeline(_configs.backward_pipeline, problem, strides)


@plan_cache
def _forward_plan(problem: Problem, strides: Strides) -> Launch | _configs.Pipeline:
    if pipeline := _long_pipeline(_configs.forward_pipeline, problem, strides):
        return pipeline
    align = common_alignment(problem.dim, *(step for layout in strides for step in layout[:2]))
    sizes = problem.dim, problem.dtype.itemsize, align, problem.mean_length
    tile = _configs.forward_tile(target_of(problem.device), *sizes)
    return _launch("attention_forward", problem, tile, strides)


@plan_cache
def _backward_launches(
    problem: Problem, strides: Strides, dy_strides: tuple[int, ...]
) -> tuple[Launch, Launch, bool]:
    sizes = target_of(problem.device), problem.dim, problem.dtype.itemsize
    query_tile, key_tile = _configs.query_gradient_tile(*sizes), _configs.key_gradients_tile(*sizes)
    return (
        _launch("query_gradient", problem, query_tile, strides, dy_strides),
        _launch("key_gradients", problem, key_tile, strides, dy_strides),
        key_tile.two_launches,
    )


def _launch(
    kernel: str, problem: Problem, tile: _configs.Tile, strides: Strides, *dy: tuple[int, ...]
) -> Launch:
    heads, dim, target = problem.heads, problem.dim, target_of(problem.device)
    owns_keys = kernel == "key_gradients"
    tokens, owned_heads = (problem.key_tokens, problem.key_heads) if owns_keys else (problem.tokens, heads)
    steps: dict[str, Any] = {}
    for name, layout in zip(
        ("q", "k", "v", "dy"), (*(strides or [(3 * heads * dim, dim)] * 3), *dy), strict=False
    ):
        count = problem.key_heads if name in ("k", "v") else heads
        steps |= {f"{name}_token": layout[0], f"{name}_head": layout[1] if count > 1 else 0}
    align = common_alignment(dim, *steps.values())
    padded = max(next_power_of_2(dim), 16)
    columns = min(tile.columns, padded)
    slots = tokens // tile.rows + problem.sequences + 2  # see `locate`
    prefetches = problem.packed and dim <= _configs.WIDEST_PREFETCHED_HEAD
    return Launch(
        f"ragged_attention.{tile.kernel or f'_kernels:{kernel}'}",
        slots * owned_heads * ceil_div(dim - tile.tail, columns),
        tile.warps,
        **problem.arguments,
        **{name: step // align for name, step in steps.items()},
        ALIGN=align,
        PDL=target.has_pdl,
        AHEAD=rows_ahead(target, 3 * heads * dim) if prefetches else 0,
        BLOCK_M=tile.rows,
        BLOCK_N=tile.step,
        BLOCK_D=min(tile.depth, padded),
        BLOCK_C=columns,
        TAIL=tile.tail,
        STAGES=tile.stages,
        PRECISION=target.fp32_precision(_configs.FP32_PRECISION),
    )
