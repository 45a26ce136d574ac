"""The geometry of the overview's small history charts."""

from dataclasses import dataclass

import numpy as np

from perftrack.store.columns import Floats, Integers, State

WIDTH, HEIGHT = 120, 24
COMMITS = 60
_MARGIN = 3
# The height covers at least this share of the largest value, so that noise looks flat.
_LEAST_SPAN = 0.25


@dataclass(frozen=True)
class Sparkline:
    points: list[tuple[int, int]]
    failed: list[int]
    """The x of each failed commit."""


def sparkline(values: Floats, states: Integers) -> Sparkline:
    tried = np.flatnonzero((states == State.OK) | (states == State.FAILED))[-COMMITS:]
    values, ok = values[tried], states[tried] == State.OK
    # From the right, where a single point belongs.
    x = np.linspace(WIDTH - _MARGIN, _MARGIN, len(tried))[::-1].round().astype(int)
    points = []
    if ok.any():
        low, high = values[ok].min(), values[ok].max()
        span = max(high - low, _LEAST_SPAN * abs(high)) or 1.0
        y = HEIGHT / 2 - (values[ok] - (low + high) / 2) / span * (HEIGHT - 2 * _MARGIN)
        points = list(zip(x[ok].tolist(), y.round().astype(int).tolist(), strict=True))
    return Sparkline(points, x[~ok].tolist())
