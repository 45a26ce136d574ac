"""Triton and Gluon pieces that kernel families share. Only `host` can be imported without Triton."""
