"""The sweep's own side: what is left to measure, what a card needs for it, and where its results go."""

import copy
import functools
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self
from unittest.mock import patch

from asv import util
from asv.benchmarks import Benchmarks
from asv.repo import NoSuchNameError, get_repo
from asv.results import get_existing_hashes, get_filename

import perftrack
from perftrack.asv_plugin import results
from perftrack.asv_plugin.build import has_steps
from perftrack.asv_plugin.config import settle_branches
from perftrack.asv_plugin.environment import TOOL_NAME, project_packages
from perftrack.asv_plugin.project import Project, check_patterns, nothing_selected
from perftrack.asv_plugin.suite import SeriesId, selected_series
from perftrack.errors import PerftrackError
from perftrack.git import SHALLOW_WARNING, Repository
from perftrack.progress import messages
from perftrack.store.files import locked, write_atomic
from perftrack.sweep.archive import pack
from perftrack.sweep.backlog import coarse_to_fine
from perftrack.sweep.parcels import Introduction, Snapshot, Task

_MACHINE_FILE = "machine.json"


class SweepPlan:
    def __init__(
        self, project: Project, range_spec: str, patterns: Sequence[str], retry_failed: bool
    ) -> None:
        if project.conf.environment_type != TOOL_NAME:
            place = project.file.place("environment_type")
            raise PerftrackError(f'{place}: a sweep needs "environment_type": "{TOOL_NAME}".')
        if not project.benchmark_dir.is_dir():
            raise PerftrackError(
                f"{project.file.place('benchmark_dir')}: {project.benchmark_dir} is no folder."
            )
        check_patterns(patterns)
        self._project, self._patterns, self._retry_failed = project, list(patterns), retry_failed
        self._repository = project.repository
        self._conf = conf = copy.copy(project.conf)
        conf.repo, conf.results_dir = str(self._repository.root), str(project.results_dir)
        settle_branches(conf, self._repository)
        with project.as_asv_would():
            self._repo = get_repo(conf)
            self.commits = coarse_to_fine(self._commits_of(range_spec))
        self.suite: list[dict[str, Any]] | None = None
        """As a card discovered it."""

    def __enter__(self) -> Self:
        self._scratch = Path(tempfile.mkdtemp(prefix="perftrack-sweep-")).resolve()
        return self

    def __exit__(self, *_: object) -> None:
        shutil.rmtree(self._scratch, ignore_errors=True)

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        """asv's configuration for a card, whose folder holds the kit's `project`."""
        folder = Path(os.path.relpath(self._project.benchmark_dir, self._project.folder))
        inside = self._project.benchmark_dir.resolve().name if ".." in folder.parts else str(folder)
        return {**vars(self._conf), "benchmark_dir": inside}

    def kit(self) -> bytes:
        """What every card needs: this perftrack, and the working tree's benchmarks."""
        project, conf = self._project, self._conf
        own = self._scratch / "project"
        if "{conf_dir}" in str([conf.build_command, conf.install_command, conf.uninstall_command]):
            home, copied = Repository(project.folder), self._scratch / "working tree"
            home.copy_working_tree(copied, leave_out=project.generated_dirs)
            own = copied / project.folder.relative_to(home.root)
        suite = own / self.settings["benchmark_dir"]
        shutil.rmtree(suite, ignore_errors=True)

        def generated(folder: str, names: list[str]) -> list[str]:
            return [name for name in names if Path(folder, name).resolve() in project.generated_dirs]

        shutil.copytree(project.benchmark_dir, suite, ignore=generated, ignore_dangling_symlinks=True)
        return pack({"code/perftrack": Path(perftrack.__file__).resolve().parent, "project": own})

    def discovery_commits(self) -> list[str]:
        """Where the suite may import. As with asv, the newest comes first, then the branches' tips."""
        tips = [self._repository.resolve(name) for name in self._conf.branches if self._repository.has(name)]
        return list(dict.fromkeys([self.commits[0], *tips, *self.commits[1:4]]))

    def set_suite(self, suite: list[dict[str, Any]]) -> None:
        self._benchmarks = Benchmarks(self._conf, suite, regex=self._patterns)
        if not self._benchmarks:
            raise nothing_selected(self._patterns)
        with patch.multiple(util, write_json=results.write_json):
            self._benchmarks.save()
        self.suite = suite

    def tasks(self, card: Introduction) -> Iterator[Task]:
        """The commits that lack a series on this model of card."""
        selected = selected_series(self._benchmarks)
        for commit in self.commits:
            files = {env: get_filename(card.machine, commit, env) for env in card.environments}
            lacking = {
                env: self._lacking(self._project.results_dir / name, selected) for env, name in files.items()
            }
            if any(lacking.values()):
                yield Task(card.machine, commit, {env: names for env, names in lacking.items() if names})

    def snapshot(self, commit: str) -> Snapshot:
        """Checked out as `asv run` would, submodules included."""
        project, root, tree = self._project, self._repository.root, self._scratch / "checkout"
        with project.as_asv_would():
            self._repository.lend_history(tree)
            self._repo.checkout(str(tree), commit)
            date = self._repo.get_date(commit)
        source = tree / (self._conf.repo_subdir or "")
        generated = project.generated_dirs
        archive = pack({".": tree}, lambda name: name.name == ".git" or root / name in generated)
        # A build may ask git for its version.
        git = (
            pack({".git": _tip_only(tree, self._scratch / "tip")}) if has_steps(self._conf, source) else None
        )
        return Snapshot(commit, date, project_packages(self._conf, source, project.source_dir), archive, git)

    def merge(self, machine: str, files: dict[str, str]) -> list[str]:
        """Add a card's files to the results. Returns each series that failed, with its cause."""
        folder, failures = self._project.results_dir / machine, []
        write_atomic(folder / _MACHINE_FILE, files[_MACHINE_FILE])  # first: asv skips a folder without one
        with tempfile.TemporaryDirectory() as scratch, patch.multiple(util, write_json=results.write_json):
            for name, text in files.items():
                write_atomic(Path(scratch, machine, name), text)
            for path in Path(scratch, machine).glob("*-*.json"):
                merged = results.SafeResults.measured_elsewhere(path)
                merged.save(str(folder.parent))
                series = merged.details.series.items()
                failures += [f"{name}: {found.message}" for name, found in series if found.status == "failed"]
        return failures

    def _commits_of(self, range_spec: str) -> list[str]:
        """Newest first, with the meanings that `asv run` gives."""
        repo, repository, branches = self._repo, self._repository, self._conf.branches
        try:
            if range_spec == "ALL":
                commits = repo.get_new_branch_commits(branches, [])
            elif range_spec == "NEW":
                raise PerftrackError("Sweep ALL instead of NEW: commits that have results are skipped.")
            elif range_spec == "EXISTING":
                known = [h for h in get_existing_hashes(self._conf.results_dir) if repository.has(h)]
                commits = sorted(known, key=repo.get_date, reverse=True)
            elif range_spec == "TAGS":
                commits = list(dict.fromkeys(reversed(repo.get_tags().values())))
            else:
                commits = repo.get_hashes_from_range("HEAD^!" if range_spec == "HEAD" else range_spec)
        except (util.ProcessError, NoSuchNameError, ValueError) as error:
            cause = str(getattr(error, "stderr", error)).strip().partition("\n")[0]
            raise PerftrackError(
                f"'{range_spec}' is no range: {cause}.{repository.shallow_hint()}"
            ) from error
        if not commits:
            raise PerftrackError(f"'{range_spec}' holds no commit.{repository.shallow_hint()}")
        if repository.shallow:
            messages.print(SHALLOW_WARNING)
        return list(commits)

    def _lacking(self, path: Path, selected: list[SeriesId]) -> list[str]:
        if not path.exists():
            return [series.name for series in selected]
        with locked(path.parent):
            stored, details = results.load_or_set_aside(path), results.details_or_set_aside(path)
        current = stored.get_result_keys(self._benchmarks) if stored else ()

        def done(series: SeriesId) -> bool:
            record = details.series.get(series.name)
            if record is None or series.benchmark["name"] not in current:
                return False
            return not (self._retry_failed and record.status == "failed")

        return [series.name for series in selected if not done(series)]


def _tip_only(clone: Path, target: Path) -> Path:
    """A .git folder that holds a clone's HEAD and none of its history."""
    shutil.rmtree(target, ignore_errors=True)
    Repository(clone).run("clone", "--quiet", "--depth=1", "--no-checkout", clone.as_uri(), str(target))
    Repository(target).run("read-tree", "HEAD")
    return target / ".git"
