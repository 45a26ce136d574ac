"""A project in a temporary folder whose commits and results are made up, written without perftrack's code."""

import csv
import json
import math
import re
import subprocess
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

AUTHOR = "Ada <ada@example.invalid>"
FIRST_DATE = 1_700_000_000
CEILINGS = {"copy_bytes_per_second": 2e12, "matmul_flops_per_second": {"int8": 5e14, "float8": 1e15}}
_IDENTITY = {"kind": "gpu", "model": "G", "card": "aa", "driver": "580", "torch": "2.11", "triton": "3.6"}
_COLUMNS = [
    "result",
    "params",
    "version",
    "started_at",
    "duration",
    "stats_ci_99_a",
    "stats_ci_99_b",
    "samples",
]


@dataclass
class Measured:
    value: float | None
    """None if it failed, and NaN if it was skipped."""
    details: dict[str, Any] | None = field(default_factory=dict)
    """Its fields in the side file; None leaves it out."""
    samples: list[float] | None = None


def csv_rows(path: Path) -> list[dict[str, str]]:
    """The rows of a published CSV file."""
    with path.open(newline="") as stream:
        return list(csv.DictReader(stream))


def kernel(registers: int = 32, name: str = "fused") -> dict[str, Any]:
    return {
        "name": name,
        "count": 1,
        "seconds": 1e-5,
        "registers": registers,
        "shared_bytes": 64,
        "grid": [1024, 1, 1],
        "block": [128, 1, 1],
        "spills": 0,
        "settings": {"num_warps": 4, "num_stages": 3, "DIM": 1024, "BLOCK_T": 4, "BLOCK_D": 1024},
        "binary": f"{registers:012x}",
    }


class MadeUp:
    def __init__(
        self,
        folder: Path,
        subjects: Sequence[str],
        suite: Mapping[str, list[str]],
        files: Mapping[int, tuple[str, str]] | None = None,
    ) -> None:
        """`suite` has each benchmark's shapes; an empty list means that it takes no parameter.

        `files` has the name and the text of a file that a commit writes.
        """
        edits = {
            index: f"M 644 inline {name}\ndata {len(text.encode())}\n{text}\n"
            for index, (name, text) in (files or {}).items()
        }
        self.path, self.suite = folder, suite
        self.html, self.results = folder / "html", folder / "results"
        self.results.mkdir(parents=True)
        self.configure()
        self.git("init", "--initial-branch=main")
        history = "".join(
            f"commit refs/heads/main\ncommitter {AUTHOR} {FIRST_DATE + 3600 * index} +0000\n"
            f"data {len(subject.encode())}\n{subject}\n{edits.get(index, '')}"
            for index, subject in enumerate(subjects)
        )
        self.git("fast-import", "--quiet", stdin=history)
        self.commits = self.git("rev-list", "--reverse", "main").split()
        described = {name: _describe(name, shapes) for name, shapes in suite.items()}
        (self.results / "benchmarks.json").write_text(json.dumps({**described, "version": 2}))

    def configure(self, **settings: Any) -> None:
        config = {"version": 1, "project": "made-up", "repo": ".", "branches": ["main"]}
        (self.path / "asv.conf.json").write_text(
            json.dumps({**config, "plugins": [".perftrack.asv_plugin"], **settings})
        )

    def declare(self, prefix: str, **attributes: Any) -> None:
        """Adds to the description of each benchmark whose name starts so."""
        suite = json.loads((self.results / "benchmarks.json").read_text())
        suite |= {name: suite[name] | attributes for name in self.suite if name.startswith(prefix)}
        (self.results / "benchmarks.json").write_text(json.dumps(suite))

    def git(self, *arguments: str, stdin: str = "") -> str:
        command = ["git", "-c", "user.name=Ada", "-c", "user.email=ada@example.invalid", *arguments]
        done = subprocess.run(command, cwd=self.path, input=stdin, text=True, capture_output=True, check=True)
        return done.stdout.strip()

    def record(
        self,
        index: int,
        series: Mapping[tuple[str, str], Measured],
        machine: str = "G",
        run: str | None = "run",
        environment: str = "env",
        **identity: str,
    ) -> Path:
        """The results of one commit, by benchmark and shape. Without a run, they get no side file."""
        folder = self.results / re.sub(r"\W", "_", machine)
        folder.mkdir(exist_ok=True)
        (folder / "machine.json").write_text(json.dumps({"machine": machine, "version": 1}))
        by_benchmark: dict[str, dict[str, Measured]] = defaultdict(dict)
        for (name, shape), measured in series.items():
            by_benchmark[name][shape] = measured
        result = {
            "version": 2,
            "commit_hash": self.commits[index],
            "date": (FIRST_DATE + 3600 * index) * 1000,
            "env_name": environment,
            "python": "3.12",
            "params": {"machine": machine, "python": "3.12"},
            "requirements": {},
            "result_columns": _COLUMNS,
            "results": {name: _row(found) for name, found in by_benchmark.items()},
        }
        path = folder / f"{self.commits[index][:8]}-{environment}.json"
        path.write_text(json.dumps(result))
        if run is not None:
            runs = {run: {"started": run, "identity": _IDENTITY | identity, "ceilings": CEILINGS}}
            records = {
                f"{name}({shape})" if shape else name: {"run": run, "status": _status(m.value), **m.details}
                for (name, shape), m in series.items()
                if m.details is not None
            }
            side = {"format": 1, "unfinished": False, "runs": runs, "series": records}
            path.with_suffix(".perftrack").write_text(json.dumps(side))
        return path

    def publish(self, *arguments: str, status: int = 0, **options: Any) -> str:
        command = [sys.executable, "-m", "asv", "publish", *arguments]
        done = subprocess.run(command, cwd=self.path, text=True, capture_output=True, **options)
        assert done.returncode == status, done.stdout + done.stderr
        assert "Traceback" not in done.stderr
        # asv wraps its lines.
        return " ".join((done.stdout + done.stderr).split())


def _describe(name: str, shapes: list[str]) -> dict[str, Any]:
    method = name.rpartition(".")[2]
    kinds = {"time": ("time", "seconds"), "peakmem": ("peakmemory", "bytes"), "track": ("track", "unit")}
    kind, unit = kinds[method.partition("_")[0]]
    return {
        "name": name,
        "type": kind,
        "unit": unit,
        "version": "1",
        "wall": method.startswith("time_wall_"),
        "code": f"def {method}(self): return '<b>'",
        "params": [shapes] if shapes else [],
        "param_names": ["shape"] if shapes else [],
    }


def _row(found: Mapping[str, Measured]) -> list[Any]:
    samples = [measured.samples for measured in found.values()]
    low, high = ([pick(taken) if taken else None for taken in samples] for pick in (min, max))
    params = [] if "" in found else [list(found)]
    return [[m.value for m in found.values()], params, "1", FIRST_DATE * 1000, 0.1, low, high, samples]


def _status(value: float | None) -> str:
    return "failed" if value is None else "skipped" if math.isnan(value) else "ok"
