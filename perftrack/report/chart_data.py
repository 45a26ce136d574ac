"""The data behind the interactive pages, cut so that a view loads only what it shows."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from perftrack.judge.analysis import Analysis, Reading
from perftrack.judge.changes import Change
from perftrack.judge.history import History, Track
from perftrack.judge.kinds import higher_is_better, kind_of, threshold_of
from perftrack.report import wording
from perftrack.report.links import change_link, series_link, slug
from perftrack.store.benchmarks import Benchmark
from perftrack.store.columns import Floats, Integers

COMMITS_PER_FILE = 32


def as_script(name: str, data: Any) -> str:
    """A page opened from file:// may load scripts, but not JSON."""
    return f"reportData({json.dumps(name)},{json.dumps(data, separators=(',', ':'))});\n"


def catalog(history: History) -> dict[str, Any]:
    sources = list(dict.fromkeys(benchmark.source for benchmark in history.benchmarks))
    return {
        "commitsPerFile": COMMITS_PER_FILE,
        "sources": sources,
        "tracks": [
            {
                "label": track.label,
                "machine": track.machine,
                "folder": slug(track.label),
                "onBranch": track.branch is not None,
            }
            for track in history.tracks
        ],
        "benchmarks": [
            {
                "name": benchmark.name,
                "file": slug(benchmark.name),
                "unit": benchmark.unit,
                "kind": kind_of(benchmark),
                "higherIsBetter": higher_is_better(benchmark),
                "threshold": threshold_of(benchmark),
                "shapes": [key.shape for key in benchmark.series],
                "source": sources.index(benchmark.source),
            }
            for benchmark in history.benchmarks
        ],
    }


def timeline(track: Track, analysis: Analysis | None) -> dict[str, Any]:
    return {
        "commits": [{**dataclasses.asdict(commit), "hash": commit.short} for commit in track.commits],
        "runs": [wording.platform_text(run.identity) for run in track.runs],
        "notes": track.notes,
        "events": [
            {"position": event.commit.position, "text": ", ".join(event.differences)}
            for event in (analysis.platform_events if analysis else ())
        ],
    }


def benchmark_series(analysis: Analysis, benchmark: Benchmark) -> list[dict[str, Any]]:
    track = analysis.track
    return [
        {
            **_points(track, row),
            "peers": [
                {"name": name, "value": _rounded(values[row])}
                for name, values in track.peers.items()
                if not np.isnan(values[row]).all()
            ],
            "changes": [_change(track, change) for change in analysis.changes if change.key.row == row],
            "now": _reading(analysis.readings[row]),
        }
        for row in benchmark.rows
    ]


def commit_columns(track: Track, file_number: int) -> list[dict[str, Any]]:
    columns = range(len(track.commits))[file_number * COMMITS_PER_FILE :][:COMMITS_PER_FILE]
    indices = [(slice(None), column) for column in columns]
    return [{**_points(track, index), "peer": _rounded(track.best_peer[index], 4)} for index in indices]


def roofline(analyses: Sequence[Analysis]) -> list[dict[str, Any]]:
    """A kernel that declares no FLOPs or no bytes has no place on the chart; the table has it."""
    return [
        {
            "id": slug(analysis.track.label),
            "bandwidth": analysis.ceilings.copy_bytes_per_second,
            "matmul": analysis.ceilings.matmul_flops_per_second,
            "points": [
                {
                    "kernel": reading.key.benchmark.kernel,
                    "name": reading.key.name,
                    "link": series_link(analysis.track, reading.key),
                    **_reading(reading),
                }
                for reading in analysis.readings
                if reading.value and reading.roof and reading.roof.flops and reading.roof.bytes_moved
            ],
        }
        for analysis in analyses
        if analysis.ceilings
    ]


def _points(track: Track, index: Any) -> dict[str, Any]:
    value = track.value[index]
    with np.errstate(divide="ignore", invalid="ignore"):
        below, above = 1 - track.low[index] / value, track.high[index] / value - 1
    return {
        "value": _rounded(value),
        # The 99% interval, in hundredths of a percent of the value.
        "below": _packed(np.nan_to_num(below * 1e4, posinf=0, neginf=0).round().astype(int)),
        "above": _packed(np.nan_to_num(above * 1e4, posinf=0, neginf=0).round().astype(int)),
        "state": _packed(track.state[index]),
        "run": _packed(track.run[index]),
        "note": _packed(track.note[index]),
    }


def _packed(values: Integers) -> int | list[int]:
    """A list whose items are all equal becomes that one number."""
    return int(values[0]) if len(values) and (values == values[0]).all() else values.tolist()


def _rounded(values: Floats, digits: int = 6) -> list[float]:
    values = values.astype(float)
    with np.errstate(divide="ignore", invalid="ignore"):
        places = digits - 1 - np.floor(np.log10(np.abs(values)))
    scale = 10.0 ** np.clip(np.nan_to_num(places), 0, 300)
    return list((np.round(values * scale) / scale).tolist())


def _change(track: Track, change: Change) -> dict[str, Any]:
    return {
        "kind": change.kind,
        "open": change.open,
        "before": change.step.before,
        "after": change.step.after,
        "size": wording.size_text(change),
        "levels": wording.levels_text(change),
        "explanation": wording.explanation(change),
        "link": change_link(track, change),
    }


def _reading(reading: Reading) -> dict[str, Any]:
    return {
        "state": reading.state,
        "value": reading.value,
        "note": reading.note,
        "commit": reading.commit and reading.commit.short,
        "peers": list(reading.peers.items()),
        "unsupported": list(reading.unsupported_peers.items()),
        "bestPeer": reading.best_peer,
        "speedup": reading.speedup,
        "share": reading.roofline_share,
        "roof": reading.roof and dataclasses.asdict(reading.roof),
    }
