"""A project's asv configuration, checkouts and results, for perftrack's own commands."""

import contextlib
import copy
import logging
import re
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from asv import util
from asv.benchmarks import Benchmarks
from asv.console import log
from asv.environment import EnvironmentUnavailable, _parse_matrix_entries, iter_matrix
from asv.repo import get_repo
from asv.results import Results

from perftrack.asv_plugin.build import has_steps
from perftrack.asv_plugin.config import ConfigFile, find_config
from perftrack.asv_plugin.environment import TOOL_NAME, PerftrackEnvironment, project_packages
from perftrack.asv_plugin.layout import source_roots
from perftrack.asv_plugin.results import load_checked, series_names
from perftrack.asv_plugin.suite import SeriesId, selected_series
from perftrack.errors import PerftrackError
from perftrack.git import Repository
from perftrack.progress import messages
from perftrack.store.records import Details
from perftrack.store.sidefile import read_details, side_path
from perftrack.worker.isolation import Checkout


@dataclass(frozen=True)
class Stored:
    """One result file: each series' value, which is None if it failed and NaN if it was skipped."""

    machine: str
    environment: str
    values: dict[str, float | None]
    versions: dict[str, str | None]
    details: Details


class Project:
    def __init__(self, config_path: Path | None = None) -> None:
        """Without a path, the nearest configuration from the current folder upwards."""
        path = config_path or find_config(Path.cwd())
        if path is None:
            raise PerftrackError(
                f"There is no asv.conf.json in {Path.cwd()} or above it. `perftrack init` writes one."
            )
        self.folder = path.resolve().parent
        self.file = ConfigFile(path)
        self.conf = self.file.as_asv_config()
        self.benchmark_dir = self.folder / self.conf.benchmark_dir
        self.results_dir = self.folder / self.conf.results_dir
        self.source_dir = self.folder / self.conf.repo / (self.conf.repo_subdir or "")
        self.packages = project_packages(self.conf, self.source_dir)

    @property
    def generated_dirs(self) -> list[Path]:
        """What asv writes. It is bulky, and no copy of the project needs it."""
        names = (self.conf.results_dir, self.conf.html_dir, self.conf.env_dir)
        return [(self.folder / name).resolve() for name in names]

    @property
    def repository(self) -> Repository:
        path = self.folder / self.conf.repo
        if not path.is_dir():
            raise PerftrackError(
                f"{self.file.place('repo')}: this command needs a local git repository, "
                f'but "repo" is {self.conf.repo}.'
            )
        return Repository(path)

    @property
    def main_branch(self) -> str:
        named = self.conf.branches[0]
        # A change would be compared with itself if "HEAD" were taken at its word.
        branch = self.repository.default_branch() if named in (None, "HEAD") else named
        if branch is None:
            raise PerftrackError(
                f'{self.file.place("branches")}: name the main branch, as in "branches": ["main"].'
            )
        return str(branch)

    @contextlib.contextmanager
    def working_tree(self) -> Iterator[Checkout]:
        """The project as it is on disk. One with a build step is built in a copy."""
        if not has_steps(self.conf, self.source_dir):
            yield Checkout(tuple(map(str, source_roots(self.source_dir, self.packages))), self.packages)
            return
        messages.print("Building a copy of the working tree")
        with tempfile.TemporaryDirectory(prefix="perftrack-build-") as folder:
            yield self.environment(Path(folder), None).checkout

    def environment(self, folder: Path, commit: str | None) -> PerftrackEnvironment:
        """An environment under `folder` with a commit built in it, or with a copy of the working tree."""
        conf, repository = copy.copy(self.conf), self.repository
        conf.env_dir, conf.repo, conf.environment_type = str(folder), str(repository.root), TOOL_NAME
        with self.as_asv_would():
            env = usable_environments(conf)[0]
            env.create()
            repo = get_repo(conf)
            if commit is None:
                repo.checkout = lambda path, _: self._copy_working_tree(Path(path))
            env.install_project(conf, repo, commit or repository.resolve("HEAD"))
        return env

    def _copy_working_tree(self, target: Path) -> None:
        if has_steps(self.conf, self.source_dir):  # a build may ask git for its version
            self.repository.lend_history(target)
            Repository(target).run("read-tree", "HEAD")
        self.repository.copy_working_tree(target, leave_out=self.generated_dirs)

    def in_checkout(self, path: Path, env: PerftrackEnvironment) -> Path:
        """Where a path of the working tree is in a checkout. One outside the repository stays as it is."""
        path, root = path.resolve(), self.repository.root.resolve()
        return env.tree / path.relative_to(root) if path.is_relative_to(root) else path

    def select(self, discovered: list[dict[str, Any]], patterns: Sequence[str]) -> list[SeriesId]:
        check_patterns(patterns)
        return selected_series(Benchmarks(self.conf, discovered, regex=list(patterns)))

    def units(self) -> dict[str, str]:
        """By benchmark."""
        conf = copy.copy(self.conf)
        conf.results_dir = str(self.results_dir)
        with self.as_asv_would():
            return {name: benchmark["unit"] for name, benchmark in Benchmarks.load(conf).items()}

    def stored(self, commit: str) -> Iterator[Stored]:
        for path in sorted(self.results_dir.glob(f"*/{commit[:8]}-*.json")):
            with self.as_asv_would():
                result = load_checked(Results, str(path))
            values: dict[str, float | None] = {}
            for name in result.get_all_result_keys():
                params = result.get_result_params(name)
                values.update(
                    zip(series_names(name, params), result.get_result_value(name, params), strict=True)
                )
            details = read_details(side_path(path))
            yield Stored(path.parent.name, result.env_name, values, result.benchmark_version, details)

    @contextlib.contextmanager
    def as_asv_would(self) -> Iterator[None]:
        try:
            with contextlib.chdir(self.folder), log.set_level(logging.CRITICAL):
                yield
        except util.ProcessError as error:
            raise PerftrackError(f"{error}\n{error.stdout}{error.stderr}".rstrip()) from error
        except util.UserError as error:
            raise PerftrackError(str(error)) from error


def usable_environments(conf: Any) -> list[PerftrackEnvironment]:
    """As asv's `get_environments`, which only logs why it has none."""
    found, reasons = [], []
    for entries in iter_matrix(TOOL_NAME, conf.pythons, conf):
        try:
            found.append(PerftrackEnvironment(conf, *_parse_matrix_entries(entries)))
        except EnvironmentUnavailable as reason:
            reasons.append(str(reason))
    if not found:
        refusal = "asv.conf.json describes no environment that perftrack can make."
        raise PerftrackError(" ".join([refusal, *dict.fromkeys(reasons)]))
    return found


def nothing_selected(patterns: Sequence[str]) -> PerftrackError:
    wanted = f"matches {' or '.join(map(repr, patterns))}" if patterns else "was found"
    return PerftrackError(f"Nothing is selected: no benchmark {wanted}.")


def check_patterns(patterns: Sequence[str]) -> None:
    for pattern in patterns:
        try:
            re.compile(pattern)
        except re.error as error:
            raise PerftrackError(f"'{pattern}' is not a regular expression: {error}") from error
