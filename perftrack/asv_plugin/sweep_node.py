"""A card's side of a sweep: `asv run`, on files that were sent instead of a repository."""

import os
import shutil
from pathlib import Path
from typing import Any
from unittest.mock import patch

from asv import util
from asv.benchmarks import Benchmarks
from asv.commands import run
from asv.config import Config

from perftrack.asv_plugin.hooks import measuring_in
from perftrack.asv_plugin.project import usable_environments
from perftrack.asv_plugin.session import Session
from perftrack.asv_plugin.suite import exactly
from perftrack.errors import PerftrackError
from perftrack.sweep.archive import unpack
from perftrack.sweep.parcels import Introduction, Snapshot, Task


class _SnapshotRepo:
    """What asv asks of a repository while it measures one commit."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot

    def checkout(self, path: str, commit: str) -> None:
        if os.path.exists(path):
            util.long_path_rmtree(path)
        for archive in filter(None, (self._snapshot.archive, self._snapshot.git)):
            unpack(archive, Path(path))

    def get_date(self, commit: str) -> int:
        return self._snapshot.date

    def get_decorated_hash(self, commit: str, length: int = 8) -> str:
        return commit[:length]


class NodeRunner:
    """Lasts for the whole sweep, so that a card imports torch, and measures the peers, only once."""

    def __init__(self, folder: Path, settings: dict[str, Any]) -> None:
        os.chdir(folder)
        own = {name: str(folder.parent / name) for name in ("repo", "env_dir", "results_dir")}
        self._conf = Config.from_json(settings | own)
        self._session = Session(self._conf, {}, resumable=False)

    def introduce(self, needs_gpu: bool) -> Introduction:
        identity = self._session.run.identity
        if needs_gpu and identity.kind != "gpu":
            raise PerftrackError("torch cannot use this card. `perftrack doctor` on that node says why.")
        return Introduction(identity.machine, tuple(env.name for env in usable_environments(self._conf)))

    def discover(self, snapshot: Snapshot) -> list[dict[str, Any]] | str:
        """The suite, or why it does not import at this commit."""
        repo = self._repo_of(snapshot)
        env = usable_environments(self._conf)[0]
        env.create()
        try:
            Benchmarks.check_tree(self._conf.benchmark_dir)
            env.install_project(self._conf, repo, snapshot.commit)
            return env.discover(os.path.abspath(self._conf.benchmark_dir))
        except util.ProcessError:
            return f"the build failed: {env.build_error}"
        except util.UserError as error:
            return str(error)

    def measure(self, task: Task, snapshot: Snapshot, suite: list[dict[str, Any]]) -> dict[str, str]:
        """The files of the machine's results folder, by name."""
        repo, conf = self._repo_of(snapshot), self._conf
        folder = Path(conf.results_dir, task.machine)
        shutil.rmtree(conf.results_dir, ignore_errors=True)
        known = staticmethod(lambda *_, regex: Benchmarks(conf, suite, regex))
        for environment, names in task.series.items():
            with (
                measuring_in(self._session),
                patch.multiple(run, get_repo=lambda _: repo),
                patch.multiple(Benchmarks, discover=known),
            ):
                run.Run.run(conf, [task.commit], bench=exactly(names), env_spec=[environment], pull=False)
        return {path.name: path.read_text(encoding="utf-8") for path in folder.iterdir()}

    def _repo_of(self, snapshot: Snapshot) -> _SnapshotRepo:
        self._conf.perftrack = {"packages": snapshot.packages}  # there is no working tree to find them in
        return _SnapshotRepo(snapshot)
