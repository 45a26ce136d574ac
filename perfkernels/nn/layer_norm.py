"""torch's LayerNorm module, on our kernels."""

from torch import Tensor, nn

from perfkernels._runtime.checks import check_tensor
from perfkernels.norm.ops import layer_norm


class LayerNorm(nn.LayerNorm):
    """Has the arguments and the `state_dict` of `nn.LayerNorm`."""

    def forward(self, x: Tensor) -> Tensor:
        check_tensor("x", x)
        rank = len(self.normalized_shape)
        if x.shape[-rank:] != self.normalized_shape:
            raise ValueError(f"x has shape {tuple(x.shape)}, which does not end in {self.normalized_shape}")
        if rank == 1:
            return layer_norm(x, self.weight, self.bias, self.eps)
        weight, bias = (None if given is None else given.flatten() for given in (self.weight, self.bias))
        return layer_norm(x.flatten(-rank), weight, bias, self.eps).view(x.shape)
