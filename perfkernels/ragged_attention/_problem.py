"""The sizes and settings of a call, from which its launches follow."""

from typing import Any, NamedTuple

import torch


class Problem(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    sequences: int
    tokens: int
    key_tokens: int
    heads: int
    key_heads: int
    dim: int
    packed: bool
    masked: bool
    causal: bool
    scale: float
    window: int

    @property
    def mean_length(self) -> float:
        return min(self.tokens, self.key_tokens) / self.sequences

    @property
    def arguments(self) -> dict[str, Any]:
        """Those that all the kernels share."""
        return {
            "sequences": self.sequences,
            "tokens": self.tokens,
            "key_tokens": self.key_tokens,
            "scale": self.scale,
            "HEADS": self.heads,
            "GROUP": self.heads // self.key_heads,
            "DIM": self.dim,
            "PACKED": self.packed,
            "CAUSAL": self.causal,
            "WINDOW": self.window,
        }
