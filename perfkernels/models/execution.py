"""Runs a described block on the fused kernels."""

from torch import Tensor, nn

from perfkernels._device.host import ROTATION_BLOCK
from perfkernels._runtime import compat_libraries
from perfkernels._runtime.checks import FLOAT_DTYPES
from perfkernels.activation.gated import gated_convolution
from perfkernels.models.attention import run_attention
from perfkernels.models.flow import Flow
from perfkernels.models.forms import Attention, Block, Call, Linear, Mlp, outputs_of
from perfkernels.models.inference import replayed_block
from perfkernels.nn.int8_layer import Int8Layer
from perfkernels.norm.residual import WIDEST_ROW
from perfkernels.rotary.ops import takes_angles


def width_refusal(width: int) -> str | None:
    if width % ROTATION_BLOCK or width > WIDEST_ROW:
        return f"its width is not a multiple of {ROTATION_BLOCK} up to {WIDEST_ROW}"
    return None


def can_run(block: Block, call: Call) -> bool:
    """The kernels check nothing. Any other call goes to the library, which handles it or raises its error."""
    x, attention = call.x, block.branches[0].body
    assert isinstance(attention, Attention)
    if not _fits(x, attention.inputs[0]):
        return False
    for branch in block.branches:
        if branch.is_cross and not _fits(call.context, branch.body.inputs[1]):
            return False
    return call.angles is None or takes_angles(x, attention.head_dim, *call.angles)


def _fits(x: Tensor | None, layer: Linear) -> bool:
    if type(x) is not Tensor or x.is_nested or x.ndim != 3 or x.dtype not in FLOAT_DTYPES or x.numel() == 0:
        return False
    is_prepared = isinstance(layer, Int8Layer) and layer.is_prepared
    weight = layer.W_int8 if is_prepared else compat_libraries.weight_and_bias(layer)[0]
    inputs = layer.in_features if isinstance(layer, nn.Linear) else weight.shape[1]
    return (x.is_cuda or x.is_cpu) and x.device == weight.device and x.shape[2] == inputs


def width_of(block: Block) -> int:
    return outputs_of(block.branches[0].body.output)


def run_block(block: Block, call: Call) -> Tensor:
    return replayed_block(_run_steps, block, call, None if call.modulation is None else call.modulation())


def _run_steps(block: Block, call: Call, modulation: Tensor | None) -> Tensor:
    flow, last = Flow(call.x.flatten(0, 1)), len(block.branches) - 1
    vectors = () if modulation is None else modulation.unbind(1)
    gate = finished_norm = None
    for index, branch in enumerate(block.branches):
        own = vectors[:3] if index == 0 else vectors[3:] if index == last else ()
        if block.post_norm:
            flow.join(index > 0, gate, finished_norm, post=index > 0)
        else:
            flow.join(index > 0, gate, branch.norm, modulation=(own[1], own[0]) if own else None)
        if isinstance(branch.body, Attention):
            run_attention(flow, branch, branch.body, call)
        else:
            _mlp(flow, branch.body, call)
        flow.call(branch.after, call.x.shape[:2])
        gate, finished_norm = own[2] if own else branch.scale, branch.norm if block.post_norm else None
    flow.join(True, gate, finished_norm, post=block.post_norm)
    return flow.take().view(call.x.shape)


def _mlp(flow: Flow, mlp: Mlp, call: Call) -> None:
    flow.project(mlp.inputs)
    if mlp.convolution is not None:
        assert call.grid
        image = flow.take().view(call.x.shape[0], *call.grid, flow.take().shape[1])
        flow.value = gated_convolution(image, *compat_libraries.weight_and_bias(mlp.convolution)).flatten(
            0, 2
        )
        del image
    elif isinstance(mlp.activation, str):
        flow.activate(mlp.activation, mlp.gated)
    elif mlp.gated:
        gate, up = flow.take().chunk(2, 1)
        flow.value = mlp.activation(gate.contiguous()) * up
    else:
        flow.call([mlp.activation], call.x.shape[:2])
    flow.call(mlp.inner, call.x.shape[:2])
    flow.project([mlp.output])
