"""torch's linear layer, into memory that the caller has chosen."""

import torch
from torch import Tensor


def linear_into(out: Tensor, rows: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    """All of one dtype, since autocast does not apply. It records no gradient."""
    if bias is None:
        torch.mm(rows, weight.t(), out=out)
    else:
        torch.addmm(bias, rows, weight.t(), out=out)
