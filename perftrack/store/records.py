"""The facts stored beside each result. docs/formats.md describes the file that holds them."""

from dataclasses import dataclass, field
from typing import Literal

from perftrack.measure.records import Ceilings, Identity, Kernel

Status = Literal["ok", "skipped", "failed"]


@dataclass(frozen=True)
class Run:
    """One invocation of asv on one card."""

    started: str
    identity: Identity
    ceilings: Ceilings | None = None


@dataclass(slots=True)
class Series:
    """What is known about one benchmark at one set of parameters, other than its value."""

    run: str
    status: Status
    message: str | None = None
    """Why it failed or was skipped."""
    flops: float | None = None
    bytes_moved: float | None = None
    matmul_dtype: str | None = None
    floor_seconds: float | None = None
    """The time of a copy that moves as many bytes."""
    peers: dict[str, float] = field(default_factory=dict)
    """Each peer's value, in the unit of the series."""
    beside_peers: float | None = None
    """A wall time taken again, in turn with the peers'. Only the commit that they were measured at has it."""
    limits: dict[str, float] = field(default_factory=dict)
    """Seconds of calls that compute something else, and show how far the hardware can go."""
    unsupported_peers: dict[str, str] = field(default_factory=dict)
    kernels: list[Kernel] = field(default_factory=list)


@dataclass
class Details:
    """The contents of one side file."""

    runs: dict[str, Run] = field(default_factory=dict)
    series: dict[str, Series] = field(default_factory=dict)
    unfinished: bool = False
    """A run began this commit and has not ended it."""
