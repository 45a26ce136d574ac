"""A linear layer whose output and input gradient are int8 matmuls."""

import functools
from typing import Any, Self

import torch
from torch import nn

from perfkernels._runtime import compat
from perfkernels.nn.int8_layer import Int8Layer, Options


class SwitchBackLinear(Int8Layer, nn.Linear):
    """Takes the place of `nn.Linear`, and has its parameters.

    Activations are quantized by row. The weight is quantized as a whole, or with `vector_wise_quantization`
    by row for the output and by column for the input gradient. `mem_efficient` saves the input for the
    backward in int8. `rotate` spreads outliers before quantizing, and implies vector-wise scales. With
    `weight_gradient="8-bit"`, that matmul runs in int8 too.
    """

    float_class = nn.Linear

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        vector_wise_quantization: bool = False,
        mem_efficient: bool = False,
        rotate: bool = False,
        weight_gradient: str = "16-bit",
    ) -> None:
        options = Options(vector_wise_quantization, mem_efficient, rotate, weight_gradient)
        super().__init__(in_features, out_features, bias, device, dtype)
        self.options = options

    @classmethod
    def from_linear(cls, linear: nn.Linear, **options: Any) -> Self:
        """A layer that shares the parameters, buffers and attributes of `linear`."""
        if not isinstance(linear, nn.Linear):
            raise TypeError(f"linear must be a torch.nn.Linear, not {type(linear).__name__}")
        if not isinstance(linear.weight, nn.Parameter):
            raise TypeError("linear.weight is computed, by pruning, a parametrization or from codes")
        layer = cls(linear.in_features, linear.out_features, linear.bias is not None, "meta", None, **options)
        chosen = layer.options
        vars(layer).update(vars(compat.twin(linear, cls)))
        layer.options = chosen
        return layer


class _Form(functools.partial[SwitchBackLinear]):
    """Builds a `SwitchBackLinear` with some options, and `isinstance` tests a layer for them."""

    def __instancecheck__(self, layer: object) -> bool:
        return (
            isinstance(layer, SwitchBackLinear)
            and layer.options.form == Options(**self.keywords).form
            and (layer.mem_efficient or "mem_efficient" not in self.keywords)
        )


# bitsandbytes' names for the three forms.
SwitchBackLinearGlobal = _Form(SwitchBackLinear, vector_wise_quantization=False)
SwitchBackLinearGlobalMemEfficient = _Form(SwitchBackLinear, mem_efficient=True)
SwitchBackLinearVectorwise = _Form(SwitchBackLinear, vector_wise_quantization=True)
