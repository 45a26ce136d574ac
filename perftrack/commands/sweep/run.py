"""Keeps every card busy until the plan is done, and gives the task of a lost card to another."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from perftrack.asv_plugin.snapshot_run import CardInfo
from perftrack.commands.progress import messages
from perftrack.commands.sweep.cluster import Cluster, Place, connect
from perftrack.commands.sweep.plan import Backlog, SweepPlan, Task
from perftrack.errors import PerftrackError, summarize
from perftrack.project.project import Project
from perftrack.store.results import Result
from perftrack.text import time_left

# How long to wait for a lost node to be replaced, or at the end for a card that may be of another model.
_PATIENCE_SECONDS = 60
_MOST_FAILURES_IN_A_ROW = 5


def run_sweep(
    project: Project, range_spec: str, patterns: Sequence[str], address: str | None, retry_failed: bool
) -> bool:
    """False if a series failed. Raises `PerftrackError` if a commit is left unmeasured."""
    with SweepPlan(project, range_spec, patterns, retry_failed) as plan, connect(address) as cluster:
        count = len(cluster.places())
        messages.print(f"Cards: {count}" if cluster.has_gpus else f"Ray sees no GPU. CPU nodes: {count}")
        dispatcher = _Dispatcher(cluster, plan)
        dispatcher.run()
    backlog = dispatcher.backlog
    if not backlog.queues:
        raise PerftrackError("No node of the cluster can measure.")
    print(f"Measured {dispatcher.measured} commits into {project.results_dir}", end="")
    print(f"; {dispatcher.failed_series} series failed." if dispatcher.failed_series else ".")
    if left := backlog.given_up + backlog.waiting:
        raise PerftrackError(
            f"{len(left)} commits were not measured, such as {left[0].commit[:8]} on {left[0].machine}. "
            "The same command resumes."
        )
    return not dispatcher.failed_series


@dataclass
class _Card:
    """One card, and the actor that runs on it now."""

    place: Place
    actor: Any = None
    since: float = 0.0
    info: CardInfo | None = None
    call: Any = None
    """The actor's one call in flight, whose value goes to `on_result`."""
    on_result: Callable[[Any], None] | None = None
    task: Task | None = None
    failures: int = 0
    retired: bool = False

    @property
    def starting(self) -> bool:
        return self.actor is not None and self.info is None


class _Dispatcher:
    def __init__(self, cluster: Cluster, plan: SweepPlan) -> None:
        self._cluster, self._ray, self._plan = cluster, cluster.ray, plan
        self.backlog = Backlog()
        self.measured = self.failed_series = 0
        self._cards: dict[Place, _Card] = {}
        self._bundle = self._ray.put(plan.bundle())
        self._to_discover_at = deque(plan.discovery_commits())
        self._began = self._last_message = time.monotonic()
        self._last_failure = float("-inf")

    def run(self) -> None:
        try:
            while True:
                self._start_actors()
                self._assign_work()
                if not self._worth_waiting():
                    return
                self._collect()
        finally:
            for card in self._cards.values():
                self._stop_actor(card)

    def _start_actors(self) -> None:
        for place in self._cluster.places():
            card = self._cards.setdefault(place, _Card(place))
            if card.actor is None and not card.retired:
                self._start(card)

    def _start(self, card: _Card) -> None:
        cluster = self._cluster
        card.actor, card.since = cluster.start_actor(card.place), time.monotonic()
        card.call = card.actor.start.remote(self._bundle, self._plan.settings, cluster.has_gpus)
        card.on_result = lambda info: setattr(card, "info", info)

    def _assign_work(self) -> None:
        for card in self._cards.values():
            if card.info is None or card.call is not None:
                continue
            if self._plan.suite is not None:
                self._give_task(card, card.info)
            elif not any(other.call and other.info for other in self._cards.values()):
                card.call = card.actor.discover.remote(self._plan.snapshot(self._to_discover_at[0]))
                card.on_result = self._take_suite

    def _take_suite(self, found: list[dict[str, Any]] | str) -> None:
        """`found` is the suite, or else the reason why it did not import at that commit."""
        if not isinstance(found, str):
            self._plan.set_suite(found)
            return
        failure = f"The benchmarks do not import at {self._to_discover_at.popleft()[:8]}: {found}"
        if not self._to_discover_at:
            raise PerftrackError(failure)
        messages.print(failure)

    def _give_task(self, card: _Card, info: CardInfo) -> None:
        machine = info.machine
        if machine not in self.backlog.queues:
            self.backlog.open(machine, self._plan.tasks(info))
            left = len(self.backlog.queues[machine])
            messages.print(f"{machine}: {left} of {len(self._plan.commits)} commits to measure")
        if task := self.backlog.take(machine):
            card.task = task
            card.call = card.actor.measure.remote(
                task.series, self._plan.snapshot(task.commit), self._plan.suite
            )
            card.on_result = lambda measured: self._take_results(card, task, *measured)
        elif not any(other.task and other.task.machine == machine for other in self._cards.values()):
            card.retired = True  # no task can return to this queue, so release the card
            self._stop_actor(card)

    def _take_results(self, card: _Card, task: Task, machine: dict[str, Any], results: list[Result]) -> None:
        failures = self._plan.merge(machine, results)
        card.failures = 0
        self.measured += 1
        self.failed_series += len(failures)
        line = f"[{self.measured}/{self.backlog.total}] {task.commit[:8]} on {task.machine} at {card.place}"
        if self.measured < self.backlog.total:
            line += f", about {time_left(self._began, self.measured, self.backlog.total)} left"
        if failures:
            line += f"\n    {len(failures)} series failed, such as {failures[0]}"
        messages.print(line)

    def _collect(self) -> None:
        busy = {card.call: card for card in self._cards.values() if card.call is not None}
        if not busy:
            time.sleep(1)
            return
        ready, _ = self._ray.wait(list(busy), timeout=1)
        for call in ready:
            card = busy[call]
            task, on_result, card.call, card.task = card.task, card.on_result, None, None
            try:
                value = self._ray.get(call)
            except self._ray.exceptions.RayError as error:
                self._handle_failure(card, task, error)
            else:
                assert on_result is not None
                on_result(value)
        if all(card.starting for card in busy.values()) and time.monotonic() > self._last_message + 60:
            self._last_message = time.monotonic()
            messages.print("Waiting for a card: other work on the cluster may hold them all")

    def _handle_failure(self, card: _Card, task: Task | None, error: Exception) -> None:
        raised = isinstance(error, self._ray.exceptions.RayTaskError)
        cause = summarize(error.cause) if raised else "the worker or its node was lost"  # type: ignore[attr-defined]
        card.failures += 1
        # A node that lacks a package will lack it next time too.
        card.retired = (raised and card.starting) or card.failures >= _MOST_FAILURES_IN_A_ROW
        line = f"{card.place}: {cause.rstrip('.')}."
        if task is not None:
            line += f" {task.commit[:8]} " + (
                "will be retried." if self.backlog.put_back(task) else "is given up."
            )
        messages.print(line + (" It gets no more work." if card.retired else ""))
        if not card.retired:
            self._last_failure = time.monotonic()
        self._stop_actor(card)

    def _worth_waiting(self) -> bool:
        cards, now = self._cards.values(), time.monotonic()
        if any(card.info for card in cards):
            return True
        starting = [card for card in cards if card.starting]
        if self.backlog.queues and not self.backlog.waiting:
            return any(now < card.since + _PATIENCE_SECONDS for card in starting)
        return bool(starting) or now < self._last_failure + _PATIENCE_SECONDS

    def _stop_actor(self, card: _Card) -> None:
        if card.actor is not None:
            self._ray.kill(card.actor)
        card.actor = card.info = card.call = None
