"""Allocates outputs and launches LayerNorm and modulate, for tensors of any rank that are not empty.

The kernels see every tensor as (batch, tokens, dim). LayerNorm is one batch, with its weight as the scale and
its bias as the shift; `affine` says so.
"""

import contextlib
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from perfkernels._device.host import ROTATION_BLOCK, empty_rows, rows_ahead
from perfkernels._runtime.launch import Launch, ceil_div, common_alignment, dense, reciprocal
from perfkernels._runtime.plans import plan_cache
from perfkernels._runtime.target import target_of
from perfkernels.norm import _configs
from perfkernels.quantize.ops import quantize_rows


class _Rows(NamedTuple):
    """A tensor as the kernels see it. A stride is 0 along a size of 1."""

    batch: int = 1
    tokens: int = 1
    batch_stride: int = 0
    token_stride: int = 0
    needs_copy: bool = False

    def is_contiguous(self, dim: int) -> bool:
        strides = self.tokens * dim * (self.batch > 1), dim * (self.tokens > 1)
        return (self.batch_stride, self.token_stride) == strides


def empty_stats(x: Tensor, affine: bool) -> Tensor:
    batch, tokens = _batch_and_tokens(x.shape, x.ndim, affine)
    return x.new_empty((tokens, 2) if affine else (batch, tokens, 2), dtype=torch.float32)


def _forward(
    affine: bool,
    x: Tensor,
    scale: Tensor | None,
    shift: Tensor | None,
    eps: float | None,
    dtype: torch.dtype,
    training: bool,
) -> tuple[Tensor, Any]:
    rows, operands = _operands(x, affine, x, scale, shift)
    launch, statistics = _forward_launches(x.device, x.shape[-1], affine, eps, *rows)
    y = x.new_empty(x.shape, dtype=dtype)
    stats = empty_stats(x, affine) if eps is not None and (training or statistics) else None
    if statistics:
        statistics(operands[0], stats)
    launch(*operands, y, stats, None, None)
    return y, stats


layer_norm = functools.partial(_forward, True)
modulate = functools.partial(_forward, False)


def layer_norm_quantize(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, smoothing: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """For a matrix: the codes, the state and the stats."""
    if x.shape[1] > _configs.WIDEST_ROW or (smoothing is not None and x.shape[1] < ROTATION_BLOCK):
        y, stats = layer_norm(x, weight, bias, eps, torch.float32, True)
        return *quantize_rows(y, False, smoothing)[:2], stats
    rows, operands = _operands(x, True, x, weight, bias)
    (codes, state), stats = empty_rows(x, smoothing), empty_stats(x, True)
    launch = _forward_launches(x.device, x.shape[1], True, eps, *rows)[0]
    launch(*operands, codes, stats, state, dense(smoothing))
    return codes, state, stats


def layer_norm_backward(
    dy: Tensor, x: Tensor, stats: Tensor, weight: Tensor | None, bias: Tensor | None, recompute: bool
) -> tuple[Tensor | None, ...]:
    # The kernel writes both sums, so that of an absent parameter needs somewhere to go.
    dweight, dbias = ((stats if p is None else p).new_empty(x.shape[-1]) for p in (weight, bias))
    sums = None if weight is None and bias is None else (dweight, dbias)
    y = dy.new_empty(x.shape) if recompute else None
    dx = _backward(True, dy, x, weight, stats, _Rows(), sums, dense(bias) if recompute else None, y)
    return dx, None if weight is None else dweight, None if bias is None else dbias, y


def modulate_backward(
    dy: Tensor, x: Tensor, scale: Tensor, stats: Any, shift_shape: Sequence[int], shift_dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    shift, dscale = _Rows(*_batch_and_tokens(shift_shape, x.ndim, False)), scale.new_empty(scale.shape)
    dshift = x.new_empty(shift_shape, dtype=shift_dtype)
    if shift.tokens > 1:
        dshift.view(dy.shape).copy_(dy)
    return _backward(False, dy, x, scale, stats, shift, (dscale, dshift)), dscale, dshift


def _backward(
    affine: bool,
    dy: Tensor,
    x: Tensor,
    scale: Tensor | None,
    stats: Any,
    shift: _Rows,
    sums: tuple[Tensor, Tensor] | None,
    bias: Tensor | None = None,
    y: Tensor | None = None,
) -> Tensor:
    """Fills `sums`, which are dscale and dshift, and y where they are given, and returns dx."""
    (rows, (dy, x, scale)), stats = _operands(x, affine, dy, x, scale), dense(stats)
    find_means, gradients, add_partials, partials_size = _backward_launches(
        x.device, x.shape[-1], affine, stats is not None, sums is not None, *[*rows, shift]
    )
    dx, means = x.new_empty(x.shape), torch.empty_like(stats) if find_means else None
    if find_means:
        find_means(x, scale, dy, stats, means)
    dscale, dshift = sums or (None, None)
    # A LayerNorm that sums in one launch writes no partial sums. It gets the stats, for the same binary.
    unused = stats if affine and sums else None
    partials = x.new_empty(partials_size, dtype=torch.float32) if add_partials else unused
    gradients(x, scale, dy, stats, means, dx, dscale, dshift if affine else None, partials, bias, y)
    if add_partials:
        add_partials(partials, dscale, dshift)
    return dx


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


def _operands(x: Tensor, affine: bool, *tensors: Any) -> tuple[list[_Rows], list[Any]]:
    """Each tensor's layout, and the tensor itself, copied if the kernels cannot follow its strides."""
    rows = [_rows_of(tensor, x, affine) for tensor in tensors]
    return rows, [t.contiguous() if r.needs_copy else t for t, r in zip(tensors, rows, strict=True)]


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
    target = target_of(device)
    tile = _configs.forward_tile(target, dim, eps is not None, affine)
    is_wide = eps is not None and dim > tile.columns
    chunks = ceil_div(x.tokens, tile.tokens)
    multiplier, exponent = reciprocal(chunks)
    launch = Launch(
        "norm._kernels:modulate_forward",
        x.batch * chunks * ceil_div(dim, tile.columns),
        tile.warps,
        chunks=chunks,
        multiplier=multiplier,
        exponent=exponent,
        rows=x.batch * x.tokens if x.is_contiguous(dim) else 0,
        NORM=eps is not None,
        BLOCK_T=tile.tokens,
        BLOCK_D=tile.columns,
        # Only reductions leave the memory idle.
        AHEAD=0 if eps is None or is_wide else rows_ahead(target, dim),
        **shared,
    )
    return launch, _wide_row_launch("row_statistics", x, shared) if is_wide else None


@plan_cache
def _backward_launches(
    device: torch.device,
    dim: int,
    affine: bool,
    norm: bool,
    wants_sums: bool,
    dy: _Rows,
    x: _Rows,
    scale: _Rows,
    shift: _Rows,
) -> tuple[Launch | None, Launch, Launch | None, int]:
    """For the means of wide rows, for dx, and for dscale and dshift; and the size of the partial sums."""
    target = target_of(device)
    shared = _shared_arguments(dim, affine, x=x, scale=scale, dy=dy)
    shared["PDL"] = target.has_pdl
    tile = _configs.backward_tile(target, dim, norm, affine)
    column_tiles, tiles = ceil_div(dim, tile.columns), ceil_div(x.tokens, tile.tokens)
    # Rounded down, so that all programs run at once and none is left for a second wave.
    chunks = max(target.multiprocessors * tile.programs_per_sm // (x.batch * column_tiles), 1)
    fewest_tiles = ceil_div(_configs.FEWEST_CHUNK_TOKENS, tile.tokens)
    chunks = ceil_div(tiles, max(ceil_div(tiles, chunks), fewest_tiles))
    parts, (most_tokens, summed_columns) = x.batch * chunks, _configs.sums_tile(tile.warps)
    sums_at_once = affine and wants_sums and x.tokens <= most_tokens
    gradients = Launch(
        "norm._kernels:modulate_backward",
        parts * column_tiles + sums_at_once * ceil_div(dim, summed_columns),
        tile.warps,
        chunks=chunks,
        BLOCK_T=tile.tokens,
        BLOCK_D=tile.columns,
        # Where each thread holds the same columns of every row, adding the rows at once saves registers.
        SUM_ROWS=1 if tile.warps * 32 * 8 <= tile.columns else tile.tokens,
        STAGES=tile.stages,
        SUMS_TILE=(most_tokens, summed_columns),
        **shared,
    )
    means = _wide_row_launch("row_gradient_means", x, shared) if norm and column_tiles > 1 else None
    groups, sums = [rows.batch if rows.tokens == 1 else 0 for rows in (scale, shift)], None
    if wants_sums and any(groups) and not sums_at_once:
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
