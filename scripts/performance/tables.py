"""One commit's results on one card, as Markdown."""

import math
import re
import statistics
from collections.abc import Iterator

from perftrack.errors import PerftrackError
from perftrack.judge.speedups import speedup
from perftrack.store.results import Result
from perftrack.store.sidefile import Series
from perftrack.text import quantity
from scripts.performance.markdown import percent, table
from scripts.performance.targets import (
    FLOOR,
    INT8_LAYERS,
    INT8_MATMULS,
    RIVALS,
    STRONGEST,
    TARGETS,
    Target,
)


def provenance(stored: Result, commit: str) -> str:
    """Every card and software that the results came from."""
    lines = {
        f"{run.identity.model}, torch {run.identity.torch}, Triton {run.identity.triton}, "
        f"driver {run.identity.driver}"
        for run in stored.details.runs.values()
    }
    return f"{'; '.join(sorted(lines))}. Reproduce with `asv run '{commit[:8]}^!'`."


def headlines(stored: Result) -> str:
    """The main targets against their strongest peers, with each side's precision and error."""

    def row(target: Target) -> list[str]:
        shapes = str(len(list(_series_of(stored, target))))
        precision = "int8" if _is_int8(target.benchmark) else "fp16"
        cells = [target.label, precision, _rivals(stored, target), shapes, f"{ratio(stored, target):.2f}×"]
        return [*cells, *_errors(stored, target)]

    chosen = []
    for target in TARGETS:
        if target.headline and any(_series_of(stored, target)) and not _timed_apart(stored, target):
            chosen.append(target._replace(rival=STRONGEST))
            if target.benchmark.startswith(INT8_MATMULS):
                chosen.append(target._replace(rival="fp8"))
    model = next(iter(stored.details.runs.values())).identity.model
    headings = [f"On an {model}", "Ours is", "Against", "Shapes", "Speed", "Our error", "Its error"]
    return table(headings, map(row, chosen), 4)


def targets(stored: Result) -> str:
    def row(target: Target) -> list[str]:
        found, cells = ratio(stored, target), ["not recorded", "", ""]
        if found:
            short = f"{1 - found / target.aim:.1%} short{', and under its must' * (found < target.must)}"
            apart = " (timed apart)" * _timed_apart(stored, target)
            strongest = target._replace(rival=STRONGEST)
            cells = [
                f"{found:.3f}×{apart}",
                "reached" if found >= target.aim else short,
                f"{ratio(stored, strongest):.2f}× {_rivals(stored, strongest)}",
            ]
        shapes = str(len(list(_series_of(stored, target))))
        return [target.label, _rivals(stored, target), shapes, f"{target.must}×", f"{target.aim}×", *cells]

    headings = ["Target", "Against", "Shapes", "Must", "Aim", "Measured", "The aim is", "Strongest peer"]
    return table(headings, map(row, TARGETS), 6)


def losses(stored: Result) -> str:
    """Every timing in which a peer is more than 2% faster."""
    rows = []
    for name, value, series in _timings(stored):
        if series.peers:
            ours, peer = series.beside_peers or value, _rival_name(series, STRONGEST)
            if (found := speedup(value, series.beside_peers, series.peers[peer])) < 1 / 1.02:
                times = (quantity(seconds, "seconds") for seconds in (ours, series.peers[peer]))
                rows.append([_call(name), peer, *times, f"{found:.2f}×"])
    return table(["Call", "Strongest peer", "Ours", "The peer's", "Speed"], rows, 3)


def timer(stored: Result) -> str:
    """How far the timer is from the profiler, for calls of one launch and of more."""
    gaps: dict[str, list[float]] = {"One": [], "Two or three": [], "More": []}
    for _, value, series in _timings(stored):
        launches = sum(kernel.count for kernel in series.kernels)
        if launches and not series.timer:  # a model's time is that sum itself
            group = "One" if launches == 1 else "Two or three" if launches <= 3 else "More"
            gaps[group].append(1e6 * (value - sum(kernel.seconds for kernel in series.kernels)))
    rows = (
        [group, str(len(found)), *(f"{of(found):+.1f} µs" for of in (statistics.median, min, max))]
        for group, found in gaps.items()
        if found
    )
    return table(["Launches in the call", "Timings", "Median", "Least", "Most"], rows, 4)


def measurements(stored: Result) -> str:
    """Every wall time that has peers, and the device time of every call that moves over 8 MiB."""
    rows = []
    for name, value, series in _timings(stored):
        wall = ".time_wall_" in name
        peak = None if wall else stored.values.get(name.replace(".time_", ".peakmem_"))
        if series.peers if wall else (series.bytes_moved or 0) > 2**23:
            rows.append(
                [
                    _call(name),
                    quantity(series.beside_peers or value, "seconds"),
                    _listed(series.peers),
                    quantity(series.floor_seconds, "seconds"),
                    _listed(series.limits),
                    quantity(peak, "bytes"),
                ]
            )
    return table(["Call", "Ours", "Peers", "Floor", "Other limits", "Our peak"], rows, 0)


def outliers(stored: Result) -> str:
    """For each recipe, the output's error and then the larger of the two gradients'."""

    def cell(case: str, form: str) -> str:
        names = (f"outliers.Linear.track_{part}_error({case!r}, {form!r})" for part in ("output", "gradient"))
        return ", ".join(f"{100 * (stored.values[name] or math.nan):#.3g}%" for name in names)

    cases = {
        "weight": "One weight at 100 times the others' deviation",
        "channels": "Four input channels × 100, and their weights ÷ 100",
        "tokens": "Four tokens × 100, and their gradients ÷ 10",
    }
    forms = {
        "global": "Default",
        "rotate": "`rotate=True`",
        "rotate+8-bit": "With the 8-bit weight gradient too",
    }
    rows = ([label, *(cell(case, form) for form in forms)] for case, label in cases.items())
    return table(["Outliers", *forms.values()], rows, 3)


def ratio(stored: Result, target: Target) -> float | None:
    ratios = []
    for name in _series_of(stored, target):
        value, series = stored.values[name], stored.details.series.get(name)
        rival = series and _rival(series, target.rival)
        if not value or math.isnan(value) or not series or not rival:
            raise PerftrackError(f"{name} has no result, or none for {target.rival}.")
        ratios.append(float(speedup(value, series.beside_peers, rival)))
    return statistics.geometric_mean(ratios) if ratios else None


def _timings(stored: Result) -> Iterator[tuple[str, float, Series]]:
    for name, series in stored.details.series.items():
        value = stored.values.get(name)
        if ".time_" in name and value and not math.isnan(value):
            yield name, value, series


def _call(name: str) -> str:
    benchmark, _, shape = name.removesuffix(")").partition("(")
    return f"{benchmark.replace('.time_', ' ').replace('wall_', 'wall ')}: {shape}"


def _is_int8(benchmark: str) -> bool:
    return benchmark.startswith(INT8_MATMULS + INT8_LAYERS)


def _rivals(stored: Result, target: Target) -> str:
    """The strongest peer can differ between shapes. An int8 layer's rival is named with its precision."""
    found = [stored.details.series[name] for name in _series_of(stored, target)]
    names = dict.fromkeys(_rival_name(series, target.rival) for series in found) or [target.rival]
    is_layer = target.benchmark.startswith(INT8_LAYERS)
    return ", or ".join(RIVALS[name] + " in fp16" * (is_layer and name != "torchao") for name in names)


def _errors(stored: Result, target: Target) -> list[str]:
    """The largest errors over the target's shapes: ours, and its rival's."""
    if target.benchmark.startswith(INT8_MATMULS):
        return ["–", "–"]  # Its error is measured from ready codes, and so leaves out the quantization's.
    ours, theirs = [], []
    for name in _series_of(stored, target):
        error = re.sub(r"\.time_\w+", ".track_error", name)
        ours.append(stored.values[error] or 0.0)
        rival = _rival_name(stored.details.series[name], target.rival)
        theirs.append(stored.details.series[error].peers[rival])
    return [percent(max(errors)) for errors in (ours, theirs)]


def _series_of(stored: Result, target: Target) -> Iterator[str]:
    for name in stored.values:
        benchmark, _, shape = name.removesuffix(")").partition("(")
        # Only launch-bound shapes have peers for their wall time.
        has_peers = ".time_wall_" not in name or (
            name in stored.details.series and stored.details.series[name].peers
        )
        if benchmark == target.benchmark and re.search(target.shapes, shape) and has_peers:
            yield name


def _timed_apart(stored: Result, target: Target) -> bool:
    """Whether a wall time was not taken in turn with its rival's."""
    found = (stored.details.series.get(name) for name in _series_of(stored, target))
    return ".time_wall_" in target.benchmark and not all(series and series.beside_peers for series in found)


def _rival_name(series: Series, name: str) -> str:
    return min(series.peers, key=series.peers.__getitem__, default=name) if name == STRONGEST else name


def _rival(series: Series, name: str) -> float | None:
    if name == FLOOR:
        return series.floor_seconds
    return (series.peers | series.limits).get(_rival_name(series, name))


def _listed(seconds: dict[str, float]) -> str:
    return ", ".join(f"{name} {quantity(value, 'seconds')}" for name, value in seconds.items()) or "–"
