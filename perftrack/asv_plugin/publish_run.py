"""One publish, from the results folder to the finished site."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from asv import util
from asv.benchmarks import Benchmarks
from asv.commands.publish import check_benchmark_params
from asv.console import log

from perftrack.asv_plugin.publish_classic import write_classic
from perftrack.asv_plugin.publish_files import UNREADABLE, describe_damage
from perftrack.asv_plugin.publish_history import StoredHistory
from perftrack.asv_plugin.publish_policy import partition, policies
from perftrack.errors import PerftrackError
from perftrack.report.analysis import Analysis, analyse
from perftrack.report.model import History
from perftrack.report.site import write_site
from perftrack.report.staging import staged


def publish(conf: Any, repo: Any, range_spec: str | list[str] | None) -> None:
    site = Path(conf.html_dir)
    keep = [Path.cwd(), Path(repo._path), Path(conf.results_dir), Path(conf.benchmark_dir)]
    with staged(site, keep) as draft:
        suite = _load_suite(conf)
        log.info("Reading results")
        stored = StoredHistory(conf, repo, suite, _selected_commits(repo, range_spec))
        history, analyses = stored.history, []
        log.info("Looking for steps")
        for track in history.tracks:
            if track.branch is not None:
                rules = policies(conf, repo, history.series, track.branch, stored.log.positions[track.branch])
                records = functools.partial(stored.records, track)
                analyses.append(analyse(track, history.series, rules, partition, records))
        _warn(history)
        if history.damage and not history.tracks:
            raise PerftrackError(f"No result could be read, so {site} is as it was.")
        log.info("Writing pages")
        write_site(draft, history, analyses)
        write_classic(draft, conf, repo, suite, stored, analyses)
    _summarise(analyses)
    log.info(f"The report is {site.resolve() / 'index.html'}")


def _load_suite(conf: Any) -> Any:
    try:
        suite = Benchmarks.load(conf)
        for name, benchmark in suite.items():
            check_benchmark_params(name, benchmark)
    except UNREADABLE as error:
        damage = describe_damage(Path(Benchmarks.get_benchmark_file_path(conf.results_dir)), error)
        advice = "Write it anew with: asv run --bench just-discover"
        raise PerftrackError(f"{damage.path} is damaged: {damage.reason}. {advice}") from error
    return suite


def _selected_commits(repo: Any, range_spec: str | list[str] | None) -> set[str] | None:
    if not isinstance(range_spec, str):
        return None if range_spec is None else set(range_spec)
    try:
        commits = set(repo.get_hashes_from_range(range_spec))
    except util.ProcessError as error:
        raise PerftrackError(f"'{range_spec}' is not a range of commits.") from error
    if not commits:
        raise PerftrackError(f"The range '{range_spec}' holds no commit.")
    return commits


def _warn(history: History) -> None:
    for damage in history.damage:
        log.warning(f"{damage.path} is damaged and left out: {damage.reason}")
    for stray in history.strays:
        log.warning(f"{stray.path} is not in the history: its commit is {stray.whereabouts}")


def _summarise(analyses: Sequence[Analysis]) -> None:
    for analysis in analyses:
        counts = {
            "commits": len(analysis.track.commits),
            "open regressions": len(analysis.still_open("regression")),
            "failing series": len(analysis.failures),
        }
        log.info(f"{analysis.track.label}: {', '.join(f'{name} {n}' for name, n in counts.items())}")
