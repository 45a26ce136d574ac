"""The public function and the ops of the attention between the projections."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from perfkernels._runtime.autocast import autocast
from perfkernels._runtime.backend import is_exporting_onnx, uses_triton
from perfkernels._runtime.checks import check_eps, check_rank, check_tensor
from perfkernels._runtime.op import Gradient, Op, define_op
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
    attend: Op = _reference if is_exporting_onnx() else _attention
    if q.ndim == 4:
        return attend(q, k, v, float(eps))
    batch = math.prod(q.shape[:-3])
    return attend(*(t.reshape(batch, *t.shape[-3:]) for t in (q, k, v)), float(eps)).view(q.shape)


def packed_attention(qkv: Tensor, eps: float) -> Tensor:
    """Of (batch, tokens, 3, heads, head_dim). The three gradients are written side by side, with no copy."""
    check_tensor("qkv", qkv)
    if not runs_kernels(qkv):
        return reference.relu_linear_attention(qkv[:, :, 0], qkv[:, :, 1], qkv[:, :, 2], eps)
    return _packed_attention(qkv, eps)


def runs_kernels(tensor: Tensor) -> bool:
    return uses_triton(tensor) and not is_exporting_onnx() and tensor.numel() > 0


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


def _reference(q: Tensor, k: Tensor, v: Tensor, eps: float) -> Tensor:
    return reference.relu_linear_attention(q, k, v, eps).contiguous()


def _empty_outputs(q: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), _launch.empty_state(q, q.shape[0], q.shape[2], q.shape[3])


def _save(ctx: Any, arguments: Sequence[Any], outputs: Sequence[Tensor]) -> None:
    *tensors, ctx.eps = arguments
    ctx.save_for_backward(*tensors, outputs[1])


_attention = define_op(
    "linear_attention(Tensor q, Tensor k, Tensor v, float eps) -> (Tensor, Tensor)",
    launch=_launch.forward,
    reference=_reference,
    fake=_empty_outputs,
    gradient=Gradient(_save, lambda ctx, dout: _backward(dout, *ctx.saved_tensors, ctx.eps)),
)
_backward: Op = define_op(
    "linear_attention_backward(Tensor dout, Tensor q, Tensor k, Tensor v, Tensor state, float eps)"
    " -> (Tensor, Tensor, Tensor)",
    launch=_launch.backward,
    fake=lambda dout, q, k, v, *_: (q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)),
)
_packed_attention = define_op(
    "packed_linear_attention(Tensor qkv, float eps) -> (Tensor, Tensor)",
    launch=_launch.packed_forward,
    fake=lambda qkv, eps: _empty_outputs(qkv[:, :, 0]),
    gradient=Gradient(_save, lambda ctx, dout: [_packed_backward(dout, *ctx.saved_tensors, ctx.eps)]),
)
_packed_backward: Op = define_op(
    "packed_linear_attention_backward(Tensor dout, Tensor qkv, Tensor state, float eps) -> Tensor",
    launch=_launch.packed_backward,
    fake=lambda dout, qkv, *_: qkv.new_empty(qkv.shape),
)
