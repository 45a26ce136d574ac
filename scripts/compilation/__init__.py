"""Compiles every kernel for each Triton and card, with no GPU. Run `python -m scripts.compilation`."""
