"""Keeps every card busy, and gives the task of a lost one to another."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from perftrack.asv_plugin.sweep_plan import SweepPlan
from perftrack.errors import PerftrackError
from perftrack.progress import messages, time_left
from perftrack.sweep.backlog import Backlog
from perftrack.sweep.cluster import Cluster, Place
from perftrack.sweep.parcels import Introduction, Task
from perftrack.worker.serve import summarize

# How long to wait for a lost node to be replaced, or at the end for a card that may be of another model.
_PATIENCE_SECONDS = 60
_MOST_FAILURES_IN_A_ROW = 5


@dataclass
class _Seat:
    place: Place
    actor: Any = None
    since: float = 0.0
    introduction: Introduction | None = None
    call: Any = None
    """The actor's one call in flight, whose value goes to `then`."""
    then: Callable[[Any], None] | None = None
    task: Task | None = None
    failures: int = 0
    retired: bool = False

    @property
    def starting(self) -> bool:
        return self.actor is not None and self.introduction is None


class Dispatcher:
    def __init__(self, cluster: Cluster, plan: SweepPlan) -> None:
        self._cluster, self._ray, self._plan = cluster, cluster.ray, plan
        self.backlog = Backlog()
        self.measured = self.failed_series = 0
        self._seats: dict[Place, _Seat] = {}
        self._kit = self._ray.put(plan.kit())
        self._to_discover_at = deque(plan.discovery_commits())
        self._began = self._last_news = time.monotonic()
        self._last_loss = float("-inf")

    def run(self) -> None:
        try:
            while True:
                self._fill_seats()
                self._hand_out()
                if not self._worth_waiting():
                    return
                self._collect()
        finally:
            for seat in self._seats.values():
                self._dismiss(seat)

    def _fill_seats(self) -> None:
        for place in self._cluster.places():
            seat = self._seats.setdefault(place, _Seat(place))
            if seat.actor is None and not seat.retired:
                self._start(seat)

    def _start(self, seat: _Seat) -> None:
        cluster = self._cluster
        seat.actor, seat.since = cluster.seat(seat.place), time.monotonic()
        seat.call = seat.actor.start.remote(self._kit, self._plan.settings, cluster.has_gpus)
        seat.then = lambda introduction: setattr(seat, "introduction", introduction)

    def _hand_out(self) -> None:
        for seat in self._seats.values():
            if seat.introduction is None or seat.call is not None:
                continue
            if self._plan.suite is not None:
                self._give_task(seat, seat.introduction)
            elif not any(other.call and other.introduction for other in self._seats.values()):
                seat.call = seat.actor.discover.remote(self._plan.snapshot(self._to_discover_at[0]))
                seat.then = self._take_suite

    def _take_suite(self, found: list[dict[str, Any]] | str) -> None:
        """Text is the reason why the suite did not import at that commit."""
        if not isinstance(found, str):
            self._plan.set_suite(found)
            return
        failure = f"The benchmarks do not import at {self._to_discover_at.popleft()[:8]}: {found}"
        if not self._to_discover_at:
            raise PerftrackError(failure)
        messages.print(failure)

    def _give_task(self, seat: _Seat, introduction: Introduction) -> None:
        machine = introduction.machine
        if machine not in self.backlog.queues:
            self.backlog.open(machine, self._plan.tasks(introduction))
            left = len(self.backlog.queues[machine])
            messages.print(f"{machine}: {left} of {len(self._plan.commits)} commits to measure")
        if task := self.backlog.take(machine):
            seat.task = task
            seat.call = seat.actor.measure.remote(task, self._plan.snapshot(task.commit), self._plan.suite)
            seat.then = lambda files: self._take_results(seat, task, files)
        elif not any(other.task and other.task.machine == machine for other in self._seats.values()):
            seat.retired = True  # nothing can come back to this queue, so others may have the card
            self._dismiss(seat)

    def _take_results(self, seat: _Seat, task: Task, files: dict[str, str]) -> None:
        failures = self._plan.merge(task.machine, files)
        seat.failures = 0
        self.measured += 1
        self.failed_series += len(failures)
        line = f"[{self.measured}/{self.backlog.total}] {task.commit[:8]} on {task.machine} at {seat.place}"
        if self.measured < self.backlog.total:
            line += f", about {time_left(self._began, self.measured, self.backlog.total)} left"
        if failures:
            line += f"\n    {len(failures)} series failed, such as {failures[0]}"
        messages.print(line)

    def _collect(self) -> None:
        busy = {seat.call: seat for seat in self._seats.values() if seat.call is not None}
        if not busy:
            time.sleep(1)
            return
        ready, _ = self._ray.wait(list(busy), timeout=1)
        for call in ready:
            seat = busy[call]
            task, then, seat.call, seat.task = seat.task, seat.then, None, None
            try:
                value = self._ray.get(call)
            except self._ray.exceptions.RayError as error:
                self._lose(seat, task, error)
            else:
                assert then is not None
                then(value)
        if all(seat.starting for seat in busy.values()) and time.monotonic() > self._last_news + 60:
            self._last_news = time.monotonic()
            messages.print("Waiting for a card: other work on the cluster may hold them all")

    def _lose(self, seat: _Seat, task: Task | None, error: Exception) -> None:
        raised = isinstance(error, self._ray.exceptions.RayTaskError)
        cause = summarize(error.cause) if raised else "the worker or its node was lost"  # type: ignore[attr-defined]
        seat.failures += 1
        # A node that lacks a package will lack it next time too.
        seat.retired = (raised and seat.starting) or seat.failures >= _MOST_FAILURES_IN_A_ROW
        line = f"{seat.place}: {cause.rstrip('.')}."
        if task is not None:
            line += f" {task.commit[:8]} " + (
                "will be retried." if self.backlog.put_back(task) else "is given up."
            )
        messages.print(line + (" It gets no more work." if seat.retired else ""))
        if not seat.retired:
            self._last_loss = time.monotonic()
        self._dismiss(seat)

    def _worth_waiting(self) -> bool:
        seats, now = self._seats.values(), time.monotonic()
        if any(seat.introduction for seat in seats):
            return True
        starting = [seat for seat in seats if seat.starting]
        if self.backlog.queues and not self.backlog.waiting:
            return any(now < seat.since + _PATIENCE_SECONDS for seat in starting)
        return bool(starting) or now < self._last_loss + _PATIENCE_SECONDS

    def _dismiss(self, seat: _Seat) -> None:
        if seat.actor is not None:
            self._ray.kill(seat.actor)
        seat.actor = seat.introduction = seat.call = None
