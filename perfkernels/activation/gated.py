"""The ops of the activations between a block's two matmuls. They take matrices, and check nothing.

`kind` is "gelu", "gelu_tanh", "quick_gelu", "silu" or "relu". With `gated`, a row of `x` has two halves,
and the result is the first's activation times the second. With `smoothing`, it is rotated and quantized.
"""

import torch
from torch import Tensor

from perfkernels._runtime.op import define_op
from perfkernels.activation import _launch_gated as launch
from perfkernels.activation import reference_gated as reference

_BACKWARD = "Tensor? smoothing, str kind, bool gated, bool sums, bool keeps_y, bool keeps_dx"

# It gives either y, or y's codes and their state.
activate = define_op(
    "activate(Tensor x, Tensor? smoothing, str kind, bool gated) -> (Tensor, Tensor, Tensor)",
    launch=launch.activate,
    reference=reference.activate,
    fake=launch.empty_forward,
)
# It gives y again, dx, and with `smoothing` dx's codes, their state and its column sums.
activate_backward = define_op(
    f"activate_backward(Tensor dy, Tensor x, {_BACKWARD}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    launch=launch.activate_backward,
    reference=reference.activate_backward,
    fake=lambda dy, x, *rest: (*launch.empty_floats(dy, x, *rest[4:]), *launch.empty_quantized(dy, x, *rest)),
)
# The same with less memory: y replaces dy, and dx replaces x.
activate_backward_ = define_op(
    f"activate_backward_(Tensor(a!) dy, Tensor(b!) x, {_BACKWARD}) -> (Tensor, Tensor, Tensor)",
    launch=launch.activate_backward_,
    fake=launch.empty_quantized,
)
# For compiled code, which would copy a saved x before it let an op write to it: only y replaces dy.
activate_backward_over_dy = define_op(
    f"activate_backward_over_dy(Tensor(a!) dy, Tensor x, {_BACKWARD}) -> (Tensor, Tensor, Tensor, Tensor)",
    launch=launch.activate_backward_over_dy,
    reference=reference.activate_backward_over_dy,
    fake=lambda dy, x, *rest: (
        launch.empty_floats(dy, x, False, rest[5])[1],
        *launch.empty_quantized(dy, x, *rest),
    ),
)
_gated_convolution = define_op(
    "gated_convolution(Tensor x, Tensor weight, Tensor bias) -> Tensor",
    launch=launch.gated_convolution,
    reference=reference.gated_convolution,
    fake=launch.empty_convolution,
)


def gated_convolution(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """SiLU, a depthwise 3×3 convolution, and the first half of the channels times the SiLU of the second.

    `x` is (batch, height, width, channels). The kernel has no backward, so training runs torch's operators.
    """
    trains = torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad or bias.requires_grad)
    return (reference.gated_convolution if trains else _gated_convolution)(x, weight, bias)
