"""An int8 form of transformers' `Conv1D`, the linear layer of GPT-2, whose weight is transposed."""

from torch import nn
from transformers.pytorch_utils import Conv1D

from perfkernels.models.libraries import INT8_CLASSES
from perfkernels.nn.int8_layer import Int8Layer


class SwitchBackConv1D(Int8Layer, Conv1D):
    """It stays a `Conv1D`, since that is how PEFT and transformers know which way its weight lies."""

    float_class, is_transposed = Conv1D, True
    nx: int
    nf: int

    @property
    def in_features(self) -> int:  # type: ignore[override]
        return self.nx

    @property
    def out_features(self) -> int:  # type: ignore[override]
        return self.nf

    def extra_repr(self) -> str:
        return ", ".join(filter(None, (f"nf={self.nf}, nx={self.nx}", super().extra_repr())))

    def __repr__(self) -> str:
        return nn.Module.__repr__(self)


INT8_CLASSES[Conv1D] = SwitchBackConv1D
