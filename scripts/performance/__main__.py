import argparse
import re
import sys

from perftrack.errors import PerftrackError
from perftrack.files import write_atomic
from perftrack.project.project import Project
from perftrack.store.results import load, result_paths
from scripts.performance import runs, tables

_BLOCK = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def main() -> int:
    parser = argparse.ArgumentParser(description="Write the docs' tables from one commit's GPU results.")
    parser.add_argument("commit", nargs="?", help="default: the one that the tables name now")
    parser.add_argument("--machine", help="a folder in results/, if several GPU models have that commit")
    parser.add_argument("--check", action="store_true", help="write nothing; exit with 1 if a table differs")
    options = parser.parse_args()
    project = Project()
    paths = [project.folder / page for page in ("docs/performance.md", "docs/switchback.md", "README.md")]
    if options.commit:
        commit = project.repository.resolve(options.commit)
    else:
        (commit,) = re.findall(r"asv run '(\w{8})\^!'", paths[0].read_text())
    found = [load(path) for path in result_paths(project.results_dir, commit, options.machine)]
    found = [stored for stored in found if not stored.machine.startswith("cpu-")]
    if len(found) != 1:
        raise PerftrackError(f"{commit[:8]} has {len(found)} sets of GPU results, and the tables need one.")
    blocks = {"provenance": tables.provenance(found[0], commit)} | runs.tables_of(project.results_dir)
    kernel_tables = tables.headlines, tables.targets, tables.losses, tables.timer, tables.measurements
    for table in (*kernel_tables, tables.outliers):
        blocks[table.__name__] = table(found[0])
    for path in paths:
        old = path.read_text()
        new = _BLOCK.sub(lambda block: f"{block[1]}\n{blocks[block[2]]}\n\n{block[3]}", old)
        if options.check and new != old:
            print(f"{path} differs from the results of {commit[:8]}.", file=sys.stderr)
            return 1
        if new != old:
            write_atomic(path, new)
    return 0


try:
    sys.exit(main())
except PerftrackError as error:
    print(error, file=sys.stderr)
    sys.exit(2)
