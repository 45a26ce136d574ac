"""Writes a Markdown table."""

from collections.abc import Iterable, Sequence


def table(headings: Sequence[str], rows: Iterable[Sequence[str]], numeric: int) -> str:
    """The last `numeric` columns are set to the right."""
    rule = "|" + "---|" * (len(headings) - numeric) + "--:|" * numeric
    first, *others = (f"| {' | '.join(row)} |" for row in (headings, *rows))
    return "\n".join((first, rule, *others))


def percent(share: float | None) -> str:
    return "–" if share is None else f"{100 * share:#.2g}%".replace(".%", "%")
