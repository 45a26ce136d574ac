"""Measures series in pairs of fresh processes, base and head taking turns on the device."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from perftrack.asv_plugin.environment import WORKER_CALLS, PerftrackEnvironment
from perftrack.commands.progress import with_progress
from perftrack.commands.stopping import refuse_full_disk
from perftrack.errors import PerftrackError
from perftrack.judge.causes import causes_of
from perftrack.judge.kinds import uses_our_timer
from perftrack.judge.verdict import Comparison
from perftrack.measure import nvml
from perftrack.measure.records import midmean
from perftrack.store.benchmarks import SeriesKey
from perftrack.store.columns import value_problem
from perftrack.worker.client import Worker, WorkerError

_START_TIMEOUT = 600
_SIDES = ("base_absent", "head_absent")

Pair = tuple[Worker, Worker]
Item = tuple[SeriesKey, Comparison]


@dataclass
class PairRunner:
    environments: tuple[PerftrackEnvironment, PerftrackEnvironment]
    benchmark_dirs: tuple[str, str]
    default_timeout: float
    base_series: Mapping[str, SeriesKey] = field(default_factory=dict)
    """By name, if the base runs benchmarks of its own."""
    pairs_used: int = 0
    unchecked: set[str] = field(default_factory=set)
    """What NVML could not tell about the card."""
    _card: str | None = None

    def measure(self, items: Sequence[Item], pair_count: int, confirming: bool, description: str) -> None:
        with self._started(pair_count) as pairs:
            self.pairs_used += pair_count
            work = [(turn, pair, item) for turn, pair in enumerate(pairs) for item in items]
            for position, (turn, pair, (series, comparison)) in enumerate(
                with_progress(work, description), 1
            ):
                if comparison.comparable and not comparison.identical:
                    # Which side allocates first, and is sampled first, changes from pair to pair.
                    self._compare(pair, series, comparison, confirming, order=(1, 0) if turn % 2 else (0, 1))
                if position % len(items) == 0:
                    self._check_clocks()
                    for worker in pair:
                        worker.close()

    def explain(self, items: Sequence[Item]) -> None:
        """Trace both sides, last and in fresh processes, because the profiler slows later launches."""
        with self._started(1) as (pair,):
            for series, comparison in with_progress(items, "Tracing kernels"):
                with contextlib.suppress(WorkerError):  # the verdict stands without a cause
                    traces = []
                    for side, worker in enumerate(pair):
                        self._submit_open(worker, side, series, checked=True)
                        worker.result(self._timeout(series))
                        traces.append(worker.call(f"{WORKER_CALLS}:series.trace", self._timeout(series)))
                    comparison.causes = causes_of(traces[0], traces[1], series.benchmark.wall)

    @contextlib.contextmanager
    def _started(self, count: int) -> Iterator[list[Pair]]:
        """Start all the pairs first: making a CUDA context takes a second, and would disturb a timing."""
        with contextlib.ExitStack() as stack:
            base, head = self.environments
            pairs = [
                (stack.enter_context(base.worker()), stack.enter_context(head.worker())) for _ in range(count)
            ]
            workers = [worker for pair in pairs for worker in pair]
            for worker in workers:
                worker.submit(f"{WORKER_CALLS}:warm_up")
            for worker in workers:
                self._card = worker.result(_START_TIMEOUT)
            self._import_ahead(workers)
            if self._card and (state := nvml.wait_until_idle(self._card)):
                raise PerftrackError(
                    f"The card is too busy to judge: other work keeps it {state.utilization_percent}% used."
                )
            yield pairs

    def _import_ahead(self, workers: Sequence[Worker]) -> None:
        """Import the suite and then the project, as asv does, in all workers at the same time."""
        packages = self.environments[1].checkout.packages
        calls: dict[str, list[dict[str, Any]]] = {
            "discover": [{"benchmark_dir": folder} for folder in self.benchmark_dirs],
            "import_packages": [{"packages": packages}] * 2,
        }
        for function, by_side in calls.items():
            for worker, arguments in zip(workers, itertools.cycle(by_side)):
                worker.submit(f"{WORKER_CALLS}:{function}", **arguments)
            for worker in workers:
                with contextlib.suppress(WorkerError):  # the series that it breaks will report it
                    worker.result(_START_TIMEOUT)

    def _check_clocks(self) -> None:
        if not self._card:
            return
        state = nvml.card_state(self._card)
        self.unchecked.update(state.unchecked)
        if state.throttled_by:
            raise PerftrackError(
                f"The card is throttled ({', '.join(state.throttled_by)}), so times mislead."
            )

    def _compare(
        self, pair: Pair, series: SeriesKey, comparison: Comparison, confirming: bool, order: tuple[int, int]
    ) -> None:
        def absent(side: int, why: str) -> None:
            setattr(comparison, _SIDES[side], why)

        def attempt(side: int) -> Any:
            try:
                return pair[side].result(self._timeout(series))
            except WorkerError as error:
                refuse_full_disk(error)
                absent(side, str(error))
                return None

        for side in order:
            if not series.benchmark.on_device:
                pair[side].close()  # a plain benchmark expects a process of its own
            self._submit_open(pair[side], side, series, checked=bool(comparison.screening))
        for side in order:
            if attempt(side) is False:
                absent(side, "skipped")

        timed = uses_our_timer(series.benchmark)
        samples: tuple[list[float], list[float]] = ([], [])
        turns = (*order, *order[::-1]) * (2 if confirming else 1) if timed else order
        for side in turns:
            # If the other side is absent, this one still runs once, to show that it works.
            if getattr(comparison, _SIDES[side]) is None and (comparison.comparable or not samples[side]):
                pair[side].submit(f"{WORKER_CALLS}:series.sample", count=4)
                taken = attempt(side)
                if taken == []:
                    absent(side, "skipped")
                elif problem := next(filter(None, map(value_problem, taken or ())), None):
                    absent(side, problem)
                samples[side].extend(taken or ())
        if comparison.comparable:
            base, head = map(midmean, samples)
            (comparison.confirming if confirming else comparison.screening).append((base, head))

    def _submit_open(self, worker: Worker, side: int, series: SeriesKey, checked: bool) -> None:
        own = series if side else self.base_series.get(series.name, series)
        place = {"benchmark_dir": self.benchmark_dirs[side], "benchmark_id": own.runner_id}
        worker.submit(f"{WORKER_CALLS}:series.open", **place, checked=checked)

    def _timeout(self, series: SeriesKey) -> float:
        return float(series.benchmark.entry.get("timeout") or self.default_timeout)
