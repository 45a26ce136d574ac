"""Allocates outputs and launches the kernels. Every tensor here is 3-D, and none is empty."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from perfkernels._runtime.backend import import_kernels, plan_cache, target_of
from perfkernels._runtime.launch import Launch, ceil_div, common_alignment, reciprocal, unit_stride
from perfkernels.modulate import _configs

Sizes = tuple[int, ...]

# With fewer tokens than this to a program, its partial sums outweigh its input.
_FEWEST_CHUNK_TOKENS = 8
_WIDE_ROW_BLOCK = 4096


class ForwardPlan(NamedTuple):
    modulate: Callable[..., None]
    modulate_with_stats: Callable[..., None]
    statistics: Launch | None
    shapes: tuple[Sizes, Sizes, Sizes]
    """Of x, scale and shift."""
    stats_shape: Sizes | None
    output_options: dict[str, Any]
    affine: bool
    """Whether scale is LayerNorm's weight, to which no 1 is added."""
    backward_plans: dict[tuple[Sizes, ...], "BackwardPlan"]
    """By the strides of dy, x and scale, for those that need no copy."""

    def run(self, x: Tensor, scale: Tensor, shift: Tensor, save_stats: bool) -> tuple[Tensor, Tensor | None]:
        """The tensors may be of any rank, if their dtypes and layouts are those of the plan."""
        y = torch.empty_like(x, **self.output_options) if self.output_options else torch.empty_like(x)
        if not (self.stats_shape and (save_stats or self.statistics)):
            self.modulate(x, scale, shift, y, None, None)
            return y, None
        stats = x.new_empty(self.stats_shape, dtype=torch.float32)
        if self.statistics:
            self.statistics(x, stats)
        self.modulate_with_stats(x, scale, shift, y, stats, None)
        return y, stats


def plan_forward(
    x: Tensor, scale: Tensor, shift: Tensor, eps: float | None, out_dtype: torch.dtype, affine: bool = False
) -> ForwardPlan:
    """The tensors have unit stride in their last dimension."""
    shape = x.shape
    modulate, statistics = forward_launches(
        x.device, eps, shape, x.stride(), scale.shape, scale.stride(), shift.shape, shift.stride(), affine
    )
    options: dict[str, Any] = {}
    if out_dtype != x.dtype or not x.is_contiguous():
        options = {"dtype": out_dtype, "memory_format": torch.contiguous_format}
    stats_shape = None if eps is None else (shape[0], shape[1], 2)
    launches = modulate.for_repeats(), modulate.for_repeats(), statistics
    return ForwardPlan(*launches, (shape, scale.shape, shift.shape), stats_shape, options, affine, {})


def forward(
    x: Tensor, scale: Tensor, shift: Tensor, eps: float | None, out_dtype: torch.dtype, save_stats: bool
) -> tuple[Tensor, Tensor | None]:
    """The result, and each row's mean and reciprocal deviation if there are any to save."""
    x, scale, shift = unit_stride(x), unit_stride(scale), unit_stride(shift)
    return plan_forward(x, scale, shift, eps, out_dtype).run(x, scale, shift, save_stats)


class BackwardPlan(NamedTuple):
    means: Launch | None
    gradients: Launch
    sums: Launch | None
    partials_size: int
    shift_per_token: bool

    def run(
        self,
        dy: Tensor,
        x: Tensor,
        scale: Tensor,
        stats: Tensor | None,
        shift_shape: Sizes,
        shift_dtype: torch.dtype,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Any rank will do here too."""
        dx, dscale = _contiguous_like(x), _contiguous_like(scale)
        if self.shift_per_token:
            dshift = dy.to(shift_dtype, copy=True, memory_format=torch.contiguous_format).view(shift_shape)
        elif shift_dtype == scale.dtype and shift_shape == scale.shape:
            dshift = torch.empty_like(dscale)
        else:
            dshift = x.new_empty(shift_shape, dtype=shift_dtype)
        means = None
        if self.means and stats is not None:
            means = torch.empty_like(stats)
            self.means(x, scale, dy, stats, means)
        partials = x.new_empty(self.partials_size, dtype=torch.float32) if self.sums else None
        self.gradients(x, scale, dy, stats, means, dx, dscale, partials, None, None)
        if self.sums:
            self.sums(partials, dscale, dshift)
        return dx, dscale, dshift


def plan_backward(
    dy: Tensor, x: Tensor, scale: Tensor, norm: bool, shift_shape: Sizes, affine: bool = False
) -> BackwardPlan:
    return backward_launches(
        x.device, norm, x.shape, x.stride(), scale.shape, scale.stride(), dy.stride(), shift_shape, affine
    )


def backward(
    dy: Tensor, x: Tensor, scale: Tensor, stats: Tensor | None, shift_shape: Sizes, shift_dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    x, scale, dy = unit_stride(x), unit_stride(scale), unit_stride(dy)
    return plan_backward(dy, x, scale, stats is not None, shift_shape).run(
        dy, x, scale, stats, shift_shape, shift_dtype
    )


def _contiguous_like(tensor: Tensor) -> Tensor:
    if tensor.is_contiguous():
        return torch.empty_like(tensor)  # parsing a keyword costs a third as much again
    return torch.empty_like(tensor, memory_format=torch.contiguous_format)


def _kernels() -> Any:
    return import_kernels("perfkernels.modulate._kernels")


def _row_strides(dim: int, *layouts: tuple[Sizes, Sizes]) -> tuple[int, list[int]]:
    """The alignment, and in units of it each tensor's batch and token stride, 0 where it broadcasts."""
    strides = [0 if shape[axis] == 1 else stride[axis] for shape, stride in layouts for axis in (0, 1)]
    align = common_alignment(dim, *strides)
    return align, [stride // align for stride in strides]


@plan_cache
def forward_launches(
    device: torch.device,
    eps: float | None,
    shape: Sizes,
    x_stride: Sizes,
    scale_shape: Sizes,
    scale_stride: Sizes,
    shift_shape: Sizes,
    shift_stride: Sizes,
    affine: bool = False,
) -> tuple[Launch, Launch | None]:
    batch, tokens, dim = shape
    align, strides = _row_strides(
        dim, (shape, x_stride), (scale_shape, scale_stride), (shift_shape, shift_stride)
    )
    tile = _configs.forward_tile(target_of(device), dim, eps is not None)
    chunks = ceil_div(tokens, tile.tokens)
    modulate = Launch(
        _kernels().modulate_forward,
        batch * chunks * ceil_div(dim, tile.columns),
        (tokens, chunks, *reciprocal(chunks), *strides, eps or 0.0),
        tile.warps,
        DIM=dim,
        ALIGN=align,
        NORM=eps is not None,
        AFFINE=affine,
        SCALE_PER_TOKEN=scale_shape[1] > 1,
        SHIFT_PER_TOKEN=shift_shape[1] > 1,
        BLOCK_T=tile.tokens,
        BLOCK_D=tile.columns,
    )
    if eps is None or tile.columns >= dim:
        return modulate, None
    return modulate, _wide_rows(_kernels().row_statistics, shape, align, (*strides[:2], eps))


@plan_cache
def backward_launches(
    device: torch.device,
    norm: bool,
    shape: Sizes,
    x_stride: Sizes,
    scale_shape: Sizes,
    scale_stride: Sizes,
    dy_stride: Sizes,
    shift_shape: Sizes,
    affine: bool = False,
) -> BackwardPlan:
    batch, tokens, dim = shape
    align, strides = _row_strides(dim, (shape, x_stride), (scale_shape, scale_stride), (shape, dy_stride))
    target = target_of(device)
    tile = _configs.backward_tile(target, dim, norm)
    column_tiles = ceil_div(dim, tile.columns)
    # Rounded down, so that all programs run at once and none is left for a second wave.
    chunks = max(target.multiprocessors * tile.programs_per_sm // (batch * column_tiles), 1)
    tiles = ceil_div(tokens, tile.tokens)
    chunks = ceil_div(tiles, max(ceil_div(tiles, chunks), ceil_div(_FEWEST_CHUNK_TOKENS, tile.tokens)))
    gradients = Launch(
        _kernels().modulate_backward,
        batch * chunks * column_tiles,
        (tokens, chunks, *strides),
        tile.warps,
        DIM=dim,
        ALIGN=align,
        AFFINE=affine,
        SCALE_PER_TOKEN=scale_shape[1] > 1,
        BLOCK_T=tile.tokens,
        BLOCK_D=tile.columns,
        # Where each thread holds its columns of every row, adding the rows at once spares registers.
        SUM_ROWS=1 if tile.warps * 32 * 8 <= tile.columns else tile.tokens,
        STAGES=tile.stages,
        EARLY=target.has_hopper_features,
    )
    means = sums = None
    if norm and column_tiles > 1:
        means = _wide_rows(_kernels().row_gradient_means, shape, align, tuple(strides), AFFINE=affine)
    groups = [sizes[0] if sizes[1] == 1 else 0 for sizes in (scale_shape, shift_shape)]
    if any(groups):
        parts = batch * chunks
        height = _configs.partials_height(parts // min(filter(None, groups)))
        sums = Launch(
            _kernels().sum_partials,
            sum(groups) * ceil_div(dim, _configs.PARTIALS_AREA // height),
            (parts, *groups, height),
            4,
            DIM=dim,
            HEIGHTS=_configs.PARTIALS_HEIGHTS,
            AREA=_configs.PARTIALS_AREA,
            EARLY=target.has_hopper_features,
        )
    return BackwardPlan(means, gradients, sums, batch * chunks * 2 * dim, shift_shape[1] > 1)


def _wide_rows(
    kernel: Any, shape: Sizes, align: int, scalars: tuple[float, ...], **constants: bool
) -> Launch:
    batch, tokens, dim = shape
    return Launch(
        kernel,
        batch * tokens,
        (tokens, *scalars),
        8,
        DIM=dim,
        ALIGN=align,
        BLOCK_D=_WIDE_ROW_BLOCK,
        **constants,
    )
