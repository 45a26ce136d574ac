"""Notices Python state that a series left behind: a patched function, a setting, a hook or a thread.

Libraries fill caches as they run, so only their functions and their settings are watched. The project
and the suite are watched more closely.
"""

import enum
import functools
import inspect
import re
import sys
import threading
import warnings
from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import Any

# Watching every module would take longer than a small series does.
_LIBRARIES = re.compile(
    r"builtins|math|os|time|numpy|torch|triton|(torch|triton)\.(nn|autograd|cuda|linalg|language|testing)"
    r"|torch\.nn\.(functional|modules\.module)"
)
_SETTINGS = re.compile(r"torch\.backends\..*|(torch|triton)\.(.*\.)?(config|knobs)")
_SCALARS = (bool, int, float, str, enum.Enum)
_ABSENT = object()


class Bindings:
    """What names are bound to now. `folders` hold the project and the suite."""

    def __init__(self, folders: tuple[str, ...]) -> None:
        self._folders = folders
        self._seen: set[str] = set()
        self._watched: dict[int, tuple[str, str, Mapping[Any, Any], dict[Any, Any]]] = {}
        self._configs: dict[str, dict[str, Any]] = {}
        self._threads = set(threading.enumerate())
        self.watch_new_modules()

    def watch_new_modules(self) -> None:
        for name in sys.modules.keys() - self._seen:
            self._seen.add(name)
            if issubclass(type(module := sys.modules.get(name)), ModuleType):
                own = self._file_is_own(module)
                if own or _SETTINGS.fullmatch(name) or _LIBRARIES.fullmatch(name):
                    self._watch_module(name, sys.modules[name], own)

    def change(self) -> str | None:
        """The name of something that has changed."""
        for label, rule, namespace, saved in self._watched.values():
            if not _same(namespace, saved):
                for key in [*saved, *namespace]:
                    old, new = saved.get(key, _ABSENT), namespace.get(key, _ABSENT)
                    if old is not new and self._counts(label, rule, key, old, new):
                        return f"{label}.{key}"
        for name, saved in self._configs.items():
            for key, new in _read_config(sys.modules[name], saved).items():
                if _differ(saved[key], new):
                    return f"{name}.{key}"
        started = set(threading.enumerate()) - self._threads
        return next((t.name for t in started if self._is_own(getattr(t, "_target", None) or t)), None)

    def _watch_module(self, name: str, module: ModuleType, own: bool) -> None:
        def watch(label: str, rule: str, namespace: Mapping[Any, Any], owner: object) -> None:
            self._watched.setdefault(id(owner), (label, rule, namespace, dict(namespace)))

        settings = bool(_SETTINGS.fullmatch(name))
        if settings and isinstance(
            keys := vars(module).get("_config"), dict
        ):  # one of torch's config modules
            # Reading an alias would import the module that it points to.
            plain = [key for key, entry in keys.items() if getattr(entry, "alias", None) is None]
            self._configs[name] = _read_config(module, plain)
            return
        watch(name, "globals" if own else "settings" if settings else "library", vars(module), module)
        for key, value in list(vars(module).items()):
            label, kind = f"{name}.{key}", type(value)
            if key.startswith("__") or issubclass(kind, ModuleType):
                continue
            if issubclass(kind, type):
                if own and self._is_own(value):
                    watch(label, "fields", vars(value), value)
                elif not (own or settings) and (name != "torch" or key == "Tensor"):
                    watch(label, "library", vars(value), value)
            elif issubclass(kind, dict):
                if own or "hooks" in key:
                    watch(label, "fields" if own else "library", value, value)
            elif (own or settings) and not callable(value) and "__dict__" in dir(kind):
                watch(label, "fields" if own else "settings", vars(value), value)

    def _counts(self, label: str, rule: str, key: Any, old: Any, new: Any) -> bool:
        if rule == "globals":
            return old is not _ABSENT and not (_equal(old, new) or (old is None and _sets_global(label, key)))
        if rule == "fields":  # a new key is taken for a cache's
            return _differ(old, new) or (callable(old) and self._is_own(new))
        if rule == "settings" and (_differ(old, new) or (old is _ABSENT and isinstance(new, _SCALARS))):
            return True
        return callable(new) and self._is_own(new)

    def _is_own(self, value: Any) -> bool:
        """Whether the project or the suite defined it. A mock counts too."""
        while isinstance(value, functools.partial):
            value = value.func
        if inspect.ismethod(value):
            value = value.__func__
        if inspect.isfunction(value):
            return value.__code__.co_filename.startswith((*self._folders, "<string>"))
        home = str((value if isinstance(value, type) else type(value)).__module__)
        return home.endswith(".mock") or self._file_is_own(sys.modules.get(home))

    def _file_is_own(self, module: Any) -> bool:
        return str(getattr(module, "__dict__", {}).get("__file__")).startswith(self._folders)


def _read_config(module: ModuleType, keys: Iterable[str]) -> dict[str, Any]:
    with warnings.catch_warnings(action="ignore"):  # some keys are deprecated
        return {key: getattr(module, key, None) for key in keys}


def _same(namespace: Mapping[Any, Any], saved: dict[Any, Any]) -> bool:
    try:
        return namespace == saved  # quick, since values that are identical are not compared
    except Exception:  # a tensor has no truth value
        return False


def _equal(old: Any, new: Any) -> bool:
    return isinstance(old, _SCALARS) and isinstance(new, _SCALARS) and old == new


def _differ(old: Any, new: Any) -> bool:
    return isinstance(old, _SCALARS) and not (old is new or _equal(old, new))


@functools.cache
def _sets_global(module: str, name: str) -> bool:
    """Whether the module itself assigns this global. From None, that is a value made at its first use."""
    try:
        return bool(re.search(rf"\bglobal .*\b{name}\b", inspect.getsource(sys.modules[module])))
    except (OSError, TypeError, KeyError):
        return False
