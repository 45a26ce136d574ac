"""Every use of a private or version-dependent part of another library. Look here first after an upgrade."""

import contextlib
import copy
import functools
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple, Self, TypeVar

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.nested._internal.nested_tensor import NestedTensor as JaggedTensor

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Module = TypeVar("_Module", bound=nn.Module)

# These take a tenth of the public functions' time. A CPU build of torch lacks them.
current_device: Any = getattr(torch._C, "_cuda_getDevice", None)
current_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)
_TensorGuards: Any = getattr(torch._C._dynamo.guards, "TensorGuards", None)
_empty_cuda = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
fills_new_tensors = torch._C._get_deterministic_algorithms
dispatch_modes = torch._C._len_torch_dispatch_stack
_is_transforming = torch._C._are_functorch_transforms_active
# The kernels compile with these versions, and their launchers are known.
TESTED_TRITONS = ((3, 6), (3, 7), (3, 8), (3, 9))
# Older versions' `is_exporting` is true under torch.compile too, and 2.16 no longer has the private flag.
_COMPILE_LOOKS_LIKE_EXPORT = torch.__version__ < "2.13"
is_jit_tracing = torch._C._is_tracing
# `FORWARD_AD[LEVEL]` is -1 outside forward-mode differentiation. Every op reads it, so it is no function.
FORWARD_AD, LEVEL = vars(torch.autograd.forward_ad), "_current_level"


def is_exporting() -> bool:
    """Under torch.export or the older tracer."""
    if torch.compiler.is_compiling():
        return (
            torch.compiler._is_exporting_flag if _COMPILE_LOOKS_LIKE_EXPORT else torch.compiler.is_exporting()
        )
    return is_jit_tracing()


def constant_when_compiled(function: _Function) -> _Function:
    """As `torch.compiler.assume_constant_result`, which would import the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def allocator(
    device: torch.device, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...]
) -> Callable[[], Tensor]:
    """Allocates without the dispatcher, as torch.compile does. A GPU must be the current one by then."""
    if device.type == "cuda" and not fills_new_tensors():
        return functools.partial(_empty_cuda, shape, strides, dtype)
    return functools.partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)


@contextlib.contextmanager
def dispatching_to(mode: Any) -> Iterator[None]:
    """Sends this thread's operators to `mode.__torch_dispatch__`, or with None lifts the innermost mode.

    `TorchDispatchMode` would import torch's compiler, and set flags for all threads.
    """
    push, pop = torch._C._push_on_torch_dispatch_stack, torch._C._pop_torch_dispatch_stack
    with contextlib.ExitStack() as undo:
        if mode is None:
            undo.callback(push, pop(None))
        else:
            push(mode)
            undo.callback(pop, None)
        yield


def innermost_mode() -> Any:
    count = dispatch_modes()
    return torch._C._get_dispatch_stack_at(count - 1) if count else None


def sdpa_is_untouched() -> bool:
    """Whether nobody has replaced SDPA or chosen its backends, or watches its call or what it saves."""
    cuda = torch.backends.cuda
    backends = cuda.cudnn_sdp_enabled, cuda.flash_sdp_enabled, cuda.mem_efficient_sdp_enabled
    return (
        nn.functional.scaled_dot_product_attention is torch._C._nn.scaled_dot_product_attention
        and all(is_enabled() for is_enabled in (*backends, cuda.math_sdp_enabled))
        and not (dispatch_modes() or torch._C._is_torch_function_mode_enabled())
        # A checkpoint must save the same tensors twice, and the second time may be outside those contexts.
        and torch._C._autograd._top_saved_tensors_default_hooks(False) is None
    )


def wrap_dispatch(name: str, wrapper: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Replaces what runs when compiled code calls our operator. `wrapper` gets the dispatcher's entry."""
    overload = getattr(torch.ops.perfkernels, name).default
    overload._op = wrapper(overload._op)


def linear_into(out: Tensor, rows: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    """All of one dtype, since autocast does not apply. It records no gradient."""
    nn.functional.linear(rows, weight, bias, out=out)  # type: ignore[call-arg]


def layout_matcher(tensors: Sequence[Tensor]) -> Callable[..., bool] | None:
    """Tests in C++ whether other tensors have the devices, dtypes, shapes, strides and flags of these."""
    # torch's guards never match a call that passes one tensor twice.
    if _TensorGuards is None or len(set(map(id, tensors))) < len(tensors) or _is_transforming():
        return None
    sizes, strides = [list(t.shape) for t in tensors], [list(t.stride()) for t in tensors]
    return _TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def eager_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python prologue, which is a third of its cost and serves torch.func."""
    return function.apply if _is_transforming() else super(torch.autograd.Function, function).apply  # type: ignore[misc]


def call_backward_directly(function: type[torch.autograd.Function]) -> None:
    """The engine otherwise goes through two Python calls that look for `backward`."""
    function._backward_cls.apply = function.backward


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

    def _own_weight_and_bias(self) -> tuple[Any, Any]:
        """The weight is None unless both are ordinary parameters."""
        parameters = self._parameters
        return (parameters.get("weight"), parameters["bias"]) if "bias" in parameters else (None, None)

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


def settle_cache_key(function: Any, *callers: Any) -> None:
    """Hashes what a kernel calls, and then the kernel. Anything that is no Triton function is left alone.

    Before Triton 3.8, a key covers a helper's constants only if the helper was hashed earlier. A program that
    launched its kernels in another order would miss the cache, and compile them again.
    """
    if getattr(function, "hash", "") is None and function not in callers and triton_version() < (3, 8):
        for name in function.fn.__code__.co_names:
            settle_cache_key(function.fn.__globals__.get(name), function, *callers)
        _ = function.cache_key


class TmaTile(NamedTuple):
    dtype: int
    swizzle: int
    shape: Sequence[int]


class Binary(NamedTuple):
    """What the CUDA driver needs to launch a compiled kernel."""

    function: int
    threads: int
    shared_bytes: int
    has_pdl: bool
    parameters: list[tuple[int, str]]
    """The position of each argument that is no constant, and "pointer", "descriptor" or its type."""
    descriptors: list[TmaTile]
    """Each is passed as a tensor map, its tensor's shape in int32, and its strides in int64."""
    unused_pointers: int
    """To scratch memory, after all other parameters."""
    owner: Any
    """From 3.8 on, Triton unloads a binary's code once nothing refers to this."""


def describe_binary(compiled: Any) -> Binary | None:
    """None where only Triton's public path is safe. On AMD cards, a binary also depends on tensors' sizes."""
    if (
        compiled is None
        or triton_version() not in TESTED_TRITONS
        or compiled.metadata.target.backend != "cuda"
    ):
        return None
    from triton.backends.nvidia.driver import TMA_DTYPE_DEVICE_TO_HOST

    about = compiled.metadata
    needs_more = about.global_scratch_size or about.profile_scratch_size or about.instrumentation_mode
    if needs_more or about.launch_cooperative_grid or about.num_ctas != 1 or about.shared > 228 * 1024:
        return None
    parameters = [
        (index, "pointer" if kind[0] == "*" else "descriptor" if kind.startswith("tensordesc") else kind)
        for index, kind in enumerate(compiled.src.signature.values())
        if kind != "constexpr"
    ]
    descriptors = [
        TmaTile(TMA_DTYPE_DEVICE_TO_HOST[tile["elem_type"]], tile["swizzle"], tile["block_size"])
        for tile in getattr(about, "tensordesc_meta", None) or ()
    ]
    shape = 32 * about.num_warps, about.shared, about.launch_pdl
    return Binary(compiled.function, *shape, parameters, descriptors, 2, compiled)


def build_extension(name: str, source: str, uses_cuda: bool) -> ModuleType:
    """With the C compiler that Triton uses, and kept in its cache."""
    from triton.runtime.build import compile_module_from_src

    if not uses_cuda:
        return compile_module_from_src(source, name)
    from triton.backends.nvidia import driver

    return compile_module_from_src(source, name, driver.library_dirs(), driver.include_dirs, driver.libraries)


@functools.cache
def direct_stream(device: int) -> Callable[[], int | None]:
    """A function that gives the current stream, or None while launches must take Triton's public path.

    That is so on another device, and under a profiler's launch hook, which is either added to Triton's own
    chain or assigned in its place.
    """
    if device < 0:
        return lambda: 0
    import triton

    knobs = triton.knobs.runtime
    chain = type(knobs).launch_enter_hook
    unassigned, added = (chain, None), chain.calls
    return lambda: (
        current_stream(device)
        if knobs.launch_enter_hook in unassigned and not added and current_device() == device
        else None
    )


def tma_describer(block_shape: Sequence[int], itemsize: int) -> Callable[..., Any]:
    """A function that makes a TMA descriptor of a tensor, with a shape and strides."""
    from triton.experimental.gluon import language as gl
    from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

    layout = gl.NVMMASharedLayout(min(block_shape[-1] * itemsize, 128), 8 * itemsize, len(block_shape))
    return lambda tensor, shape, strides: TensorDescriptor(tensor, shape, strides, block_shape, layout)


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
