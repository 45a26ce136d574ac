"""Writes the report's pages, exports and data files into a folder."""

import functools
import importlib.util
import math
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jinja2

from perftrack.errors import PerftrackError
from perftrack.judge.analysis import Analysis, Reading
from perftrack.judge.changes import Change
from perftrack.judge.history import History
from perftrack.report import chart_data, exports, links, overview, wording
from perftrack.report.links import slug
from perftrack.store.columns import State
from perftrack.text import printable, quantity, rate
from perftrack.worker.parallel import parallel_map

_DataFile = tuple[str, Callable[[], Any]]
_PAGES = ("index", "benchmark", "changes", "compare", "roofline", "classic")


def write_site(
    folder: Path, project: str, commit_url: str, history: History, analyses: Sequence[Analysis]
) -> None:
    for source in Path(__file__).with_name("static").iterdir():
        _write(folder / "static" / source.name, source.read_text(encoding="utf-8"))
    (folder / "vendor").mkdir()
    shutil.copyfile(_chart_library(), folder / "vendor/plotly.min.js")
    commit_url = commit_url if commit_url.startswith(("http://", "https://")) else ""
    templates = _templates()
    templates.globals.update(project=project, commit_url=commit_url, history=history, analyses=analyses)
    for page in _PAGES:
        _write(folder / f"{page}.html", printable(templates.get_template(f"{page}.html").render(page=page)))
    _write(folder / "current.csv", exports.current_csv(analyses))
    _write(folder / "changes.csv", exports.changes_csv(analyses))
    _write(folder / "summary.md", exports.summary_markdown(project, history, analyses))

    def write_data(file: _DataFile) -> None:
        name, make = file
        _write(folder / "data" / f"{name}.js", chart_data.as_script(name, make()))

    list(parallel_map(write_data, list(_data_files(history, analyses))))


def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("perftrack.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters |= {"quantity": quantity, "by_range": _by_range, "by_cause": _by_cause}
    templates.globals.update(State=State, links=links, overview=overview, wording=wording, rate=rate)
    return templates


def _by_range(changes: Sequence[Change]) -> list[list[Change]]:
    """The latest range of commits first, and the largest change first within each."""
    groups = defaultdict(list)
    for change in sorted(changes, key=lambda change: -abs(change.step.size)):
        groups[change.after.position, change.before.position].append(change)
    return [groups[span] for span in sorted(groups, reverse=True)]


def _by_cause(failures: Sequence[Reading]) -> list[list[Reading]]:
    """One broken import fails hundreds of series, and should take one line."""
    groups = defaultdict(list)
    for reading in failures:
        groups[reading.commit, reading.note].append(reading)
    return list(groups.values())


def _data_files(history: History, analyses: Sequence[Analysis]) -> Iterator[_DataFile]:
    yield "catalog", functools.partial(chart_data.catalog, history)
    yield "roofline", functools.partial(chart_data.roofline, analyses)
    for track in history.tracks:
        analysis = next((found for found in analyses if found.track is track), None)
        home = slug(track.label)
        yield f"{home}/timeline", functools.partial(chart_data.timeline, track, analysis)
        for number in range(math.ceil(len(track.commits) / chart_data.COMMITS_PER_FILE)):
            yield f"{home}/commits{number}", functools.partial(chart_data.commit_columns, track, number)
        if analysis:
            for benchmark in history.benchmarks:
                make = functools.partial(chart_data.benchmark_series, analysis, benchmark)
                yield f"{home}/{slug(benchmark.name)}", make


def _chart_library() -> Path:
    spec = importlib.util.find_spec("plotly")
    if spec is None or spec.origin is None:
        raise PerftrackError("The report's charts need plotly. Install it with: pip install plotly")
    return Path(spec.origin).parent / "package_data/plotly.min.js"


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8", errors="replace", newline="")
