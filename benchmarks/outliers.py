"""The error of the int8 layer on inputs with outliers, as real models have them."""

import torch
from torch import Tensor

from benchmarks.switchback import int8_layer
from perftrack import DeviceBenchmark

_TOKENS, _WIDTH = 1024, 1024


class Linear(DeviceBenchmark):
    version = "1"
    unit = "relative RMS error"
    param_names = ["outliers", "form"]
    params = [["weight", "channels", "tokens"], ["global", "rotate", "rotate+8-bit"]]

    def setup(self, outliers: str, form: str) -> None:
        random = torch.Generator().manual_seed(0)
        x, weight, dy = (torch.randn(rows, _WIDTH, generator=random) for rows in (_TOKENS, _WIDTH, _TOKENS))
        weight *= 0.02
        if outliers == "weight":
            weight[3, 5] = 2.0
        elif outliers == "channels":
            x[:, ::256] *= 100
            weight[:, ::256] /= 100
        else:  # as a language model's first token, whose gradient is small
            x[::256] *= 100
            dy[::256] /= 10
        x, weight, dy = (tensor.to(self.device, torch.float16) for tensor in (x, weight, dy))
        layer = int8_layer(torch.nn.Parameter(weight), None, form)
        y = layer(x.requires_grad_())
        self.ours = y, *torch.autograd.grad(y, (x, layer.weight), dy)
        x, weight, dy = x.double(), weight.double(), dy.double()
        self.exact = x @ weight.t(), dy @ weight, dy.t() @ x

    def track_output_error(self, *_: str) -> float:
        return _distance(self.ours[0], self.exact[0])

    def track_gradient_error(self, *_: str) -> float:
        return max(map(_distance, self.ours[1:], self.exact[1:]))


def _distance(ours: Tensor, exact: Tensor) -> float:
    return ((ours - exact).norm() / exact.norm()).item()
