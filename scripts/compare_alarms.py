"""Counts the false alarms of `compare` over every pair of neighbouring commits in results/.

    python -m scripts.compare_alarms

A false alarm is a device time that is called slower or faster although its machine code is the same.
Exits with 1 if there is more than one in 300.
"""

import itertools
import sys
from collections import Counter
from collections.abc import Iterator

from perftrack.judge.commits import StoredResults, compare_commits
from perftrack.judge.history import History
from perftrack.judge.stored import Rules
from perftrack.judge.verdict import Comparison
from perftrack.project.git import CommitLog
from perftrack.project.project import Project
from perftrack.store.benchmarks import load_suite
from perftrack.store.results import Result

SAME, OTHER, WALL = "device times, same machine code", "device times, other machine code", "wall times"
MOST_FALSE_ALARMS = 1 / 300


def timings(project: Project, machine: str, base: str, head: str) -> Iterator[tuple[str, Comparison]]:
    """Each time series that both commits have, with its group."""
    results = StoredResults(project.repository, project.results_dir, machine)
    sides = results.pairs(base, head)[0]
    for row in compare_commits(results, project.folder, base, head, [], Rules()).comparisons:
        if row.kind == "time" and row.comparable:
            old, new = (machine_code(side, row.name) for side in sides)
            yield WALL if ".time_wall_" in row.name else SAME if old == new else OTHER, row


def machine_code(result: Result, name: str) -> list[tuple[object, ...]]:
    return [(k.name, k.binary, k.count, k.grid) for k in result.details.series[name].kernels]


def main() -> int:
    project = Project()
    log = CommitLog(project.repository, [project.main_branch])
    counts: dict[str, Counter[str]] = {group: Counter() for group in (SAME, OTHER, WALL)}
    for track in History(project.results_dir, load_suite(project.results_dir), log).tracks:
        for base, head in itertools.pairwise(track.commits):
            for group, row in timings(project, track.machine, base.hash, head.hash):
                counts[group][row.verdict] += 1
                if group != OTHER and row.verdict in ("slower", "faster") and row.ratio:
                    print(f"{track.machine} {head.short}: {row.verdict} {row.ratio.value:.3f} {row.name}")
    changed = {group: found["slower"] + found["faster"] for group, found in counts.items()}
    for group, found in counts.items():
        print(f"{group}: {changed[group]} of {found.total()} changed, {found['unconfirmed']} unconfirmed")
    return int(changed[SAME] > MOST_FALSE_ALARMS * counts[SAME].total())


if __name__ == "__main__":
    sys.exit(main())
