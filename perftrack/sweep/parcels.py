"""What passes between the sweep and a card."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Introduction:
    """What a card says of itself."""

    machine: str
    environments: tuple[str, ...]


@dataclass(frozen=True)
class Snapshot:
    """A commit's files."""

    commit: str
    date: int
    packages: tuple[str, ...]
    archive: bytes
    git: bytes | None
    """A .git folder with this commit alone."""


@dataclass(frozen=True)
class Task:
    """One commit, on one model of card."""

    machine: str
    commit: str
    series: dict[str, list[str]]
    """Those to measure, by environment."""
