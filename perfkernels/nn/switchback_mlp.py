"""A transformer's MLP with int8 matmuls."""

from torch import Tensor, nn

from perfkernels._runtime.backend import is_plain
from perfkernels.activation.ops import check_approximate, gelu
from perfkernels.nn.switchback_linear import SwitchBackLinear
from perfkernels.switchback.mlp import switchback_mlp


class SwitchBackMLP(nn.Module):
    """`linear2(gelu(linear1(x)))`, with the activation quantized by the pass that computes it.

    `mem_efficient` saves half as much for the backward: the input in int8, and no activation. `rotate` and
    `weight_gradient` are those of `SwitchBackLinear`.
    """

    def __init__(
        self,
        dim: int,
        hidden_dim: int,
        approximate: str = "tanh",
        mem_efficient: bool = False,
        rotate: bool = False,
        weight_gradient: str = "16-bit",
    ) -> None:
        super().__init__()
        check_approximate(approximate)
        self.approximate = approximate
        self.linear1, self.linear2 = (
            SwitchBackLinear(
                i, o, mem_efficient=mem_efficient, rotate=rotate, weight_gradient=weight_gradient
            )
            for i, o in ((dim, hidden_dim), (hidden_dim, dim))
        )

    def forward(self, x: Tensor) -> Tensor:
        if is_plain(self.linear1, SwitchBackLinear) and is_plain(self.linear2, SwitchBackLinear):
            return switchback_mlp(x, self.linear1.as_layer(), self.linear2.as_layer(), self.approximate)
        return self.linear2(gelu(self.linear1(x), self.approximate))

    def extra_repr(self) -> str:
        return f"approximate={self.approximate!r}"
