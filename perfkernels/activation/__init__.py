"""GELU, alone and fused with row quantization."""
