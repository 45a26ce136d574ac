"""Progress with time left, on standard error."""

import time
from collections.abc import Iterator, Sequence
from typing import TypeVar

from rich.console import Console
from rich.progress import track

from perftrack.text import time_left

_Item = TypeVar("_Item")
_LOG_INTERVAL = 10.0

messages = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)


def with_progress(items: Sequence[_Item], description: str) -> Iterator[_Item]:
    """A bar on a terminal, and a line now and then in a log."""
    if messages.is_terminal:
        # No refresh thread: it would compete with wall-time measurements in this process.
        yield from track(items, description, console=messages, transient=True, auto_refresh=False)
        return
    began = last_line = time.monotonic()
    for done, item in enumerate(items, start=1):
        yield item
        now = time.monotonic()
        if now - last_line > _LOG_INTERVAL and done < len(items):
            last_line = now
            left = time_left(began, done, len(items))
            messages.print(f"{description}: {done} of {len(items)}, about {left} left")
