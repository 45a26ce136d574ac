"""Fast Triton kernels for transformers."""

from perfkernels._runtime.backend import force_portable
from perfkernels.modulate.ops import fused_modulate, layer_norm_modulate

__all__ = ["force_portable", "fused_modulate", "layer_norm_modulate"]
