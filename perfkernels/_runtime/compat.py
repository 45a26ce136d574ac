"""Every use of a private or version-dependent part of torch and Triton. Look here first after an upgrade."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nested._internal.nested_tensor import NestedTensor as JaggedTensor

# These take a tenth of the public functions' time. A CPU build of torch lacks them.
current_device: Any = getattr(torch._C, "_cuda_getDevice", None)
current_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)
_TensorGuards: Any = getattr(torch._C._dynamo.guards, "TensorGuards", None)
_empty_cuda = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
_fills_new_tensors = torch._C._get_deterministic_algorithms
_strides = functools.lru_cache(1024)(
    lambda shape: tuple(math.prod(shape[i + 1 :]) for i in range(len(shape)))
)
# Other versions of Triton are launched through its public, slower path.
_KNOWN_LAUNCHERS = ("3.6.", "3.7.")


def new_empty(like: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """`like.new_empty` without the dispatcher, as torch.compile allocates. `shape` is no `torch.Size`."""
    if like.is_cuda and like.get_device() == current_device() and not _fills_new_tensors():
        return _empty_cuda(shape, _strides(shape), dtype)
    return like.new_empty(shape, dtype=dtype)


def layout_matcher(tensors: Sequence[Tensor | None]) -> Callable[..., bool] | None:
    """Tests in C++ whether other tensors have the types, devices, dtypes, shapes and strides of these."""
    present = [tensor for tensor in tensors if tensor is not None]
    # torch's guards never match a call that passes one tensor twice.
    if _TensorGuards is None or len(set(map(id, present))) < len(present):
        return None
    sizes, strides = [list(t.shape) for t in present], [list(t.stride()) for t in present]
    check = _TensorGuards(*present, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
    if len(present) == len(tensors):
        return check
    absent = [tensor is None for tensor in tensors]
    return lambda *others: (
        [t is None for t in others] == absent and check(*[t for t in others if t is not None])
    )


def quick_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python prologue, which is a third of its cost and serves torch.func."""
    direct = super(torch.autograd.Function, function).apply  # type: ignore[misc]
    transforming = torch._C._are_functorch_transforms_active
    return lambda *arguments: function.apply(*arguments) if transforming() else direct(*arguments)


def release_saved_tensors(ctx: Any) -> bool:
    """In an eager backward, lets saved tensors be freed before it returns. False if the graph is retained."""
    ctx.maybe_clear_saved_tensors()
    return not torch._C._autograd._get_current_graph_task_keep_graph()


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
    )


def own_parameters(module: nn.Module) -> Iterable[Tensor | None]:
    return module._parameters.values()


def has_buffer(module: nn.Module, name: str) -> bool:
    return name in module._buffers


class QuantizedModule(nn.Module):
    """For a module with a buffer of scales, whose checkpoints come in several forms."""

    _scales_name: str

    def _adapt_state_dict(self, state_dict: dict[str, Any], prefix: str) -> None:
        """Called before loading, with torch's own copy of the `state_dict`."""

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        self._adapt_state_dict(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`.half()` must not round the scales, which would shift every output."""
        before = self._buffers.get(self._scales_name)
        super()._apply(fn, recurse)
        after = self._buffers.get(self._scales_name)
        if before is not None and after is not None and after.dtype != before.dtype and not before.is_meta:
            self._buffers[self._scales_name] = before.to(after.device)
        return self


def nested_sizes(x: Tensor) -> Tensor:
    """A row of sizes for each sequence of a strided nested tensor."""
    return x._nested_tensor_size()


def nested_like(x: Tensor, buffer: Tensor) -> Tensor:
    layout = x._nested_tensor_size(), x._nested_tensor_strides(), x._nested_tensor_storage_offsets()
    return torch._nested_view_from_buffer(buffer, *layout)


def jagged_parts(x: JaggedTensor) -> tuple[Tensor, Tensor, int, bool, int | None]:
    """Its values outside autograd, offsets, ragged dimension, whether it has holes, and any known longest."""
    return x._values, x._offsets, x._ragged_idx, x._lengths is not None, x._maybe_max_seqlen


def jagged_longest(x: JaggedTensor) -> int:
    return x._get_max_seqlen()


def jagged_like(x: JaggedTensor, rows: Tensor, differentiable: bool) -> Tensor:
    if not differentiable:
        return JaggedTensor(rows, x._offsets, _metadata_cache=x._metadata_cache)
    return torch.nested.nested_tensor_from_jagged(
        rows, x._offsets, min_seqlen=x._maybe_min_seqlen, max_seqlen=x._maybe_max_seqlen
    )


class DirectLaunch(NamedTuple):
    """`run(*grid, stream, *header, *arguments)` launches a binary, without calling `hooks`."""

    run: Callable[..., None]
    header: tuple[Any, ...]
    hooks: Any


def direct_launch(binary: Any) -> DirectLaunch | None:
    import triton

    if not triton.__version__.startswith(_KNOWN_LAUNCHERS) or binary is None:
        return None
    launcher, hooks = binary.run, triton.knobs.runtime.launch_enter_hook
    metadata = binary.packed_metadata, None, None, None
    if triton.__version__.startswith("3.6.") and not (
        launcher.global_scratch_size or launcher.profile_scratch_size
    ):  # its Python wrapper only adds scratch memory
        flags = launcher.launch_cooperative_grid, launcher.launch_pdl, None, None
        return DirectLaunch(launcher.launch, (binary.function, *flags, *metadata), hooks)
    return DirectLaunch(launcher, (binary.function, *metadata), hooks)


def tma_describer(block_shape: Sequence[int], itemsize: int) -> Callable[[Tensor], Any]:
    """A function that makes a tensor's TMA descriptor."""
    from triton.experimental.gluon import language as gl
    from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

    layout = gl.NVMMASharedLayout(min(block_shape[-1] * itemsize, 128), 8 * itemsize, len(block_shape))
    return lambda tensor: TensorDescriptor.from_tensor(tensor, block_shape, layout)


def gluon_builtins() -> SimpleNamespace:
    """Those whose names differ between versions of Triton."""
    from triton.experimental.gluon import language as gl
    from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma

    return SimpleNamespace(
        barrier=getattr(gl, "barrier", None) or gl.thread_barrier,
        copy_to_shared=async_copy.async_copy_global_to_shared,
        tma_load=tma.async_copy_global_to_shared,
        tma_store=tma.async_copy_shared_to_global,
    )
