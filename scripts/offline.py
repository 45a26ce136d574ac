"""Compiles what calls would launch, with no GPU. CI checks the binaries; tuning fills Triton's cache."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

from perfkernels._runtime import backend, launch, target
from perfkernels._runtime.plans import clear_plans


@contextlib.contextmanager
def compile_only(capability: int | str, once: bool = False) -> Iterator[dict[str, Any]]:
    """Calls on CPU tensors compile their kernels and run nothing. Yields the binaries by hash.

    `capability` is NVIDIA's, such as 90, or an AMD architecture, such as "gfx942".
    With `once`, only the first launch of each kernel is compiled.
    Triton remembers the target, so use it in a process that launches nothing.
    """
    import triton
    from triton.backends.compiler import GPUTarget

    if isinstance(capability, int):
        arch, gpu = f"sm_{capability}", GPUTarget("cuda", capability, 32)
    else:
        arch, gpu = capability, GPUTarget("hip", capability, 64)
    card = mock.Mock()
    card.get_current_target.return_value = gpu
    card.get_current_device.return_value = 0
    triton.runtime.driver.set_active(card)
    binaries, seen = {}, set()

    def compile_launch(self: launch.Launch, *tensors: Any) -> None:
        for parameter, value in zip(self.kernel.params[len(tensors) :], self.fixed_arguments, strict=True):
            if isinstance(value, int) and not parameter.is_constexpr:
                assert parameter.do_not_specialize and parameter.annotation, (
                    f"{parameter.name} is specialized"
                )
        if once and self.name in seen:
            return
        seen.add(self.name)
        binary = self.kernel.warmup(*self.arguments(tensors), grid=(1,), **self.options)
        binaries[binary.hash] = binary

    with (
        mock.patch.object(backend, "TRITON_ON_CPU", True),
        mock.patch.object(launch.Launch, "__call__", compile_launch),
        mock.patch.object(target, "_describe_card", lambda _: (arch, 2)),
    ):
        clear_plans()
        try:
            yield binaries
        finally:
            clear_plans()
