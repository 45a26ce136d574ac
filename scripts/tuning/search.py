"""Times every candidate setting of a kernel beside a baseline."""

import multiprocessing
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

from perfkernels._runtime.plans import clear_plans
from perftrack.measure.timers import Call, alternate, make_timer, take_samples
from scripts.offline import compile_only


@dataclass(frozen=True)
class Search:
    label: str
    chooser: str
    """The function in a `_configs` module that a candidate stands in for."""
    candidates: Sequence[Any]
    make_call: Callable[[str], Callable[[], object]]
    """Builds the inputs on a device, and returns the call to time."""
    make_baseline: Callable[[], Call]

    def bound(self, call: Callable[[], object], candidate: Any) -> Call:
        def run() -> object:
            with mock.patch(self.chooser, lambda *_, **__: candidate):
                return call()

        return Call(run, prepare=clear_plans)


_searches: Sequence[Search] = ()


def precompile(searches: Sequence[Search], capability: int) -> list[list[Any]]:
    """Compile on every core, and return the candidates that do compile. It forks: start CUDA later."""
    global _searches
    _searches = searches
    jobs = [(i, j, capability) for i, search in enumerate(searches) for j in range(len(search.candidates))]
    with multiprocessing.get_context("fork").Pool() as pool:
        compiled = iter(pool.starmap(_compiles, jobs, chunksize=2))
    return [[candidate for candidate in search.candidates if next(compiled)] for search in searches]


def _compiles(search_index: int, candidate_index: int, capability: int) -> bool:
    search = _searches[search_index]
    candidate = search.candidates[candidate_index]
    try:
        with compile_only(capability):
            search.bound(search.make_call("cpu"), candidate)()
    except Exception as error:
        print(f"{search.label}: {candidate} does not compile: {str(error)[-200:]}")
        return False
    return True


def rank(search: Search, candidates: Sequence[Any], finalists: int) -> tuple[float, list[tuple[float, Any]]]:
    """The baseline's seconds, and the best candidates with theirs."""
    from triton.runtime.errors import OutOfResources

    call = search.make_call("cuda")
    timers, rough = {}, {}
    for candidate in candidates:
        try:
            timers[candidate] = make_timer(search.bound(call, candidate))
        except OutOfResources:
            continue
        rough[candidate] = min(take_samples(timers[candidate], 3))
    best = sorted(rough, key=rough.__getitem__)[:finalists]
    field = {"baseline": make_timer(search.make_baseline())} | {str(c): timers[c] for c in best}
    medians = {name: statistics.median(samples) for name, samples in alternate(field, 9).items()}
    return medians["baseline"], sorted(((medians[str(c)], c) for c in best), key=lambda pair: pair[0])
