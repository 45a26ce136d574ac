"""Finds out from a project's files which packages it has, and where they are."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

_OTHER_ROOTS = ("python", "lib")
# Folders that are never the code under test. perftrack is one, so that all commits get the same timer.
_NOT_THE_PROJECT = re.compile(
    r"perftrack|asv_.*|bench(es|marks?)?|build|ci|docs?|examples?|scripts?|src|test(s|ing)?|tools|tutorials?"
)


def source_roots(project: Path, packages: Collection[str]) -> list[Path]:
    """The folders that go on the import path."""
    others = [project / name for name in _OTHER_ROOTS]
    return [project / "src", *(root for root in others if any(_holds(root, p) for p in packages)), project]


def has_package(project: Path, package: str) -> bool:
    return any(_holds(root, package) for root in source_roots(project, [package]))


def project_packages(conf: Any, *trees: Path) -> tuple[str, ...]:
    """The packages under test: those that the configuration names, or else those found in the trees."""
    named = getattr(conf, "perftrack", {}).get("packages")
    return tuple(named or find_packages(conf.project, trees, leave_out=Path(conf.benchmark_dir).parts))


def find_packages(name: str, trees: Iterable[Path], leave_out: Collection[str] = ()) -> tuple[str, ...]:
    """The package that is named after the project, or else all that its trees hold."""
    trees, spelling = list(trees), re.sub(r"\W", "_", name)
    for candidate in (spelling, spelling.lower()):
        if any(has_package(tree, candidate) for tree in trees):
            return (candidate,)
    found = set()
    for tree in trees:
        for root in (".", "src", *_OTHER_ROOTS):
            found |= {path.parent.name for path in (tree / root).glob("*/__init__.py")}
        found |= {path.stem for path in tree.glob("src/[!_]*.py")}
    own = (p for p in found if p.isidentifier() and p not in leave_out and not _NOT_THE_PROJECT.fullmatch(p))
    return tuple(sorted(own)) or (spelling,)


def _holds(root: Path, package: str) -> bool:
    return (root / f"{package}.py").is_file() or any((root / package).rglob("*.py"))
