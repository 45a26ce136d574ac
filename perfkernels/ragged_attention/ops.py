"""Checks, autograd and dispatch for ragged attention."""

import math
from typing import Any

import torch
from torch import Tensor

from perfkernels._runtime.autocast import autocast_dtype
from perfkernels._runtime.autograd import first_order_only, quick_apply
from perfkernels._runtime.backend import is_traced, uses_triton
from perfkernels._runtime.checks import check_rank, check_tensor
from perfkernels.ragged_attention import _launch, reference
from perfkernels.ragged_attention._configs import WIDEST_HEAD
from perfkernels.ragged_attention._offsets import KEY_NAMES, QUERY_NAMES, check_form, on_device


def ragged_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Tensor,
    max_len: int | None = None,
    *,
    key_offsets: Tensor | None = None,
    max_key_len: int | None = None,
    causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """Softmax attention within each sequence, for `q`, `k` and `v` of shape (tokens, heads, head_dim).

    Sequence i has the rows `offsets[i]:offsets[i + 1]`, and its keys have those of `key_offsets` if that is
    given. With `causal`, query j of a sequence sees its keys 0 to j. A query with no keys gives 0.

    Offsets on the CPU are always checked. Those on a GPU are read back and checked if `max_len` is None; with
    `max_len`, the call never waits for the device.
    """
    check_tensor("q", q)
    check_rank("q", q, 3, 3)
    for name, tensor in (("k", k), ("v", v)):
        check_tensor(name, tensor, q.device)
    dtype = autocast_dtype(q)
    if dtype is not None:
        q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    _check_operands(q, k, v)
    check_form(QUERY_NAMES, offsets, max_len, q)
    if key_offsets is None and k.shape[0] != q.shape[0]:
        raise ValueError(f"key_offsets must be given, since q has {q.shape[0]} tokens and k has {k.shape[0]}")
    if key_offsets is None and max_key_len is not None:
        key_offsets = offsets
    if key_offsets is not None:
        check_form(KEY_NAMES, key_offsets, max_key_len, k)
        if key_offsets.shape != offsets.shape:
            counts = key_offsets.shape[0] - 1, offsets.shape[0] - 1
            raise ValueError(f"key_offsets has {counts[0]} sequences, but offsets has {counts[1]}")
    if scale is None:
        scale = max(q.shape[2], 1) ** -0.5
    elif not isinstance(scale, (int, float)):
        raise TypeError(f"scale must be a number, not {type(scale).__name__}")
    elif not -math.inf < scale < math.inf:
        raise ValueError(f"scale must be finite, not {scale}")
    elif scale <= 0:  # the kernels take the largest score before they scale it
        q, scale = (-q, -scale) if scale else (q * 0, 1.0)
    return attend(q, k, v, offsets, key_offsets, None, max_len, max_key_len, bool(causal), float(scale))


def _check_operands(q: Tensor, k: Tensor, v: Tensor) -> None:
    for name, tensor in (("k", k), ("v", v)):
        if tensor.dtype != q.dtype:
            raise TypeError(f"{name} is {tensor.dtype}, but q is {q.dtype}")
    if k.shape[1:] != q.shape[1:]:
        raise ValueError(f"k has shape {tuple(k.shape)}, but must have the heads of q, {tuple(q.shape)}")
    if v.shape != k.shape:
        raise ValueError(f"v has shape {tuple(v.shape)}, but must have that of k, {tuple(k.shape)}")
    if q.shape[2] > WIDEST_HEAD:
        raise ValueError(f"q has a head size of {q.shape[2]}, but the largest supported is {WIDEST_HEAD}")


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Tensor,
    key_offsets: Tensor | None,
    key_mask: Tensor | None,
    max_len: int | None,
    max_key_len: int | None,
    causal: bool,
    scale: float,
) -> Tensor:
    """For arguments whose form is checked. `key_mask` is contiguous, and as in `reference.attention`."""
    if q.is_meta or is_traced(q, k, v):
        return _forward_op(q, k, v, offsets, key_offsets, key_mask, max_len, max_key_len, causal, scale)[0]
    bounds = *_place(q, k, offsets, key_offsets, max_len, max_key_len, max_len is None), key_mask
    if not _launches(q, k):
        return reference.attention(q, k, v, *_explicit(q, k, bounds), causal, scale)
    return _run(_problem(q, k, offsets, causal, scale), bounds, q, k, v)


def attend_packed(
    qkv: Tensor, heads: int, offsets: Tensor, key_mask: Tensor | None, max_len: int | None, causal: bool
) -> Tensor:
    """Self-attention from (tokens, 3 · width) to (tokens, width). The backward writes one gradient, too."""
    tokens, dim = qkv.shape[0], qkv.shape[1] // (3 * heads)
    if is_traced(qkv) or not _launches(qkv, qkv):
        q, k, v = qkv.unflatten(1, (3, heads, dim)).unbind(1)
        return attend(q, k, v, offsets, None, key_mask, max_len, None, causal, dim**-0.5).flatten(1)
    bounds = on_device(QUERY_NAMES, offsets, max_len, qkv, max_len is None), None, key_mask
    sizes = offsets.shape[0] - 1, tokens, tokens, heads, dim
    return _run(_launch.Problem(qkv.device, qkv.dtype, *sizes, causal, dim**-0.5), bounds, qkv)


def _launches(q: Tensor, k: Tensor) -> bool:
    return uses_triton(q) and q.numel() > 0 and k.numel() > 0


def _place(
    q: Tensor,
    k: Tensor,
    offsets: Tensor,
    key_offsets: Tensor | None,
    max_len: int | None,
    max_key_len: int | None,
    wait: bool,
) -> tuple[Tensor, Tensor | None]:
    offsets = on_device(QUERY_NAMES, offsets, max_len, q, wait)
    return offsets, None if key_offsets is None else on_device(KEY_NAMES, key_offsets, max_key_len, k, wait)


def _explicit(q: Tensor, k: Tensor, bounds: _launch.Bounds) -> tuple[Tensor, Tensor, Tensor | None]:
    """The bounds as the reference takes them."""
    offsets, key_offsets, key_mask = bounds
    if q.numel() == 0 or k.numel() == 0:  # any offsets give the same, and these need no wait
        return torch.tensor([0, q.shape[0]], device="cpu"), torch.tensor([0, k.shape[0]], device="cpu"), None
    return offsets, offsets if key_offsets is None else key_offsets, key_mask


def _problem(q: Tensor, k: Tensor, offsets: Tensor, causal: bool, scale: float) -> _launch.Problem:
    tokens, heads, dim = q.shape
    sizes = offsets.shape[0] - 1, tokens, k.shape[0], heads, dim
    return _launch.Problem(q.device, q.dtype, *sizes, causal, scale)


def _run(problem: _launch.Problem, bounds: _launch.Bounds, *sources: Tensor) -> Tensor:
    if torch.is_grad_enabled() and any(source.requires_grad for source in sources):
        return _apply(problem, bounds, *sources)
    return _launch.forward(problem, sources, bounds, False)[0]


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, problem: _launch.Problem, bounds: _launch.Bounds, *sources: Tensor) -> Tensor:
        y, lse = _launch.forward(problem, sources, bounds, True)
        ctx.save_for_backward(*bounds, y, lse, *sources)
        ctx.problem = problem
        return y

    @staticmethod
    @first_order_only
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        offsets, key_offsets, key_mask, y, lse, *sources = ctx.saved_tensors
        bounds = offsets, key_offsets, key_mask
        return None, None, *_launch.backward(ctx.problem, sources, bounds, y, lse, dy)


_apply = quick_apply(_Attention)


def _allocate_forward(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty((q.shape[1], q.shape[0]), dtype=torch.float32)


@torch.library.custom_op("perfkernels::ragged_attention", mutates_args=())
def _forward_op(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Tensor,
    key_offsets: Tensor | None,
    key_mask: Tensor | None,
    max_len: int | None,
    max_key_len: int | None,
    causal: bool,
    scale: float,
) -> tuple[Tensor, Tensor]:
    """The reference runs in here too, since its loop over the offsets cannot be traced."""
    bounds = *_place(q, k, offsets, key_offsets, max_len, max_key_len, max_len is None), key_mask
    if not _launches(q, k):
        y = reference.attention(q, k, v, *_explicit(q, k, bounds), causal, scale)
        return y, _allocate_forward(q)[1].zero_()
    y, lse = _launch.forward(_problem(q, k, offsets, causal, scale), (q, k, v), bounds, True)
    assert lse is not None
    return y, lse


@torch.library.custom_op("perfkernels::ragged_attention_backward", mutates_args=())
def _backward_op(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Tensor,
    key_offsets: Tensor | None,
    key_mask: Tensor | None,
    y: Tensor,
    lse: Tensor,
    dy: Tensor,
    causal: bool,
    scale: float,
) -> list[Tensor]:
    bounds = *_place(q, k, offsets, key_offsets, None, None, False), key_mask
    if not _launches(q, k):
        return reference.gradients(dy, q, k, v, *_explicit(q, k, bounds), causal, scale)
    return _launch.backward(_problem(q, k, offsets, causal, scale), (q, k, v), bounds, y, lse, dy)


def _save_for_op(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*inputs[:6], *output)
    ctx.settings = inputs[-2:]


def _differentiate_op(ctx: Any, dy: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return *_backward_op(*ctx.saved_tensors, dy, *ctx.settings), *[None] * 7


_forward_op.register_fake(_allocate_forward)
_backward_op.register_fake(lambda q, k, v, *_: [source.new_empty(source.shape) for source in (q, k, v)])
_forward_op.register_autograd(_differentiate_op, setup_context=_save_for_op)
