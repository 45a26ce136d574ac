"""Which commit a card takes next."""

from collections import Counter, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

_Item = TypeVar("_Item")
ATTEMPTS = 3


@dataclass(frozen=True)
class Task:
    """One commit, on one model of card."""

    machine: str
    commit: str
    series: dict[str, list[str]]
    """Those to measure, by environment."""


def coarse_to_fine(items: Sequence[_Item]) -> list[_Item]:
    """Both ends, then the middle of each gap, so that every prefix is spread over the whole."""
    last = len(items) - 1
    order, gaps = [0, last][: len(items)], deque([(0, last)])
    while gaps:
        low, high = gaps.popleft()
        if high - low > 1:
            order.append(middle := (low + high) // 2)
            gaps += [(low, middle), (middle, high)]
    return [items[index] for index in order]


class Backlog:
    """A queue for each model of card, since each has a history of its own."""

    def __init__(self) -> None:
        self.queues: dict[str, deque[Task]] = {}
        self.total = 0
        self.given_up: list[Task] = []
        self._losses: Counter[tuple[str, str]] = Counter()

    def open(self, machine: str, tasks: Iterable[Task]) -> None:
        self.queues[machine] = deque(tasks)
        self.total += len(self.queues[machine])

    def take(self, machine: str) -> Task | None:
        return self.queues[machine].popleft() if self.queues[machine] else None

    def put_back(self, task: Task) -> bool:
        """False if the task has had its attempts."""
        key = (task.machine, task.commit)
        self._losses[key] += 1
        if self._losses[key] >= ATTEMPTS:
            self.given_up.append(task)
            return False
        # After a second loss the commit itself is suspect, and must not hold up the others.
        queue = self.queues[task.machine]
        queue.insert(0 if self._losses[key] == 1 else len(queue), task)
        return True

    @property
    def waiting(self) -> list[Task]:
        return [task for queue in self.queues.values() for task in queue]
