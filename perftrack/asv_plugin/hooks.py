"""Wraps asv's commands and swaps perftrack's parts into them, since asv has no plugin points for this."""

import contextlib
import functools
import inspect
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from asv import environment, runner, util
from asv.commands import Command, asv_profiling, compare, find, publish, run, show
from asv.config import _get_config_path
from asv.console import log
from asv.machine import Machine
from asv.plugins.github import GithubPages
from asv.repo import NoSuchNameError, get_repo
from asv.results import Results, get_existing_hashes

from perftrack.asv_plugin.commit_run import CommitRun, fail_unbuilt
from perftrack.asv_plugin.named_environments import get_environments
from perftrack.asv_plugin.patching import as_user_errors, replaced
from perftrack.asv_plugin.results import MergingResults, finished_results, load_json, load_through_store
from perftrack.asv_plugin.session import Session, git_repository
from perftrack.errors import PerftrackError
from perftrack.project import git_variables
from perftrack.project.config import ENVIRONMENT_TYPE, ConfigFile, resolve_branches
from perftrack.project.git import SHALLOW_WARNING, local_repository
from perftrack.project.ranges import listed_commits
from perftrack.report.staging import staged
from perftrack.store.documents import write_json

_NEED_HISTORY = ("Compare", "Continuous", "Find", "Profile", "Publish", "Run")


@functools.cache
def install() -> None:
    util.write_json = write_json
    util.load_json = compare.load_json = show.load_json = load_json
    for module in (environment, asv_profiling, compare, show):
        module.get_environments = get_environments
    Results.load = classmethod(load_through_store)
    for command in (run.Run, find.Find, asv_profiling.Profile):
        _measure_with_ours(command)
    publish.Publish.run = staticmethod(functools.partial(_publish, publish.Publish.run))
    for command in util.iter_subclasses(Command):
        if "run_from_conf_args" in vars(command):
            _check_first(command)


def _check_first(command: Any) -> None:
    """Check the configuration and the clone before one of asv's commands starts."""
    stock = vars(command)["run_from_conf_args"].__func__

    def wrapper(cls: Any, conf: Any, args: Any, **kwargs: Any) -> Any:
        git_variables.forget(keep=git_variables.IDENTITY if command is GithubPages else ())
        if command is GithubPages and (own := Path(conf.html_dir, ".git")).exists():
            raise util.UserError(f"asv gh-pages would delete {own}. Run `asv publish`, and commit there.")
        path = Path(args.config or _get_config_path())
        with as_user_errors(), _checked(conf, path, command.__name__ in _NEED_HISTORY):
            return stock(cls, conf, args, **kwargs)

    command.run_from_conf_args = classmethod(wrapper)


@contextlib.contextmanager
def _checked(conf: Any, path: Path, needs_history: bool) -> Iterator[None]:
    ours = conf.environment_type == ENVIRONMENT_TYPE
    try:
        warnings = list(ConfigFile(path).warnings())
    except PerftrackError as mistake:
        if ours:
            raise
        warnings = [str(mistake)]  # a suite that ran before the plugin was added must still run
    for warning in warnings:
        log.warning(warning)
    repository = local_repository(Path(conf.repo)) if needs_history else None
    if repository is None:
        yield
        return
    if ours or not repository.has(util.git_default_branch()):
        resolve_branches(conf, repository)
    if repository.shallow:
        log.warning(SHALLOW_WARNING)
    try:
        yield
    except NoSuchNameError as error:
        raise PerftrackError(f"Unknown commit {error}.{repository.shallow_hint()}") from error
    except util.ProcessError as error:
        if Path(error.args[0]).name != "git":
            raise
        raise PerftrackError(f"git failed: {error.stderr.strip()}{repository.shallow_hint()}") from error


def _publish(stock: Any, conf: Any, range_spec: str | list[str] | None = None, pull: bool = True) -> Any:
    repo = get_repo(conf)
    if repo.dvcs != "git":
        log.warning("perftrack's report needs a git repository. Writing asv's own pages.")
        keep = [Path.cwd(), Path(conf.results_dir), Path(conf.benchmark_dir)]
        with (
            as_user_errors(),
            staged(Path(conf.html_dir), keep) as draft,
            replaced(conf, html_dir=str(draft)),
        ):
            return stock(conf, range_spec, pull)
    # Imported here: asv's other commands should not wait for numpy and jinja2.
    from perftrack.asv_plugin.publish import publish_report

    if pull:
        repo.pull()
    with as_user_errors():
        return publish_report(conf, repo, _spelt_out(conf, range_spec, pull=False))


def _spelt_out(conf: Any, range_spec: Any, pull: bool) -> Any:
    """A list of hashes, if the range names its commits one by one. For TAGS, asv would store the names."""
    if not isinstance(range_spec, str) or (repository := git_repository(conf)) is None:
        return range_spec
    if pull and local_repository(Path(conf.repo)) is None:
        get_repo(conf).pull()
    return listed_commits(repository, range_spec) or range_spec


def _measure_with_ours(command: Any) -> None:
    """Run `command.run` inside `_measuring`, if the project asks for perftrack's environment."""
    stock = command.run

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        options = inspect.signature(stock).bind(*args, **kwargs).arguments
        ours = options["conf"].environment_type == ENVIRONMENT_TYPE
        with as_user_errors():
            if command is run.Run and (given := options.get("range_spec")):
                options["range_spec"] = _spelt_out(options["conf"], given, options.get("pull", True))
            with _measuring(command, options) if ours else contextlib.nullcontext():
                return stock(**options)

    command.run = staticmethod(wrapper)


@contextlib.contextmanager
def _measuring(command: Any, options: dict[str, Any]) -> Iterator[None]:
    conf, quick = options["conf"], options.get("quick")
    if quick:
        _divert_results(conf)
    session = Session(conf, options, resumable=command is run.Run and not (quick or options.get("dry_run")))
    with measuring_in(session) as saved:
        yield
    session.finish()
    if quick or not all(saved):
        log.info("Nothing was saved: " + ("this was a quick run." if quick else "this run keeps no results."))


@contextlib.contextmanager
def measuring_in(session: Session) -> Iterator[list[bool]]:
    """Inside this block asv measures with perftrack's parts. The list says whether each commit is saved."""
    options = session.options
    saved: list[bool] = []

    def run_benchmarks(benchmarks: Any, env: Any, results: Any, **settings: Any) -> Any:
        commit = CommitRun(session, benchmarks, env, results, settings)
        with (
            contextlib.closing(commit),
            replaced(runner, _run_benchmark_single_param=commit.run_series),
        ):
            for part in commit.in_order():
                runner.run_benchmarks(part, env, results=results, **settings)
        commit.note_unstarted()
        saved.append(results.earlier is not None)
        session.log_time_left()
        return results

    def existing_results(results_dir: str, machine: str, commit: str) -> Iterator[Any]:
        session.adopt(commit, machine)
        return finished_results(results_dir, machine, commit, bool(options.get("skip_existing_commits")))

    def existing_hashes(results_dir: str) -> list[str]:
        # `asv run NEW` stops at the newest commit with results. Hiding an interrupted run's resumes it.
        begun = {name[:8] for name, _ in session.journal.saved} if session.journal else set()
        existing = get_existing_hashes(results_dir)
        if options.get("range_spec") != "NEW":
            return list(existing)
        return [commit for commit in (*existing, *session.heirs()) if commit[:8] not in begun]

    results_type = functools.partial(MergingResults, session)
    with (
        replaced(Machine, load=staticmethod(lambda machine_name=None, **_: session.machine(machine_name))),
        replaced(
            run,
            Results=results_type,
            run_benchmarks=run_benchmarks,
            skip_benchmarks=functools.partial(fail_unbuilt, session),
            iter_results_for_machine_and_hash=existing_results,
            get_existing_hashes=existing_hashes,
        ),
        replaced(find, Results=results_type, run_benchmarks=run_benchmarks),
    ):
        yield saved


def _divert_results(conf: Any) -> None:
    """Let a quick run write to a copy. `asv continuous` reads the copy back, through the same `conf`."""
    scratch = tempfile.mkdtemp(prefix="perftrack-quick-")
    weakref.finalize(conf, shutil.rmtree, scratch, ignore_errors=True)
    if Path(conf.results_dir).is_dir():
        shutil.copytree(conf.results_dir, scratch, dirs_exist_ok=True)
    conf.results_dir = scratch
