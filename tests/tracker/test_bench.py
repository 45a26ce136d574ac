import csv
import itertools
import json
from unittest import mock

import pytest
import torch

from benchmarks.modulate import LayerNormModulate, Modulate
from perftrack import Shape
from perftrack.commands.bench import options, output
from perftrack.errors import PerftrackError
from perftrack.suite.peers import measure_peers


def plan(*arguments, family="modulate"):
    return options.make_plan([Modulate, LayerNormModulate], family, arguments)


def test_a_bench_of_the_working_tree(toy):
    toy.commit_kernel(factor=3)
    toy.write_kernel(statement="open('litter', 'w').close()")
    files = ["--jsonl", "../home/out.jsonl", "--csv", str(toy.home / "out.csv")]
    text = toy.perftrack("bench", "toy", "size=64,128", "dtype=fp16", "repeat=3", "errors=true", *files)
    for part in (
        "ours",
        "eager",
        "peak",
        "TFLOP/s",
        "GB/s",
        "of the ceiling",
        "errors: output 0",
        "over 2 cases",
    ):
        assert part in text
    assert not (toy.path / "litter").exists()
    records = [json.loads(line) for line in (toy.home / "out.jsonl").read_text().splitlines()]
    assert [(r["size"], r["dtype"], r["repeat"], r["eager_peak_bytes"] // 64) for r in records] == [
        (64, "float16", 3, 2),
        (128, "float16", 3, 4),
    ]
    assert records[0]["speedup_over_eager"] == pytest.approx(records[0]["eager_ms"] / records[0]["ours_ms"])
    with (toy.home / "out.csv").open() as stream:
        assert [float(row["ours_ms"]) for row in csv.DictReader(stream)] == [r["ours_ms"] for r in records]

    toy.write_kernel(factor=3)
    text = toy.perftrack("bench", "toy", status=1)
    assert "FAILED: wrong result" in text and "ours" not in text


def test_given_keys_replace_the_grids_values(monkeypatch):
    monkeypatch.setattr(options, "on_gpu", lambda: True)
    assert len(plan().cases) == 2 * 27
    cases = plan("kernel=Modulate", "batch=3", "dim=100,200", "mode=backward", "dtype=fp32").cases
    assert {(case.shape["batch"], case.shape["dim"]) for case in cases} == {(3, 100), (3, 200)}
    assert len(cases) == 6 and {(case.dtype, case.modes) for case in cases} == {
        (torch.float32, ("backward",))
    }


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("width=3", "Unknown key 'width'. The valid ones are: batch, tokens, dim, kernel, dtype, mode"),
        ("dim", "not key=value"),
        ("dim=wide", "dim must be a whole number"),
        ("mode=sideways", "forward, backward, step"),
        ("graph=maybe", "true or false"),
        ("repeat=0", "1 or more"),
        pytest.param("dim=" + "1," * 30_000, "the limit of 20,000", id="too many"),
    ],
)
def test_bad_settings(argument, message):
    with pytest.raises(PerftrackError, match=message):
        plan(argument)


def test_an_unknown_family_lists_the_known():
    with pytest.raises(PerftrackError, match="The valid ones are: modulate"):
        plan(family="modulation")


def test_text_is_no_formula_in_csv():
    assert output.as_csv([{"name": "=1+1", "value": -1}]).splitlines() == ["name,value", "'=1+1,-1"]


def test_a_peer_that_waits_gets_a_wall_time_and_no_device_time(monkeypatch):
    class Waiting(Modulate):
        waiting_peers = ("eager",)

        def peers(self):
            return {"eager": self.reference}

    monkeypatch.setattr("perftrack.suite.peers.on_gpu", lambda: True)
    benchmark = Waiting()
    benchmark.make_inputs(Shape(batch=1, tokens=4, dim=8, launch_bound=True))
    methods = ("time_forward", "time_wall_forward", "peakmem_forward")
    device, wall, peak = measure_peers(benchmark, [(method, "forward") for method in methods])
    assert device["peers"] == {} and "waits for the device" in device["unsupported_peers"]["eager"]
    assert wall["peers"]["eager"] > 0 and peak["peers"]["eager"] > 0


@pytest.mark.parametrize("broken", [False, True])
def test_wall_times_of_peers_are_taken_in_turn_with_ours(broken):
    calls = []

    class Logged(Modulate):
        def kernel(self):
            return None if broken else lambda *_: calls.append("ours")

        def peers(self):
            return {"eager": lambda *_: calls.append("eager"), "refusing": lambda: None}

    benchmark = Logged()
    benchmark.make_inputs(Shape(batch=1, tokens=4, dim=8, launch_bound=True))
    (found,) = measure_peers(benchmark, [("time_wall_forward", "forward")])
    assert (list(found["peers"]), list(found["unsupported_peers"])) == (["eager"], ["refusing"])
    assert (found["beside_peers"] is None) == broken
    assert broken or len(list(itertools.groupby(calls))) > 9


def test_a_peer_that_fails_while_it_is_sampled_costs_only_its_own_time(monkeypatch):
    class Flaky(Modulate):
        def peers(self):
            return {"flaky": lambda *_: 1 / (2 - next(calls)), "eager": self.reference}

    calls = itertools.count()
    monkeypatch.setattr(
        "perftrack.suite.peers.make_timer",
        lambda call, wall=False: mock.Mock(sample=lambda: (call(), 1.0)[1]),
    )
    benchmark = Flaky()
    benchmark.make_inputs(Shape(batch=1, tokens=4, dim=8))
    (found,) = measure_peers(benchmark, [("time_forward", "forward")])
    assert (list(found["peers"]), list(found["unsupported_peers"])) == (["eager"], ["flaky"])
