"""What workers do with an asv suite. The parent names these functions in `Worker.call`."""

import contextlib
import io
import json
import math
import os
import sys
from collections.abc import Iterator
from typing import Any

import torch
from asv_runner._aux import SpecificImporter
from asv_runner.benchmarks.mark import SkipNotImplemented
from asv_runner.discovery import get_benchmark_from_name, list_benchmarks
from asv_runner.run import _run

from perftrack.asv_plugin import benchmark_types
from perftrack.asv_plugin.benchmark_types import DeviceTime, OnDevice
from perftrack.measure.device import current_device, gpu_uuid
from perftrack.measure.records import Kernel
from perftrack.measure.state import clean_slate, load_compiler
from perftrack.measure.timers import Timer, take_samples
from perftrack.measure.trace import trace_kernels
from perftrack.suite.benchmark import KernelBenchmark, require
from perftrack.suite.peers import measure_peers

benchmark_types.register()


def discover(benchmark_dir: str) -> list[dict[str, Any]]:
    listing = io.StringIO()
    list_benchmarks(benchmark_dir, listing)
    return list(json.loads(listing.getvalue()))


def kernel_classes(benchmark_dir: str) -> list[type[KernelBenchmark]]:
    names = [entry["name"] for entry in discover(benchmark_dir) if "mode" in entry and "perftrack" in entry]
    owners = (type(_load(benchmark_dir, name).kernel_benchmark) for name in names)
    return list(dict.fromkeys(owners))


def run(arguments: list[str], cwd: str) -> None:
    """Run one series, with the arguments that asv would give to a new process."""
    _drop_spare_importers()
    with contextlib.chdir(cwd), _keeping_affinity(), clean_slate():
        _run(arguments)


def peers(benchmark_dir: str, benchmark_ids: list[str]) -> list[dict[str, Any]]:
    """The peers' values for some series of one class and one shape."""
    load_compiler()
    loaded = [_load(benchmark_dir, benchmark_id) for benchmark_id in benchmark_ids]
    if loaded[0].kernel_benchmark is None:
        return [{} for _ in loaded]
    requests = [(item.name.rpartition(".")[2], getattr(item.func, "mode", None)) for item in loaded]
    with clean_slate():
        loaded[0].kernel_benchmark.make_inputs(*loaded[0]._build_params())
        try:
            return measure_peers(loaded[0].kernel_benchmark, requests)
        finally:
            loaded.clear()


def import_packages(packages: tuple[str, ...]) -> None:
    """Raises if a package is broken, but not if the commit lacks it."""
    for package in packages:
        with contextlib.suppress(NotImplementedError):
            require(package, "__name__")


def warm_up() -> str | None:
    """Create the CUDA context. Returns the card's UUID."""
    torch.zeros(1, device=current_device())
    return gpu_uuid()


class _OpenSeries:
    """A series that stays set up, so that the gate can alternate its samples with another process's."""

    def __init__(self) -> None:
        self._cleanup = contextlib.ExitStack()

    def open(self, benchmark_dir: str, benchmark_id: str, checked: bool) -> bool:
        """Replace the last series. False if this one is skipped. `checked` skips the check of its result."""
        self._cleanup.close()
        self.benchmark = benchmark = _load(benchmark_dir, benchmark_id)
        self.timer: Timer | None = None
        self._cleanup.enter_context(clean_slate())
        # Drops the tensors before `clean_slate` releases memory.
        self._cleanup.callback(vars(self).update, benchmark=None, timer=None)
        if isinstance(benchmark, OnDevice):
            benchmark.checked_elsewhere = checked
        if self.benchmark.setup_cache_key is not None:
            self.benchmark.set_cache(self.benchmark.do_setup_cache())
        skipped = self.benchmark.do_setup()
        self._cleanup.callback(self.benchmark.do_teardown)
        if not skipped and isinstance(benchmark, DeviceTime):
            self.timer = benchmark.make_timer()
        return not skipped

    def trace(self) -> list[Kernel]:
        return trace_kernels(self.benchmark.checked_call())

    def sample(self, count: int) -> list[float]:
        if self.timer is not None:
            return take_samples(self.timer, count)
        try:
            result = self.benchmark.do_run()
        except SkipNotImplemented:
            return []
        values = result["samples"] if isinstance(result, dict) else [float(result)]
        return [value for value in values if not math.isnan(value)]  # to asv, NaN is a skip


series = _OpenSeries()


def _load(benchmark_dir: str, benchmark_id: str) -> Any:
    _drop_spare_importers()
    return get_benchmark_from_name(benchmark_dir, benchmark_id)


def _drop_spare_importers() -> None:
    """asv_runner adds an import hook for every series that it loads, and never removes it."""
    sys.meta_path[:] = [finder for finder in sys.meta_path if not isinstance(finder, SpecificImporter)]


@contextlib.contextmanager
def _keeping_affinity() -> Iterator[None]:
    """Undoes a series' `cpu_affinity`, which asv_runner applies to the whole process."""
    cores = os.sched_getaffinity(0)
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)
