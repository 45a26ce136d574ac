"""Renders the HTML pages."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import jinja2

from perftrack.judge.analysis import Analysis
from perftrack.judge.changes import Change
from perftrack.judge.current import Reading
from perftrack.judge.history import History
from perftrack.report import links, overview, sparkline, wording
from perftrack.store.columns import State
from perftrack.text import quantity, rate

_PAGES = ("index", "benchmark", "changes", "compare", "roofline", "classic")


def render_pages(
    project: str, commit_url: str, history: History, analyses: Sequence[Analysis]
) -> Iterator[tuple[str, str]]:
    """Each page's file name and text."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("perftrack.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters |= {"quantity": quantity, "by_range": _by_range, "by_cause": _by_cause}
    templates.globals |= {
        "project": project,
        "commit_url": commit_url if commit_url.startswith(("http://", "https://")) else "",
        "rate": rate,
        "history": history,
        "analyses": analyses,
        "State": State,
        "links": links,
        "overview": overview,
        "sparkline": sparkline,
        "wording": wording,
    }
    for page in _PAGES:
        yield f"{page}.html", templates.get_template(f"{page}.html").render(page=page)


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
