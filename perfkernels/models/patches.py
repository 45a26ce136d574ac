"""Runs a patch embedding as a matmul.

cuDNN is slow on so few channels, and leaves the tokens last in memory, which the first block must then undo.
"""

from torch import Tensor, nn
from torch.nn.functional import linear, pad

from perfkernels._runtime import compat
from perfkernels.models import fusing

# cuBLAS's fastest kernels need rows that start on 16 bytes.
_ROW_ALIGN = 8


class PatchConv2d(nn.Conv2d):
    """A convolution whose windows tile the image. On a large input, its result has the channels last."""

    library_class = nn.Conv2d

    def forward(self, input: Tensor) -> Tensor:
        if input.ndim != 4 or input.shape[1] != self.in_channels or compat.is_exporting():
            return super().forward(input)
        high, wide = self.kernel_size
        batch, rows, columns = input.shape[0], input.shape[2] // high, input.shape[3] // wide
        if not fusing.gains_on(self, batch * rows * columns * self.out_channels):
            return super().forward(input)
        image = input[:, :, : rows * high, : columns * wide]
        patches = image.reshape(batch, -1, rows, high, columns, wide).permute(0, 2, 4, 1, 3, 5).flatten(3)
        patches, weight = patches.contiguous(), self.weight.flatten(1)
        if extra := -weight.shape[1] % _ROW_ALIGN:
            patches, weight = pad(patches, (0, extra)), pad(weight, (0, extra))
        return linear(patches, weight, self.bias).permute(0, 3, 1, 2)


def fuse_patches(conv: nn.Conv2d, fewest_values: int) -> bool:
    """False if it is no plain convolution over whole patches. With fewer values out, it runs as before."""
    if type(conv) is not nn.Conv2d or conv.stride != conv.kernel_size:
        return False
    if conv.padding not in ((0, 0), "valid") or conv.dilation != (1, 1) or conv.groups != 1:
        return False
    compat.change_class(conv, PatchConv2d)
    fusing.fuse(conv, fewest_values)
    return True
