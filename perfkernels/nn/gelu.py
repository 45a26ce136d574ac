"""torch's GELU module, on our kernels."""

from torch import Tensor, nn

from perfkernels.activation.ops import gelu


class GELU(nn.GELU):
    """Has the arguments of `nn.GELU`."""

    def forward(self, x: Tensor) -> Tensor:
        return gelu(x, self.approximate)
