"""Says what changed between two lists of kernels, or two runs."""

from collections import defaultdict
from collections.abc import Sequence

from perftrack.measure.records import Identity, Kernel
from perftrack.text import quantity

_LONGEST_NAME = 70


def kernel_changes(before: Sequence[Kernel], after: Sequence[Kernel]) -> list[str]:
    """Empty if the same binaries are launched the same way, or if either side has no trace."""
    if not before or not after:
        return []
    changes = []
    if extra := sum(kernel.count for kernel in after) - sum(kernel.count for kernel in before):
        amount, noun = ("one", "launch") if abs(extra) == 1 else (str(abs(extra)), "launches")
        changes.append(f"{amount} {'more' if extra > 0 else 'fewer'} {noun}")
    old, new = _by_name(before), _by_name(after)
    for name in dict.fromkeys([*new, *old]):
        label = name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 1]}…"
        if name not in old:
            changes.append(f"new: {label} ({_time(new[name])})")
        elif name not in new:
            changes.append(f"gone: {label} ({_time(old[name])})")
        elif differences := _differences(old[name], new[name]):
            changes.append(f"{label}: {', '.join(differences)} ({_time(old[name])} → {_time(new[name])})")
    return changes


def causes_of(before: Sequence[Kernel], after: Sequence[Kernel], wall: bool) -> list[str]:
    """What two traces say about a change. That they are alike is a finding too."""
    if (changes := kernel_changes(before, after)) or not (before and after):
        return changes
    return ["the same kernels are launched the same way" + (", so the difference is on the host" * wall)]


def platform_changes(before: Identity, after: Identity) -> list[str]:
    """Differences that no commit is to blame for."""
    pairs = {name: (getattr(before, name), getattr(after, name)) for name in vars(before) if name != "kind"}
    return [f"{name} {old} → {new}" for name, (old, new) in pairs.items() if old != new]


def _by_name(kernels: Sequence[Kernel]) -> dict[str, list[Kernel]]:
    groups = defaultdict(list)
    for kernel in kernels:
        groups[kernel.name].append(kernel)
    return groups


def _time(kernels: list[Kernel]) -> str:
    return quantity(sum(kernel.seconds for kernel in kernels), "seconds")


def _differences(old: list[Kernel], new: list[Kernel]) -> list[str]:
    counts = [sum(kernel.count for kernel in side) for side in (old, new)]
    found = [f"launches {counts[0]} → {counts[1]}"] if counts[0] != counts[1] else []
    for first, second in zip(old, new, strict=False):
        was, now = _properties(first), _properties(second)
        found += [f"{key} {was[key]} → {now[key]}" for key in was if key in now and was[key] != now[key]]
        if first.binary and second.binary and first.binary != second.binary:
            found.append("other machine code")
    return list(dict.fromkeys(found))


def _properties(kernel: Kernel) -> dict[str, object]:
    properties = {
        "registers": kernel.registers,
        "spills": kernel.spills,
        "shared memory": None if kernel.shared_bytes is None else quantity(kernel.shared_bytes, "bytes"),
        "grid": _extent(kernel.grid),
        "threads": None if kernel.settings else _extent(kernel.block),  # num_warps says the same
        **dict(kernel.settings),
    }
    return {key: value for key, value in properties.items() if value is not None}


def _extent(sizes: tuple[int, ...]) -> str | None:
    return "×".join(map(str, sizes)).removesuffix("×1").removesuffix("×1") or None
