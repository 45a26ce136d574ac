"""A kernel launch with everything but its tensors worked out, and the arithmetic of grids and strides."""

import math
import pkgutil
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from perfkernels._runtime import compat
from perfkernels._runtime.backend import INTERPRETER_IS_ON
from perfkernels._runtime.fallback import retire_if_tuned

_binaries: dict[tuple[Any, ...], dict[tuple[Any, ...], compat.DirectLaunch]] = defaultdict(dict)


def ceil_div(size: int, block: int) -> int:
    return -(-size // block)


def next_power_of_2(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def reciprocal(divisor: int) -> tuple[int, int]:
    """`n * multiplier >> exponent` is `n // divisor` for every n under 2**31, and stays within int64."""
    exponent = 31 + (divisor - 1).bit_length()
    return ceil_div(1 << exponent, divisor), exponent


def common_alignment(*counts: int) -> int:
    """The largest power of two up to 16 that divides all these element counts.

    Kernels take it as a constant, and their strides in units of it. That tells Triton that it can vectorize.
    If Triton specialized on the strides instead, a new batch size or length could make it compile again.
    """
    return math.gcd(16, *counts)


def unit_stride(tensor: torch.Tensor) -> torch.Tensor:
    """Kernels take any strides but the last."""
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def dense(vector: torch.Tensor | None) -> torch.Tensor | None:
    return None if vector is None else vector.contiguous()


class Launch:
    """A kernel's first parameters are tensors, which each call passes. The rest are given here, by name.

    `kernel` is "MODULE:FUNCTION" within this package. Arguments that it does not take are ignored, so that
    related kernels can share them. Constants have upper-case names. A kernel whose constant PDL is true must
    call `gdc_wait` before it touches memory. `descriptors` gives the block shape and the element size of each
    tensor that the kernel takes as a TMA descriptor.

    On every call, Triton's `kernel[grid](...)` works out which binary fits all the arguments. We look it up
    by the tensors' dtypes alone, so integer parameters must be typed and marked `do_not_specialize`.
    """

    def __init__(
        self,
        kernel: str,
        programs: int,
        warps: int,
        descriptors: Mapping[str, tuple[Sequence[int], int]] | None = None,
        max_registers: int | None = None,
        **arguments: Any,
    ) -> None:
        self.name, self.programs = kernel, programs
        try:
            self.kernel = _import_kernel(kernel)
            names = self.kernel.arg_names
            self._describers = {
                names.index(name): compat.tma_describer(*block)
                for name, block in (descriptors or {}).items()
                if name in names
            }
        except Exception as error:
            retire_if_tuned(kernel, error)
            raise
        fixed_names = names[next(index for index, name in enumerate(names) if name in arguments) :]
        self.fixed_arguments = tuple(arguments[name] for name in fixed_names)
        self.options = {"num_warps": warps, "enable_fp_fusion": True}
        if "PDL" in names and arguments["PDL"]:
            self.options["launch_pdl"] = True
        if max_registers:
            self.options["maxnreg"] = max_registers
        constants = [arguments[name] for name in fixed_names if name.isupper()]
        self._binaries = _binaries[kernel, *self.options.items(), *constants]

    @property
    def takes_descriptors(self) -> bool:
        return bool(self._describers)

    def arguments(self, tensors: Sequence[Any]) -> list[Any]:
        return [*self._described(tensors, list(tensors)), *self.fixed_arguments]

    def __call__(self, *tensors: Any) -> None:
        device = tensors[0].get_device()
        key = [device]
        addresses: list[int | None] = []
        address_bits = 0
        for tensor in tensors:
            if tensor is None:
                key.append(None)
                addresses.append(None)
            else:
                address = tensor.data_ptr()
                address_bits |= address
                key.append(tensor.dtype)
                addresses.append(address)
        aligned = address_bits % 16 == 0
        known = self._binaries.get(tuple(key))
        # Only Triton's own path calls a profiler's launch hooks.
        if (
            known is not None
            and aligned
            and known.knobs.launch_enter_hook in known.unassigned
            and not known.added_hooks
            and device == compat.current_device()
        ):
            if self._describers:
                self._described(tensors, addresses)
            stream = compat.current_stream(device)
            known.run(self.programs, 1, 1, stream, *known.header, *addresses, *self.fixed_arguments)
            return
        if INTERPRETER_IS_ON and torch.bfloat16 in key:
            raise TypeError(
                "Triton's interpreter gives wrong results in torch.bfloat16: use float16 or float32, or "
                "unset TRITON_INTERPRET, so that CPU tensors run the reference"
            )
        try:
            with torch.cuda.device_of(tensors[0]):
                binary = self.kernel[(self.programs,)](*self.arguments(tensors), **self.options)
        except Exception as error:
            retire_if_tuned(self.name, error)
            raise
        if aligned and device >= 0 and not known and (direct := compat.direct_launch(binary)):
            self._binaries[tuple(key)] = direct

    def for_one_signature(self) -> Callable[..., None]:
        """For calls that all pass the same dtypes on the same device. One lookup saves 1 to 2 µs a call."""
        assert not self._describers
        programs, fixed_arguments = self.programs, self.fixed_arguments
        known, device = None, -1

        def launch(*tensors: Any) -> None:
            nonlocal known, device
            if (
                known is not None
                and known.knobs.launch_enter_hook in known.unassigned
                and not known.added_hooks
                and device == compat.current_device()
            ):
                # Triton ignores what is passed for a tensor that was None when it compiled.
                addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
                if math.gcd(16, *addresses) == 16:
                    stream = compat.current_stream(device)
                    known.run(programs, 1, 1, stream, *known.header, *addresses, *fixed_arguments)
                    return
            self(*tensors)
            device = tensors[0].get_device()
            known = self._binaries.get((device, *(None if t is None else t.dtype for t in tensors)))

        return launch

    def _described(self, tensors: Sequence[Any], values: list[Any]) -> list[Any]:
        for position, describe in self._describers.items():
            if tensors[position] is not None:
                values[position] = describe(tensors[position])
        return values


def _import_kernel(name: str) -> Any:
    """Triton is imported for the first launch, so that everything else works without it."""
    try:
        compat.warn_once_of_untested_triton()
        return pkgutil.resolve_name(f"perfkernels.{name}")
    except ImportError as error:
        if not (error.name or "").startswith("triton"):
            raise
        raise ImportError(
            f"perfkernels needs Triton to run on a GPU: pip install 'triton>=3.6' ({error})", name=error.name
        ) from error
