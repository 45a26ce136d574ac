"""A kernel launch with everything but its tensors worked out."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

_Setting = TypeVar("_Setting")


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

    Kernels take it as a constant, and strides in units of it. Triton can then vectorize, yet it sees no
    stride whose divisibility changes with the batch size or length, and would make it compile anew.
    """
    return math.gcd(16, *counts)


def unit_stride(tensor: torch.Tensor) -> torch.Tensor:
    """Kernels take any strides but the last."""
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def for_width(settings: dict[int, _Setting], width: int) -> _Setting:
    """The entry with the smallest key that is at least `width`."""
    return settings[min(widest for widest in settings if width <= widest)]


class Launch:
    """The kernel's parameters are its tensors, then `scalars`, then `constants`.

    `kernel[grid](...)` works out anew on every call which binary fits its arguments. Here the binary is
    looked up by the tensors' dtypes alone, so integer scalars must be typed and not specialized.

    A kernel with a true constant EARLY is set up while the kernel before it drains, and must call
    `gdc_wait` before it touches memory.
    """

    def __init__(
        self, kernel: Any, programs: int, scalars: tuple[int | float, ...], warps: int, **constants: Any
    ) -> None:
        self.kernel = kernel
        self.programs = programs
        self.options = {"num_warps": warps, "launch_pdl": constants.get("EARLY", False)}
        values = [constants[name] for name in kernel.arg_names[len(kernel.arg_names) - len(constants) :]]
        self.fixed_arguments = (*scalars, *values)
        self.descriptors: dict[int, Callable[[torch.Tensor], Any]] = {}
        """By position: wraps a tensor that the kernel takes as a TMA descriptor."""
        self._binaries = _binaries[kernel.fn, warps, *values]

    def arguments(self, tensors: Sequence[Any]) -> list[Any]:
        described = (self.descriptors[i](t) if i in self.descriptors else t for i, t in enumerate(tensors))
        return [*described, *self.fixed_arguments]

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
        # A profiler's launch hooks are called by Triton's own path.
        if known and aligned and not known.hooks.calls and device == torch._C._cuda_getDevice():
            for position in self.descriptors:
                addresses[position] = self.descriptors[position](tensors[position])
            stream = torch._C._cuda_getCurrentRawStream(device)
            known.run(self.programs, 1, 1, stream, *known.header, *addresses, *self.fixed_arguments)
            return
        with torch.cuda.device_of(tensors[0]):
            binary = self.kernel[(self.programs,)](*self.arguments(tensors), **self.options)
        if aligned and device >= 0 and not known and (direct := _direct_entry(binary)):
            self._binaries[tuple(key)] = direct

    def for_repeats(self) -> Callable[..., None]:
        """For calls that all pass the same dtypes on the same device. It looks their binary up once."""
        assert not self.descriptors
        programs, fixed_arguments = self.programs, self.fixed_arguments
        known, device = None, -1

        def launch(*tensors: Any) -> None:
            nonlocal known, device
            if known and not known.hooks.calls and device == torch._C._cuda_getDevice():
                addresses = []
                for tensor in tensors:
                    address = None if tensor is None else tensor.data_ptr()
                    if address and address % 16:
                        break
                    addresses.append(address)
                else:
                    stream = torch._C._cuda_getCurrentRawStream(device)
                    known.run(programs, 1, 1, stream, *known.header, *addresses, *fixed_arguments)
                    return
            self(*tensors)
            device = tensors[0].get_device()
            known = self._binaries.get((device, *(None if t is None else t.dtype for t in tensors)))

        return launch


class _DirectEntry(NamedTuple):
    run: Callable[..., None]
    header: tuple[Any, ...]
    hooks: Any


_binaries: dict[tuple[Any, ...], dict[tuple[Any, ...], _DirectEntry]] = defaultdict(dict)
# The launcher's arguments are internal to Triton. Other versions take the public, slower path.
_KNOWN_LAUNCHERS = ("3.6.", "3.7.")


def _direct_entry(binary: Any) -> _DirectEntry | None:
    import triton

    if not triton.__version__.startswith(_KNOWN_LAUNCHERS) or binary is None:
        return None
    launcher, hooks = binary.run, triton.knobs.runtime.launch_enter_hook
    metadata = binary.packed_metadata, None, None, None
    if triton.__version__.startswith("3.6.") and not (
        launcher.global_scratch_size or launcher.profile_scratch_size
    ):  # all that its Python wrapper adds is scratch memory
        flags = launcher.launch_cooperative_grid, launcher.launch_pdl, None, None
        return _DirectEntry(launcher.launch, (binary.function, *flags, *metadata), hooks)
    return _DirectEntry(launcher, (binary.function, *metadata), hooks)
