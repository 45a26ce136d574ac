"""Distance of a result from its reference."""

import math

import torch


def relative_rms_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """RMS of the difference over RMS of `expected`. A NaN, an infinity or a wrong shape gives infinity."""
    if actual.shape != expected.shape:
        return math.inf
    expected = expected.detach().double()
    distance = torch.linalg.vector_norm(actual.detach().double() - expected).item()
    if not math.isfinite(distance):
        return math.inf
    size = torch.linalg.vector_norm(expected).item()
    return distance / size if size else distance
