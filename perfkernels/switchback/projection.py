"""Up to three rotated SwitchBack layers that share an input, and so run as one matmul on its codes.

The quantizers read their weights where they lie, so no joined copy of the floats is kept.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from perfkernels._runtime.op import define_op
from perfkernels.quantize import ops as quantize
from perfkernels.switchback import steps
from perfkernels.switchback.ops import matmul_dequantize
from perfkernels.switchback.steps import Layer, Rows


class Projection(NamedTuple):
    """The bias, the state and the smoothing are those of the joined weight. A frozen one comes with all."""

    bias: Tensor | None
    state: Tensor | None
    smoothing: Tensor | None
    first: Tensor
    second: Tensor | None = None
    third: Tensor | None = None

    def weights(self) -> list[Tensor]:
        return [weight for weight in (self.first, self.second, self.third) if weight is not None]

    def widths(self) -> list[int]:
        return [weight.shape[0] for weight in self.weights()]


def joined(parts: Sequence[Tensor | None], dim: int = 0) -> Tensor:
    present = [part for part in parts if part is not None]
    return present[0] if len(present) == 1 else torch.cat(present, dim)


def rotated_layer(
    weight: Tensor, state: Tensor | None, smoothing: Tensor | None, int8_weight_gradient: bool = False
) -> Layer:
    return Layer(weight, state, smoothing, None, True, False, True, int8_weight_gradient)


def quantize_weights(projection: Projection) -> tuple[Tensor, Projection]:
    """The codes, and the projection with its state and its smoothing."""
    bias, state, _, *weights = projection
    if state is not None:
        return projection.first, projection
    codes, state, smoothing = quantize.quantize_stacked(*weights)
    return codes, Projection(bias, state, smoothing, *weights)  # type: ignore[arg-type]


def factors(projection: Projection, of_input: bool) -> Tensor:
    assert projection.smoothing is not None
    inputs = projection.smoothing.shape[0] - sum(projection.widths())
    return projection.smoothing[:inputs] if of_input else projection.smoothing[inputs:]


def as_one_layer(projection: Projection, int8_weight_gradient: bool) -> Layer:
    """For its weight gradient. Its weight has only the shape and the dtype of the joined one."""
    like_joined = projection.first[:1].expand(sum(projection.widths()), -1)
    return rotated_layer(like_joined, None, projection.smoothing, int8_weight_gradient)


def input_gradient(dy: Rows, projection: Projection, dtype: torch.dtype) -> Tensor:
    return _input_gradient(dy.codes, dy.state, *projection[1:], dtype)


def weight_gradients(
    dy: Rows, dy_parts: list[Tensor], x: Rows, projection: Projection, int8: bool, dtype: torch.dtype
) -> tuple[Tensor, ...]:
    """`dy_parts` are the floats of `dy`, as one matrix or as several of one width."""
    weight, widths = projection.first, projection.widths()
    if not int8:
        assert x.floats is not None
        return steps.float_weight_gradient(dy_parts, x.floats, weight.dtype).split(widths)
    layer = as_one_layer(projection, True)
    floats = joined(dy_parts, 1) if steps.uses_input_codes(layer) else None
    return steps.weight_gradient(Rows(floats, dy.codes, dy.state), x, layer, dtype).split(widths)


def quantize_gradient(
    parts: list[Tensor], projection: Projection, sums: bool
) -> tuple[Rows, list[Tensor], Tensor]:
    """For a gradient that arrives in parts: its codes, its floats, and its column sums."""
    smoothing = factors(projection, False)
    if len(parts) == 3 and parts[0].shape == parts[1].shape == parts[2].shape:
        codes, state, dbias = quantize.quantize_joined(*parts, smoothing)
    else:
        parts = [joined(parts, 1)]
        codes, state, dbias = quantize.quantize_rows(parts[0], sums, smoothing)
    return Rows(None, codes, state), parts, dbias


def _gradient(codes: Tensor, state: Tensor, *rest: Any) -> Tensor:
    projection, dtype = Projection(None, *rest[:-1]), rest[-1]
    if projection.second is None:
        layer = rotated_layer(projection.first, projection.state, projection.smoothing)
        return steps.input_gradient(codes, state, layer, dtype)
    weight, weight_state = quantize.quantize_transposed(*projection[3:], factors(projection, False))
    return matmul_dequantize(codes, weight, state, weight_state, None, dtype)


_input_gradient = define_op(
    "joined_input_gradient(Tensor codes, Tensor state, Tensor weight_state, Tensor smoothing, Tensor first,"
    " Tensor? second, Tensor? third, ScalarType out_dtype) -> Tensor",
    launch=_gradient,
    reference=_gradient,
    fake=_gradient,
)
