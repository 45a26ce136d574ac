"""The `explain` command: what two commits' stored results say about each other."""

import math
import re
from collections.abc import Iterator, Sequence

from perftrack.asv_plugin.project import Project, Stored, check_patterns
from perftrack.errors import PerftrackError
from perftrack.explain import kernel_changes, platform_changes
from perftrack.text import quantity

# A series whose kernels are the same is listed only if it moved by more than this.
_NOTABLE = 0.05


def explain_commits(
    project: Project, first: str, second: str, patterns: Sequence[str], machine: str | None
) -> Iterator[str]:
    check_patterns(patterns)
    sides = []
    for revision in (first, second):
        found = [
            s for s in project.stored(project.repository.resolve(revision)) if machine in (None, s.machine)
        ]
        if not found:
            where = f" on {machine}" if machine else ""
            raise PerftrackError(f"{revision} has no results{where}. Measure it with: asv run '{revision}^!'")
        sides.append({(stored.machine, stored.environment): stored for stored in found})
    shared = sorted(sides[0].keys() & sides[1].keys())
    if not shared:
        raise PerftrackError(f"No machine has results for both {first} and {second} in the same environment.")
    units = project.units()
    for key in shared:
        before, after = sides[0][key], sides[1][key]
        names = [name for name in after.values if name in before.values]
        names = [name for name in names if not patterns or any(re.search(p, name) for p in patterns)]
        if not names:
            raise PerftrackError("No series that both commits have is selected.")
        yield f"{first} → {second} on {', '.join(key)}"
        lines = [line for name in sorted(names) for line in _explain_series(name, before, after, units)]
        yield from lines or [f"  The kernels are the same, and no value moved by over {_NOTABLE:.0%}."]


def _explain_series(name: str, before: Stored, after: Stored, units: dict[str, str]) -> Iterator[str]:
    benchmark = name.partition("(")[0]
    if before.versions[benchmark] != after.versions[benchmark]:
        yield f"  {name}: not comparable, since the benchmark's version changed"
        return
    old, new = before.values[name], after.values[name]
    texts = [_value_text(value, units.get(benchmark, "")) for value in (old, new)]
    was, now = before.details.series.get(name), after.details.series.get(name)
    causes = kernel_changes(was.kernels, now.kernels) if was and now else []
    if old and new and math.isfinite(new / old):
        moved, ratio = abs(new / old - 1) > _NOTABLE, f" ({new / old:.3f}×)"
    else:
        moved, ratio = texts[0] != texts[1], ""
    if not (moved or causes):
        return
    yield f"  {name}: {texts[0]} → {texts[1]}{ratio}"
    if was and now:
        if now.message:
            causes.append(now.message)
        identities = before.details.runs[was.run].identity, after.details.runs[now.run].identity
        causes += [f"not the commit's doing: {change}" for change in platform_changes(*identities)]
    yield from (f"      {cause}" for cause in causes)


def _value_text(value: float | None, unit: str) -> str:
    if value is None:
        return "failed"
    return "skipped" if math.isnan(value) else quantity(value, unit)
