"""What `integrations/` tells this folder about other libraries, each once that library is imported."""

from collections import ChainMap
from collections.abc import Callable, Iterable

from torch import nn

from perfkernels.models.forms import Description, TextModel
from perfkernels.nn.int8_layer import Int8Layer
from perfkernels.nn.lite_mla import LiteMLA
from perfkernels.nn.pointwise_conv import SwitchBackConv1x1
from perfkernels.nn.switchback_linear import SwitchBackLinear


def _fused_by_lite_mla(module: nn.Module) -> list[nn.Module]:
    fuses = isinstance(module, LiteMLA) and isinstance(module.q_norm, nn.Identity)
    return [module.qkv, module.proj] if fuses else []  # type: ignore[list-item]


INT8_CLASSES: dict[type[nn.Module], type[Int8Layer]] = {nn.Linear: SwitchBackLinear}
"""By the float class that each replaces."""

ALL_INT8_CLASSES = ChainMap[type[nn.Module], type[Int8Layer]](INT8_CLASSES, {nn.Conv2d: SwitchBackConv1x1})
"""With those that only a fused block gains from."""

FUSED_LAYERS: list[Callable[[nn.Module], Iterable[nn.Module]]] = [_fused_by_lite_mla]
"""Each gives the linear layers that a module fuses into a kernel of ours, for as long as they are floats."""

RECORDERS: list[Callable[[nn.Module], None]] = []
"""Each gets a model whose int8 layers have changed, and notes them where its library will save them."""

FAMILIES: dict[tuple[str, str], Description] = {}
"""The blocks, encoders and norms that `accelerate` knows, by their package and the name of their class."""

PATCH_EMBEDDINGS: dict[tuple[str, str], str] = {}
"""Likewise, the modules that cut an image into tokens, each with the name of its convolution."""

TEXT_MODELS: dict[tuple[str, str], TextModel] = {}
"""Likewise, the models around the encoders that drop their padding."""
