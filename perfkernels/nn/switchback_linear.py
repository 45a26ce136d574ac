"""A linear layer whose output and input gradient are int8 matmuls."""

import functools
from typing import Any, Self

import torch
from torch import Tensor, nn

from perfkernels._runtime import compat
from perfkernels._runtime.checks import check_tensor
from perfkernels.switchback.linear import Layer, quantize_weight, switchback_linear


class SwitchBackLinear(compat.QuantizedModule, nn.Linear):
    """Takes the place of `nn.Linear`, and has its parameters.

    Activations are quantized by row. The weight is quantized as a whole, or with `vector_wise_quantization`
    by row for the output and by column for the input gradient. `mem_efficient` saves the input for the
    backward in int8.
    """

    W_int8: Tensor
    state_W: Tensor
    _scales_name = "state_W"

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        vector_wise_quantization: bool = False,
        mem_efficient: bool = False,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.vector_wise_quantization = vector_wise_quantization
        self.mem_efficient = mem_efficient

    @classmethod
    def from_linear(cls, linear: nn.Linear, **options: bool) -> Self:
        """A layer that shares the parameters of `linear`."""
        layer = cls(linear.in_features, linear.out_features, linear.bias is not None, "meta", None, **options)
        layer.weight, layer.bias = linear.weight, linear.bias
        return layer.train(linear.training)

    @property
    def is_prepared(self) -> bool:
        return compat.has_buffer(self, "W_int8")

    def prepare_for_eval(self) -> None:
        """Replace `weight` by the buffers `W_int8` and `state_W`, so that it is quantized only once."""
        if not self.is_prepared:
            check_tensor("weight", self.weight)
            self._freeze(*quantize_weight(self.weight.detach(), self.vector_wise_quantization))

    def forward(self, x: Tensor) -> Tensor:
        return switchback_linear(x, self.as_layer())

    def as_layer(self) -> Layer:
        """What a fused block needs to run this layer."""
        weight, state = (self.W_int8, self.state_W) if self.is_prepared else (self.weight, None)
        return Layer(weight, state, self.bias, self.vector_wise_quantization, self.mem_efficient)

    def extra_repr(self) -> str:
        flags = ("vector_wise_quantization", "mem_efficient", "is_prepared")
        return ", ".join([super().extra_repr(), *(f"{flag}=True" for flag in flags if getattr(self, flag))])

    def _freeze(self, codes: Tensor, state: Tensor) -> None:
        del self.weight
        self.register_buffer("W_int8", codes)
        self.register_buffer("state_W", state)

    def _adapt_state_dict(self, state_dict: dict[str, Any], prefix: str) -> None:
        """Either form of the weight loads into either form of the layer."""
        weight_key, codes_key, state_key = (prefix + name for name in ("weight", "W_int8", "state_W"))
        shape = (self.out_features, self.in_features)
        if self.is_prepared and weight_key in state_dict and state_dict[weight_key].shape == shape:
            weight = state_dict.pop(weight_key).detach()
            state_dict[codes_key], state_dict[state_key] = quantize_weight(weight, self.state_W.numel() > 1)
        elif not self.is_prepared and codes_key in state_dict and state_key in state_dict:
            codes = self.weight.new_empty(shape, dtype=torch.int8)
            states = self.out_features if self.vector_wise_quantization else 1
            # Otherwise torch reports the keys, and the weight must still be there afterwards.
            if (state_dict[codes_key].shape, state_dict[state_key].shape) == (shape, (states,)):
                self._freeze(codes, codes.new_empty(states, dtype=torch.float32))


# bitsandbytes' names for the three forms.
SwitchBackLinearGlobal = functools.partial(SwitchBackLinear, vector_wise_quantization=False)
SwitchBackLinearGlobalMemEfficient = functools.partial(SwitchBackLinear, mem_efficient=True)
SwitchBackLinearVectorwise = functools.partial(SwitchBackLinear, vector_wise_quantization=True)
