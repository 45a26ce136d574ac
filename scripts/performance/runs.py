"""The tables of `perftrack bench` and `scripts.launch_cost`, which time all sides in turn."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from perftrack.errors import PerftrackError
from perftrack.text import quantity
from scripts.performance.markdown import percent, table
from scripts.performance.targets import (
    ATTENTION_FORWARD,
    ATTENTION_STEP,
    EIGHT_BIT_STEP,
    MODELS,
    OTHER_MODELS,
    RIVALS,
    ROTATION_TIME,
    Goal,
    Model,
)

Record = Mapping[str, Any]
_MODEL_PEERS = ("eager", "compiled", "fp8", "liger")
_OURS = ("ours", "ours_compiled")


def tables_of(results_dir: Path) -> dict[str, str]:
    blocks: dict[str, str] = {}
    for name, writers in (
        ("models", (model_headlines, model_speeds, model_costs)),
        ("sizes", (other_models,)),
        ("recipes", (recipes,)),
        ("attention", (attention,)),
        ("launches", (launches,)),
    ):
        files = {path: _records(path) for path in sorted(results_dir.glob(f"*/*-{name}.jsonl"))}
        if len({path.parent for path in files}) != 1:
            raise PerftrackError(f"The tables need files HASH-{name}.jsonl in one folder of results/.")
        records = [record for own in files.values() for record in own]
        blocks |= {writer.__name__: writer(records) for writer in writers}
        blocks[f"{name}_source"] = _source(files)
    return blocks


def _records(path: Path) -> list[Record]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def _source(files: Mapping[Path, Sequence[Record]]) -> str:
    first = next(iter(files))
    card = first.parent.name.replace("-", " ")
    if len(files) == 1:
        return f"Measured on an {card} at {first.name[:8]}."
    names = {path: sorted({record.get("benchmark", "") for record in own}) for path, own in files.items()}
    if sum(map(len, names.values())) > len(set().union(*names.values())):
        raise PerftrackError(f"{first.name} and the other files of its name must not share a benchmark.")
    commits = (f"{', '.join(own)} at {path.name[:8]}" for path, own in names.items())
    return f"Measured on an {card}: {'; '.join(commits)}."


def model_headlines(records: Sequence[Record]) -> str:
    def row(model: Model) -> list[str]:
        record = _find(records, model)
        peer = _strongest(record)
        speeds = record["speedup"], record[f"{peer}_ms"] / record["ours_ms"]
        errors = (percent(record.get(f"{side}_output_error")) for side in ("ours", "fp8"))
        return [model.headline, _peer_name(peer), *(f"{speed:.2f}×" for speed in speeds), *errors]

    headings = ["Model", "Against", "Speed", "Without compiling", "Our error", "fp8's error"]
    return table(headings, (row(model) for model in MODELS if model.headline), 4)


def model_speeds(records: Sequence[Record]) -> str:
    def row(model: Model) -> list[str]:
        record, eight_bit = _find(records, model), _find(records, model, "8-bit")
        times = (_ms(record.get(f"{side}_ms")) for side in (*_MODEL_PEERS, *_OURS))
        speeds = (f"{found['speedup']:.2f}×" if found else "–" for found in (record, eight_bit))
        return [model.label, model.work, *times, *speeds, f"{model.must}×", f"{model.aim}×"]

    sides = ["Eager", "Compiled", "fp8", "Liger", "Ours", "Ours compiled"]
    return table(["Model", "Work", *sides, "Speed", "8-bit gradient", "Must", "Aim"], map(row, MODELS), 10)


def model_costs(records: Sequence[Record]) -> str:
    def row(model: Model) -> list[str]:
        record, eight_bit = _find(records, model), _find(records, model, "8-bit")
        outputs = (record.get(f"{side}_output_error") for side in ("ours", "fp8"))
        sides = (record, "ours"), (eight_bit, "ours"), (record, "fp8")
        gradients = (found.get(f"{side}_gradients_error") for found, side in sides)
        peaks = (quantity(record[f"{side}_peak_bytes"], "bytes") for side in (*_OURS, "compiled"))
        return [model.label, model.work, *map(percent, (*outputs, *gradients)), *peaks]

    errors = ["Output: ours", "fp8", "Gradients: ours", "8-bit gradient", "fp8"]
    return table(["Model", "Work", *errors, "Peak: ours", "Ours compiled", "Compiled"], map(row, MODELS), 8)


def other_models(records: Sequence[Record]) -> str:
    def row(model: Model) -> list[str]:
        record = _find(records, model)
        peer = _strongest(record)
        times = (_ms(record[f"{side}_ms"]) for side in (peer, *_OURS))
        results = f"{record['speedup']:.2f}×", percent(record["ours_output_error"])
        return [model.label, model.work, _peer_name(peer), *times, *results]

    headings = ["Model", "Work", "Against", "Its time", "Ours", "Ours compiled", "Speed", "Our error"]
    return table(headings, map(row, OTHER_MODELS), 5)


def recipes(records: Sequence[Record]) -> str:
    tracked = [record for record in records if record["dim_in"] >= 1024]
    rotated, eight_bit = ([r for r in tracked if r["form"] == form] for form in ("rotate", "8-bit"))
    rows = [
        [
            f"{rotate['dim_in']} → {rotate['dim_out']}",
            *(_time(rotate[f"{side}_ms"]) for side in ("eager", "default", "ours")),
            f"{1 / rotate['speedup_over_default']:.3f}×",
            _time(eight["ours_ms"]),
            f"{eight['speedup_over_eager']:.2f}×",
        ]
        for rotate, eight in zip(rotated, eight_bit, strict=True)
    ]
    cost, speed = 1 / _mean(rotated, "default"), _mean(eight_bit, "eager")
    rows.append(["Geometric mean", "", "", "", f"{cost:.3f}×", "", f"{speed:.2f}×"])
    rows.append(["Must; aim", "", "", "", _goal(ROTATION_TIME), "", _goal(EIGHT_BIT_STEP)])
    rotation = ["`rotate=True`", "Its time over the default's"]
    gradient = ['`weight_gradient="8-bit"`', "Its speed against eager"]
    return table(["Widths", "Eager fp16", "Default", *rotation, *gradient], rows, 6)


def attention(records: Sequence[Record]) -> str:
    forms = ("EqualLengths", "forward"), ("EqualLengths", "step"), ("AnyOrder", "step")
    large = [record for record in records if record["length"] >= 256]
    columns = [[r for r in large if (r["benchmark"], r["mode"]) == form] for form in forms]
    rows = []
    for row in zip(*columns, strict=True):
        sizes = ", ".join(str(row[0][key]) for key in ("batch", "length", "heads", "dim"))
        cells = (f"{_time(r['ours_ms'])}, {r['speedup_over_cudnn']:.2f}×" for r in row)
        rows.append([sizes + ", causal" * row[0].get("causal", False), *cells])
    for label, peer in (("Geometric mean", "cudnn"), ("The same against FlashAttention-2", "flash")):
        rows.append([label, *(f"{_mean(column, peer):.2f}×" for column in columns)])
    rows.append(["Must; aim", _goal(ATTENTION_FORWARD), "", _goal(ATTENTION_STEP)])
    return table(["Batch, length, heads, head size", "Forward", "Step", "`deterministic=False`"], rows, 3)


def launches(records: Sequence[Record]) -> str:
    def row(record: Record) -> list[str]:
        ours, rival, aim = record["ours_ms"], record["rival_ms"], record["aim"]
        targets = f"{record['must']}×", f"{aim}×" if aim else ""
        spread = f"{min(record['ratios']):.2f} to {max(record['ratios']):.2f}"
        return [record["call"], _time(ours), _time(rival), f"{rival / ours:.2f}×", spread, *targets]

    return table(["Call", "Ours", "Rival", "Ratio", "Range", "Must", "Aim"], map(row, records), 6)


def _find(records: Sequence[Record], model: Model, weight_gradient: str | None = None) -> Record:
    """Empty if the model has no row with that gradient."""
    wanted = {**model.row, "weight_gradient": weight_gradient}
    found: Record = next((r for r in records if all(r.get(key) == wanted[key] for key in wanted)), {})
    if found.get("failure") or not (found.get("speedup") or weight_gradient):
        raise PerftrackError(f"{model.label} ({model.work}) has failed, or has no result.")
    return found


def _strongest(record: Record) -> str:
    return min((peer for peer in _MODEL_PEERS if f"{peer}_ms" in record), key=lambda p: record[f"{p}_ms"])


def _peer_name(peer: str) -> str:
    return RIVALS["torchao" if peer == "fp8" else peer]


def _mean(records: Sequence[Record], peer: str) -> float:
    return geometric_mean(record[f"speedup_over_{peer}"] for record in records)


def _goal(goal: Goal) -> str:
    return f"{goal.must}×; {goal.aim}×"


def _ms(milliseconds: float | None) -> str:
    return "–" if milliseconds is None else f"{milliseconds:#.3g}"


def _time(milliseconds: float) -> str:
    return quantity(milliseconds / 1e3, "seconds")
