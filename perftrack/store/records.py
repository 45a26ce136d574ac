"""The facts stored beside each result. docs/formats.md describes the file that holds them."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

Status = Literal["ok", "skipped", "failed"]


@dataclass(frozen=True)
class Identity:
    kind: Literal["gpu", "cpu"]
    model: str
    card: str | None = None
    """A short hash of the card's UUID, which tells two cards of one model apart."""
    driver: str | None = None
    torch: str | None = None
    triton: str | None = None
    python: str | None = None

    @property
    def machine(self) -> str:
        """The name under which history is kept."""
        name = "-".join(re.findall(r"[A-Za-z0-9.]+", re.sub(r"\((R|TM)\)", "", self.model)))
        return name if self.kind == "gpu" else f"cpu-{name}"


@dataclass(frozen=True)
class Ceilings:
    copy_bytes_per_second: float
    """Bytes read plus bytes written."""
    matmul_flops_per_second: dict[str, float]

    def least_seconds(self, flops: float, bytes_moved: float, matmul_dtype: str | None) -> float:
        """The roofline: the time that this work takes at the ceiling that binds it."""
        rates = self.matmul_flops_per_second
        # cuBLAS's int8 is far from the hardware's int8 rate, which its fp8 shares.
        names = ("int8", "float8") if matmul_dtype == "int8" else (matmul_dtype,)
        rate = max((rates[name] for name in names if name in rates), default=None)
        return max(bytes_moved / self.copy_bytes_per_second, flops / rate if rate else 0.0)


@dataclass(frozen=True)
class Run:
    """One invocation of asv on one card."""

    started: str
    identity: Identity
    ceilings: Ceilings | None = None


@dataclass(frozen=True)
class Kernel:
    """One distinct launch. `seconds` is the total of its `count` launches in one call."""

    name: str
    count: int = 1
    seconds: float = 0.0
    registers: int | None = None
    shared_bytes: int | None = None
    grid: tuple[int, ...] = ()
    block: tuple[int, ...] = ()
    # Known for Triton kernels only.
    spills: int | None = None
    settings: tuple[tuple[str, int | float | str], ...] = ()
    binary: str | None = None


@dataclass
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


def series_name(benchmark: str, params: Iterable[str]) -> str:
    """The name that asv prints, and matches `--bench` against."""
    values = ", ".join(params)
    return f"{benchmark}({values})" if values else benchmark


def rounded(seconds: float) -> float:
    """A time as it is stored. More digits would be noise, and make the files longer."""
    return float(f"{seconds:.5g}")
