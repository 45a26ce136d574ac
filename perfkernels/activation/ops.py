"""The public function and the ops of GELU."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from perfkernels._device.host import empty_rows
from perfkernels._runtime.checks import check_tensor
from perfkernels._runtime.op import Gradient, Op, define_op
from perfkernels.activation import _launch, reference


def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    """torch's GELU: `x · Φ(x)`, or with `approximate="tanh"` its tanh form. The result is contiguous."""
    check_tensor("x", x)
    check_approximate(approximate)
    return _gelu(x, approximate)


def check_approximate(approximate: str) -> None:
    if approximate not in ("none", "tanh"):
        raise ValueError(f"approximate must be 'none' or 'tanh', not {approximate!r}")


def _save(ctx: Any, arguments: Sequence[Any], _: Tensor) -> None:
    x, ctx.approximate = arguments
    ctx.save_for_backward(x)


def _empty_state_and_sums(dy: Tensor, *_: object) -> tuple[Tensor, ...]:
    return tuple(dy.new_empty(size, dtype=torch.float32) for size in dy.shape)


_gelu = define_op(
    "gelu(Tensor x, str approximate) -> Tensor",
    launch=_launch.gelu,
    reference=reference.gelu,
    fake=lambda x, approximate: x.new_empty(x.shape),
    gradient=Gradient(_save, lambda ctx, dy: [gelu_backward(dy, *ctx.saved_tensors, ctx.approximate, False)]),
)
gelu_quantize = define_op(
    "gelu_quantize(Tensor x, str approximate, bool keep, Tensor? smoothing=None) -> (Tensor, Tensor, Tensor)",
    launch=_launch.gelu_quantize,
    reference=reference.gelu_quantize,
    fake=lambda x, approximate, keep, smoothing=None: (
        *empty_rows(x, smoothing),
        x.new_empty(x.shape) if keep else None,
    ),
)
# These two overwrite nothing. Their `overwrite` is ignored, and stays because their schemas are released.
gelu_backward: Op = define_op(
    "gelu_backward(Tensor dy, Tensor x, str approximate, bool overwrite) -> Tensor",
    launch=_launch.gelu_backward,
    reference=reference.gelu_backward,
    fake=lambda dy, *_: dy.new_empty(dy.shape),
)
gelu_backward_quantize = define_op(
    "gelu_backward_quantize(Tensor dy, Tensor x, str approximate, bool overwrite, Tensor? smoothing=None)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    launch=_launch.gelu_backward_quantize,
    reference=reference.gelu_backward_quantize,
    fake=lambda dy, x, approximate, overwrite, smoothing=None: (
        empty_rows(dy, smoothing)[0],
        *_empty_state_and_sums(dy),
        dy.new_empty(dy.shape),
    ),
)

# The same on contiguous tensors, with less memory: y is the caller's, dx replaces dy, and the codes of dx go
# to `reference.codes_within(x)`.
has_room_for_codes = _launch.has_room_for_codes
gelu_quantize_into = define_op(
    "gelu_quantize_into(Tensor(a!) y, Tensor x, str approximate, Tensor? smoothing=None) -> (Tensor, Tensor)",
    launch=_launch.gelu_quantize_into,
    fake=lambda y, x, approximate, smoothing=None: empty_rows(x, smoothing),
)
gelu_backward_ = define_op(
    "gelu_backward_(Tensor(a!) dy, Tensor x, str approximate) -> ()",
    launch=_launch.gelu_backward_,
    fake=lambda *_: None,
)
gelu_backward_quantize_ = define_op(
    "gelu_backward_quantize_(Tensor(a!) dy, Tensor(b!) x, str approximate, Tensor? smoothing=None)"
    " -> (Tensor, Tensor)",
    launch=_launch.gelu_backward_quantize_,
    fake=_empty_state_and_sums,
)
