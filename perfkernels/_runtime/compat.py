"""Every use of a private or version-dependent part of another library. Look here first after an upgrade."""

import copy
import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from types import SimpleNamespace
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.nested._internal.nested_tensor import NestedTensor as JaggedTensor

_Module = TypeVar("_Module", bound=nn.Module)

# These take a tenth of the public functions' time. A CPU build of torch lacks them.
current_device: Any = getattr(torch._C, "_cuda_getDevice", None)
current_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)
_TensorGuards: Any = getattr(torch._C._dynamo.guards, "TensorGuards", None)
_empty_cuda = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
_fills_new_tensors = torch._C._get_deterministic_algorithms
_strides = functools.lru_cache(1024)(
    lambda shape: tuple(math.prod(shape[i + 1 :]) for i in range(len(shape)))
)
# The kernels compile with these versions, and their launchers are known.
TESTED_TRITONS = ((3, 6), (3, 7), (3, 8), (3, 9))
is_jit_tracing = torch._C._is_tracing
# `FORWARD_AD[LEVEL]` is -1 outside forward-mode differentiation. Every op reads it, so it is no function.
FORWARD_AD, LEVEL = vars(torch.autograd.forward_ad), "_current_level"


def is_exporting() -> bool:
    """Under torch.export or the older tracer. Some versions' public function says so under compile too."""
    if torch.compiler.is_compiling():
        return torch.compiler._is_exporting_flag
    return is_jit_tracing()


def new_empty(like: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """`like.new_empty` without the dispatcher, as torch.compile allocates. `shape` is no `torch.Size`."""
    if like.is_cuda and like.get_device() == current_device() and not _fills_new_tensors():
        return _empty_cuda(shape, _strides(shape), dtype)
    return like.new_empty(shape, dtype=dtype)


def allocator(like: Tensor, dtype: torch.dtype) -> Callable[[], Tensor]:
    """`new_empty` for a plan, with all worked out but whether the device is the current one."""
    shape, index = tuple(like.shape), like.get_device()
    slow = functools.partial(torch.empty, shape, dtype=dtype, device=like.device)
    if not like.is_cuda or _fills_new_tensors():
        return slow
    strides = _strides(shape)
    return lambda: _empty_cuda(shape, strides, dtype) if current_device() == index else slow()


def linear_into(out: Tensor, rows: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    """All of one dtype, since autocast does not apply. It records no gradient."""
    nn.functional.linear(rows, weight, bias, out=out)  # type: ignore[call-arg]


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


def accelerate_hook(module: nn.Module) -> Any:
    """What a `device_map` attaches to a module, to move its inputs and load its weights. Otherwise None."""
    return vars(module).get("_hf_hook")


def innermost_forward(module: nn.Module) -> str:
    """The attribute that runs the module, inside any hook of accelerate's."""
    return "_old_forward" if "_old_forward" in vars(module) else "forward"


def kept_in_fp32(model: Any) -> Iterable[str]:
    """Patterns for the weights that transformers loads in fp32, though the model's dtype is narrower."""
    return model._get_dtype_plan(model.dtype)


def save_own_keys(model: nn.Module, is_on: bool) -> None:
    """transformers saves some models with their layers joined or split, as they came. Scales cannot be."""
    attributes = vars(model)
    if is_on:
        attributes.setdefault("_float_conversions", attributes.get("_weight_conversions"))
        attributes["_weight_conversions"] = []
    elif "_float_conversions" in attributes:
        attributes["_weight_conversions"] = attributes.pop("_float_conversions")


def forget_quantizer(model: nn.Module) -> None:
    """Removes the marks that transformers and diffusers leave on a model that they have loaded quantized."""
    for name in ("hf_quantizer", "is_quantized", "quantization_method"):
        vars(model).pop(name, None)
    for module in model.modules():
        getattr(vars(module).get("config"), "__dict__", {}).pop("_is_quantized", None)


def replace_diffusers_config(model: Any, config: Any) -> None:
    """Its public method can add a key, but not remove one."""
    model._internal_dict = config


def own_parameters(module: nn.Module) -> Iterable[Tensor | None]:
    return module._parameters.values()


def is_plain_parameter(tensor: Tensor) -> bool:
    return type(tensor) is nn.Parameter or isinstance(tensor, FakeTensor)


def twin(module: nn.Module, kind: type[_Module]) -> _Module:
    """A module of another class, with the same parameters, buffers, children and attributes."""
    result, tables = kind.__new__(kind), vars(nn.Module())
    for name, value in vars(module).items():
        if name not in ("forward", "_old_forward", "_hf_hook", "_compiled_call_impl"):  # bound to `module`
            vars(result)[name] = copy.copy(value) if name in tables else value
    for key, hook in module._load_state_dict_pre_hooks.items():
        if getattr(hook, "with_module", False):  # these refer to their module weakly
            result._load_state_dict_pre_hooks[key] = type(hook)(hook.hook, result)  # type: ignore
    return result


def change_class(module: nn.Module, kind: type[nn.Module]) -> None:
    """In place, so that hooks and whatever else refers to the module go on working."""
    module.__class__ = kind
    if "_old_forward" in vars(module):  # what accelerate's hook calls
        vars(module)["_old_forward"] = kind.forward.__get__(module)


def put_parameter_first(module: nn.Module, name: str) -> None:
    """An optimizer's checkpoint knows parameters by their order."""
    for other in [key for key in module._parameters if key != name]:
        module._parameters[other] = module._parameters.pop(other)


class QuantizedModule(nn.Module):
    """For a module that holds either a `weight` or buffers of codes, and loads checkpoints of both forms."""

    _fixed_dtype_buffers: tuple[str, ...]

    def _has_buffer(self, name: str) -> bool:
        return name in self._buffers

    def _parameter(self, name: str) -> Any:
        """`getattr`, in a tenth of its time."""
        parameters = self._parameters
        return parameters[name] if name in parameters else getattr(self, name)

    def _adapt_state_dict(self, state_dict: dict[str, Any], prefix: str) -> str | None:
        """Called before loading, with torch's own copy of the `state_dict`. It may return a refusal."""

    def _follow_cast(self, cast: Callable[[Tensor], Tensor]) -> None:
        """Called before `.to()`, `.half()` or the like, with what that does to each tensor."""

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        if refusal := self._adapt_state_dict(state_dict, prefix):
            args[-1].append(refusal)  # torch raises these together, with `strict=False` too
        else:
            super()._load_from_state_dict(state_dict, prefix, *args)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`.half()` must not round the scales, which would shift every output."""
        self._follow_cast(fn)
        before = {name: self._buffers.get(name) for name in self._fixed_dtype_buffers}
        super()._apply(fn, recurse)
        for name, old in before.items():
            if old is not None and (new := self._buffers[name]) is not None and new.dtype != old.dtype:
                self._buffers[name] = old.to(new.device)
        return self


class ComputedTensor(Tensor):
    """A tensor with no memory of its own. A subclass's `_compute` runs each operator on it."""

    __torch_function__: Any = torch._C._disabled_torch_function_impl
    # transformers initializes every tensor that lacks this mark once it has loaded a checkpoint.
    _is_hf_initialized = True

    def __new__(cls, like: Tensor, device: torch.device, *_: Any) -> Self:
        layout = like.shape, like.stride(), like.storage_offset()
        return Tensor._make_wrapper_subclass(cls, *layout, dtype=like.dtype, device=device)

    @classmethod
    def _compute(cls, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    @classmethod
    def __torch_dispatch__(cls, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return cls._compute(operator, args, kwargs or {})


def written_arguments(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """Those that an operator modifies."""
    return [
        args[index] if index < len(args) else kwargs.get(parameter.name)
        for index, parameter in enumerate(operator._schema.arguments)
        if parameter.is_write
    ]


def map_tensors(function: Callable[[Any], Any], kind: type[Tensor], tree: Any) -> Any:
    """Replaces the tensors of this kind within nested lists, tuples and dicts."""
    return torch.utils._pytree.tree_map_only(kind, function, tree)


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


def triton_version() -> tuple[int, ...]:
    import triton

    return tuple(map(int, triton.__version__.split(".")[:2]))


def triton_is_newer_than_tested() -> bool:
    return triton_version() > TESTED_TRITONS[-1]


@functools.cache
def warn_once_of_untested_triton() -> None:
    if triton_is_newer_than_tested():
        found, newest = (".".join(map(str, version)) for version in (triton_version(), TESTED_TRITONS[-1]))
        warnings.warn(
            f"perfkernels is tested with Triton up to {newest}, and this is {found}. Launches take Triton's "
            "slower public path, and the portable kernels take over if a tuned one does not compile",
            RuntimeWarning,
            stacklevel=2,
        )


@dataclasses.dataclass(frozen=True, slots=True)
class DirectLaunch:
    """`run(*grid, stream, *header, *arguments)` launches a binary, without calling any hook.

    A hook is either added to Triton's own chain or assigned in its place. There is none while
    `knobs.launch_enter_hook in unassigned and not added_hooks`.
    """

    run: Callable[..., None]
    header: tuple[Any, ...]
    knobs: Any
    unassigned: tuple[Any, None]
    added_hooks: list[Any]
    binary: Any
    """From 3.8 on, Triton unloads a binary's code once nothing refers to it."""


def direct_launch(binary: Any) -> DirectLaunch | None:
    """None where only Triton's public path is safe. On AMD cards, a binary also depends on tensors' sizes."""
    import triton

    if binary is None or triton_version() not in TESTED_TRITONS or binary.metadata.target.backend != "cuda":
        return None
    run, flags, knobs = binary.run, [], triton.knobs.runtime
    if triton_version() == (3, 6) and not (run.global_scratch_size or run.profile_scratch_size):
        # Its Python wrapper only adds scratch memory.
        run, flags = run.launch, [run.launch_cooperative_grid, run.launch_pdl, None, None]
    header = binary.function, *flags, binary.packed_metadata, None, None, None
    chain = type(knobs).launch_enter_hook
    return DirectLaunch(run, header, knobs, (chain, None), chain.calls, binary)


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
        copy_to_shared=getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared,
        tma_load=getattr(tma, "async_load", None) or tma.async_copy_global_to_shared,
        tma_store=getattr(tma, "async_store", None) or tma.async_copy_shared_to_global,
    )
