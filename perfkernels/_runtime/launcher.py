"""Packs a launch into the structs of launcher.c."""

import contextlib
import functools
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from perfkernels._runtime import compat
from perfkernels._runtime.extensions import extension, start_building

Place = tuple[int, int]
"""Where a launch finds a tensor: the index of an address, and an offset from it in bytes."""
Bound = Callable[[bytes], None]
"""A launch that needs only addresses, of 64 bits each. The last is the stream's."""
Binder = Callable[[Sequence[Place | None]], Bound]
"""Takes a place for each of a launch's tensors."""
TmaLayout = tuple[Sequence[int], Sequence[int]]
"""The shape and the strides by which TMA addresses a tensor."""

_VALUE, _POINTER, _DESCRIPTOR = range(3)
_MOST_PARAMETERS, _MOST_DESCRIPTORS, _MOST_RANK = 128, 8, 5
_SMALL_TENSOR_BYTES = 128 * 1024
_KERNEL, _DESCRIPTOR_FIELDS = struct.Struct("7Q"), struct.Struct(f"{4 + 3 * _MOST_RANK}Q")
_ADDRESS = struct.Struct("3Q")
_SCALARS = {"i32": struct.Struct("2Qi4x"), "i64": struct.Struct("2Qq"), "fp32": struct.Struct("2Qf4x")}


def build_ahead() -> None:
    with contextlib.suppress(Exception):  # `extension` warns of it, if the launcher is needed
        start_building("launcher", True)


def can_launch(binary: compat.Binary) -> bool:
    known = all(kind in _SCALARS or kind in ("pointer", "descriptor") for _, kind in binary.parameters)
    most = len(binary.parameters) + 2 * _MOST_RANK * len(binary.descriptors) + binary.unused_pointers
    fits = most <= _MOST_PARAMETERS and len(binary.descriptors) <= _MOST_DESCRIPTORS
    return known and fits and extension("launcher", True) is not None


def binder(
    binary: compat.Binary, programs: int, arguments: Sequence[Any], layouts: Mapping[int, TmaLayout]
) -> Binder:
    """`arguments` are all of the kernel's, and `layouts` those of its descriptors. It keeps no tensor."""
    parameters: list[tuple[int, int | None, bytes]] = []  # the kind, any tensor's position, and the rest
    tiles = iter(binary.descriptors)
    for index, kind in binary.parameters:
        value = arguments[index]
        if kind == "pointer":
            parameters.append((_POINTER, index, b""))
        elif kind == "descriptor":
            sizes, strides = layouts[index]
            parameters.append((_DESCRIPTOR, index, _descriptor(sizes, strides, value.itemsize, next(tiles))))
            parameters += [_scalar("i32", size) for size in sizes]
            parameters += [_scalar("i64", stride) for stride in strides]
        else:
            parameters.append(_scalar(kind, value))
    parameters += [_scalar("i64", 0)] * binary.unused_pointers
    shape = programs, binary.threads, binary.shared_bytes, binary.has_pdl
    kernel = _KERNEL.pack(binary.function, arguments[0].get_device(), *shape, len(parameters))

    def bind(places: Sequence[Any]) -> Bound:
        packed = [
            rest if at is None else _ADDRESS.pack(kind, *places[at]) + rest for kind, at, rest in parameters
        ]
        return functools.partial(extension("launcher", True).launch, b"".join([kernel, *packed]))

    return bind


def _scalar(kind: str, value: float) -> tuple[int, None, bytes]:
    return _VALUE, None, _SCALARS[kind].pack(_VALUE, 0, value)


def _descriptor(shape: Sequence[int], strides: Sequence[int], itemsize: int, tile: compat.TmaTile) -> bytes:
    shape, strides = shape[::-1], [stride * itemsize for stride in strides[::-1]]
    last_byte = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    fields = [tile.dtype, len(shape), tile.swizzle, last_byte + 1 < _SMALL_TENSOR_BYTES]
    for sizes in (shape, strides[1:], tile.shape[::-1]):
        fields += [*sizes, *[0] * (_MOST_RANK - len(sizes))]
    return _DESCRIPTOR_FIELDS.pack(*fields)
