"""Makes a process import the project from one checkout, whatever else is installed."""

import contextlib
import importlib
import importlib.abc
import importlib.machinery
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from perftrack.errors import WrongPackageError


@dataclass(frozen=True)
class Checkout:
    roots: tuple[str, ...]
    """Folders that hold the code under test."""
    packages: tuple[str, ...]
    """Top-level packages that may come from those folders alone."""


class _CheckoutFinder(importlib.abc.MetaPathFinder):
    def __init__(self, checkout: Checkout) -> None:
        self.checkout = checkout

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: object = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name.partition(".")[0] not in self.checkout.packages:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, list(path or self.checkout.roots))
        if spec is None:
            # Returning None would let an installed copy supply what this commit lacks.
            raise ModuleNotFoundError(f"No module named {name!r} in this commit", name=name)
        if _import_contexts and isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            context, execute = _import_contexts[-1], spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                with context():
                    execute(module)

            vars(spec.loader)["exec_module"] = exec_module
        return spec


_active: Checkout | None = None
_import_contexts: list[Callable[[], contextlib.AbstractContextManager[None]]] = []


@contextlib.contextmanager
def around_imports(context: Callable[[], contextlib.AbstractContextManager[None]]) -> Iterator[None]:
    """Inside this block, each module of the project is imported within `context`."""
    _import_contexts.append(context)
    try:
        yield
    finally:
        _import_contexts.pop()


def activate(checkout: Checkout) -> None:
    """Import from the checkout from now on. perftrack is imported already, so no commit replaces it."""
    global _active
    if _active != checkout:
        _active = checkout
        sys.path[:0] = checkout.roots
        sys.meta_path.insert(0, _CheckoutFinder(checkout))
        importlib.invalidate_caches()


def active() -> Checkout:
    return _active or Checkout((), ())


def verify() -> None:
    """Raise if any of the project's modules came from elsewhere."""
    if _active is None:
        return
    roots = tuple(os.path.abspath(root) + os.sep for root in _active.roots)
    for name in [name for name in list(sys.modules) if name.startswith(_active.packages)]:
        if name.partition(".")[0] not in _active.packages:
            continue
        origin = getattr(sys.modules[name], "__file__", None)
        if origin and not os.path.abspath(origin).startswith(roots):
            raise WrongPackageError(
                f"{name} was imported from {origin}, not from the commit under test in {_active.roots[-1]}. "
                "Something in the benchmarks or in Python's start-up loads another copy."
            )


def host_paths() -> list[str]:
    """This process's import path as plain folders, with perftrack's own among them."""
    paths = [path for path in sys.path if os.path.isabs(path) and os.path.exists(path)]
    return list(dict.fromkeys([*paths, str(Path(__file__).resolve().parents[2])]))
