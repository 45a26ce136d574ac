"""asv_runner benchmark types that measure a `DeviceBenchmark` on its device."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from asv_runner.benchmarks import benchmark_types
from asv_runner.benchmarks._base import _get_first_attr
from asv_runner.benchmarks.peakmem import PeakMemBenchmark
from asv_runner.benchmarks.time import TimeBenchmark
from asv_runner.benchmarks.track import TrackBenchmark

from perftrack.measure.memory import peak_bytes
from perftrack.measure.records import rounded
from perftrack.measure.state import seed
from perftrack.measure.timers import Call, Timer, make_timer, take_samples
from perftrack.measure.trace import trace_kernels
from perftrack.store.sidefile import to_json
from perftrack.suite.benchmark import DeviceBenchmark, KernelBenchmark

# (class, shape, mode) triples whose results this process has found within tolerance.
_checked: set[tuple[type, str, str]] = set()


class OnDevice:
    """The base of the three types below. For a plain asv class, it creates asv's own type, `stock`."""

    stock: type
    func: Any
    _attr_sources: list[Any]
    _build_params: Any
    checked_elsewhere = False
    """Whether another process has checked this series' result."""

    def __new__(cls, name: str, func: Any, attr_sources: list[Any]) -> Any:
        if isinstance(getattr(func, "__self__", None), DeviceBenchmark):
            return super().__new__(cls)
        return cls.stock(name, func, attr_sources)

    def __init__(self, name: str, func: Any, attr_sources: list[Any]) -> None:
        super().__init__(name, func, attr_sources)  # type: ignore[call-arg]
        # Public attributes end up in benchmarks.json.
        self.perftrack = True
        self.wall = name.rpartition(".")[2].startswith("time_wall_")
        if family := self.attribute("family"):
            self.family = family

    @property
    def kernel_benchmark(self) -> KernelBenchmark | None:
        instance = self.func.__self__
        return instance if isinstance(instance, KernelBenchmark) else None

    def do_setup(self) -> bool:
        seed()
        return bool(super().do_setup())  # type: ignore[misc]

    def attribute(self, name: str, default: Any = None) -> Any:
        return _get_first_attr(self._attr_sources, name, default)

    def checked_call(self) -> Call:
        """The call to measure, once its result is known to be right."""
        instance, mode = self.kernel_benchmark, getattr(self.func, "mode", None)
        if instance is not None:
            for checked_mode in [mode] if mode else instance.modes:
                key = (type(instance), repr(instance.shape), checked_mode)
                if not (self.checked_elsewhere or key in _checked):
                    instance.checked_errors([checked_mode])
                    _checked.add(key)
            if mode:
                return instance.workload.call(mode, self.wall)
        params = self._build_params()
        return Call(lambda: self.func(*params))


class DeviceTime(OnDevice, TimeBenchmark):
    stock = TimeBenchmark

    def __init__(self, name: str, func: Any, attr_sources: list[Any]) -> None:
        super().__init__(name, func, attr_sources)
        self.rounds = int(self.attribute("rounds", 1))

    def make_timer(self) -> Timer:
        self._call = self.checked_call()
        return make_timer(self._call, self.wall)

    def run(self, *params: Any) -> dict[str, Any]:
        timer = self.make_timer()
        repeat = self.attribute("repeat")
        samples = take_samples(timer, repeat[1] if isinstance(repeat, list | tuple) else repeat or None)
        if path := self.attribute("perftrack_details"):
            Path(path).write_text(json.dumps(self.details()))
        return {"samples": [rounded(sample) for sample in samples], "number": timer.number}

    def details(self) -> dict[str, Any]:
        details: dict[str, Any] = {}
        if not self.wall:  # the profiler leaves launches slower for the rest of the process
            details["kernels"] = [to_json(kernel) for kernel in trace_kernels(self._call)]
        if self.kernel_benchmark is not None and hasattr(self.func, "mode"):
            details |= dataclasses.asdict(self.kernel_benchmark.cost_of(self.func.mode))
        return details


class DevicePeak(OnDevice, PeakMemBenchmark):
    stock = PeakMemBenchmark

    def run(self, *params: Any) -> int:
        return peak_bytes(self.checked_call())


class DeviceTrack(OnDevice, TrackBenchmark):
    stock = TrackBenchmark


def register() -> None:
    # These go first, because asv_runner takes the first type whose pattern matches a method's name.
    if DeviceTime not in benchmark_types:
        benchmark_types[:0] = [DeviceTime, DevicePeak, DeviceTrack]
