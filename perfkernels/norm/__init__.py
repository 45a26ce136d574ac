"""LayerNorm and modulate (`x * (1 + scale) + shift`), which are one set of kernels."""
