"""One commit's results on one card, as Markdown."""

import math
import re
import statistics
from collections.abc import Iterable, Iterator, Sequence

from perftrack.asv_plugin.project import Stored
from perftrack.errors import PerftrackError
from perftrack.store.records import Series
from perftrack.text import quantity
from scripts.performance.targets import FLOOR, RIVALS, TARGETS, Target


def provenance(stored: Stored, commit: str) -> str:
    """Every card and software that the results came from."""
    lines = {
        f"{run.identity.model}, torch {run.identity.torch}, Triton {run.identity.triton}, "
        f"driver {run.identity.driver}"
        for run in stored.details.runs.values()
    }
    return f"{'; '.join(sorted(lines))}. Reproduce with `asv run '{commit[:8]}^!'`."


def headlines(stored: Stored) -> str:
    model = next(iter(stored.details.runs.values())).identity.model
    ratios = {t: ratio(stored, t) for t in TARGETS if t.headline and not _timed_apart(stored, t)}
    rows = ([t.label, RIVALS[t.rival], f"{found:.2f}×"] for t, found in ratios.items() if found)
    return _table([f"On an {model}", "Against", "Speed"], rows, 1)


def targets(stored: Stored) -> str:
    def row(target: Target) -> list[str]:
        found, cells = ratio(stored, target), ["not recorded", ""]
        if found:
            short = f"{1 - found / target.aim:.1%} short{', and under its must' * (found < target.must)}"
            apart = " (timed apart)" * _timed_apart(stored, target)
            cells = [f"{found:.3f}×{apart}", "reached" if found >= target.aim else short]
        return [target.label, RIVALS[target.rival], f"{target.must}×", f"{target.aim}×", *cells]

    return _table(["Target", "Against", "Must", "Aim", "Measured", "The aim is"], map(row, TARGETS), 4)


def measurements(stored: Stored) -> str:
    """Every wall time, and the device time of every call that moves over 8 MiB."""
    rows = []
    for name, series in stored.details.series.items():
        benchmark, _, shape = name.removesuffix(")").partition("(")
        method, value = benchmark.rpartition(".")[2], stored.values.get(name)
        if not method.startswith("time_") or not value or math.isnan(value):
            continue
        wall = method.startswith("time_wall_")
        peak = None if wall else stored.values.get(name.replace(".time_", ".peakmem_"))
        if wall or (series.bytes_moved or 0) > 2**23:
            rows.append(
                [
                    f"{benchmark.replace('.time_', ' ').replace('wall_', 'wall ')}: {shape}",
                    quantity(series.beside_peers or value, "seconds"),
                    _listed(series.peers),
                    quantity(series.floor_seconds, "seconds"),
                    _listed(series.limits),
                    quantity(peak, "bytes"),
                ]
            )
    return _table(["Call", "Ours", "Peers", "Floor", "Other limits", "Our peak"], rows, 0)


def ratio(stored: Stored, target: Target) -> float | None:
    ratios = []
    for name in _series_of(stored, target):
        value, series = stored.values[name], stored.details.series.get(name)
        rival = series and _rival(series, target.rival)
        if not value or math.isnan(value) or not series or not rival:
            raise PerftrackError(f"{name} has no result, or none for {target.rival}.")
        ratios.append(rival / (series.beside_peers or value))
    return statistics.geometric_mean(ratios) if ratios else None


def _series_of(stored: Stored, target: Target) -> Iterator[str]:
    for name in stored.values:
        benchmark, _, shape = name.removesuffix(")").partition("(")
        if benchmark == target.benchmark and re.search(target.shapes, shape):
            yield name


def _timed_apart(stored: Stored, target: Target) -> bool:
    """Whether a wall time was not taken in turn with its rival's."""
    found = (stored.details.series.get(name) for name in _series_of(stored, target))
    return ".time_wall_" in target.benchmark and not all(series and series.beside_peers for series in found)


def _rival(series: Series, name: str) -> float | None:
    return series.floor_seconds if name == FLOOR else (series.peers | series.limits).get(name)


def _listed(seconds: dict[str, float]) -> str:
    return ", ".join(f"{name} {quantity(value, 'seconds')}" for name, value in seconds.items()) or "–"


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]], numeric: int) -> str:
    """The last `numeric` columns are set to the right."""

    def lines() -> Iterator[str]:
        yield f"| {' | '.join(headings)} |"
        yield "|" + "---|" * (len(headings) - numeric) + "--:|" * numeric
        yield from (f"| {' | '.join(row)} |" for row in rows)

    return "\n".join(lines())
