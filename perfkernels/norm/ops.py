"""The public functions and the ops of LayerNorm and modulate."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, is_autocast_enabled

from perfkernels._device.host import empty_rows
from perfkernels._runtime.checks import check_eps, check_rank, check_tensor
from perfkernels._runtime.op import Gradient, Op, define_op
from perfkernels.norm import _launch, reference


def layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """torch's LayerNorm over the last dimension.

    The result is contiguous and has `x`'s dtype, except that under CUDA autocast it is float32.
    """
    return _layer_norm(x, weight, bias, eps, is_autocast_enabled())


def fused_modulate(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """`x * (1 + scale) + shift` in one pass over `x`.

    `x` is (B, ..., D). `scale` and `shift` are each (B, D), (D,), or of `x`'s rank with any of the leading
    sizes 1, such as (B, 1, D). The result is contiguous, and has the dtype that torch would promote to.
    """
    return _modulate(x, scale, shift, None, False)


def layer_norm_modulate(x: Tensor, scale: Tensor, shift: Tensor, eps: float = 1e-6) -> Tensor:
    """`fused_modulate` of `x` after a LayerNorm without weights over its last dimension.

    Under CUDA autocast the result is float32, as that of torch's LayerNorm is.
    """
    check_eps(eps)
    return _modulate(x, scale, shift, float(eps), is_autocast_enabled())


def check_layer_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, autocast: bool = False
) -> tuple[Any, ...]:
    check_eps(eps)
    check_tensor("x", x)
    check_rank("x", x, 1)
    for name, vector in (("weight", weight), ("bias", bias)):
        if vector is not None:
            check_tensor(name, vector, x.device)
            if vector.shape != x.shape[-1:]:
                raise ValueError(f"{name} has shape {tuple(vector.shape)}, but x has {x.shape[-1]} features")
    return x, weight, bias, float(eps), torch.float32 if autocast and x.is_cuda else x.dtype


def _check_modulate(
    x: Tensor, scale: Tensor, shift: Tensor, eps: float | None, autocast: bool
) -> tuple[Any, ...]:
    check_tensor("x", x)
    if x.ndim == 0:
        raise ValueError("x must have at least one dimension")
    scale, shift = _check_modifier("scale", scale, x), _check_modifier("shift", shift, x)
    promotes = (autocast and x.is_cuda) or not x.dtype == scale.dtype == shift.dtype
    return x, scale, shift, eps, torch.float32 if promotes else x.dtype


def _check_modifier(name: str, modifier: Tensor, x: Tensor) -> Tensor:
    """The kernels take one row, a row for each sample, or a row for each token. Other forms are expanded."""
    check_tensor(name, modifier, x.device)
    shape, full = reference.broadcast_shape(modifier, x), x.shape
    fits = len(shape) == len(full) and shape[-1] == full[-1]
    if not fits or any(size != 1 and size != wanted for size, wanted in zip(shape, full, strict=True)):
        raise ValueError(
            f"{name} has shape {tuple(modifier.shape)}, which does not fit x of shape {tuple(full)}: it must "
            "be (batch, dim), (dim,), or have x's shape with some of the leading sizes 1"
        )
    return modifier if shape == full or all(size == 1 for size in shape[1:-1]) else modifier.expand(full)


def _save_layer_norm(ctx: Any, arguments: Sequence[Any], outputs: Sequence[Tensor]) -> None:
    ctx.save_for_backward(arguments[0], outputs[1], arguments[1], arguments[2])


def _save_modulate(ctx: Any, arguments: Sequence[Any], outputs: Sequence[Tensor]) -> None:
    x, scale, shift, eps, _ = arguments
    ctx.save_for_backward(x, scale, None if eps is None else outputs[1])
    ctx.shift = shift.shape, shift.dtype


def layer_norm_gradients(
    dy: Tensor, x: Tensor, stats: Tensor, weight: Tensor | None, bias: Tensor | None, recompute: bool
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor]:
    """The gradients of x, the weight and the bias; and with `recompute`, the result again, in dy's dtype."""
    dx, dweight, dbias, y = _layer_norm_backward(dy, x, stats, weight, bias, recompute)
    return dx, None if weight is None else dweight, None if bias is None else dbias, y


_layer_norm = define_op(
    "layer_norm(Tensor x, Tensor? weight, Tensor? bias, float eps, ScalarType out_dtype) -> (Tensor, Tensor)",
    check=check_layer_norm,
    launch=_launch.layer_norm,
    reference=reference.layer_norm,
    fake=lambda x, weight, bias, eps, dtype: (
        x.new_empty(x.shape, dtype=dtype),
        _launch.empty_stats(x, True),
    ),
    gradient=Gradient(_save_layer_norm, lambda ctx, dy: _layer_norm_backward(dy, *ctx.saved_tensors, False)),
)
_layer_norm_backward: Op = define_op(
    "layer_norm_backward(Tensor dy, Tensor x, Tensor stats, Tensor? weight, Tensor? bias, bool recompute)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    launch=_launch.layer_norm_backward,
    reference=reference.layer_norm_backward,
    fake=lambda dy, x, stats, weight, bias, recompute: tuple(
        None if like is None else like.new_empty(like.shape)
        for like in (x, weight, bias, dy if recompute else None)
    ),
)
layer_norm_quantize = define_op(
    "layer_norm_quantize(Tensor x, Tensor? weight, Tensor? bias, float eps, Tensor? smoothing=None)"
    " -> (Tensor, Tensor, Tensor)",
    launch=_launch.layer_norm_quantize,
    reference=reference.layer_norm_quantize,
    fake=lambda x, weight, bias, eps, smoothing=None: (
        *empty_rows(x, smoothing),
        _launch.empty_stats(x, True),
    ),
)
_modulate = define_op(
    "modulate(Tensor x, Tensor scale, Tensor shift, float? eps, ScalarType out_dtype) -> (Tensor, Tensor)",
    check=_check_modulate,
    launch=_launch.modulate,
    reference=reference.modulate,
    fake=lambda x, scale, shift, eps, dtype: (
        x.new_empty(x.shape, dtype=dtype),
        None if eps is None else _launch.empty_stats(x, False),
    ),
    gradient=Gradient(_save_modulate, lambda ctx, dy: _modulate_backward(dy, *ctx.saved_tensors, *ctx.shift)),
)
_modulate_backward: Op = define_op(
    "modulate_backward(Tensor dy, Tensor x, Tensor scale, Tensor? stats, SymInt[] shift_shape,"
    " ScalarType shift_dtype) -> (Tensor, Tensor, Tensor)",
    launch=_launch.modulate_backward,
    fake=lambda dy, x, scale, stats, shift_shape, shift_dtype: (
        x.new_empty(x.shape),
        scale.new_empty(scale.shape),
        x.new_empty(shift_shape, dtype=shift_dtype),
    ),
)
