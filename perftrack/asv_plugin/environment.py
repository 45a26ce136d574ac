"""An asv environment that borrows the running Python's packages, and so needs no network."""

import copy
import functools
import itertools
import json
import os
import shlex
import sys
import venv
from pathlib import Path
from typing import Any

from asv import environment, runner, util
from asv.console import log
from filelock import FileLock, Timeout

from perftrack.asv_plugin.build import HOST_PATHS_FILE, BuildSteps
from perftrack.asv_plugin.startup import CHECKOUT_FILE
from perftrack.errors import PerftrackError
from perftrack.measure.records import installed_version
from perftrack.project.build import failure_cause
from perftrack.project.config import ENVIRONMENT_TYPE
from perftrack.project.git import local_repository
from perftrack.project.layout import project_packages, source_roots
from perftrack.worker.client import Worker, WorkerError, preload
from perftrack.worker.isolation import Checkout, host_paths
from perftrack.worker.lifetime import PARENT_VARIABLE

WORKER_CALLS = "perftrack.asv_plugin.worker_calls"
preload(WORKER_CALLS)

_HOST_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


@functools.cache
def _claim_slot(env_dir: str) -> tuple[Path, FileLock]:
    """A folder that this process holds until it ends, so that two runs never switch each other's checkout."""
    Path(env_dir).mkdir(parents=True, exist_ok=True)
    for number in itertools.count():
        lock = FileLock(Path(env_dir, f"slot-{number}.lock"))
        try:
            lock.acquire(blocking=False)
        except Timeout:
            continue
        return Path(env_dir, f"slot-{number}"), lock
    raise AssertionError("unreachable")


def _host_has(requirement: str, version: str) -> bool:
    """As in asv, an empty version matches any, and 2.1 matches 2.1.3."""
    installed = installed_version(requirement.removeprefix("pip+"))
    if installed is None:
        return False
    return version in ("", installed) or installed.startswith((f"{version}.", f"{version}+"))


class PerftrackEnvironment(BuildSteps, environment.Environment):
    """A bare virtual environment that sees the host's packages, with the checked-out commit ahead of them."""

    tool_name = ENVIRONMENT_TYPE
    matches_python_fallback = False

    def __init__(
        self, conf: Any, python: str, requirements: dict[str, str], env_vars: dict[Any, str]
    ) -> None:
        if not self.matches(python):
            raise environment.EnvironmentUnavailable(
                f"A perftrack environment uses the Python that runs asv ({_HOST_PYTHON}), not {python}."
            )
        if lacking := [f"{n} {v}".strip() for n, v in requirements.items() if not _host_has(n, v)]:
            raise environment.EnvironmentUnavailable(
                f"A perftrack environment installs nothing, but the matrix asks for {', '.join(lacking)}. "
                "Install that beside asv, or take it out of the matrix."
            )
        self._conf = conf = copy.copy(conf)
        conf.env_dir = str(_claim_slot(os.path.abspath(conf.env_dir))[0])
        self._repo_path = Path(conf.repo).absolute()
        self._requirements = requirements
        self.build_error: str | None = None
        """Why the build failed, if it did."""
        super().__init__(conf, python, requirements, env_vars)

    @classmethod
    def matches(cls, python: str) -> bool:
        return python == _HOST_PYTHON

    @property
    def tree(self) -> Path:
        """Where the commit is checked out."""
        return Path(self._build_root)

    @property
    def checkout(self) -> Checkout:
        project, working_tree = (root / (self._repo_subdir or "") for root in (self.tree, self._repo_path))
        # The working tree counts too: a commit from before a package existed must not get the host's copy.
        packages = project_packages(self._conf, project, working_tree)
        return Checkout(tuple(map(str, [self.site_packages, *source_roots(project, packages)])), packages)

    def worker(self) -> Worker:
        return Worker(self.checkout, self.env_vars, self._global_env_vars)

    def create(self) -> None:
        if not self._is_setup:
            super().create()
            # Written anew by each command: the host's packages may have moved.
            lines = [*host_paths(), "import perftrack.asv_plugin.startup as s; s.start()"]
            (self.site_packages / HOST_PATHS_FILE).write_text("\n".join(lines) + "\n")

    def check_presence(self) -> bool:
        python = Path(self._path, "bin", "python")
        return python.exists() and python.resolve() == Path(sys.executable).resolve()

    def _setup(self) -> None:
        venv.EnvBuilder(symlinks=True).create(self._path)
        pip = Path(self._path, "bin", "pip")
        pip.write_text(f'#!/bin/sh\nexec {shlex.quote(str(pip.with_name("python")))} -m pip "$@"\n')
        pip.chmod(0o755)

    def install_project(self, conf: Any, repo: Any, commit_hash: str) -> None:
        marker = Path(self._path, CHECKOUT_FILE)
        marker.unlink(missing_ok=True)
        self.build_error = None
        try:
            super().install_project(conf, repo, commit_hash)
        except util.ProcessError as error:
            self.build_error = failure_cause(f"{error.stdout}\n{error.stderr}") or str(error)
            raise
        checkout = self.checkout
        marker.write_text(json.dumps([checkout.roots, checkout.packages]))

    def checkout_project(self, repo: Any, commit_hash: str) -> None:
        self._set_installed_commit_hash(None)  # a kill during the checkout leaves a mix of two commits
        if (source := local_repository(self._repo_path)) and source.shallow:
            source.share_history(self.tree)
        super().checkout_project(repo, commit_hash)

    def run(self, args: list[str], **kwargs: Any) -> Any:
        if args[:2] == [runner.BENCHMARK_RUN_SCRIPT, "discover"]:
            benchmark_dir, result_file = args[2:]
            Path(result_file).write_text(json.dumps(self.discover(benchmark_dir)))
            return ""
        kwargs["env"] = {**kwargs.get("env", os.environ), PARENT_VARIABLE: str(os.getpid())}
        return self.run_executable("python", args, **kwargs)

    def discover(self, benchmark_dir: str) -> list[dict[str, Any]]:
        """Lists the suite in a worker, which has torch imported already."""
        with self.worker() as worker:
            try:
                found = worker.call(f"{WORKER_CALLS}:discover", 600, benchmark_dir=benchmark_dir)
            except WorkerError as error:
                log.error(worker.output)
                raise util.UserError(str(error)) from error
        return list(found)


def usable_environments(conf: Any) -> list[PerftrackEnvironment]:
    """As asv's `get_environments`, which only logs why it has none."""
    found, reasons = [], []
    for entries in environment.iter_matrix(ENVIRONMENT_TYPE, conf.pythons, conf):
        try:
            found.append(PerftrackEnvironment(conf, *environment._parse_matrix_entries(entries)))
        except environment.EnvironmentUnavailable as reason:
            reasons.append(str(reason))
    if not found:
        refusal = "asv.conf.json describes no environment that perftrack can make."
        raise PerftrackError(" ".join([refusal, *dict.fromkeys(reasons)]))
    return found
