"""Watches one call, and notes its allocations, frees, launches and torch operators."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from perfkernels._runtime import compat
from perfkernels._runtime.launcher import Binder

_ALLOCATIONS = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")


class View(NamedTuple):
    """A tensor, within that of a slot. The first slots are the call's arguments."""

    slot: int
    offset: int
    """In bytes."""
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def extent(self) -> int:
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return (last + 1) * self.dtype.itemsize


class Allocation(NamedTuple):
    slot: int


class Free(NamedTuple):
    slot: int


class Call(NamedTuple):
    """Of a torch operator, or of a `Launch`. Each tensor among the arguments is a `View`."""

    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]
    slot: int | None = None
    """For a new tensor that it returns."""
    is_launch: bool = False
    bind: Binder | None = None
    """For a launch that need not go through Triton."""


Event = Allocation | Free | Call


class Recording(NamedTuple):
    device: torch.device
    arguments: int
    layouts: dict[int, View]
    """Of each slot that holds a tensor."""
    events: list[Event]
    results: list[View | None]
    result_type: type


class _Launch(Protocol):
    def __call__(self, *tensors: Any) -> None: ...

    def binder(self, tensors: Sequence[Any]) -> Binder | None: ...


class _NotReplayable(Exception):
    """The call reads a value, or uses a tensor that is neither an argument nor its own."""


def record(function: Callable[..., Any], arguments: Sequence[Any]) -> tuple[Any, Recording | None]:
    """The function's result, and its recording unless it cannot be replayed."""
    recorder = Recorder(arguments)
    try:
        with compat.dispatching_to(recorder):
            result = function(*arguments)
        return result, recorder.finish(result)
    finally:
        recorder.stop_watching()


def as_one_step(function: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """A replay calls it again, and so follows what torch chooses within it. It returns a new tensor."""
    if not torch.compiler.is_compiling() and isinstance(recorder := compat.innermost_mode(), Recorder):
        return recorder.call(function, arguments)
    return function(*arguments)


class Recorder:
    """It holds none of the call's own tensors, so it sees when each is freed."""

    def __init__(self, arguments: Sequence[Any]) -> None:
        self._device, self._count, self._next_slot = arguments[0].device, len(arguments), len(arguments)
        self._arguments = {id(a): slot for slot, a in enumerate(arguments) if isinstance(a, Tensor)}
        self._layouts: dict[int, View] = {}
        self._by_storage: dict[int, list[tuple[int, int]]] = {}
        """The slot and the address of each known tensor."""
        self._watched: list[object] = [arguments[slot].untyped_storage() for slot in self._arguments.values()]
        """The arguments' storages, so that nothing else gets their ids, and weak references to the rest."""
        self._events: list[Event] = []
        self._is_replayable = True
        for slot in self._arguments.values():
            self._register(slot, arguments[slot])

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = op(*args, **kwargs)
        try:
            self._note_operator(op, args, kwargs, result)
        except _NotReplayable:
            self._is_replayable = False
        return result

    def launch(self, launch: _Launch, tensors: Sequence[Any]) -> None:
        with compat.dispatching_to(None):
            launch(*tensors)
        try:
            self._events.append(
                Call(launch, self._locate_all(tensors), {}, None, True, launch.binder(tensors))
            )
        except _NotReplayable:
            self._is_replayable = False

    def call(self, function: Callable[..., Tensor], arguments: Sequence[Any]) -> Tensor:
        with compat.dispatching_to(None):
            result = function(*arguments)
        try:
            self._events.append(Call(function, self._locate_all(arguments), {}, self._new_slot(result)))
        except _NotReplayable:
            self._is_replayable = False
        return result

    def finish(self, result: Any) -> Recording | None:
        results = result if type(result) in (tuple, list) else [result]
        try:
            views = [None if tensor is None else self._locate(tensor) for tensor in results]
        except _NotReplayable:
            return None
        if not (self._is_replayable and any(isinstance(e, Call) and e.is_launch for e in self._events)):
            return None
        return Recording(self._device, self._count, self._layouts, self._events, views, type(result))

    def stop_watching(self) -> None:
        self._watched.clear()

    def _note_operator(self, op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        outputs = result if isinstance(result, tuple | list) else [result]
        if torch.Tag.inplace_view in op.tags or not all(isinstance(tensor, Tensor) for tensor in outputs):
            raise _NotReplayable
        is_new = any(id(tensor.untyped_storage()) not in self._by_storage for tensor in outputs)
        if not is_new and not compat.written_arguments(op, args, kwargs):
            return  # a view, which is located when it is used
        if is_new and (not isinstance(result, Tensor) or result.device != self._device):
            raise _NotReplayable
        if op.namespace == "aten" and op.overloadpacket.__name__ in _ALLOCATIONS:
            self._events.append(Allocation(self._new_slot(result)))
        else:
            located = (
                self._locate_all(args),
                {name: self._locate_all(value) for name, value in kwargs.items()},
            )
            self._events.append(Call(op, *located, self._new_slot(result) if is_new else None))

    def _new_slot(self, tensor: Tensor) -> int:
        slot, storage = self._next_slot, tensor.untyped_storage()
        self._next_slot += 1
        self._register(slot, tensor)
        self._watched.append(weakref.ref(storage, functools.partial(self._note_free, slot, id(storage))))
        return slot

    def _note_free(self, slot: int, storage: int, _: object) -> None:
        del self._by_storage[storage]
        self._events.append(Free(slot))

    def _register(self, slot: int, tensor: Tensor) -> None:
        self._layouts[slot] = View(slot, 0, tensor.dtype, tuple(tensor.shape), tensor.stride())
        self._by_storage.setdefault(id(tensor.untyped_storage()), []).append((slot, tensor.data_ptr()))

    def _locate(self, tensor: Any) -> View:
        if not isinstance(tensor, Tensor):
            raise _NotReplayable
        if id(tensor) in self._arguments:
            return self._layouts[self._arguments[id(tensor)]]
        address, layout = tensor.data_ptr(), (tensor.dtype, tuple(tensor.shape), tensor.stride())
        known = self._by_storage.get(id(tensor.untyped_storage()), ())
        views = [View(slot, address - start, *layout) for slot, start in known]
        # Arguments may share a storage now, and not in a later call.
        views = [view for view in views if 0 <= view.offset <= self._layouts[view.slot].extent - view.extent]
        if len(views) != 1:
            raise _NotReplayable
        return views[0]

    def _locate_all(self, argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return [self._locate_all(item) for item in argument]
        return self._locate(argument) if isinstance(argument, Tensor) else argument
