"""Allocates the output and launches an int8 matmul. No operand is empty."""

import torch
from torch import Tensor

from perfkernels._runtime.fallback import retrying
from perfkernels._runtime.launch import Box, Launch, ceil_div, common_alignment, dense
from perfkernels._runtime.plans import plan_cache
from perfkernels._runtime.target import target_of
from perfkernels.switchback import _configs

# The longest sum of products of -128 that fits int32, in whole 16-byte units.
_DEEPEST = 2**17 - 16


def empty_product(
    a: Tensor, w: Tensor, state_x: Tensor, state_w: Tensor, bias: Tensor | None, out_dtype: torch.dtype
) -> Tensor:
    return a.new_empty((a.shape[0], w.shape[0]), dtype=out_dtype)


def matmul_dequantize(
    a: Tensor, w: Tensor, state_x: Tensor, state_w: Tensor, bias: Tensor | None, out_dtype: torch.dtype
) -> Tensor:
    out = empty_product(a, w, state_x, state_w, bias, out_dtype)
    matmul_into(out, a, w, state_x, state_w, bias)
    return out


@retrying
def matmul_into(
    out: Tensor, a: Tensor, w: Tensor, state_x: Tensor, state_w: Tensor, bias: Tensor | None
) -> None:
    """`out` is contiguous, and starts on 16 bytes."""
    if a.shape[1] > _DEEPEST:
        head, tail = slice(_DEEPEST), slice(_DEEPEST, None)
        total = matmul_dequantize(a[:, head], w[:, head], state_x, state_w, bias, torch.float32)
        total += matmul_dequantize(a[:, tail], w[:, tail], state_x, state_w, None, torch.float32)
        out.copy_(total)
        return
    a, w = _in_16_byte_units(a), _in_16_byte_units(w)
    epilogue = state_w.numel() > 1, bias is not None, out.dtype.itemsize
    launch = _plan(a.device, a.shape, a.stride(0), w.shape[0], w.stride(0), *epilogue)
    launch(a, w, out, state_x.contiguous(), state_w.contiguous(), dense(bias))


def empty_transposed_product(
    a: Tensor, b: Tensor, state: Tensor, transpose: bool, out_dtype: torch.dtype
) -> Tensor:
    shape = a.shape[1], b.shape[0]
    return a.new_empty(shape[::-1] if transpose else shape, dtype=out_dtype)


def matmul_transposed(a: Tensor, b: Tensor, state: Tensor, transpose: bool, out_dtype: torch.dtype) -> Tensor:
    (tokens, rows), out = a.shape, empty_transposed_product(a, b, state, transpose, out_dtype)
    left, right = _in_16_byte_units(a), _in_16_byte_units(b)
    sizes = tokens, rows, b.shape[0], left.stride(0), right.stride(0)
    launch, splits = _plan_transposed(a.device, *sizes, transpose)
    parts = out if splits == 1 else out.new_empty((splits, *out.shape), dtype=torch.float32)
    launch(left.view(torch.int16) if launch.takes_descriptors else left, right, parts, state.contiguous())
    return out if splits == 1 else parts.sum(0).to(out_dtype)


def _split_tokens(tokens: int, tiles: int, multiprocessors: int) -> int:
    """Splits fill the card where the tiles are few. Each costs about as much as 1024 more tokens."""
    fewest = ceil_div(tokens, _DEEPEST // 128 * 128)
    splits = min(
        range(fewest, fewest + 16),
        key=lambda count: ceil_div(tiles * count, multiprocessors) * (tokens / count + 1024 * min(count, 3)),
    )
    return ceil_div(tokens, splits * 128) * 128


@plan_cache
def _plan_transposed(
    device: torch.device, tokens: int, rows: int, columns: int, a_stride: int, b_stride: int, transpose: bool
) -> tuple[Launch, int]:
    target = target_of(device)
    tile = _configs.gradient_tile(target)
    tiles = ceil_div(rows, tile.rows) * ceil_div(columns, tile.columns)
    split_tokens = _split_tokens(tokens, tiles, target.multiprocessors)
    splits = ceil_div(tokens, split_tokens)
    launch = Launch(
        f"switchback.{tile.kernel}",
        min(tiles * splits, target.multiprocessors) if tile.persistent else tiles * splits,
        warps=4,
        descriptors={"a_desc": Box([tile.depth, 32], 2), "b_desc": Box([tile.columns, tile.depth], 1)},
        work_items=tiles * splits,
        tokens=tokens,
        split_tokens=split_tokens,
        a_stride=a_stride // 16,
        b_stride=b_stride // 16,
        ROWS=rows,
        COLUMNS=columns,
        TRANSPOSE=transpose,
        GROUP=tile.group,
        STAGES=tile.stages,
        BLOCK_M=tile.rows,
        BLOCK_N=tile.columns,
        BLOCK_K=tile.depth,
        PDL=target.has_pdl,
    )
    return launch, splits


def _in_16_byte_units(matrix: Tensor) -> Tensor:
    """Tensor cores take int8 with K innermost only. Anything else is copied, and padded with zeros."""
    (rows, depth), (stride, step) = matrix.shape, matrix.stride()
    if step == 1 and stride >= depth and (depth | stride | matrix.data_ptr()) % 16 == 0:
        return matrix
    padded = matrix.new_zeros((rows, ceil_div(depth, 16) * 16))
    padded[:, :depth] = matrix
    return padded


@plan_cache
def _plan(
    device: torch.device,
    a_shape: torch.Size,
    a_stride: int,
    columns: int,
    w_stride: int,
    state_per_column: bool,
    has_bias: bool,
    out_bytes: int,
) -> Launch:
    (rows, depth), target, align = a_shape, target_of(device), common_alignment(columns)
    tile = _configs.matmul_tile(target, columns, out_bytes, state_per_column + has_bias)
    tiles = ceil_div(rows, tile.rows) * ceil_div(columns, tile.columns)
    return Launch(
        f"switchback.{tile.kernel}",
        min(tiles, target.multiprocessors) if tile.persistent else tiles,
        warps=4,
        descriptors={
            "a_desc": Box([_configs.WARPGROUP_ROWS, tile.depth], 1),
            "w_desc": Box([tile.columns, tile.depth], 1),
            "out_desc": Box([_configs.WARPGROUP_ROWS, 128 // out_bytes], out_bytes),
        },
        rows=rows,
        columns=columns,
        column_units=columns // align,
        depth_units=depth // 16,
        steps=ceil_div(depth, tile.depth),
        a_stride=a_stride // 16,
        w_stride=w_stride // 16,
        ALIGN=align,
        STATE_PER_COLUMN=state_per_column,
        GROUP=tile.group,
        STAGES=tile.stages,
        BUFFERS=tile.store_buffers,
        BLOCK_M=tile.rows,
        BLOCK_N=tile.columns,
        BLOCK_K=tile.depth,
        PDL=target.has_pdl,
    )
