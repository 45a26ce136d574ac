"""The search of `asv find`, on made-up numbers."""

import math
import random

import pytest

from perftrack.errors import PerftrackError
from perftrack.judge.bisection import Bisection
from perftrack.store.benchmarks import Benchmark


def search(levels, noise=0.0, seed=0, unit="seconds", improvement=False):
    generator = random.Random(seed)
    series = Benchmark({"name": "a.track_x", "unit": unit, "params": []}).series

    def measure(position):
        level = levels[position]
        return {} if level is None else {"a.track_x": level * math.exp(generator.gauss(0, noise))}

    found = Bisection(series, measure, True, improvement).search(len(levels))
    return (found.before, found.after) if found.confirmed else None


def test_noise_alone_blames_no_commit():
    assert sum(search([1] * 30, 0.1, seed) is not None for seed in range(100)) <= 2


def test_a_step_in_a_noisy_series_is_found_and_no_other_commit_is_blamed():
    found = [search([1] * 11 + [1.3] * 19, 0.05, seed) for seed in range(50)]
    assert found.count((10, 11)) >= 47 and set(found) <= {(10, 11), None}


def test_the_direction_is_the_series_own():
    levels = [2, 2, 2, 1, 1]
    assert search(levels) is None
    assert search(levels, improvement=True) == search(levels, unit="GB/s") == (2, 3)


def test_commits_without_a_value_widen_the_range():
    assert search([None, 1, 1, None, None, 2, 2, None]) == (2, 5)
    with pytest.raises(PerftrackError, match="Fewer than two"):
        search([None, 1, None])
