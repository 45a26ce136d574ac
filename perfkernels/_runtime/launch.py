"""A kernel launch with everything but its tensors worked out."""

import math
from typing import Any

import torch


def ceil_div(size: int, block: int) -> int:
    return -(-size // block)


def next_power_of_2(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def common_alignment(*counts: int) -> int:
    """The largest power of two up to 16 that divides all these element counts.

    Kernels take it as a constant, and strides in units of it. Triton can then vectorize, yet it sees no
    stride whose divisibility changes with the batch size or length, and would make it compile anew.
    """
    return math.gcd(16, *counts)


class Launch:
    """The kernel's parameters are its tensors, then `scalars`, then `constants`."""

    def __init__(
        self, kernel: Any, programs: int, scalars: tuple[int | float, ...], warps: int, **constants: Any
    ) -> None:
        self.kernel = kernel
        self.programs = programs
        self.options = {"num_warps": warps}
        names = kernel.arg_names[len(kernel.arg_names) - len(constants) :]
        self.fixed_arguments = (*scalars, *(constants[name] for name in names))

    def __call__(self, *tensors: torch.Tensor | None) -> None:
        if self.programs:
            with torch.cuda.device_of(tensors[0]):
                self.kernel[(self.programs,)](*tensors, *self.fixed_arguments, **self.options)
