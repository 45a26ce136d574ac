"""Launches the kernels for long sequences. Each operand is (tokens, heads, head_dim), and TMA can read it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from perfkernels._runtime.launch import Box, Launch, ceil_div, next_power_of_2
from perfkernels._runtime.launcher import TmaLayout
from perfkernels._runtime.plans import plan_cache
from perfkernels._runtime.target import target_of
from perfkernels.ragged_attention._configs import L2_SHARE, RAGGED_ROWS, Pipeline, head_pieces
from perfkernels.ragged_attention._problem import Problem
from perfkernels.ragged_attention.reference import Bounds

_WARPGROUP_ROWS, _BLOCK_ROWS = 64, 128
_LARGEST_SIZE = 2**31 - 2**16


def forward(
    problem: Problem, pipeline: Pipeline, qkv: Sequence[Tensor], bounds: Bounds, y: Tensor, lse: Tensor | None
) -> None:
    _forward_launch(problem, pipeline)(*_with_tails(problem, qkv), *bounds[:2], _new_counter(y), y, lse)


def key_gradients(
    problem: Problem,
    pipeline: Pipeline,
    operands: Sequence[Tensor],
    bounds: Bounds,
    row_values: tuple[Tensor, Tensor],
    gradients: Sequence[Tensor],
    workspace: Tensor | None = None,
) -> None:
    """`operands` are q, k, v and dy, `row_values` are lse and delta, and `gradients` are dk and dv."""
    inputs = *_with_tails(problem, operands), *bounds[:2], _new_counter(operands[0]), *row_values
    _backward_launch(problem, pipeline)(*inputs, workspace, *gradients)


def all_gradients(
    problem: Problem,
    pipeline: Pipeline,
    operands: Sequence[Tensor],
    bounds: Bounds,
    outputs: tuple[Tensor, Tensor],
    gradients: Sequence[Tensor],
) -> None:
    """`outputs` are the forward's y and lse. dq is summed in no fixed order."""
    (y, lse), dy = outputs, operands[3]
    delta, workspace = torch.empty_like(lse), lse.new_empty((*lse.shape, sum(head_pieces(problem.dim))))
    prepare, finish = _workspace_launches(problem, dy.stride())
    prepare(y, dy, delta, workspace)
    key_gradients(problem, pipeline, operands, bounds, (lse, delta), gradients[1:], workspace)
    finish(workspace, gradients[0])


def _new_counter(like: Tensor) -> Tensor:
    return like.new_zeros(1, dtype=torch.int32)


def _with_tails(problem: Problem, tensors: Sequence[Tensor]) -> list[Tensor | None]:
    return [*tensors, *(tensor if head_pieces(problem.dim)[1] else None for tensor in tensors)]


def _ragged_layout(tensor: Tensor) -> TmaLayout:
    """Lets TMA clip a tile at the end of any sequence, as if that were the end of the tensor.

    Row r of n rows that end at token e has the coordinates (RAGGED_ROWS, e, head, RAGGED_ROWS - n + r). The
    fourth is out of bounds from row n on. The first takes RAGGED_ROWS rows off the address again: what it
    adds beyond that is a multiple of 2⁶⁴.
    """
    (_, heads, dim), (token, head, _) = tensor.shape, tensor.stride()
    shape = _LARGEST_SIZE, _LARGEST_SIZE, heads, RAGGED_ROWS, dim
    return shape, (2**64 // RAGGED_ROWS - token, token, head if heads > 1 else dim, token, 1)


@plan_cache
def _forward_launch(problem: Problem, pipeline: Pipeline) -> Launch:
    owned = problem.tokens // _BLOCK_ROWS, problem.heads
    rows = {"q": _WARPGROUP_ROWS, "k": _BLOCK_ROWS, "v": _BLOCK_ROWS}
    return _launch("_kernels_forward_hopper:long_attention_forward", problem, pipeline, *owned, rows)


@plan_cache
def _backward_launch(problem: Problem, pipeline: Pipeline) -> Launch:
    owned = problem.key_tokens // _BLOCK_ROWS, problem.key_heads
    rows = {"q": _WARPGROUP_ROWS, "k": _BLOCK_ROWS, "v": _BLOCK_ROWS, "dy": _WARPGROUP_ROWS}
    return _launch("_kernels_gradient_hopper:long_attention_backward", problem, pipeline, *owned, rows)


def _launch(
    kernel: str, problem: Problem, pipeline: Pipeline, blocks: int, heads: int, rows: dict[str, int]
) -> Launch:
    """The programs divide whole `blocks` of rows and `heads` among them. `rows` are those of each tile."""
    widths, slots = head_pieces(problem.dim), blocks + problem.sequences + 2  # see `locate`
    head_bytes = 4 * problem.dim * ceil_div(max(problem.tokens, problem.key_tokens), problem.sequences)
    fitting = max(L2_SHARE // head_bytes, 1) * (heads // problem.key_heads)
    return Launch(
        f"ragged_attention.{kernel}",
        min(slots * heads, target_of(problem.device).multiprocessors),
        warps=4,
        descriptors={
            f"{name}_{piece}": Box([1, 1, 1, count, width], 2, _ragged_layout)
            for name, count in rows.items()
            for piece, width in zip(("desc", "tail"), widths, strict=True)
            if width
        },
        **problem.arguments,
        slots=slots,
        heads_together=max(count for count in range(1, min(fitting, heads) + 1) if heads % count == 0),
        BLOCK_D=widths[0],
        TAIL=widths[1],
        STAGES=pipeline.stages,
        BUFFERS=pipeline.buffers,
    )


@plan_cache
def _workspace_launches(problem: Problem, dy_strides: tuple[int, ...]) -> tuple[Launch, Launch]:
    width, rows = sum(head_pieces(problem.dim)), 32
    arguments: dict[str, Any] = problem.arguments | {
        "dy_token": dy_strides[0] // 8,
        "dy_head": dy_strides[1] // 8,
        "WIDTH": width,
        "BLOCK_M": rows,
        "BLOCK_C": next_power_of_2(width),
    }
    programs = ceil_div(problem.tokens, rows) * problem.heads
    return (
        Launch("ragged_attention._kernels_gradient_hopper:prepare_gradients", programs, 4, **arguments),
        Launch("ragged_attention._kernels_gradient_hopper:finish_query_gradient", programs, 4, **arguments),
    )
