"""Prints each kernel's keys in Triton's cache: as a process's first kernel, and after others."""

import importlib
import json
import multiprocessing
from pathlib import Path

from triton.runtime import JITFunction

import perfkernels
from perfkernels._runtime.launch import _import_kernel


def kernel_names():
    package = Path(perfkernels.__file__).parent
    for path in sorted([*package.glob("*/_kernels*.py"), package / "_device/sums.py"]):
        module = importlib.import_module(f"perfkernels.{path.parent.name}.{path.stem}")
        for name, value in vars(module).items():
            if isinstance(value, JITFunction) and value.__module__ == module.__name__ and name[0] != "_":
                yield f"{path.parent.name}.{path.stem}:{name}"


def keys_of(names):
    return {name: _import_kernel(name).cache_key for name in names}


if __name__ == "__main__":
    names = list(kernel_names())
    orders = [names, names[::-1], *([name] for name in names)]
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        runs = pool.map(keys_of, orders, chunksize=1)
    print(json.dumps({name: [run[name] for run in runs if name in run] for name in names}))
