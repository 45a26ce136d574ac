"""A project's asv configuration, checkouts and results, for perftrack's own commands."""

import contextlib
import copy
import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from asv import util
from asv.benchmarks import Benchmarks
from asv.config import Config
from asv.console import log
from asv.environment import get_environments
from asv.repo import get_repo
from asv.results import Results

from perftrack.asv_plugin.environment import TOOL_NAME, PerftrackEnvironment, project_packages
from perftrack.asv_plugin.results import load_checked, series_names
from perftrack.asv_plugin.suite import SeriesId, selected_series
from perftrack.errors import PerftrackError
from perftrack.git import Repository
from perftrack.store.records import Details
from perftrack.store.sidefile import read_details, side_path
from perftrack.worker.isolation import Checkout

_CONFIG_NAMES = ("asv.conf.json", "asv.conf.jsonc")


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
        nearby = (folder / name for folder in (Path.cwd(), *Path.cwd().parents) for name in _CONFIG_NAMES)
        path = config_path or next((candidate for candidate in nearby if candidate.is_file()), None)
        if path is None:
            raise PerftrackError(f"There is no asv.conf.json in {Path.cwd()} or above it.")
        self.folder = path.resolve().parent
        try:
            self.conf = Config.load(str(path))
        except util.UserError as error:
            raise PerftrackError(f"{path}: {error}") from error
        self.benchmark_dir = self.folder / self.conf.benchmark_dir
        self.results_dir = self.folder / self.conf.results_dir
        self.packages = project_packages(self.conf)

    @property
    def repository(self) -> Repository:
        path = self.folder / self.conf.repo
        if not path.is_dir():
            raise PerftrackError(
                f'This command needs a local git repository, but "repo" is {self.conf.repo}.'
            )
        return Repository(path)

    @property
    def main_branch(self) -> str:
        return self.conf.branches[0] or "main"

    @property
    def working_tree(self) -> Checkout:
        project = self.folder / self.conf.repo / self.conf.repo_subdir
        return Checkout((str(project / "src"), str(project)), self.packages)

    def environment(self, folder: Path, commit: str | None) -> PerftrackEnvironment:
        """An environment under `folder` with a commit built in it, or with a copy of the working tree."""
        conf, repository = copy.copy(self.conf), self.repository
        conf.env_dir, conf.repo, conf.environment_type = str(folder), str(repository.root), TOOL_NAME
        with self._as_asv_would():
            env = next(get_environments(conf, None), None)
            if env is None:
                raise PerftrackError("asv.conf.json describes no environment that perftrack can make.")
            env.create()
            repo = get_repo(conf)
            if commit is None:
                bulky = [self.results_dir, self.folder / conf.html_dir, self.folder / self.conf.env_dir]
                repo.checkout = lambda path, _: repository.copy_working_tree(Path(path), leave_out=bulky)
            env.install_project(conf, repo, commit or repository.resolve("HEAD"))
        return env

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
        with self._as_asv_would():
            return {name: benchmark["unit"] for name, benchmark in Benchmarks.load(conf).items()}

    def stored(self, commit: str) -> Iterator[Stored]:
        for path in sorted(self.results_dir.glob(f"*/{commit[:8]}-*.json")):
            with self._as_asv_would():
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
    def _as_asv_would(self) -> Iterator[None]:
        try:
            with contextlib.chdir(self.folder), log.set_level(logging.CRITICAL):
                yield
        except util.ProcessError as error:
            raise PerftrackError(f"{error}\n{error.stdout}{error.stderr}".rstrip()) from error
        except util.UserError as error:
            raise PerftrackError(str(error)) from error


def check_patterns(patterns: Sequence[str]) -> None:
    for pattern in patterns:
        try:
            re.compile(pattern)
        except re.error as error:
            raise PerftrackError(f"'{pattern}' is not a regular expression: {error}") from error
