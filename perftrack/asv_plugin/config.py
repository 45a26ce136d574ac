"""Reads asv.conf.json as people save it, and names the line of a mistake."""

import difflib
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import json5
from asv.config import Config

from perftrack.errors import PerftrackError
from perftrack.git import Repository
from perftrack.handwritten import read_text

CONFIG_NAMES = ("asv.conf.json", "asv.conf.jsonc")
PLUGIN = ".perftrack.asv_plugin"

_Kind = tuple[str, Callable[[Any], bool]]


def _list_of(value: Any, *types: type) -> bool:
    return isinstance(value, list) and all(isinstance(item, types) for item in value)


_TEXT: _Kind = ("text in quotes", lambda value: isinstance(value, str))
_NAME: _Kind = ("text in quotes, not empty", lambda value: isinstance(value, str) and bool(value))
_OPTIONAL_TEXT: _Kind = (_TEXT[0], lambda value: value is None or isinstance(value, str))
_TEXTS: _Kind = ('a list of texts, as in ["a", "b"]', lambda value: _list_of(value, str))
_COMMANDS: _Kind = ("a list of commands", lambda value: _OPTIONAL_TEXT[1](value) or _list_of(value, str))
_SECONDS: _Kind = ("a positive number of seconds", lambda value: type(value) in (int, float) and value > 0)
_COUNT: _Kind = ("a whole number", lambda value: type(value) is int and value >= 0)
_OBJECT: _Kind = ("an object in braces", lambda value: isinstance(value, dict))
_OBJECTS: _Kind = ("a list of objects", lambda value: _list_of(value, dict))
_BRANCHES: _Kind = (
    'a list of branches, as in ["main"]',
    lambda value: _list_of(value, str, type(None)) and bool(value),
)
_KINDS = {
    "version": (str(Config.api_version), lambda value: value == Config.api_version),
    "branches": _BRANCHES,
    **dict.fromkeys(("project", "repo", "env_dir", "benchmark_dir", "results_dir", "html_dir"), _NAME),
    **dict.fromkeys(("repo_subdir", "environment_type", "dvcs", "launch_method"), _OPTIONAL_TEXT),
    **dict.fromkeys(("pythons", "plugins"), _TEXTS),
    **dict.fromkeys(("build_command", "install_command", "uninstall_command"), _COMMANDS),
    **dict.fromkeys(("install_timeout", "default_benchmark_timeout"), _SECONDS),
    **dict.fromkeys(("hash_length", "build_cache_size"), _COUNT),
    **dict.fromkeys(("matrix", "regressions_first_commits", "regressions_thresholds", "perftrack"), _OBJECT),
    **dict.fromkeys(("include", "exclude"), _OBJECTS),
}
_KNOWN_KEYS = sorted({*_KINDS, *vars(Config()), "wheel_cache_size"})
# A comment, a string, a bare word or a bracket.
_TOKEN = re.compile(r"""//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|[\w$]+|[][{}:]""", re.DOTALL)


def find_config(folder: Path) -> Path | None:
    """The nearest, from a folder upwards."""
    nearby = (parent / name for parent in (folder, *folder.parents) for name in CONFIG_NAMES)
    return next((candidate for candidate in nearby if candidate.is_file()), None)


class ConfigFile:
    """Raises `PerftrackError` at the first mistake."""

    def __init__(self, path: Path) -> None:
        self.path = path
        text = read_text(path, str(path))
        try:
            self.settings = json5.loads(text)
        except ValueError as error:
            raise self._syntax_mistake(text, str(error)) from error
        self._lines: dict[tuple[str, ...], list[int]] = {}
        for keys, line in _keys(text):
            self._lines.setdefault(keys, []).append(line)
        self._check()

    def as_asv_config(self) -> Any:
        return Config.from_json({key: value for key, value in self.settings.items() if key != "version"})

    def place(self, *keys: str) -> str:
        """The file and the line of a key. Of a key that is written twice, the last counts."""
        return f"{self.path}, line {self._lines.get(keys, [1])[-1]}"

    def doubts(self) -> Iterator[str]:
        """What asv lets pass, though it is hardly meant. Other plugins may have keys of their own."""
        for key in self.settings.keys() - _KNOWN_KEYS:
            for meant in difflib.get_close_matches(key.lower(), _KNOWN_KEYS, n=1, cutoff=0.85):
                yield f'{self.place(key)}: "{key}" is ignored. Did you mean "{meant}"?'
        for keys, lines in self._lines.items():
            if len(keys) == 1 and len(lines) > 1:
                yield f'{self.place(*keys)}: "{keys[0]}" replaces the one in line {lines[-2]}.'

    def _check(self) -> None:
        if not isinstance(self.settings, dict):
            raise PerftrackError(f"{self.path}, line 1: the settings must be one object in braces.")
        for key, example in (("version", Config.api_version), ("repo", '"."')):
            if key not in self.settings:
                raise PerftrackError(f'{self.place(key)}: "{key}" is missing. Add "{key}": {example}.')
        for key, (description, fits) in _KINDS.items():
            if key in self.settings and not fits(self.settings[key]):
                raise PerftrackError(f'{self.place(key)}: "{key}" must be {description}.')
        for key, value in self.settings.get("perftrack", {}).items():
            place = self.place("perftrack", key)
            if key != "packages":
                raise PerftrackError(f'{place}: unknown key "{key}". The only one here is "packages".')
            if not (_list_of(value, str) and value and all(name.isidentifier() for name in value)):
                raise PerftrackError(f'{place}: "packages" must list top-level names, as in ["my_kernels"].')

    def _syntax_mistake(self, text: str, message: str) -> PerftrackError:
        found = re.match(r"<string>:(\d+) (.*)", message, re.DOTALL)
        if found is None or not text.strip():
            return PerftrackError(f"{self.path}, line 1: {message if text.strip() else 'the file is empty.'}")
        return PerftrackError(
            f"{self.path}, line {found[1]}: {found[2]}. Look for a missing comma, quote or bracket before it."
        )


def settle_branches(conf: Any, repository: Repository) -> None:
    """Name each branch as this clone knows it. Left to itself, asv takes a missing name for "master"."""
    conf.branches = [
        repository.known_as(branch or repository.default_branch() or repository.current_branch() or "HEAD")
        for branch in conf.branches
    ]


def _keys(text: str) -> Iterator[tuple[tuple[str, ...], int]]:
    """Each key of a valid document, after the keys that enclose it, with its line."""
    tokens = [token for token in _TOKEN.finditer(text) if not token[0].startswith("/")]
    enclosing: list[str] = []
    for position, token in enumerate(tokens):
        if token[0] in "{[":
            enclosing.append("")
        elif token[0] in "}]":
            enclosing.pop()
        elif token[0] == ":":
            key = tokens[position - 1]
            enclosing[-1] = key[0].strip("\"'")
            yield tuple(enclosing), text.count("\n", 0, key.start()) + 1
