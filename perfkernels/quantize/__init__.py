"""Symmetric int8 quantization: by row, by column, or of a whole tensor."""
