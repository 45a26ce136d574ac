"""The `bench` command."""

import contextlib
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from perftrack.asv_plugin.checkouts import build_environment
from perftrack.asv_plugin.worker_calls import kernel_classes
from perftrack.commands.bench import output
from perftrack.commands.bench.measure import measure_case
from perftrack.commands.bench.options import make_plan
from perftrack.commands.progress import messages, with_progress
from perftrack.errors import PerftrackError, ToleranceError, summarize
from perftrack.files import write_atomic
from perftrack.measure.ceilings import measure_ceilings
from perftrack.measure.device import identify
from perftrack.measure.state import clean_slate, load_compiler
from perftrack.project.build import has_steps
from perftrack.project.layout import source_roots
from perftrack.project.project import Project
from perftrack.suite.rows import Row
from perftrack.worker import isolation
from perftrack.worker.isolation import Checkout


def run_bench(
    project: Project, family: str, arguments: Sequence[str], jsonl: Path | None, csv: Path | None
) -> bool:
    """Print each case as it ends. False if any failed."""
    with working_tree(project) as checkout:
        isolation.activate(checkout)
        return _run_cases(project, family, arguments, jsonl, csv)


@contextlib.contextmanager
def working_tree(project: Project) -> Iterator[Checkout]:
    """The project as it is on disk. One with a build step is built in a copy."""
    if not has_steps(project.conf, project.source_dir):
        yield Checkout(tuple(map(str, source_roots(project.source_dir, project.packages))), project.packages)
        return
    messages.print("Building a copy of the working tree")
    with tempfile.TemporaryDirectory(prefix="perftrack-build-") as folder:
        yield build_environment(project, Path(folder), None).checkout


def _run_cases(
    project: Project, family: str, arguments: Sequence[str], jsonl: Path | None, csv: Path | None
) -> bool:
    plan = make_plan(kernel_classes(str(project.benchmark_dir)), family, arguments)
    load_compiler()
    identity, ceilings = identify(), measure_ceilings()
    copy_rate = ceilings.copy_bytes_per_second / 1e9
    print(f"{identity.model}, torch {identity.torch}, Triton {identity.triton}; copy {copy_rate:.0f} GB/s")
    rows: list[Row] = []
    records: list[Mapping[str, Any]] = []
    passed = True
    for case in with_progress(plan.cases, f"Measuring {family}"):
        try:
            with clean_slate():
                for row, record in measure_case(case, plan, ceilings):
                    print(*output.row_lines(row, plan.show_errors), sep="\n", flush=True)
                    rows.append(row)
                    records.append(record)
        except Exception as error:
            if isinstance(error, PerftrackError) and not isinstance(error, ToleranceError):
                raise
            print(f"{case.benchmark.__name__}  {case.shape!r}  FAILED: {summarize(error)}", flush=True)
            passed = False
        isolation.verify()
        # After every case, so that a run cut short keeps what it measured.
        for path, render in ((jsonl, output.as_jsonl), (csv, output.as_csv)):
            if path is not None:
                write_atomic(path, render(records))
    for line in output.summary_lines(rows):
        print(line)
    return passed
