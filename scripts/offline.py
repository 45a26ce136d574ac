"""Compiles what calls would launch, with no GPU. CI checks the binaries; tuning fills Triton's cache."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

from perfkernels._runtime import backend, launch
from perfkernels._runtime.target import force_portable


@contextlib.contextmanager
def compile_only(capability: int) -> Iterator[dict[str, Any]]:
    """Calls on CPU tensors compile their kernels and run nothing. Yields the binaries by hash.

    Triton remembers the target, so use it in a process that launches nothing.
    """
    import triton
    from triton.backends.compiler import GPUTarget

    card = mock.Mock()
    card.get_current_target.return_value = GPUTarget("cuda", capability, 32)
    card.get_current_device.return_value = 0
    triton.runtime.driver.set_active(card)
    binaries = {}

    def compile_launch(self: launch.Launch, *tensors: Any) -> None:
        for parameter, value in zip(self.kernel.params[len(tensors) :], self.fixed_arguments, strict=True):
            if isinstance(value, int) and not parameter.is_constexpr:
                assert parameter.do_not_specialize and parameter.annotation, (
                    f"{parameter.name} is specialized"
                )
        binary = self.kernel.warmup(*self.arguments(tensors), grid=(1,), **self.options)
        binaries[binary.hash] = binary

    with (
        mock.patch.object(backend, "TRITON_ON_CPU", True),
        mock.patch.object(launch.Launch, "__call__", compile_launch),
        contextlib.nullcontext() if capability == 90 else force_portable(),
    ):
        yield binaries
