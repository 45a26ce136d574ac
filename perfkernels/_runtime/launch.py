"""A kernel launch with everything but its tensors worked out, and the arithmetic of grids and strides."""

import math
import pkgutil
import struct
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from perfkernels._runtime import compat, launcher
from perfkernels._runtime.backend import INTERPRETER_IS_ON
from perfkernels._runtime.fallback import retire_if_tuned
from perfkernels._runtime.recorder import Recorder

_binaries: dict[tuple[Any, ...], dict[tuple[Any, ...], compat.Binary]] = defaultdict(dict)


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


class Box(NamedTuple):
    """The tile of a tensor that a kernel takes as a TMA descriptor."""

    shape: Sequence[int]
    itemsize: int
    layout: Callable[[torch.Tensor], launcher.TmaLayout] = lambda tensor: (tensor.shape, tensor.stride())


class Launch:
    """A kernel's first parameters are tensors, which each call passes. The rest are given here, by name.

    `kernel` is "MODULE:FUNCTION" within this package. Arguments that it does not take are ignored, so that
    related kernels can share them. Constants have upper-case names. A kernel whose constant PDL is true must
    call `gdc_wait` before it touches memory. It takes the tensors named in `descriptors` through TMA.

    On every call, Triton's `kernel[grid](...)` works out which binary fits all the arguments. We look it up
    by the tensors' dtypes alone, so integer parameters must be typed and marked `do_not_specialize`. Only the
    first launch of a binary goes through Triton, and later ones through launcher.c.
    """

    def __init__(
        self,
        kernel: str,
        programs: int,
        warps: int,
        descriptors: Mapping[str, Box] | None = None,
        max_registers: int | None = None,
        **arguments: Any,
    ) -> None:
        self.name, self.programs = kernel, programs
        try:
            self.kernel = _import_kernel(kernel)
            names = self.kernel.arg_names
            self._describers = {
                names.index(name): (box.layout, compat.tma_describer(box.shape, box.itemsize))
                for name, box in (descriptors or {}).items()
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
        self._bound: dict[tuple[Any, ...], launcher.Bound] = {}

    @property
    def takes_descriptors(self) -> bool:
        return bool(self._describers)

    def arguments(self, tensors: Sequence[Any]) -> list[Any]:
        """As Triton takes them."""
        values = [*tensors, *self.fixed_arguments]
        for position, (layout, describe) in self._describers.items():
            if tensors[position] is not None:
                values[position] = describe(tensors[position], *layout(tensors[position]))
        return values

    def __call__(self, *tensors: Any) -> None:
        if isinstance(recorder := compat.innermost_mode(), Recorder):
            recorder.launch(self, tensors)
            return
        signature = _signature(tensors)
        stream = compat.direct_stream(signature[0])() if signature in self._binaries else None
        if stream is None:
            self._launch_through_triton(tensors, signature)
            return
        described = [tensors[index] for index in self._describers if tensors[index] is not None]
        key = signature, *[(tensor.shape, tensor.stride()) for tensor in described]
        if key not in self._bound:
            bind = self._binder(self._binaries[signature], tensors)
            self._bound[key] = bind([(slot, 0) for slot in range(len(tensors))])
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        self._bound[key](struct.pack(f"{len(addresses) + 1}Q", *addresses, stream))

    def binder(self, tensors: Sequence[Any]) -> launcher.Binder | None:
        """For this launch on tensors like these. None if only Triton can launch it."""
        binary = self._binaries.get(_signature(tensors))
        return binary and self._binder(binary, tensors)

    def _binder(self, binary: compat.Binary, tensors: Sequence[Any]) -> launcher.Binder:
        layouts = {
            position: layout(tensors[position])
            for position, (layout, _) in self._describers.items()
            if tensors[position] is not None
        }
        return launcher.binder(binary, self.programs, (*tensors, *self.fixed_arguments), layouts)

    def _launch_through_triton(self, tensors: Sequence[Any], signature: tuple[Any, ...]) -> None:
        device, is_aligned, *dtypes = signature
        if INTERPRETER_IS_ON and torch.bfloat16 in dtypes:
            raise TypeError(
                "Triton's interpreter gives wrong results in torch.bfloat16: use float16 or float32, or "
                "unset TRITON_INTERPRET, so that CPU tensors run the reference"
            )
        if device >= 0 and not torch.version.hip:
            launcher.build_ahead()
        try:
            with torch.cuda.device_of(tensors[0]):
                compiled = self.kernel[(self.programs,)](*self.arguments(tensors), **self.options)
        except Exception as error:
            retire_if_tuned(self.name, error)
            raise
        if is_aligned and device >= 0 and signature not in self._binaries:
            binary = compat.describe_binary(compiled)
            if binary and launcher.can_launch(binary):
                self._binaries[signature] = binary


def _signature(tensors: Sequence[Any]) -> tuple[Any, ...]:
    """The device, whether every tensor starts on 16 bytes, and their dtypes."""
    address_bits = 0
    for tensor in tensors:
        if tensor is not None:
            address_bits |= tensor.data_ptr()
    dtypes = [None if tensor is None else tensor.dtype for tensor in tensors]
    return tensors[0].get_device(), address_bits % 16 == 0, *dtypes


def _import_kernel(name: str) -> Any:
    """Triton is imported for the first launch, so that everything else works without it."""
    try:
        compat.warn_once_of_untested_triton()
        kernel = pkgutil.resolve_name(f"perfkernels.{name}")
    except ImportError as error:
        if not (error.name or "").startswith("triton"):
            raise
        raise ImportError(
            f"perfkernels needs Triton to run on a GPU: pip install 'triton>=3.6' ({error})", name=error.name
        ) from error
    compat.settle_cache_key(kernel)
    return kernel
