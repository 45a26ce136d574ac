"""A noisy made-up history with known 5% steps and a 5% slowdown of the whole machine."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tests.report.made_up import MadeUp, Measured, csv_rows, kernel

SIZE = 1.05
_SHAPES = [f"rows={rows}" for rows in (64, 512, 4096, 8192, 32768)]
_COMMITS_PER_RUN = 20


@dataclass(frozen=True)
class Plant:
    benchmark: str
    shape: str
    index: int
    kind: str


def plant_history(
    folder: Path, commits: int, series: int, side_files: bool, seed: int = 0
) -> tuple[MadeUp, list[Plant]]:
    """Every series is a timing, with 0.3% to 2% of noise, and every second one has a step.

    No step shows in the kernel traces, so it has to be found from the timings alone.
    """
    random = np.random.default_rng(seed)
    keys = [(f"suite.Kernel{n // 5:02}.time_forward", _SHAPES[n % 5]) for n in range(series)]
    project = MadeUp(folder, [f"Commit {n}" for n in range(commits)], {name: _SHAPES for name, _ in keys})
    base, noise = 10 ** random.uniform(-5.5, -3, series), random.uniform(0.003, 0.02, series)
    level = np.tile(base, (commits, 1))
    slow_from = commits // 2 // _COMMITS_PER_RUN * _COMMITS_PER_RUN
    level[slow_from:] *= SIZE
    peer_level, plants = level * 1.5, []
    for row in range(0, series, 2):
        # One of them hides at the very commit where the machine slows down.
        index = int(random.integers(25, commits - 25)) if row else slow_from
        slower = row % 8 != 6
        level[index:, row] *= SIZE if slower else 1 / SIZE
        plants.append(Plant(*keys[row], index, "regression" if slower else "improvement"))
    kernels = [kernel(), kernel(name="reduce")]
    for index in range(commits):
        if index % _COMMITS_PER_RUN == 0:
            peers = (peer_level[index] * random.normal(1, noise)).tolist()
        values = level[index] * random.normal(1, noise)
        nanoseconds = (values[:, None] * random.normal(1e9, 3e6, (series, 25))).round()
        measured = {}
        for key, samples, peer in zip(keys, (np.sort(nanoseconds) / 1e9).tolist(), peers, strict=True):
            rivals = {"eager": round(3 * peer, 10), "compiled": round(peer, 10)}
            details = {"flops": 1e6, "bytes_moved": 4e6, "peers": rivals, "kernels": kernels}
            measured[key] = Measured(samples[12], details, samples)
        project.record(index, measured, run=f"run{index // _COMMITS_PER_RUN}" if side_files else None)
    return project, plants


def score(project: MadeUp, plants: list[Plant]) -> tuple[list[Plant], list[dict[str, str]]]:
    """The plants that no published range of commits holds, and the blamed changes that hold no plant."""
    blamed = [
        row for row in csv_rows(project.html / "changes.csv") if row["kind"] in ("regression", "improvement")
    ]
    indices = {commit: index for index, commit in enumerate(project.commits)}

    def holds(row: dict[str, str], plant: Plant) -> bool:
        same = (row["benchmark"], row["shape"], row["kind"]) == (plant.benchmark, plant.shape, plant.kind)
        return same and indices[row["before"]] < plant.index <= indices[row["after"]]

    missed = [plant for plant in plants if not any(holds(row, plant) for row in blamed)]
    return missed, [row for row in blamed if not any(holds(row, plant) for plant in plants)]
