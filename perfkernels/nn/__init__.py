"""torch.nn modules over the kernels."""

from perfkernels.nn.attention_block import AttentionBlock
from perfkernels.nn.composite_mha import CompositeMHA
from perfkernels.nn.gelu import GELU
from perfkernels.nn.layer_norm import LayerNorm
from perfkernels.nn.lite_mla import LiteMLA
from perfkernels.nn.switchback_linear import (
    SwitchBackLinear,
    SwitchBackLinearGlobal,
    SwitchBackLinearGlobalMemEfficient,
    SwitchBackLinearVectorwise,
)
from perfkernels.nn.switchback_mlp import SwitchBackMLP

__all__ = [
    "GELU",
    "AttentionBlock",
    "CompositeMHA",
    "LayerNorm",
    "LiteMLA",
    "SwitchBackLinear",
    "SwitchBackLinearGlobal",
    "SwitchBackLinearGlobalMemEfficient",
    "SwitchBackLinearVectorwise",
    "SwitchBackMLP",
]
