"""`x * (1 + scale) + shift`, alone and after a LayerNorm."""
