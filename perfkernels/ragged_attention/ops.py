"""The public function and the ops of ragged attention."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor

from perfkernels._runtime.autocast import autocast_dtype
from perfkernels._runtime.backend import is_traced, launches_directly
from perfkernels._runtime.checks import check_rank, check_tensor
from perfkernels._runtime.compat import is_exporting
from perfkernels._runtime.fallback import retrying
from perfkernels._runtime.op import Gradient, Op, define_op
from perfkernels._runtime.target import target_of
from perfkernels.ragged_attention import _launch, reference
from perfkernels.ragged_attention._configs import WIDEST_HEAD, level_with_sdpa
from perfkernels.ragged_attention._launch import Settings
from perfkernels.ragged_attention.offsets import KEY_NAMES, QUERY_NAMES, check_form, on_device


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
    window: int | None = None,
    deterministic: bool = True,
) -> Tensor:
    """Softmax attention within each sequence, for `q`, `k` and `v` of shape (tokens, heads, head_dim).

    Sequence i has the rows `offsets[i]:offsets[i + 1]`, and its keys have those of `key_offsets` if that is
    given. With `causal`, query j of a sequence sees its keys 0 to j. With `window`, it sees only those fewer
    than `window` positions away. A query with no keys gives 0. `k` and `v` may have fewer heads than `q`,
    each shared by consecutive heads of `q`. `deterministic=False` allows a faster backward, where there is
    one, whose bits differ between runs.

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
    if window is not None and (isinstance(window, bool) or not isinstance(window, int | numpy.integer)):
        raise TypeError(f"window must be an int or None, not {type(window).__name__}")
    if window is not None and window < 1:
        raise ValueError(f"window must be at least 1, or None for no limit, not {window}")
    bounds = offsets, key_offsets, None, max_len, max_key_len
    return attend(q, k, v, *bounds, bool(causal), float(scale), window, bool(deterministic))


def _check_operands(q: Tensor, k: Tensor, v: Tensor) -> None:
    for name, tensor in (("k", k), ("v", v)):
        if tensor.dtype != q.dtype:
            raise TypeError(f"{name} is {tensor.dtype}, but q is {q.dtype}")
    if k.shape[2:] != q.shape[2:]:
        raise ValueError(f"k has shape {tuple(k.shape)}, but must have the head size of q, {tuple(q.shape)}")
    if k.shape[1] != q.shape[1] and (k.shape[1] == 0 or q.shape[1] % k.shape[1]):
        raise ValueError(f"k has {k.shape[1]} heads, which does not divide the {q.shape[1]} of q")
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
    window: int | None = None,
    deterministic: bool = True,
) -> Tensor:
    """For arguments whose form is checked. `key_mask` is contiguous, and as in `reference.attention`."""
    if not (q.is_meta or is_traced(q, k, v)):  # now, so that the backward saves the copies on the device
        offsets, key_offsets = _on_device(q, k, offsets, key_offsets, max_len, max_key_len)
        max_len = q.shape[0]
    settings = causal, scale, _window(window), deterministic
    return _attention(q, k, v, offsets, key_offsets, key_mask, max_len, max_key_len, *settings)


def attend_packed(
    qkv: Tensor,
    heads: int,
    offsets: Tensor,
    key_mask: Tensor | None,
    max_len: int | None,
    causal: bool,
    window: int | None = None,
    deterministic: bool = True,
) -> Tensor:
    """Self-attention from (tokens, 3 · width) to (tokens, width). The backward writes one gradient, too."""
    is_compiled = torch.compiler.is_compiling() and not is_exporting()
    if is_compiled and qkv.is_cuda and offsets.is_cuda and max_len is not None and qkv.numel() > 0:
        offsets = offsets.contiguous()
    elif launches_directly(qkv):
        offsets = on_device(QUERY_NAMES, offsets, max_len, qkv, max_len is None)
    else:
        q, k, v = qkv.unflatten(1, (3, heads, qkv.shape[1] // (3 * heads))).unbind(1)
        settings = causal, q.shape[2] ** -0.5, window, deterministic
        return attend(q, k, v, offsets, None, key_mask, max_len, None, *settings).flatten(1)
    return _packed_attention(qkv, offsets, key_mask, heads, causal, _window(window), deterministic)


@retrying
def packed_forward(
    qkv: Tensor, offsets: Tensor, heads: int, causal: bool, training: bool
) -> tuple[Tensor, Tensor | None]:
    """`attend_packed` for a caller with its own autograd, where kernels launch directly. Also the lse."""
    return _packed_forward(qkv, offsets, None, heads, causal, 0, False, training)


def packed_backward(
    qkv: Tensor, offsets: Tensor, y: Tensor, lse: Tensor, dy: Tensor, heads: int, causal: bool
) -> Tensor:
    """As with `deterministic=False`."""
    return _packed_attention_backward(qkv, offsets, None, y, lse, dy, heads, causal, 0, False)


def is_level_with_sdpa(q: Tensor) -> bool:
    """Whether a step is about as fast as torch's, for `q` of shape (batch, heads, tokens, head_dim)."""
    return level_with_sdpa(target_of(q.device), q.shape[3], q.itemsize, q.shape[2])


def _window(window: int | None) -> int:
    """As the operators take it. One that no sequence could reach would overflow the kernels' positions."""
    return int(window) if window and window < 2**30 else 0


def _on_device(
    q: Tensor,
    k: Tensor,
    offsets: Tensor,
    key_offsets: Any,
    max_len: int | None,
    max_key_len: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    wait = max_len is None
    offsets = on_device(QUERY_NAMES, offsets, max_len, q, wait)
    return offsets, None if key_offsets is None else on_device(KEY_NAMES, key_offsets, max_key_len, k, wait)


def _forward(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, *rest: Any) -> tuple[Tensor, Tensor | None]:
    key_offsets, key_mask, max_len, max_key_len, *settings, training = rest
    bounds = *_on_device(q, k, offsets, key_offsets, max_len, max_key_len), key_mask
    return _launch.forward((q, k, v), bounds, Settings(q.shape[1], *settings), training)


def _backward(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, *rest: Any) -> list[Tensor]:
    key_offsets, key_mask, y, lse, dy, *settings = rest
    bounds = *_on_device(q, k, offsets, key_offsets, q.shape[0]), key_mask
    return _launch.backward((q, k, v), bounds, Settings(q.shape[1], *settings), y, lse, dy)


def _packed_forward(qkv: Tensor, offsets: Tensor, *rest: Any) -> tuple[Tensor, Tensor | None]:
    key_mask, heads, causal, *options, training = rest
    settings = Settings(heads, causal, None, *options)
    return _launch.forward((qkv,), (offsets, None, key_mask), settings, training)


def _packed_backward(qkv: Tensor, offsets: Tensor, *rest: Any) -> Tensor:
    key_mask, y, lse, dy, heads, causal, *options = rest
    settings = Settings(heads, causal, None, *options)
    return _launch.backward((qkv,), (offsets, None, key_mask), settings, y, lse, dy)[0]


def _reference(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, *rest: Any) -> Tensor:
    key_offsets, key_mask, max_len, max_key_len, *settings = rest
    bounds = *_on_device(q, k, offsets, key_offsets, max_len, max_key_len), key_mask
    return reference.attention(q, k, v, bounds, *settings[:3])


def _saver(tensors: int) -> Callable[[Any, Sequence[Any], Sequence[Tensor]], None]:
    def save(ctx: Any, arguments: Sequence[Any], outputs: Sequence[Tensor]) -> None:
        ctx.save_for_backward(*arguments[:tensors], *outputs)
        ctx.settings = arguments[-4:]

    return save


_OPTIONS = "int window=0, bool deterministic=True"
_attention = define_op(
    "ragged_attention(Tensor q, Tensor k, Tensor v, Tensor offsets, Tensor? key_offsets, Tensor? key_mask,"
    f" SymInt? max_len, SymInt? max_key_len, bool causal, float scale, {_OPTIONS}) -> (Tensor, Tensor)",
    launch=_forward,
    reference=_reference,
    traces_reference=False,
    fake=lambda q, *_: (q.new_empty(q.shape), q.new_empty((q.shape[1], q.shape[0]), dtype=torch.float32)),
    gradient=Gradient(_saver(6), lambda ctx, dy: _attention_backward(*ctx.saved_tensors, dy, *ctx.settings)),
)
_attention_backward: Op = define_op(
    "ragged_attention_backward(Tensor q, Tensor k, Tensor v, Tensor offsets, Tensor? key_offsets,"
    f" Tensor? key_mask, Tensor y, Tensor lse, Tensor dy, bool causal, float scale, {_OPTIONS}) -> Tensor[]",
    launch=_backward,
    reference=lambda q, k, v, *rest: reference.gradients(rest[5], q, k, v, rest[:3], *rest[6:9]),
    traces_reference=False,
    fake=lambda q, k, v, *_: [source.new_empty(source.shape) for source in (q, k, v)],
)
# These take offsets that are on the device already.
_packed_attention = define_op(
    "packed_ragged_attention(Tensor qkv, Tensor offsets, Tensor? key_mask, SymInt heads, bool causal,"
    f" {_OPTIONS}) -> (Tensor, Tensor)",
    launch=_packed_forward,
    fake=lambda qkv, offsets, key_mask, heads, *_: (
        qkv.new_empty((qkv.shape[0], qkv.shape[1] // 3)),
        qkv.new_empty((heads, qkv.shape[0]), dtype=torch.float32),
    ),
    gradient=Gradient(
        _saver(3), lambda ctx, dy: [_packed_attention_backward(*ctx.saved_tensors, dy, *ctx.settings)]
    ),
)
_packed_attention_backward: Op = define_op(
    "packed_ragged_attention_backward(Tensor qkv, Tensor offsets, Tensor? key_mask, Tensor y, Tensor lse,"
    f" Tensor dy, SymInt heads, bool causal, {_OPTIONS}) -> Tensor",
    launch=_packed_backward,
    fake=lambda qkv, *_: qkv.new_empty(qkv.shape),
)
