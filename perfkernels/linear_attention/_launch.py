"""Allocates results and launches the attention. Tensors are (batch, tokens, heads, head_dim), not empty."""

from typing import Any

import torch
from torch import Tensor

from perfkernels._runtime.launch import Launch, ceil_div, common_alignment, next_power_of_2, unit_stride
from perfkernels._runtime.plans import plan_cache
from perfkernels._runtime.target import target_of
from perfkernels.linear_attention import _configs

Sizes = tuple[int, ...]

# With fewer tokens than this to a program, the state is larger than its input.
_FEWEST_CHUNK_TOKENS = 128
# Token counts within a chunk are 32-bit, and tensor cores truncate as they add, which long sums would show.
_MOST_CHUNK_TOKENS = 8192


def empty_state(like: Tensor, batch: int, heads: int, dim: int) -> Tensor:
    return like.new_empty((batch, heads, dim + 1, dim), dtype=torch.float32)


def state_partials(k: Tensor, v: Tensor) -> Tensor:
    """Sums over chunks of the tokens, as (batch, chunks, heads, head_dim + 1, head_dim)."""
    k, v = unit_stride(k), unit_stride(v)
    launch, shape = _plan(
        "state_partials", k.device, k.dtype, k.shape, (("k", k.stride()), ("v", v.stride()))
    )
    partials = k.new_empty(shape, dtype=torch.float32)
    launch(k, v, partials)
    return partials


def add_partials(
    partials: Tensor, normalize: bool, bounded: bool = False, operands: tuple[Tensor, Tensor] | None = None
) -> tuple[Tensor, Tensor | None]:
    """The state, and with `bounded`, values whose maximum is a bound on the attention's outputs."""
    batch, _, heads, _, dim = partials.shape
    launch = _plan_addition(partials.device, partials.shape, normalize, operands is not None)
    state = empty_state(partials, batch, heads, dim)
    bounds = partials.new_empty(launch.programs) if bounded else None
    launch(partials, state, bounds, *(operands or (None, None)))
    return state, bounds


def mix(q: Tensor, state: Tensor, out: Tensor, eps: float) -> None:
    q = unit_stride(q)
    _plan("mix", q.device, q.dtype, q.shape, (("q", q.stride()),), _token_stride(out), eps)[0](q, state, out)


def query_gradient(q: Tensor, dout: Tensor, state: Tensor, dq: Tensor, eps: float) -> Tensor:
    """Fills `dq`, and returns the state's gradient."""
    q, dout = unit_stride(q), unit_stride(dout)
    strides = ("q", q.stride()), ("dout", dout.stride())
    launch, shape = _plan("query_gradient", q.device, q.dtype, q.shape, strides, _token_stride(dq), eps)
    partials = q.new_empty(shape, dtype=torch.float32)
    launch(q, dout, state, dq, partials)
    return add_partials(partials, normalize=False)[0]


def key_value_gradient(k: Tensor, v: Tensor, state: Tensor, dstate: Tensor, dk: Tensor, dv: Tensor) -> None:
    k, v = unit_stride(k), unit_stride(v)
    strides = ("k", k.stride()), ("v", v.stride())
    launch, _ = _plan("key_value_gradient", k.device, k.dtype, k.shape, strides, _token_stride(dk))
    if k.shape[3] <= 64:
        launch(k, v, state, dstate, dk, dv)
    else:  # shared memory has no room for the matrices of both
        launch(k, v, state, dstate, dk, None)
        launch(k, v, state, dstate, None, dv)


def forward(q: Tensor, k: Tensor, v: Tensor, eps: float, *_: bool) -> tuple[Tensor, Tensor]:
    """The output and the state."""
    state, out = add_partials(state_partials(k, v), normalize=True)[0], q.new_empty(q.shape)
    mix(q, state, out, eps)
    return out, state


def backward(dout: Tensor, q: Tensor, k: Tensor, v: Tensor, state: Tensor, eps: float) -> tuple[Tensor, ...]:
    dq, dk, dv = q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)
    key_value_gradient(k, v, state, query_gradient(q, dout, state, dq, eps), dk, dv)
    return dq, dk, dv


def packed_forward(qkv: Tensor, eps: float, *_: bool) -> tuple[Tensor, Tensor]:
    q, k, v = qkv.unbind(2)
    return forward(q, k, v, eps)


def packed_backward(dout: Tensor, qkv: Tensor, state: Tensor, eps: float) -> Tensor:
    """`qkv` is (batch, tokens, 3, heads, head_dim)."""
    dqkv = qkv.new_empty(qkv.shape)
    (q, k, v), (dq, dk, dv) = qkv.unbind(2), dqkv.unbind(2)
    key_value_gradient(k, v, state, query_gradient(q, dout, state, dq, eps), dk, dv)
    return dqkv


def chunking(size: int, block: int, wanted: int, most: int | None = None) -> tuple[int, int]:
    """A count of chunks that is at most `wanted` unless they would outgrow `most`, and their size."""
    chunk = max(ceil_div(size, max(wanted, 1)), _FEWEST_CHUNK_TOKENS)
    chunk = ceil_div(min(chunk, most or chunk), block) * block
    return ceil_div(size, chunk), chunk


def _token_stride(out: Tensor) -> int:
    # A view may give a dimension of size 1 any stride.
    return out.stride(1) if out.shape[1] > 1 else out.stride(0) if out.shape[0] > 1 else 0


@plan_cache
def _plan(
    kernel: str,
    device: torch.device,
    dtype: torch.dtype,
    shape: Sizes,
    input_strides: tuple[tuple[str, Sizes], ...],
    out_token: int = 0,
    eps: float = 0.0,
) -> tuple[Launch, Sizes]:
    """The launch, and the shape of its partial sums."""
    batch, tokens, heads, dim = shape
    target, pad = target_of(device), max(next_power_of_2(dim), 16)
    tile = _configs.tile(target, kernel, pad, dtype.itemsize)
    width = max(tile.channels, pad)
    groups = ceil_div(heads * pad, width)
    wanted = target.multiprocessors * tile.programs_per_sm // (batch * groups)
    chunks, chunk_tokens = chunking(tokens, tile.tokens, wanted, _MOST_CHUNK_TOKENS)
    strides = {
        f"{name}_{axis}": stride if size > 1 else 0
        for name, layout in input_strides
        for axis, size, stride in zip(("batch", "token", "head"), shape, layout, strict=False)
    } | {"out_token": out_token}
    align = common_alignment(dim, *strides.values())
    in_units: dict[str, Any] = {name: stride // align for name, stride in strides.items()}
    launch = Launch(
        f"linear_attention._kernels:{kernel}",
        batch * chunks * groups,
        tile.warps,
        tokens=tokens,
        chunks=chunks,
        chunk_tokens=chunk_tokens,
        eps=eps,
        **in_units,
        HEADS=heads,
        DIM=dim,
        PAD=pad,
        WIDTH=width,
        ALIGN=align,
        BLOCK_T=tile.tokens,
        STAGES=tile.stages,
        PRECISION=target.fp32_precision(tile.fp32_precision),
    )
    return launch, (batch, chunks, heads, dim + 1, dim)


@plan_cache
def _plan_addition(device: torch.device, shape: Sizes, normalize: bool, whole_heads: bool) -> Launch:
    batch, chunks, heads, _, dim = shape
    rows = dim if whole_heads else 8
    return Launch(
        "linear_attention._kernels:add_partials",
        batch * heads * ceil_div(dim, rows),
        warps=rows // 4,
        chunks=chunks,
        HEADS=heads,
        DIM=dim,
        PAD=next_power_of_2(dim),
        NORMALIZE=normalize,
        BLOCK_C=8 if dim <= 32 else 4,
        ROWS=rows,
        PDL=target_of(device).has_pdl,
    )
