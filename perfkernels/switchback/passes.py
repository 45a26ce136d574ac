"""The passes over rows that lie between a block's matmuls, forward and backward.

A block has a stream, to which its branches are added. Each pass writes the codes for the matmul after it,
and its backward writes those for the matmul before it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from perfkernels._device.host import ROTATION_BLOCK
from perfkernels._runtime.backend import launches_directly
from perfkernels.activation import gated
from perfkernels.norm import residual
from perfkernels.norm.reference_residual import BIAS, GAIN, GATE, SHIFT
from perfkernels.quantize import ops as quantize
from perfkernels.switchback.steps import Rows

Tensors = tuple[Tensor | None, ...]
# Compiled code calls an operator that mutates through the dispatcher, whose cost only a large one hides.
_FEWEST_TO_OVERWRITE = 2**26


class Join(NamedTuple):
    """Adds the branch to the stream, and normalizes the sum. Its vectors are a gate, a gain and a shift."""

    adds: bool
    norm: str
    eps: float
    modulate: bool
    post: bool
    """Whether the normalized sum becomes the stream, as in BERT."""
    stream_dtype: torch.dtype
    """After the pass."""

    def has_own_result(self) -> bool:
        """Otherwise the next layer's input is the stream itself."""
        return self.norm != "none" and not self.post


class Activation(NamedTuple):
    kind: str
    gated: bool


class Mixing(NamedTuple):
    """A step across rows, as attention is. Its one vector says which rows belong together."""

    forward: Callable[..., tuple[Tensor, Tensor | None]]
    """Of x, the vector, the settings and whether it trains: y, and statistics for the backward."""
    backward: Callable[..., Tensor]
    """Of x, the vector, y, those statistics, dy and the settings."""
    settings: tuple[Any, ...]


class Wanted(NamedTuple):
    """The forms in which a pass writes its result."""

    floats: torch.dtype | None
    smoothing: Tensor | None = None
    """For codes."""
    sums: bool = False


def join(
    step: Join, stream: Tensor, branch: Tensor | None, vectors: Tensors, wanted: Wanted, training: bool
) -> tuple[Tensor, Rows, Tensors]:
    """The stream, the result, and what the backward needs."""
    gate, norms, dtype = vectors[0], step.norm != "none", step.stream_dtype
    is_stream = wanted.floats == dtype and not step.has_own_result()
    total, y, floats, codes, state, stats = residual.add_norm(
        stream,
        branch,
        *vectors,
        wanted.smoothing,
        step.norm,
        step.eps,
        step.modulate,
        dtype if step.adds and (training or not step.post) else None,
        dtype if step.post else None,
        None if is_stream else wanted.floats,
    )
    total = total if step.adds else stream
    stream = y if step.post else total
    floats = stream if is_stream else floats if wanted.floats else None
    result = Rows(floats) if wanted.smoothing is None else Rows(floats, codes, state)
    return stream, result, (*((total, stats) if norms else (None, None)), None if gate is None else branch)


def join_backward(
    step: Join,
    dstream: Tensor,
    dresult: Tensor | None,
    vectors: Tensors,
    saved: Tensors,
    needs: tuple[bool, ...],
    wanted: Wanted,
) -> tuple[Tensor, Rows, Tensor | None, Tensors]:
    """The gradients of the stream and of the branch, the latter's column sums, and those of the vectors."""
    (gate, gain, shift), (total, stats, branch) = vectors, saved
    changes = step.norm != "none" or dresult is not None
    is_stream = gate is None and wanted.floats == dstream.dtype
    if not changes and gate is None and wanted.smoothing is None:
        return dstream, Rows(dstream), None, (None, None, None)
    asked = [(GAIN, needs[1]), (SHIFT, needs[2]), (GATE, needs[0]), (BIAS, wanted.sums)]
    bits = [bit for bit, is_needed in asked if is_needed]
    samples = max([1] + [vector.shape[0] for vector in vectors if vector is not None and vector.ndim == 2])
    dx, floats, codes, state, sums = residual.add_norm_backward(
        *((dstream, None) if dresult is None else (dresult, dstream)),
        total,
        stats,
        branch if needs[0] else None,
        gate,
        gain,
        wanted.smoothing,
        step.norm,
        step.modulate,
        step.post,
        samples,
        sum(bits),
        dstream.dtype if changes else None,
        None if is_stream else wanted.floats,
    )
    dstream = dx if changes else dstream

    def total_of(bit: int, vector: Tensor | None) -> Tensor | None:
        if bit not in bits:
            return None
        if vector is not None and vector.ndim == 2:
            return sums[:, bits.index(bit)]
        return sums[0, bits.index(bit)] if samples == 1 else sums[:, bits.index(bit)].sum(0)

    dbranch = Rows(dstream if is_stream else floats, codes, state)
    dvectors = total_of(GATE, gate), total_of(GAIN, gain), total_of(SHIFT, shift)
    return dstream, dbranch, total_of(BIAS, None), dvectors


def activate(step: Activation, hidden: Tensor, smoothing: Tensor | None) -> Rows:
    y, codes, state = gated.activate(hidden, smoothing, *step)
    return Rows(y) if smoothing is None else Rows(None, codes, state)


def activate_backward(
    step: Activation, dy: Tensor, hidden: Tensor, wanted: Wanted, recomputes: bool, owns_both: bool
) -> tuple[Rows, Tensor | None, Tensor | None]:
    """The gradient, its column sums, and the activation again. It may overwrite what the caller owns."""
    settings = wanted.smoothing, *step, wanted.sums, recomputes, wanted.floats is not None
    is_aligned = dy.shape[1] % ROTATION_BLOCK == 0
    if owns_both and is_aligned and launches_directly(hidden, dy) and hidden.is_contiguous():
        (y, dx), (codes, state, sums) = (dy, hidden), gated.activate_backward_(dy, hidden, *settings)
    elif recomputes and is_aligned and torch.compiler.is_compiling() and dy.numel() >= _FEWEST_TO_OVERWRITE:
        y, (dx, codes, state, sums) = dy, gated.activate_backward_over_dy(dy, hidden, *settings)
    else:
        y, dx, codes, state, sums = gated.activate_backward(dy, hidden, *settings)
    return Rows(dx, codes, state), sums, y


def mix(
    step: Mixing, x: Tensor, vector: Tensor, smoothing: Tensor | None, training: bool
) -> tuple[Rows, Tensors]:
    """The result, and what the backward needs, which includes its floats."""
    y, statistics = step.forward(x, vector, *step.settings, training)
    result = Rows(y) if smoothing is None else Rows(None, *quantize.quantize_rows(y, False, smoothing)[:2])
    return result, (x, y, statistics)


def mix_backward(
    step: Mixing, dy: Tensor, vector: Tensor, saved: Tensors, wanted: Wanted
) -> tuple[Rows, Tensor | None]:
    """The gradient, and its column sums."""
    dx = step.backward(saved[0], vector, *saved[1:], dy, *step.settings)
    if wanted.smoothing is None:
        return Rows(dx), None
    codes, state, sums = quantize.quantize_rows(dx, wanted.sums, wanted.smoothing)
    return Rows(dx, codes, state), sums
