"""Builds this folder's C files on first use, as Triton builds its own, so installing needs no compiler."""

import functools
import warnings
from concurrent.futures import Future, ThreadPoolExecutor
from importlib import resources
from typing import Any

from perfkernels._runtime import compat


@functools.cache
def start_building(name: str, uses_cuda: bool) -> Future[Any]:
    """In a thread, so that the caller can compile a kernel while the C compiler runs."""
    source = resources.files(__package__).joinpath(f"{name}.c").read_text()
    return ThreadPoolExecutor(1).submit(compat.build_extension, f"perfkernels_{name}", source, uses_cuda)


@functools.cache
def extension(name: str, uses_cuda: bool = False) -> Any:
    """The module of NAME.c. None if it cannot be built, which costs host time and nothing else."""
    try:
        return start_building(name, uses_cuda).result()
    except Exception as error:
        warnings.warn(
            f"perfkernels could not build its {name}.c ({error}), so each call costs the host more time",
            RuntimeWarning,
            stacklevel=2,
        )
        return None
