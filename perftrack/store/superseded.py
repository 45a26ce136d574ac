"""Keeps a copy of a result before one that was measured with other software replaces it."""

import logging
import re
from pathlib import Path

from perftrack.files import write_atomic
from perftrack.store.sidefile import Details, Run, side_path

_SOFTWARE = ("torch", "triton", "driver")


def keep_superseded(path: Path, old: Details, new: Details) -> None:
    """Call it while the files still hold `old`. Each run is copied once, when it first loses a value."""
    replacements = {
        (series.run, new.series[name].run)
        for name, series in old.series.items()
        if series.status == "ok" and name in new.series
    }
    for before, after in sorted(replacements):
        was, now = _software(old.runs.get(before)), _software(new.runs.get(after))
        changes = [
            f"{name} {was[name]}" for name in _SOFTWARE if was.get(name) != now.get(name, was.get(name))
        ]
        suffix = re.sub(r"\W", "_", before) + ".superseded"
        if changes and not (copy := Path(f"{path}.{suffix}")).exists():
            for source in (side_path(path), path):
                write_atomic(Path(f"{source}.{suffix}"), source.read_bytes())
            logging.getLogger(__name__).warning(
                f"{path} was measured with {' and '.join(changes)}. Those results are kept as {copy.name}."
            )


def _software(run: Run | None) -> dict[str, str | None]:
    return {name: getattr(run.identity, name) for name in _SOFTWARE} if run else {}
