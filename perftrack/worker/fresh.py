"""Gives each series the state of a fresh process, or else asks for a fresh process."""

import contextlib
import gc
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

from perftrack.measure.state import clean_slate
from perftrack.measure.switches import changed_switches, read_switches
from perftrack.suite.benchmark import require
from perftrack.worker import isolation
from perftrack.worker.bindings import Bindings
from perftrack.worker.serve import StaleProcessError

_MODULES_OF_A_LIBRARY = 100


def import_packages(packages: tuple[str, ...]) -> None:
    """Raises if a package is broken, but not if the commit lacks it."""
    for package in packages:
        with contextlib.suppress(NotImplementedError):
            require(package, "__name__")


def import_project() -> None:
    """Before any series, so that all of them get what the project sets on import."""
    for package in isolation.active().packages:
        with contextlib.suppress(Exception, SystemExit):  # the series that needs it will report it
            import_packages((package,))


class FreshState:
    """The state after importing the project. Switches are put back, and any other change ends the process."""

    _switches: dict[str, Any]
    _bindings: Bindings

    def __init__(self) -> None:
        self.watch_bindings = True
        self._loaded: set[str] = set()
        self._importing = False
        self._stale: str | None = None
        """Why no further series may run here."""
        self._only_for: str | None = None
        """The class whose module changed something on import, which no other class may see."""

    @contextlib.contextmanager
    def importing_suite(self) -> Iterator[None]:
        """What one of its modules sets on import must not reach the series of another."""
        before = read_switches()
        yield
        if changed := changed_switches(before):
            self._stale = f"importing the suite changed {changed[0]}"

    @contextlib.contextmanager
    def series(
        self, benchmark_dir: str, owner: str, load: Callable[[], object], alone: bool = False
    ) -> Iterator[None]:
        """`load` imports the benchmark, and `owner` names its class. `alone` asks for a new process."""
        if alone and self._loaded:
            raise StaleProcessError(f"{owner} needs a process that has compiled nothing")
        if self._stale or self._only_for not in (None, owner):
            raise StaleProcessError(self._stale or f"importing {self._only_for} changed the process")
        if owner not in self._loaded:
            self._load(benchmark_dir, owner, load)
        stuck: list[str] = ["the compilers' caches"] if alone else []
        modules = len(sys.modules)
        try:
            with clean_slate(self._switches, stuck), isolation.around_imports(self._late_import):
                yield
        finally:
            if change := next(iter(stuck), None) or self._changed_binding():
                self._stale = f"{owner} changed {change}"
            self._bindings.watch_new_modules()
        if len(sys.modules) > modules + _MODULES_OF_A_LIBRARY:
            gc.freeze()  # or every later series would spend a quarter of a second on the library's objects

    def _load(self, benchmark_dir: str, owner: str, load: Callable[[], object]) -> None:
        if not self._loaded:
            self._remember(benchmark_dir)
        try:
            load()
        finally:
            if changed_switches(self._switches) or self._changed_binding():
                self._only_for = owner
        if self._only_for or not self._loaded:
            import_project()  # after the suite, as in a process of asv's own
            self._remember(benchmark_dir)
        self._bindings.watch_new_modules()
        self._loaded.add(owner)

    @contextlib.contextmanager
    def _late_import(self) -> Iterator[None]:
        """A module is imported once, so a switch that it sets can be neither put back nor left."""
        if self._importing:
            yield
            return
        self._importing, before = True, read_switches()
        try:
            yield
        finally:
            self._importing = False
            # Many libraries set a variable for themselves on import.
            if changed := [name for name in changed_switches(before) if name != "environment"]:
                self._stale = f"an import changed {changed[0]}"
            self._bindings.watch_new_modules()

    def _remember(self, benchmark_dir: str) -> None:
        folders = (*isolation.active().roots, benchmark_dir)
        self._switches = read_switches()
        self._bindings = Bindings(tuple(os.path.join(os.path.abspath(folder), "") for folder in folders))

    def _changed_binding(self) -> str | None:
        return self._bindings.change() if self.watch_bindings else None
