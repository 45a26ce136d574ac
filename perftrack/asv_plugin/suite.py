"""The series of a discovered suite, by name."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from perftrack.asv_plugin.results import series_names


@dataclass(frozen=True)
class SeriesId:
    """One benchmark, as benchmarks.json describes it, at one combination of its parameters."""

    benchmark: dict[str, Any]
    index: int

    @cached_property
    def name(self) -> str:
        return series_names(self.benchmark["name"], self.benchmark["params"])[self.index]

    @property
    def runner_id(self) -> str:
        """The name that asv_runner takes."""
        return self.benchmark["name"] + (f"-{self.index}" if self.benchmark["params"] else "")

    @property
    def on_device(self) -> bool:
        return "perftrack" in self.benchmark

    @property
    def has_peers(self) -> bool:
        return self.on_device and (
            "mode" in self.benchmark or self.benchmark["name"].endswith(".track_error")
        )

    @property
    def case(self) -> tuple[str, str]:
        """The class and the parameters."""
        name = self.benchmark["name"]
        return name.rpartition(".")[0], self.name.removeprefix(name)


def exactly(names: Iterable[str]) -> list[str]:
    """Patterns that select these series and no others."""
    return [f"^{re.escape(name)}$" for name in names]


def selected_series(benchmarks: Any) -> list[SeriesId]:
    """Every series of asv's `Benchmarks` that its patterns select."""
    return [
        SeriesId(benchmark, index)
        for name, benchmark in sorted(benchmarks.items())
        for index in benchmarks.benchmark_selection[name] or [0]
    ]
