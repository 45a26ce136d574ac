"""A linear layer whose output and input gradient are int8 matmuls."""

import functools
from typing import Any, Self

import torch
from torch import Tensor, nn

from perfkernels._runtime import compat
from perfkernels._runtime.checks import check_tensor
from perfkernels.switchback.linear import switchback_linear
from perfkernels.switchback.steps import Layer, quantize_weight, with_smoothing


def check_weight_gradient(weight_gradient: str) -> None:
    if weight_gradient not in ("16-bit", "8-bit"):
        raise ValueError(f"weight_gradient must be '16-bit' or '8-bit', not {weight_gradient!r}")


class SwitchBackLinear(compat.QuantizedModule, nn.Linear):
    """Takes the place of `nn.Linear`, and has its parameters.

    Activations are quantized by row. The weight is quantized as a whole, or with `vector_wise_quantization`
    by row for the output and by column for the input gradient. `mem_efficient` saves the input for the
    backward in int8. `rotate` spreads outliers before quantizing, and implies vector-wise scales. With
    `weight_gradient="8-bit"`, that matmul runs in int8 too.
    """

    W_int8: Tensor
    state_W: Tensor
    smoothing_W: Tensor
    # For layers that were pickled before these options existed.
    rotate, weight_gradient = False, "16-bit"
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
        rotate: bool = False,
        weight_gradient: str = "16-bit",
    ) -> None:
        check_weight_gradient(weight_gradient)
        super().__init__(in_features, out_features, bias, device, dtype)
        self.vector_wise_quantization = vector_wise_quantization
        self.mem_efficient = mem_efficient
        self.rotate, self.weight_gradient = rotate, weight_gradient

    @classmethod
    def from_linear(cls, linear: nn.Linear, **options: Any) -> Self:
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
            self._freeze(*self._quantize(self.weight))

    def forward(self, x: Tensor) -> Tensor:
        return switchback_linear(x, self.as_layer())

    def as_layer(self) -> Layer:
        """What a fused block needs to run this layer."""
        weight, state = (self.W_int8, self.state_W) if self.is_prepared else (self.weight, None)
        smoothing = self.smoothing_W if self.rotate and state is not None else None
        return Layer(weight, state, smoothing, self.bias, *self._options())

    def _options(self) -> tuple[bool, bool, bool, bool]:
        return self.vector_wise_quantization, self.mem_efficient, self.rotate, self.weight_gradient == "8-bit"

    def _quantize(self, weight: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        layer = with_smoothing(Layer(weight.detach(), None, None, None, *self._options()))
        return *quantize_weight(layer), layer.smoothing

    def extra_repr(self) -> str:
        flags = ("vector_wise_quantization", "mem_efficient", "rotate", "is_prepared")
        return ", ".join([super().extra_repr(), *(f"{flag}=True" for flag in flags if getattr(self, flag))])

    def _freeze(self, codes: Tensor, state: Tensor, smoothing: Tensor | None = None) -> None:
        del self.weight
        self.register_buffer("W_int8", codes)
        self.register_buffer("state_W", state)
        if smoothing is not None:
            self.register_buffer("smoothing_W", smoothing)

    def _adapt_state_dict(self, state_dict: dict[str, Any], prefix: str) -> None:
        """Either form of the weight loads into either form of the layer."""
        weight_key, codes_key, state_key = (prefix + name for name in ("weight", "W_int8", "state_W"))
        shape = (self.out_features, self.in_features)
        if self.is_prepared and weight_key in state_dict and state_dict[weight_key].shape == shape:
            weight = state_dict.pop(weight_key).detach()
            state_dict[codes_key], state_dict[state_key] = self._quantize(weight)[:2]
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
