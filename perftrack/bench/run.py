"""The `bench` command."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from perftrack.asv_plugin.project import Project
from perftrack.asv_plugin.series import kernel_classes
from perftrack.bench import output
from perftrack.bench.measure import measure_case
from perftrack.bench.options import plan_sweep
from perftrack.bench.rows import Row
from perftrack.errors import PerftrackError, ToleranceError
from perftrack.measure.ceilings import measure_ceilings
from perftrack.measure.device import identify
from perftrack.measure.state import clean_slate, load_compiler
from perftrack.progress import with_progress
from perftrack.store.files import write_atomic
from perftrack.worker import isolation
from perftrack.worker.serve import summarize


def run_bench(
    project: Project, family: str, arguments: Sequence[str], jsonl: Path | None, csv: Path | None
) -> bool:
    """Print each case as it ends. False if any failed."""
    with project.working_tree() as checkout:
        isolation.activate(checkout)
        return _run_cases(project, family, arguments, jsonl, csv)


def _run_cases(
    project: Project, family: str, arguments: Sequence[str], jsonl: Path | None, csv: Path | None
) -> bool:
    sweep = plan_sweep(kernel_classes(str(project.benchmark_dir)), family, arguments)
    load_compiler()
    identity, ceilings = identify(), measure_ceilings()
    copy_rate = ceilings.copy_bytes_per_second / 1e9
    print(f"{identity.model}, torch {identity.torch}, Triton {identity.triton}; copy {copy_rate:.0f} GB/s")
    rows: list[Row] = []
    records: list[Mapping[str, Any]] = []
    passed = True
    for case in with_progress(sweep.cases, f"Sweeping {family}"):
        try:
            with clean_slate():
                for row, record in measure_case(case, sweep, ceilings):
                    print(*output.row_lines(row, sweep.show_errors), sep="\n", flush=True)
                    rows.append(row)
                    records.append(record)
        except Exception as error:
            if isinstance(error, PerftrackError) and not isinstance(error, ToleranceError):
                raise
            print(f"{case.benchmark.__name__}  {case.shape!r}  FAILED: {summarize(error)}", flush=True)
            passed = False
        isolation.verify()
        # After every case, so that a sweep cut short keeps what it measured.
        for path, render in ((jsonl, output.as_jsonl), (csv, output.as_csv)):
            if path is not None:
                write_atomic(path, render(records))
    for line in output.summary_lines(rows):
        print(line)
    return passed
