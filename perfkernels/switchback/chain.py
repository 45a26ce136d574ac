"""Passes and int8 projections in turn, as one step of autograd, so that passes can write their codes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from perfkernels._runtime import compat
from perfkernels._runtime.autograd import apply, first_order_only, needs_gradient
from perfkernels._runtime.backend import is_traced
from perfkernels._runtime.replay import replayed
from perfkernels.switchback import passes, projection, steps
from perfkernels.switchback.ops import matmul_dequantize
from perfkernels.switchback.passes import Activation, Join, Mixing, Tensors, Wanted
from perfkernels.switchback.projection import Projection
from perfkernels.switchback.steps import Rows

# A stage's tensors are its pass's three vectors, and the fields of its projection.
VECTORS, TENSORS = 3, 9
_BIAS, _WEIGHTS = 3, slice(6, 9)
# It saves those, three tensors for its pass, and the projection's input as `Rows`.
_SAVED = TENSORS + 6
# A backward that is one replay holds all its saved tensors to the end. On a gradient with more values than
# this, the host keeps ahead of the device without that.
_MOST_REPLAYED_VALUES = 3 * 2**23


class Stage(NamedTuple):
    """A pass and then a projection. The first stage may lack the pass, and the last the projection."""

    step: Join | Activation | Mixing | None
    projects: bool = False
    int8_weight_gradient: bool = False


class Chain(NamedTuple):
    stages: tuple[Stage, ...]
    dtype: torch.dtype
    """Of the matmuls' results."""
    widths: tuple[int, ...]
    """If given, the result comes in parts. Autograd then does not copy their gradients into one."""


def run_chain(
    chain: Chain, stream: Tensor | None, value: Tensor | None, tensors: Sequence[Tensor | None]
) -> tuple[Tensor, ...]:
    """The stream, if one is given, and then the last stage's result, unless that is the stream itself.

    `value` is the input of a first stage that takes more than the stream. All are matrices.
    """
    if needs_gradient(stream, value, *tensors):
        return apply(_Chain, chain, stream, value, *tensors)
    return _run_forward(chain, None, stream, value, tensors)


def _run_forward(
    chain: Chain, needs: tuple[bool, ...] | None, stream: Any, value: Any, tensors: Sequence[Any]
) -> tuple[Any, ...]:
    """One replay eagerly. torch.compile sees each of its operators."""
    if torch.compiler.is_compiling():
        return _forward(chain, needs, stream, value, *tensors)
    inputs = (value,) if stream is None else (stream, value)  # a replay needs a tensor first
    return _replay(chain, needs, stream is None)(*inputs, *tensors)


@functools.cache
def _replay(
    chain: Chain, needs: tuple[bool, ...] | None, lacks_stream: bool
) -> Callable[..., tuple[Any, ...]]:
    return replayed(functools.partial(_forward, chain, needs, *[None] * lacks_stream))


def _forward(
    chain: Chain, needs: tuple[bool, ...] | None, stream: Any, value: Any, *tensors: Any
) -> tuple[Any, ...]:
    """The outputs. With `needs`, which says what gets a gradient, the tensors to save follow them."""
    saved: list[Tensor | None] = []
    for index, (step, projects, int8) in enumerate(chain.stages):
        own = tensors[index * TENSORS : (index + 1) * TENSORS]
        vectors, kept = own[:VECTORS], Rows()
        for_pass: Tensors = (None,) * 3
        if projects:
            weight, layer = projection.quantize_weights(Projection(*own[VECTORS:]))
            trains = needs is not None and any(needs[index * TENSORS :][_WEIGHTS])
            keeps_codes = trains and int8 and steps.uses_input_codes(projection.as_one_layer(layer, True))
            wanted = Wanted(
                chain.dtype if trains and not keeps_codes else None, projection.factors(layer, True)
            )
        else:
            wanted = Wanted(None if isinstance(step, Join) and not step.has_own_result() else chain.dtype)

        if isinstance(step, Join):
            branch = value if step.adds else None
            stream, rows, for_pass = passes.join(step, stream, branch, vectors, wanted, needs is not None)
            del branch
        elif isinstance(step, Activation):
            # Its backward writes the floats, which so take no memory until then.
            rows, for_pass = passes.activate(step, value, wanted.smoothing), (value, None, None)
        elif isinstance(step, Mixing):
            rows, for_pass = passes.mix(step, value, vectors[0], wanted.smoothing, needs is not None)
        else:
            rows = Rows(*steps.cast_and_quantize(value, wanted.floats or value.dtype, wanted.smoothing))
        value = rows.floats
        if needs is None:
            for_pass = ()
        if projects:
            value = matmul_dequantize(rows.codes, weight, rows.state, layer.state, layer.bias, chain.dtype)
            kept = (
                Rows(None, rows.codes, rows.state) if keeps_codes else Rows(rows.floats if trains else None)
            )
            own = *vectors, None, *layer[1:]
            del weight
        if needs is not None:
            saved += [*own, *for_pass, *kept]
        del rows
    results = () if value is None else value.split(list(chain.widths), 1) if chain.widths else (value,)
    return (*results, *saved) if stream is None else (stream, *results, *saved)


def _wanted_by(stage: Stage, saved: Sequence[Any], needs: Sequence[bool], dtype: torch.dtype) -> Wanted:
    """What a projection's backward takes of its result's gradient."""
    layer = Projection(*saved[VECTORS:TENSORS])
    takes_floats = not stage.int8_weight_gradient or steps.uses_input_codes(
        projection.as_one_layer(layer, True)
    )
    floats = dtype if takes_floats and any(needs[_WEIGHTS]) else None
    return Wanted(floats, projection.factors(layer, False), needs[_BIAS])


def _pop(tensors: list[Any], count: int) -> list[Any]:
    return [tensors.pop() for _ in range(count)][::-1]


class _Course(NamedTuple):
    """All that decides what a backward does, apart from its tensors' layouts."""

    chain: Chain
    needs: tuple[bool, ...]
    """Whether the value gets a gradient, and then each of the stages' tensors."""
    has_stream: bool
    value_dtype: torch.dtype | None
    is_last_use: bool
    """Of the saved tensors, which may then be overwritten."""


def _backward(course: _Course, douts: Sequence[Tensor], saved: list[Any]) -> tuple[Tensor | None, ...]:
    """It empties `saved` as it goes, and lets go of each tensor as soon as it can, which lowers the peak."""
    stages, dtype, _ = course.chain
    dstream: Any = douts[0] if course.has_stream else None
    dy_parts: list[Any] = list(douts[1:] if course.has_stream else douts)
    gradients: list[Tensor | None] = []
    dy, dbias = Rows(), None
    for index in reversed(range(len(stages))):
        (step, projects, int8), needs = stages[index], course.needs[1 + index * TENSORS :]
        x, for_pass, own = Rows(*_pop(saved, 3)), tuple(_pop(saved, 3)), _pop(saved, TENSORS)
        layer, trains = Projection(*own[VECTORS:]), projects and any(needs[_WEIGHTS])
        if isinstance(step, Mixing) and x.codes is None:  # saved once, as a replay needs
            x = Rows(for_pass[1])
        recomputes = trains and x.floats is None and x.codes is None
        dvectors: Tensors = (None,) * VECTORS
        dweights: Tensors = ()

        dvalue: Any = dy_parts[0] if dy_parts else None
        if projects:
            if index == len(stages) - 1:
                dy, dy_parts, dbias = projection.quantize_gradient(dy_parts, layer, needs[_BIAS])
            if trains and not recomputes:
                dweights = projection.weight_gradients(dy, dy_parts, x, layer, int8, dtype)
            if not recomputes:
                dy_parts, x, dvalue = [], Rows(), None
            if step is not None or course.needs[0]:
                dvalue = projection.input_gradient(dy, layer, dtype if step else course.value_dtype or dtype)
        own_dbias = dbias if needs[_BIAS] else None

        wanted = Wanted(course.value_dtype)
        if index:
            before = course.needs[1 + (index - 1) * TENSORS :]
            wanted = _wanted_by(stages[index - 1], saved[-_SAVED:], before, dtype)
        if isinstance(step, Join):
            dy = Rows()
            dstream, dy, dbias, dvectors = passes.join_backward(
                step, dstream, dvalue, tuple(own[:VECTORS]), for_pass, needs, wanted
            )
        elif isinstance(step, Activation):
            owns_both = course.is_last_use and projects and index > 0
            dhidden, dbias, y = passes.activate_backward(
                step, dvalue, for_pass[0], wanted, recomputes, owns_both
            )
            if recomputes:
                dweights = projection.weight_gradients(dy, dy_parts, Rows(y), layer, int8, dtype)
            dy = dhidden
            del dhidden, y
        elif isinstance(step, Mixing):
            dy = Rows()
            dy, dbias = passes.mix_backward(step, dvalue, own[0], for_pass, wanted)
        else:
            dy = Rows(dvalue)
        dy_parts = [dy.floats] if wanted.floats else []
        dy, dvalue, for_pass = Rows(None, dy.codes, dy.state), None, ()
        gradients = [*dvectors, own_dbias, None, None, *(*dweights, None, None, None)[:3], *gradients]
    return dstream, dy_parts[0] if dy_parts else None, *gradients


@functools.cache
def _backward_replay(course: _Course) -> Callable[..., tuple[Tensor | None, ...]]:
    count = _SAVED * len(course.chain.stages)
    return replayed(lambda *tensors: _backward(course, tensors[:-count], list(tensors[-count:])))


class _Chain(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, chain: Chain, stream: Any, value: Any, *tensors: Any) -> tuple[Tensor, ...]:
        needs = tuple(tensor is not None and tensor.requires_grad for tensor in tensors)
        results, count = _run_forward(chain, needs, stream, value, tensors), _SAVED * len(chain.stages)
        outputs, saved = results[:-count], results[-count:]
        ctx.save_for_backward(*saved)
        ctx.chain, ctx.has_stream = chain, stream is not None
        ctx.value_dtype = None if value is None else value.dtype
        # A stream that only passes through still comes back, so that a pass can add its gradient.
        return (stream.view_as(stream), *outputs[1:]) if outputs[0] is stream else outputs

    @staticmethod
    @first_order_only
    def backward(ctx: Any, *douts: Tensor) -> tuple[Tensor | None, ...]:
        saved, traced = list(ctx.saved_tensors), is_traced(*douts)
        is_last_use = not traced and compat.release_saved_tensors(ctx)
        course = _Course(ctx.chain, ctx.needs_input_grad[2:], ctx.has_stream, ctx.value_dtype, is_last_use)
        if traced or douts[0].numel() > _MOST_REPLAYED_VALUES:
            return None, *_backward(course, douts, saved)
        return None, *_backward_replay(course)(*douts, *saved)


compat.call_backward_directly(_Chain)
