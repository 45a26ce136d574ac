"""The switches of this process. torch's are found by name, so that a new release's are covered too."""

import contextlib
import functools
import gc
import os
import re
import sys
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

_GETTER = re.compile(r"(_cuda_|_?)(?:get|is)_(\w+)")
# torch reorders this itself, once, at the first attention. Setting it back would change the backend.
_SET_BY_TORCH = {"_get_sdp_priority_order"}
# Parents come first: a child that is "none" reads as its parent.
_PRECISIONS = [("generic", "all")] + [
    (backend, operator) for backend in ("cuda", "mkldnn") for operator in ("all", "matmul", "conv", "rnn")
]


class _Switch(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], object] | None = None


def read_switches() -> dict[str, Any]:
    with warnings.catch_warnings(action="ignore"):  # some getters are deprecated
        return {name: _read(switch) for name, switch in _switches().items()}


def changed_switches(saved: dict[str, Any]) -> list[str]:
    return [name for name, value in read_switches().items() if value != saved[name]]


def put_back(saved: dict[str, Any]) -> list[str]:
    """Returns the names of those that could not be put back."""
    if not changed_switches(saved):
        return []
    with warnings.catch_warnings(action="ignore"):
        for name, switch in [*_switches().items()] * 2:  # setting one can move another
            if switch.set and _read(switch) != saved[name]:
                with contextlib.suppress(Exception):
                    switch.set(saved[name])
    return changed_switches(saved)


def _read(switch: _Switch) -> Any:
    try:
        return switch.get()
    except Exception as error:  # the old matmul precision, for one, is unreadable once the new one is set
        return type(error)


@functools.cache
def _switches() -> dict[str, _Switch]:
    native, found = vars(torch._C), {}
    for name in native.keys() - _SET_BY_TORCH:
        if match := _GETTER.fullmatch(name):
            setters = (native.get(f"{prefix}set_{match[2]}") for prefix in (match[1], "", "_"))
            setter = next(filter(None, setters), None)
            if setter or name.endswith(("_enabled", "_only")):
                found[name] = _Switch(native[name], setter)
        elif re.fullmatch(r"_len_\w+_stack", name):
            found[name] = _Switch(native[name])
    # A TypeError means that the getter takes arguments.
    found = {name: found[name] for name in sorted(found) if _read(found[name]) is not TypeError}
    if "_get_fp32_precision_getter" in native:
        pair = native["_get_fp32_precision_getter"], native["_set_fp32_precision_setter"]
        for key in _PRECISIONS:
            found[f"fp32_precision {key}"] = _Switch(*(functools.partial(half, *key) for half in pair))
    found |= {
        "default device": _Switch(torch.get_default_device, _set_default_device),
        "included dispatch keys": _Switch(lambda: repr(native["_dispatch_tls_local_include_set"]())),
        "excluded dispatch keys": _Switch(lambda: repr(native["_dispatch_tls_local_exclude_set"]())),
        "flushing of denormals": _Switch(lambda: sys.float_info.min / 2 == 0, torch.set_flush_denormal),
        "CUDA stream": _Switch(lambda: torch.cuda.is_initialized() and torch.cuda.current_stream().stream_id),
        "environment": _Switch(_environment, _set_environment),
        "working folder": _Switch(os.getcwd, os.chdir),
        "CPU affinity": _Switch(lambda: os.sched_getaffinity(0), lambda cpus: os.sched_setaffinity(0, cpus)),
        "garbage collector": _Switch(gc.isenabled, lambda on: gc.enable() if on else gc.disable()),
        "tracer": _Switch(sys.gettrace, sys.settrace),
        "profiler": _Switch(sys.getprofile, sys.setprofile),
    }
    # A value that does not equal itself can show no change.
    return {name: switch for name, switch in found.items() if _read(switch) == _read(switch)}


def _set_default_device(device: torch.device) -> None:
    torch.set_default_device(None if device.type == "cpu" else device)


def _environment() -> dict[str, str]:
    # Importing torch's compiler sets this one to the folder that it would use anyway.
    return {name: value for name, value in os.environ.items() if name != "TORCHINDUCTOR_CACHE_DIR"}


def _set_environment(variables: dict[str, str]) -> None:
    os.environ.clear()
    os.environ.update(variables)
