"""Airspeed Velocity for GPUs: device timers, tensor memory, peers and a merge gate."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from perftrack.benchmark import (
        Cost,
        DeviceBenchmark,
        KernelBenchmark,
        Shape,
        compiled,
        grid,
        median_times,
        require,
    )

__all__ = [
    "Cost",
    "DeviceBenchmark",
    "KernelBenchmark",
    "Shape",
    "compiled",
    "grid",
    "median_times",
    "require",
]


def __getattr__(name: str) -> Any:
    # Resolved on first use: asv and the command line import this package, and torch takes seconds.
    if name not in __all__:
        raise AttributeError(f"module 'perftrack' has no attribute {name!r}")
    from perftrack import benchmark
    from perftrack.asv_plugin import benchmark_types

    benchmark_types.register()
    return getattr(benchmark, name)
