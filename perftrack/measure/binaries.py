"""What Triton knows about the kernels that a call launches, and the profiler does not."""

import gc
import hashlib
import io
import sys
from collections import defaultdict
from typing import Any

from elftools.elf.elffile import ELFFile

from perftrack.measure.timers import Call


def triton_launches(call: Call) -> dict[str, list[dict[str, Any]]]:
    """Per kernel name, the spills, settings and binary hash of each launch, in launch order."""
    if "triton" not in sys.modules:
        return {}
    from triton import knobs
    from triton.compiler import CompiledKernel

    handles: list[int] = []

    def note(launch: Any) -> None:
        if launch is not None:
            handles.append(launch.get()["function"])

    if call.prepare:
        call.prepare()
    knobs.runtime.launch_enter_hook.add(note)
    try:
        call.run()
    finally:
        knobs.runtime.launch_enter_hook.remove(note)

    launches: dict[str, list[dict[str, Any]]] = defaultdict(list)
    if handles:
        # The hook gives only a driver handle, and Triton keeps no index from handles to kernels.
        loaded = {item.function: item for item in gc.get_objects() if type(item) is CompiledKernel}
        for kernel in (loaded[handle] for handle in handles if handle in loaded):
            launches[kernel.name].append(describe(kernel))
    return launches


def describe(kernel: Any) -> dict[str, Any]:
    settings = {"num_warps": kernel.metadata.num_warps, "num_stages": kernel.metadata.num_stages}
    for (position, *nested), value in getattr(kernel.src, "constants", {}).items():
        if not nested and isinstance(value, int | float | str):
            settings[kernel.src.fn.arg_names[position]] = value
    return {
        "spills": kernel.n_spills,
        "settings": tuple(settings.items()),
        "binary": machine_code_hash(kernel.asm["cubin"]),
    }


def machine_code_hash(cubin: bytes) -> str:
    """A hash of the instructions alone: the rest of a cubin changes with source paths and line numbers."""
    digest = hashlib.sha256()
    for section in ELFFile(io.BytesIO(cubin)).iter_sections():
        if section.name.startswith(".text"):
            digest.update(section.data())
    return digest.hexdigest()[:12]
