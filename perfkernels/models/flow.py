"""Gathers a block's steps into chains, each as long as it can be."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from perfkernels._runtime import compat_libraries
from perfkernels._runtime.autocast import autocast_dtype
from perfkernels.models.forms import Linear, Step, eps_of, outputs_of
from perfkernels.nn.int8_layer import Int8Layer
from perfkernels.switchback.chain import TENSORS, VECTORS, Chain, Stage, run_chain
from perfkernels.switchback.passes import Activation, Join, Mixing
from perfkernels.switchback.projection import Projection, joined


class Flow:
    """Holds a block's stream and the value of its current branch, both as matrices.

    Steps wait until `take` needs a result. Whatever has no place in a chain, such as a 16-bit layer or a
    dropout, ends one and runs as it is.
    """

    def __init__(self, x: Tensor) -> None:
        self.stream: Tensor = x
        self.value: Tensor = x
        dtype = autocast_dtype(x)
        self.is_autocast, self.dtype = dtype is not None, dtype or x.dtype
        self.stream_dtype = x.dtype
        self.stages: list[Stage] = []
        self.tensors: list[Tensor | None] = []

    def join(
        self,
        adds: bool,
        gate: Tensor | None,
        norm: Any,
        post: bool = False,
        modulation: tuple[Tensor, Tensor] | None = None,
    ) -> None:
        """Adds the branch to the stream, or not, and starts the next branch from the norm of that."""
        kind, eps, gain, shift = "none", 0.0, None, None
        if norm is not None:
            kind = "layer" if isinstance(norm, nn.LayerNorm) else "rms"
            eps = eps_of(norm)
            gain, shift = modulation or (norm.weight, getattr(norm, "bias", None))
        if adds and self.dtype != self.stream_dtype:
            self.stream_dtype = torch.promote_types(self.stream_dtype, self.dtype)
        if gate is not None and gate.dtype != self.stream_dtype:
            self.stream_dtype = torch.promote_types(self.stream_dtype, gate.dtype)
        if post and self.is_autocast and self.stream.is_cuda:  # as torch's LayerNorm does
            self.stream_dtype = torch.float32
        step = Join(adds, kind, float(eps), modulation is not None, post, self.stream_dtype)
        self._start_stage(step, gate, gain, shift)

    def activate(self, kind: str, gated: bool) -> None:
        self._start_stage(Activation(kind, gated), None, None, None)

    def mix(self, step: Mixing, vector: Tensor) -> None:
        self._start_stage(step, vector, None, None)

    def project(self, layers: Sequence[Linear]) -> None:
        """Their results lie side by side."""
        if not self._extend_chain(layers):
            self.value = joined(_apart(layers, self.take()), 1)

    def project_apart(self, layers: Sequence[Linear], count: int) -> Sequence[Tensor]:
        """The result of each layer, or that of one layer in `count` equal parts."""
        if self._extend_chain(layers):
            return (self.take(),) if count == 1 else self._run(_widths(layers, count))
        results = _apart(layers, self.take())
        return results if len(results) == count else results[0].split(_widths(layers, count), 1)

    def call(self, steps: Iterable[Step], leading: Sequence[int]) -> None:
        """They get the rows in this shape, since some treat each sample differently."""
        for step in steps:
            self.value = step(self.take().unflatten(0, leading)).flatten(0, -2)

    def take(self) -> Tensor:
        if self.stages:
            (self.value,) = self._run(())
        return self.value

    def _extend_chain(self, layers: Sequence[Linear]) -> bool:
        """False if they have no place in one."""
        projection = _int8_projection(layers, self.stream.shape[0])
        if projection is None:
            return False
        if not self.stages or self.stages[-1].projects:
            self._start_stage(None, None, None, None)
        self.stages[-1] = Stage(self.stages[-1].step, True, layers[0].weight_gradient == "8-bit")
        self.tensors = [*self.tensors[: VECTORS - TENSORS], *projection]
        return True

    def _start_stage(self, step: Join | Activation | Mixing | None, *vectors: Tensor | None) -> None:
        if self.stages and (step is None or not self.stages[-1].projects):
            self.take()
        self.stages.append(Stage(step))
        self.tensors += [*vectors, *[None] * (TENSORS - VECTORS)]

    def _run(self, widths: tuple[int, ...]) -> tuple[Tensor, ...]:
        stages, tensors, first = tuple(self.stages), self.tensors, self.stages[0].step
        self.stages, self.tensors = [], []
        starts_from_stream = isinstance(first, Join) and not first.adds
        if starts_from_stream and first.norm == "none" and not stages[0].projects:  # type: ignore[union-attr]
            return (self.stream,)
        stream = self.stream if any(isinstance(stage.step, Join) for stage in stages) else None
        value, self.value = None if starts_from_stream else self.value, self.stream
        outputs = run_chain(Chain(stages, self.dtype, widths), stream, value, tensors)
        if stream is None:
            return outputs
        self.stream = outputs[0]
        return outputs[1:] or outputs


def _widths(layers: Sequence[Linear], count: int) -> tuple[int, ...]:
    return tuple([outputs_of(layer) * len(layers) // count for layer in layers] * (count // len(layers)))


def _int8_projection(layers: Sequence[Linear], rows: int) -> Projection | None:
    """None unless all run in int8 now, in a form that lets them share their input's codes."""
    for layer in layers:
        if not (isinstance(layer, Int8Layer) and layer.rotate and layer.runs_in_int8(rows)):
            return None
        if layer.mem_efficient or layer.weight_gradient != layers[0].weight_gradient:
            return None
    parts = [layer.as_layer() for layer in layers]
    if any((part.bias is None) != (parts[0].bias is None) for part in parts):
        return None
    bias = None if parts[0].bias is None else joined([part.bias for part in parts])
    if all(part.state is None for part in parts):
        return Projection(bias, None, None, *[part.weight for part in parts])
    if len(parts) == 1:
        return Projection(bias, parts[0].state, parts[0].smoothing, parts[0].weight)
    if not all(layer.is_prepared and layer.shares_input_factors for layer in layers):
        return None
    inputs = layers[0].in_features
    smoothing = torch.cat([parts[0].smoothing, *[part.smoothing[inputs:] for part in parts[1:]]])
    return Projection(bias, joined([p.state for p in parts]), smoothing, joined([p.weight for p in parts]))


def _apart(layers: Sequence[Linear], x: Tensor) -> list[Tensor]:
    """Outside a chain: a result for each, or one for all where their 16-bit weights are less to copy."""
    rows, inputs = x.shape
    floats = [
        None if isinstance(each, Int8Layer) and each.runs_in_int8(rows) else _matrix(each) for each in layers
    ]
    if len(layers) > 1 and rows >= inputs and all(each is not None for each in floats):
        weights, biases = zip(*floats, strict=True)
        has_bias = [bias is not None for bias in biases]
        if all(has_bias) == any(has_bias):
            return [nn.functional.linear(x, joined(weights), joined(biases) if has_bias[0] else None)]
    return [
        Int8Layer.forward(layer, x) if matrix is None else nn.functional.linear(x, *matrix)
        for layer, matrix in zip(layers, floats, strict=True)
    ]


def _matrix(layer: Linear) -> tuple[Tensor, Tensor | None]:
    weight, bias = compat_libraries.weight_and_bias(layer)
    return weight if weight.ndim == 2 else weight.flatten(1), bias
