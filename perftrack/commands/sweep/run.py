"""The `sweep` command."""

from collections.abc import Sequence

from perftrack.commands.progress import messages
from perftrack.commands.sweep.cluster import connect
from perftrack.commands.sweep.dispatch import Dispatcher
from perftrack.commands.sweep.plan import SweepPlan
from perftrack.errors import PerftrackError
from perftrack.project.project import Project


def run_sweep(
    project: Project, range_spec: str, patterns: Sequence[str], address: str | None, retry_failed: bool
) -> bool:
    """False if a series failed. Raises `PerftrackError` if a commit is left unmeasured."""
    with SweepPlan(project, range_spec, patterns, retry_failed) as plan, connect(address) as cluster:
        count = len(cluster.places())
        messages.print(f"Cards: {count}" if cluster.has_gpus else f"Ray sees no GPU. CPU nodes: {count}")
        dispatcher = Dispatcher(cluster, plan)
        dispatcher.run()
    backlog = dispatcher.backlog
    if not backlog.queues:
        raise PerftrackError("No node of the cluster can measure.")
    print(f"Measured {dispatcher.measured} commits into {project.results_dir}", end="")
    print(f"; {dispatcher.failed_series} series failed." if dispatcher.failed_series else ".")
    if left := backlog.given_up + backlog.waiting:
        raise PerftrackError(
            f"{len(left)} commits were not measured, such as {left[0].commit[:8]} on {left[0].machine}. "
            "The same command resumes."
        )
    return not dispatcher.failed_series
