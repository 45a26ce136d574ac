"""The MLP's GELU and second layer, on half of the rows at a time, which halves the codes alive at once."""

from torch import Tensor

from perfkernels.activation._launch import gelu_quantize_into
from perfkernels.switchback._launch import matmul_into

# From here on, the two further launches cost a step nothing that can be measured.
FEWEST_ELEMENTS = 2**27


def gelu_and_project(
    hidden: Tensor, approximate: str, w: Tensor, state_w: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The output and the activation."""
    out, activation = hidden.new_empty((len(hidden), len(w))), hidden.new_empty(hidden.shape)
    middle = len(hidden) // 32 * 16  # keeps the second half aligned
    for rows in (slice(middle), slice(middle, None)) if middle else (slice(None),):
        codes, state = gelu_quantize_into(activation[rows], hidden[rows], approximate)
        matmul_into(out[rows], codes, w, state, state_w, bias)
        del codes
    return out, activation
