"""Fast Triton kernels for transformers."""

from perfkernels import nn
from perfkernels._runtime.backend import force_portable
from perfkernels.activation.ops import gelu
from perfkernels.linear_attention.ops import relu_linear_attention
from perfkernels.modulate.ops import fused_modulate, layer_norm_modulate
from perfkernels.nn.conversion import convert
from perfkernels.norm.ops import layer_norm
from perfkernels.quantize.ops import (
    dequantize_rowwise,
    quantize_columnwise_and_transpose,
    quantize_global,
    quantize_global_transpose,
    quantize_rowwise,
)
from perfkernels.ragged_attention.ops import ragged_attention
from perfkernels.switchback.ops import int8_matmul_mixed_dequantize, int8_matmul_rowwise_dequantize

__all__ = [
    "convert",
    "dequantize_rowwise",
    "force_portable",
    "fused_modulate",
    "gelu",
    "int8_matmul_mixed_dequantize",
    "int8_matmul_rowwise_dequantize",
    "layer_norm",
    "layer_norm_modulate",
    "nn",
    "quantize_columnwise_and_transpose",
    "quantize_global",
    "quantize_global_transpose",
    "quantize_rowwise",
    "ragged_attention",
    "relu_linear_attention",
]
