"""Checks, autograd and dispatch for the attention between the projections."""

import math
from typing import Any

import torch
from torch import Tensor

from perfkernels._runtime.autocast import autocast
from perfkernels._runtime.autograd import first_order_only
from perfkernels._runtime.backend import is_traced, uses_triton
from perfkernels._runtime.checks import check_eps, check_rank, check_tensor
from perfkernels._runtime.dispatch import primitive
from perfkernels.linear_attention import _launch, reference
from perfkernels.linear_attention._configs import WIDEST_HEAD


def relu_linear_attention(q: Tensor, k: Tensor, v: Tensor, eps: float = 1e-8) -> Tensor:
    """For each head, `relu(q) · (relu(k)ᵀ v) / (relu(q) · Σ relu(k) + eps)`, with the sums in fp32.

    The tensors are (..., tokens, heads, head_dim), and `k` and `v` may have another token count than `q`.
    The result is contiguous. Under autocast it has autocast's dtype, as that of torch's attention has.
    """
    check_eps(eps)
    check_tensor("q", q)
    check_tensor("k", k, q.device)
    check_tensor("v", v, q.device)
    if not torch.jit.is_tracing():  # where sizes are tensors, and comparing them warns
        _check_shapes(q, k, v)
    q, k, v = autocast(q), autocast(k), autocast(v)
    for name, tensor in (("k", k), ("v", v)):
        if tensor.dtype != q.dtype:
            raise TypeError(f"{name} is {tensor.dtype}, but q is {q.dtype}, and autocast is off")
    if q.ndim == 4:
        return _attend(q, k, v, float(eps))
    batch = math.prod(q.shape[:-3])
    flat = [tensor.reshape(batch, *tensor.shape[-3:]) for tensor in (q, k, v)]
    return _attend(flat[0], flat[1], flat[2], float(eps)).view(q.shape)


def packed_attention(qkv: Tensor, eps: float) -> Tensor:
    """Of (batch, tokens, 3, heads, head_dim). The three gradients are written side by side, with no copy."""
    check_tensor("qkv", qkv)
    if not runs_kernels(qkv):
        return reference.relu_linear_attention(qkv[:, :, 0], qkv[:, :, 1], qkv[:, :, 2], eps)
    return _PackedAttention.apply(qkv, eps)


def runs_kernels(tensor: Tensor) -> bool:
    return uses_triton(tensor) and not torch.onnx.is_in_onnx_export() and tensor.numel() > 0


def _check_shapes(q: Tensor, k: Tensor, v: Tensor) -> None:
    check_rank("q", q, 3)
    if k.ndim != q.ndim or k.shape[:-3] != q.shape[:-3] or k.shape[-2:] != q.shape[-2:]:
        raise ValueError(
            f"k has shape {tuple(k.shape)}, which does not fit q of shape {tuple(q.shape)}: "
            "both must be (..., tokens, heads, head_dim), and only the tokens may differ"
        )
    if v.shape != k.shape:
        raise ValueError(f"v has shape {tuple(v.shape)}, but k has shape {tuple(k.shape)}")
    if q.shape[-1] > WIDEST_HEAD:
        raise ValueError(f"q has heads of size {q.shape[-1]}, but the most is {WIDEST_HEAD}")


def _attend(q: Tensor, k: Tensor, v: Tensor, eps: float) -> Tensor:
    if not runs_kernels(q) or k.numel() == 0:
        return reference.relu_linear_attention(q, k, v, eps).contiguous()
    if is_traced(q, k, v):
        return _forward_op(q, k, v, eps)[0]
    if torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad):
        return _Attention.apply(q, k, v, eps)
    return _launch.forward(q, k, v, eps)[0]


_forward_op = torch.library.custom_op("perfkernels::linear_attention", _launch.forward, mutates_args=())
_backward = primitive(
    "linear_attention_backward",
    _launch.backward,
    None,
    lambda dout, q, k, v, state, eps: (q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)),
)
_packed_backward = primitive(
    "packed_linear_attention_backward",
    _launch.packed_backward,
    None,
    lambda dout, qkv, *_: qkv.new_empty(qkv.shape),
)


@_forward_op.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), _launch.empty_state(q, q.shape[0], q.shape[2], q.shape[3])


def _save_for_op(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*inputs[:3], output[1])
    ctx.eps = inputs[3]


def _differentiate(ctx: Any, dout: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    q, k, v, state = ctx.saved_tensors
    return *_backward(dout, q, k, v, state, ctx.eps), None


_forward_op.register_autograd(_differentiate, setup_context=_save_for_op)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, eps: float) -> Tensor:
        out, state = _launch.forward(q, k, v, eps)
        ctx.save_for_backward(q, k, v, state)
        ctx.eps = eps
        return out

    backward = staticmethod(first_order_only(_differentiate))


class _PackedAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, eps: float) -> Tensor:
        q, k, v = qkv.unbind(2)
        out, state = _forward_op(q, k, v, eps) if is_traced(qkv) else _launch.forward(q, k, v, eps)
        ctx.save_for_backward(qkv, state)
        ctx.eps = eps
        return out

    @staticmethod
    @first_order_only
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor, None]:
        qkv, state = ctx.saved_tensors
        return _packed_backward(dout, qkv, state, ctx.eps), None
