"""Reads and writes the `.perftrack` file beside each of asv's result files."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from perftrack.errors import PerftrackError
from perftrack.store.files import write_atomic
from perftrack.store.records import Ceilings, Details, Identity, Kernel, Run, Series

FORMAT = 1
SUFFIX = ".perftrack"


class DamagedFileError(PerftrackError):
    """A stored file cannot be understood."""


def side_path(result_path: Path) -> Path:
    return result_path.with_suffix(SUFFIX)


def read_details(path: Path) -> Details:
    """A missing file reads as empty: plain asv results have none."""
    try:
        data = json.loads(path.read_text(encoding="utf-8"))
        if data["format"] > FORMAT:
            raise PerftrackError(f"{path} has format {data['format']}; upgrade perftrack to read it.")
        return Details(
            runs={key: _run_from(run) for key, run in data["runs"].items()},
            series={name: series_from(series) for name, series in data["series"].items()},
            unfinished=data["unfinished"],
        )
    except FileNotFoundError:
        return Details()
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise DamagedFileError(f"{path} is damaged ({type(error).__name__}: {error})") from error


def write_details(path: Path, details: Details) -> None:
    used = {series.run for series in details.series.values()}
    data = {
        "format": FORMAT,
        "unfinished": details.unfinished,
        "runs": {key: to_json(run) for key, run in details.runs.items() if key in used},
        "series": {name: to_json(series) for name, series in sorted(details.series.items())},
    }
    write_atomic(path, json.dumps(data, separators=(",", ":")) + "\n")


def to_json(record: Run | Series | Kernel) -> dict[str, Any]:
    """Fields that hold nothing are left out."""
    data = {name: value for name, value in vars(record).items() if value not in (None, (), [], {})}
    if isinstance(record, Run):
        return data | {name: dataclasses.asdict(data[name]) for name in data.keys() - {"started"}}
    if "kernels" in data:
        data["kernels"] = [to_json(kernel) for kernel in data["kernels"]]
    if "settings" in data:
        data["settings"] = dict(data["settings"])
    return data


def series_from(data: dict[str, Any]) -> Series:
    kernels = [_kernel_from(kernel) for kernel in data.get("kernels", ())]
    return dataclasses.replace(Series(**data), kernels=kernels)


def _kernel_from(data: dict[str, Any]) -> Kernel:
    return dataclasses.replace(
        Kernel(**data),
        grid=tuple(data.get("grid", ())),
        block=tuple(data.get("block", ())),
        settings=tuple(data.get("settings", {}).items()),
    )


def _run_from(data: dict[str, Any]) -> Run:
    ceilings = Ceilings(**data["ceilings"]) if "ceilings" in data else None
    return Run(data["started"], Identity(**data["identity"]), ceilings)
