"""Spreads work over forked processes, which see the parent's arrays without copying them."""

import gc
import multiprocessing
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

from perftrack.errors import PerftrackError
from perftrack.worker.lifetime import die_with_parent

_Item = TypeVar("_Item")
_Outcome = TypeVar("_Outcome")

_MOST_PROCESSES = 8
_ITEMS_PER_PROCESS = 16
_work: tuple[Callable[[Any], Any], Sequence[Any]]


def parallel_map(function: Callable[[_Item], _Outcome], items: Sequence[_Item]) -> Iterator[_Outcome]:
    """In order. The processes inherit `function` and `items`, so only the outcomes are pickled."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1
    processes = min(cores, _MOST_PROCESSES, len(items) // _ITEMS_PER_PROCESS)
    if processes < 2:
        yield from map(function, items)
        return
    pool = ProcessPoolExecutor(processes, multiprocessing.get_context("fork"), _start, (function, items))
    try:
        yield from pool.map(_call, range(len(items)), chunksize=max(1, len(items) // (processes * 32)))
    except BrokenProcessPool as error:
        raise PerftrackError("A process of the publisher was killed, perhaps for lack of memory.") from error
    finally:
        pool.shutdown(cancel_futures=True)


def _start(function: Callable[[Any], Any], items: Sequence[Any]) -> None:
    global _work
    _work = function, items
    die_with_parent()
    gc.disable()  # it would copy the parent's pages, and parsed JSON holds no cycles


def _call(index: int) -> Any:
    function, items = _work
    return function(items[index])
