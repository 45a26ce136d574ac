"""LayerNorm, on the kernels of the modulate family."""
