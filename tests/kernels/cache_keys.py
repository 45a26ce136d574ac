"""Prints each kernel's keys in Triton's cache: as a process's first kernel, and after others."""

import json
import multiprocessing
import pkgutil

from perfkernels._runtime.launch import _import_kernel
from scripts.compilation.check import kernel_names


def keys_of(names):
    return {name: _import_kernel(name).cache_key for name in names}


if __name__ == "__main__":
    names = kernel_names()
    for name in names:
        pkgutil.resolve_name(f"perfkernels.{name}")  # imported once for all forks, and not yet hashed
    orders = [names, names[::-1], *([name] for name in names)]
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        runs = pool.map(keys_of, orders, chunksize=1)
    print(json.dumps({name: [run[name] for run in runs if name in run] for name in names}))
