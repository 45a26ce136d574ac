"""The verdicts on a base and a head, as text for a terminal, as Markdown and as JSON."""

import dataclasses
import json
import math
from collections import Counter

from perftrack.judge.verdict import FAILING, Comparison, Outcome
from perftrack.text import markdown_text, quantity

JSON_FORMAT = 1
_HEADINGS = ("verdict", "series", "base", "head", "ratio", "95% interval")


def as_text(outcome: Outcome) -> str:
    rows = _ordered(outcome)
    table = [_HEADINGS, *map(_cells, rows)]
    widths = [max(len(cells[column]) for cells in table) for column in range(len(_HEADINGS))]
    lines = ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table]
    text = [lines[0]]
    # The worst rows go last, next to the verdict, where a terminal leaves them in view.
    for line, row in reversed(list(zip(lines[1:], rows, strict=True))):
        text += [line, *(f"    {note}" for note in _notes(row))]
    return "\n".join([*text, "", _method(outcome), _headline(outcome)])


def as_markdown(outcome: Outcome) -> str:
    rows = _ordered(outcome)
    changed, same = ([row for row in rows if (row.verdict == "same") == wanted] for wanted in (False, True))
    parts = [f"## {_headline(outcome)}", markdown_text(_method(outcome))]
    if changed:
        parts.append(_markdown_table(changed))
    if same:
        parts += [f"<details><summary>{len(same)} unchanged</summary>", _markdown_table(same), "</details>"]
    return "\n\n".join(parts) + "\n"


def as_json(outcome: Outcome) -> str:
    document = {
        "format": JSON_FORMAT,
        "result": "passed" if outcome.passed else "failed",
        "base": outcome.base,
        "head": outcome.head,
        "device": dataclasses.asdict(outcome.identity),
        "threshold_percent": 100 * outcome.threshold,
        "process_pairs": outcome.process_pairs,
        "seconds": round(outcome.seconds, 1),
        "series": [_json_row(row) for row in outcome.comparisons],
    }
    return json.dumps(document, indent=1, ensure_ascii=False, allow_nan=False) + "\n"


def unjudged_markdown(cause: str) -> str:
    return f"## The gate could not judge\n\n{markdown_text(cause)}\n"


def unjudged_json(cause: str) -> str:
    return json.dumps({"format": JSON_FORMAT, "result": "not judged", "cause": cause}, indent=1) + "\n"


def _headline(outcome: Outcome) -> str:
    counts = Counter(_label(row) for row in _ordered(outcome))
    summary = ", ".join(f"{count} {label}" for label, count in counts.items())
    return f"{'Passed' if outcome.passed else 'Failed'}: {summary}"


def _method(outcome: Outcome) -> str:
    head = outcome.head if " " in outcome.head else outcome.head[:8]
    skipped = sum(row.verdict == "skipped" for row in outcome.comparisons)
    return (
        f"{outcome.base[:8]} → {head} on {outcome.identity.model}: threshold {100 * outcome.threshold:g}%, "
        f"{outcome.process_pairs} process pairs, {outcome.seconds:.0f} s."
        + (f" {skipped} series are skipped on both sides." if skipped else "")
    )


def _ordered(outcome: Outcome) -> list[Comparison]:
    rows = [row for row in outcome.comparisons if row.verdict != "skipped"]
    return sorted(rows, key=lambda row: (not row.blocks, row.verdict not in FAILING, row.verdict == "same"))


def _label(row: Comparison) -> str:
    return f"{row.verdict} (accepted)" if row.accepted else row.verdict


def _cells(row: Comparison) -> tuple[str, ...]:
    base, head = (quantity(value, row.unit) for value in row.values)
    if (ratio := row.ratio) is None:
        return _label(row), row.name, base, head, "–", "–"
    return _label(row), row.name, base, head, f"{ratio.value:.3f}", f"{ratio.low:.3f} to {ratio.high:.3f}"


def _notes(row: Comparison) -> list[str]:
    notes = list(row.causes)
    if row.head_absent not in (None, "skipped"):
        notes.append(str(row.head_absent))
    if row.verdict == "unconfirmed":
        notes.append("too noisy to tell from no change")
    return [*notes, f"accepted: {row.accepted}"] if row.accepted else notes


def _markdown_table(rows: list[Comparison]) -> str:
    lines = [(*_HEADINGS, "why"), ("---",) * (len(_HEADINGS) + 1)]
    lines += [
        (*map(markdown_text, _cells(row)), "<br>".join(map(markdown_text, _notes(row)))) for row in rows
    ]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _json_row(row: Comparison) -> dict[str, object]:
    def finite(value: float | None) -> float | None:
        return value if value is not None and math.isfinite(value) else None

    ratio = row.ratio
    return {
        "name": row.name,
        "verdict": row.verdict,
        "blocks": row.blocks,
        "unit": row.unit,
        "base": finite(row.values[0]),
        "head": finite(row.values[1]),
        "ratio": finite(ratio.value) if ratio else None,
        "interval": [finite(ratio.low), finite(ratio.high)] if ratio else None,
        "pairs": len(row.pairs),
        "notes": _notes(row),
    }
