"""Fast Triton kernels for transformers."""
