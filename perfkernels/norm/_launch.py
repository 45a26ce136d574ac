"""Plans the launches of LayerNorm and modulate, for tensors of any rank that are not empty.

The kernels see every tensor as (batch, tokens, dim). LayerNorm is one batch, with its weight as the scale and
its bias as the shift; `affine` says so.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from perfkernels._device.host import ROTATION_BLOCK, empty_rows
from perfkernels._runtime.compat import allocator, new_empty
from perfkernels._runtime.launch import Launch, ceil_div, common_alignment, dense, reciprocal
from perfkernels._runtime.plans import plan_cache
from perfkernels._runtime.target import target_of
from perfkernels.norm import _configs
from perfkernels.quantize.ops import quantize_rows

Run = Callable[..., tuple[Any, ...]]


class _Rows(NamedTuple):
    """A tensor as the kernels see it. A stride is 0 along a size of 1."""

    batch: int = 1
    tokens: int = 1
    batch_stride: int = 0
    token_stride: int = 0
    needs_copy: bool = False


def empty_stats(x: Tensor, affine: bool) -> Tensor:
    batch, tokens = _batch_and_tokens(x.shape, x.ndim, affine)
    return x.new_empty((tokens, 2) if affine else (batch, tokens, 2), dtype=torch.float32)


def _plan_forward(
    affine: bool, x: Tensor, scale: Tensor | None, shift: Tensor | None, eps: float | None, dtype: torch.dtype
) -> Run:
    rows = [_rows_of(tensor, x, affine) for tensor in (x, scale, shift)]
    launch, statistics = _forward_launches(x.device, x.shape[-1], affine, eps, *rows)
    with_stats, without_stats = launch.for_one_signature(), launch.for_one_signature()
    copy, empty_y = _copier(rows), allocator(x, dtype)
    stats_shape = None if eps is None else (rows[0].tokens, 2) if affine else (*rows[0][:2], 2)

    def run(x: Tensor, scale: Any, shift: Any, _eps: Any, _dtype: Any, training: bool) -> tuple[Any, ...]:
        if copy:
            x, scale, shift = copy(x, scale, shift)
        y = empty_y()
        if not (stats_shape and (training or statistics)):
            without_stats(x, scale, shift, y, None, None, None)
            return y, None
        stats = new_empty(x, stats_shape, torch.float32)
        if statistics:
            statistics(x, stats)
        with_stats(x, scale, shift, y, stats, None, None)
        return y, stats

    return run


plan_layer_norm = functools.partial(_plan_forward, True)
plan_modulate = functools.partial(_plan_forward, False)


def layer_norm_quantize(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, smoothing: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """For a matrix: the codes, the state and the stats."""
    if x.shape[1] > _configs.WIDEST_ROW or (smoothing is not None and x.shape[1] < ROTATION_BLOCK):
        arguments = x, weight, bias, eps, torch.float32
        y, stats = plan_layer_norm(*arguments)(*arguments, True)
        return *quantize_rows(y, False, smoothing)[:2], stats
    rows = [_rows_of(tensor, x, True) for tensor in (x, weight, bias)]
    launch, copy = _forward_launches(x.device, x.shape[1], True, eps, *rows)[0], _copier(rows)
    (codes, state), stats = empty_rows(x, smoothing), empty_stats(x, True)
    launch(*(copy(x, weight, bias) if copy else (x, weight, bias)), codes, stats, state, dense(smoothing))
    return codes, state, stats


def plan_layer_norm_backward(
    dy: Tensor, x: Tensor, stats: Tensor, weight: Tensor | None, bias: Tensor | None, recompute: bool
) -> Run:
    backward = _plan_backward(True, dy, x, weight, stats, _Rows(), weight is not None or bias is not None)
    shape = tuple(x.shape)

    def run(dy: Tensor, x: Tensor, stats: Tensor, weight: Any, bias: Any, _: bool) -> tuple[Any, ...]:
        # The kernel writes both sums, so that of an absent parameter needs somewhere to go.
        dweight = new_empty(x, shape[-1:], stats.dtype if weight is None else weight.dtype)
        dbias = new_empty(x, shape[-1:], stats.dtype if bias is None else bias.dtype)
        y = new_empty(x, shape, dy.dtype) if recompute else None
        bias_for_y = bias.contiguous() if recompute and bias is not None else None
        dx = backward(dy, x, weight, stats, dweight, dbias, bias_for_y, y)
        return dx, None if weight is None else dweight, None if bias is None else dbias, y

    return run


def plan_modulate_backward(
    dy: Tensor, x: Tensor, scale: Tensor, stats: Any, shift_shape: Sequence[int], shift_dtype: torch.dtype
) -> Run:
    shift = _Rows(*_batch_and_tokens(shift_shape, x.ndim, False))
    backward = _plan_backward(False, dy, x, scale, stats, shift, True)
    dscale_shape, dshift_shape = tuple(scale.shape), tuple(shift_shape)

    def run(dy: Tensor, x: Tensor, scale: Tensor, stats: Any, *_: object) -> tuple[Any, ...]:
        dscale = new_empty(x, dscale_shape, scale.dtype)
        if shift.tokens > 1:
            dshift = dy.to(shift_dtype, copy=True, memory_format=torch.contiguous_format).view(shift_shape)
        else:
            dshift = new_empty(x, dshift_shape, shift_dtype)
        return backward(dy, x, scale, stats, dscale, dshift, None, None), dscale, dshift

    return run


def _plan_backward(
    affine: bool, dy: Tensor, x: Tensor, scale: Tensor | None, stats: Any, shift: _Rows, wants_sums: bool
) -> Callable[..., Tensor]:
    """The function that it returns fills dscale, dshift and any y, and returns dx."""
    rows = [_rows_of(tensor, x, affine) for tensor in (dy, x, scale)]
    copy = _copier([*rows, _Rows(needs_copy=stats is not None and not stats.is_contiguous())])
    rows.append(shift)
    means_launch, launch, sums_launch, partials_size = _backward_launches(
        x.device, x.shape[-1], affine, stats is not None, *rows
    )
    gradients, shape = launch.for_one_signature(), tuple(x.shape)
    add_partials = sums_launch.for_one_signature() if sums_launch and wants_sums else None

    def run(dy: Any, x: Any, scale: Any, stats: Any, dscale: Any, dshift: Any, bias: Any, y: Any) -> Tensor:
        if copy:
            dy, x, scale, stats = copy(dy, x, scale, stats)
        dx, means = new_empty(x, shape, x.dtype), None
        if means_launch:
            means = torch.empty_like(stats)
            means_launch(x, scale, dy, stats, means)
        partials = new_empty(x, (partials_size,), torch.float32) if add_partials else None
        gradients(x, scale, dy, stats, means, dx, dscale if y is None else None, partials, bias, y)
        if add_partials:
            add_partials(partials, dscale, dshift)
        return dx

    return run


def _batch_and_tokens(shape: Sequence[int], x_rank: int, affine: bool) -> tuple[int, int]:
    if affine or x_rank < 3 or len(shape) == 1:
        return 1, math.prod(shape[:-1])
    return shape[0], math.prod(shape[1:-1])


def _rows_of(tensor: Tensor | None, x: Tensor, affine: bool) -> _Rows:
    if tensor is None:
        return _Rows()
    (batch, tokens), dim = _batch_and_tokens(tensor.shape, x.ndim, affine), x.shape[-1]
    strides, needs_copy = [tokens * dim, dim], not tensor.is_contiguous()
    if needs_copy and tensor.stride(-1) == 1:
        with contextlib.suppress(RuntimeError):  # raised if its tokens have no single stride
            strides, needs_copy = list(tensor.view(batch, tokens, dim).stride()), False
    return _Rows(batch, tokens, strides[0] * (batch > 1), strides[1] * (tokens > 1), needs_copy)


def _copier(rows: Sequence[_Rows]) -> Callable[..., list[Any]] | None:
    if not any(layout.needs_copy for layout in rows):
        return None
    return lambda *tensors: [
        t.contiguous() if r.needs_copy else t for t, r in zip(tensors, rows, strict=True)
    ]


def _shared_arguments(dim: int, affine: bool, **tensors: _Rows) -> dict[str, Any]:
    strides = {f"{name}_batch": rows.batch_stride for name, rows in tensors.items()}
    strides |= {f"{name}_token": rows.token_stride for name, rows in tensors.items()}
    align = common_alignment(dim, *strides.values())
    return {
        **{name: stride // align for name, stride in strides.items()},
        **{f"{name.upper()}_PER_TOKEN": rows.tokens > 1 for name, rows in tensors.items()},
        **{"tokens": tensors["x"].tokens, "DIM": dim, "ALIGN": align, "AFFINE": affine},
    }


def _wide_row_launch(kernel: str, x: _Rows, arguments: dict[str, Any]) -> Launch:
    return Launch(f"norm._kernels:{kernel}", x.batch * x.tokens, warps=8, BLOCK_D=4096, **arguments)


@plan_cache
def _forward_launches(
    device: torch.device, dim: int, affine: bool, eps: float | None, x: _Rows, scale: _Rows, shift: _Rows
) -> tuple[Launch, Launch | None]:
    """The main launch, and one before it for the stats of rows that are wider than a tile."""
    shared = _shared_arguments(dim, affine, x=x, scale=scale, shift=shift)
    shared["eps"] = eps or 0.0
    tile = _configs.forward_tile(target_of(device), dim, eps is not None)
    chunks = ceil_div(x.tokens, tile.tokens)
    multiplier, exponent = reciprocal(chunks)
    launch = Launch(
        "norm._kernels:modulate_forward",
        x.batch * chunks * ceil_div(dim, tile.columns),
        tile.warps,
        chunks=chunks,
        multiplier=multiplier,
        exponent=exponent,
        NORM=eps is not None,
        BLOCK_T=tile.tokens,
        BLOCK_D=tile.columns,
        **shared,
    )
    is_wide = eps is not None and dim > tile.columns
    return launch, _wide_row_launch("row_statistics", x, shared) if is_wide else None


@plan_cache
def _backward_launches(
    device: torch.device, dim: int, affine: bool, norm: bool, dy: _Rows, x: _Rows, scale: _Rows, shift: _Rows
) -> tuple[Launch | None, Launch, Launch | None, int]:
    """For the means of wide rows, for dx, and for dscale and dshift; and the size of the partial sums."""
    target = target_of(device)
    shared = _shared_arguments(dim, affine, x=x, scale=scale, dy=dy)
    shared["PDL"] = target.has_pdl
    tile = _configs.backward_tile(target, dim, norm)
    column_tiles, tiles = ceil_div(dim, tile.columns), ceil_div(x.tokens, tile.tokens)
    # Rounded down, so that all programs run at once and none is left for a second wave.
    chunks = max(target.multiprocessors * tile.programs_per_sm // (x.batch * column_tiles), 1)
    fewest_tiles = ceil_div(_configs.FEWEST_CHUNK_TOKENS, tile.tokens)
    chunks = ceil_div(tiles, max(ceil_div(tiles, chunks), fewest_tiles))
    parts = x.batch * chunks
    gradients = Launch(
        "norm._kernels:modulate_backward",
        parts * column_tiles,
        tile.warps,
        chunks=chunks,
        BLOCK_T=tile.tokens,
        BLOCK_D=tile.columns,
        # Where each thread holds the same columns of every row, adding the rows at once saves registers.
        SUM_ROWS=1 if tile.warps * 32 * 8 <= tile.columns else tile.tokens,
        STAGES=tile.stages,
        **shared,
    )
    means = _wide_row_launch("row_gradient_means", x, shared) if norm and column_tiles > 1 else None
    groups, sums = [rows.batch if rows.tokens == 1 else 0 for rows in (scale, shift)], None
    if any(groups):
        height = _configs.partials_height(parts // min(filter(None, groups)))
        sums = Launch(
            "norm._kernels:sum_partials",
            sum(groups) * ceil_div(dim, _configs.PARTIALS_AREA // height),
            warps=4,
            parts=parts,
            scale_groups=groups[0],
            shift_groups=groups[1],
            height=height,
            HEIGHTS=_configs.PARTIALS_HEIGHTS,
            AREA=_configs.PARTIALS_AREA,
            **shared,
        )
    return means, gradients, sums, parts * 2 * dim
