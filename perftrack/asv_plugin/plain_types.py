"""What every benchmark gets, a plain asv class too. Importing this module does not import torch."""

import math
import numbers
import os
import reprlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from asv_runner import run, setup_cache
from asv_runner.benchmarks import benchmark_types
from asv_runner.benchmarks._base import _get_first_attr
from asv_runner.benchmarks.track import TrackBenchmark

from perftrack.errors import PerftrackError
from perftrack.worker.logs import continue_with_limit


class Track(TrackBenchmark):
    """A `track_` method, which has to return one finite number, or NaN, which to asv is a skip."""

    def __init__(self, name: str, func: Any, attr_sources: list[Any]) -> None:
        super().__init__(name, func, attr_sources)
        if (higher := _get_first_attr(attr_sources, "higher_is_better", None)) is not None:
            self.higher_is_better = bool(higher)

    def run(self, *params: Any) -> Any:
        value = super().run(*params)
        if isinstance(value, dict) and {"samples", "number"} <= value.keys():  # asv's form for samples
            return value | {"samples": [self._finite(sample) for sample in value["samples"]]}
        return self._finite(value)

    def _finite(self, value: Any) -> Any:
        number = value.item() if getattr(value, "shape", None) == () else value
        if not isinstance(number, numbers.Real) or math.isinf(number):
            raise PerftrackError(f"{self.name} returned {reprlib.repr(value)}, which is not a finite number")
        return number


def adapt_asv_runner() -> None:
    """For a process that asv itself starts, before it imports asv_runner's commands."""

    def limited(command: Callable[[Any], None]) -> Callable[[Any], None]:
        def wrapper(arguments: Any) -> None:
            continue_with_limit()
            command(arguments)

        return wrapper

    if sys.orig_argv[2:3] in (["run_server"], ["check"]):  # these import the suite in the user's folder
        (folder := Path(sys.prefix, "scratch")).mkdir(exist_ok=True)
        os.chdir(folder)
    benchmark_types.insert(0, Track)
    run._run, setup_cache._setup_cache = limited(run._run), limited(setup_cache._setup_cache)
