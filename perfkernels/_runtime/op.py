"""The one way to make an op: its eager path, its operator for torch.compile, its fake and its autograd."""

import ast
import functools
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from perfkernels._runtime import compat
from perfkernels._runtime.autograd import first_order_only, refuse_tangents
from perfkernels._runtime.backend import is_traced, uses_triton
from perfkernels._runtime.compat import FORWARD_AD, LEVEL
from perfkernels._runtime.fallback import retrying
from perfkernels._runtime.plans import PlansByArguments
from perfkernels._runtime.replay import Replayer

Function = Callable[..., Any]
Op = Function


class Gradient(NamedTuple):
    save: Callable[[Any, Sequence[Any], Any], None]
    """Gets the autograd context, the op's arguments and its outputs."""
    backward: Callable[[Any, Tensor], Sequence[Tensor | None]]
    """Gets the context and the result's gradient, and returns the gradients of the first arguments."""


class _Plan(NamedTuple):
    """For an eager call that must do more than its replay."""

    run: Function


def define_op(
    schema: str,
    *,
    fake: Function,
    launch: Function,
    reference: Function | None = None,
    gradient: Gradient | None = None,
    check: Function | None = None,
    traces_reference: bool = True,
) -> Op:
    """Registers the operator `perfkernels::NAME`, and returns the function that our code calls.

    That function runs the reference on a CPU or on empty tensors, the operator under torch.compile, and
    otherwise the kernels directly, which skips torch's dispatcher. An ONNX export gets the reference. All the
    functions below take the operator's arguments. They may return None for an output that was not asked for,
    which the operator gives as an empty tensor.

    Args:
        schema: in torch's notation, with a tensor first. `Tensor(a!)` declares one that the op mutates,
            which must be contiguous.
        fake: allocates the outputs and computes nothing.
        launch: runs the kernels. Later calls with the same layouts and settings replay what it did, so
            nothing else may decide its course. If it only calls other ops, it serves as the fake and the
            reference too.
        reference: the maths in plain torch. Without one, callers make sure that the kernels can run.
        gradient: makes the first output differentiable. Any others are for the backward, so the returned
            function and `reference` leave them out. `launch` then gets one more argument, which says
            whether a backward can follow.
        check: checks the arguments of a public function, and returns the operator's, whose tensors come
            first. A call with known layouts skips it.
        traces_reference: False if the reference reads its tensors' values, and must run inside the operator.
    """
    name, parameters = _parse(schema)
    positions = [index for index, kind in enumerate(parameters.values()) if kind.startswith("Tensor")]
    mutated = {index: key for index, (key, kind) in enumerate(parameters.items()) if "!" in kind}
    defaults = tuple(ast.literal_eval(key.partition("=")[2] or "None") for key in parameters)
    launch, count = retrying(launch), positions[-1] + 1
    plans = PlansByArguments[Replayer | _Plan](*([is_grad_enabled] if gradient else []))

    def tensors_of(arguments: Sequence[Any]) -> list[Tensor | None]:
        return [arguments[index] for index in positions if index < len(arguments)]

    def run_operator(*arguments: Any) -> Any:
        arguments += defaults[len(arguments) :]  # the dispatcher drops last arguments that equal theirs
        for index, key in mutated.items():
            if not arguments[index].is_contiguous():
                raise ValueError(f"{key} must be contiguous, since {name} writes to it")
        if reference is None or _kernels_can_run(tensors_of(arguments)):
            outputs = launch(*arguments, *([True] if gradient else []))
        elif gradient and isinstance(outputs := fake(*arguments), tuple):
            outputs = reference(*arguments), *(None if t is None else t.zero_() for t in outputs[1:])
        else:
            outputs = reference(*arguments)
        return _fill_absent(outputs, arguments[0])

    custom_op = torch.library.custom_op(
        f"perfkernels::{name}", run_operator, mutates_args=tuple(mutated.values()), schema=schema[len(name) :]
    )
    custom_op.register_fake(lambda *arguments: _fill_absent(fake(*arguments), arguments[0]))
    function = gradient and _register_autograd(custom_op, gradient, len(parameters))
    if not gradient and not mutated:
        custom_op.register_autograd(_refuse_backward)
    if not mutated:
        compat.wrap_dispatch(name, lambda dispatch: _bypassing(dispatch, run_operator, tuple(parameters)))

    def make_plan(settings: tuple[Any, ...], trains: bool) -> Replayer | _Plan:
        """It takes only the arguments up to the last tensor, since autograd spends time on each."""

        def run(*leading: Any) -> Any:
            if not gradient:
                return launch(*leading, *settings)
            outputs = launch(*leading, *settings, trains)
            return outputs[0] if type(outputs) is tuple and not trains else outputs

        def run_mutating(*leading: Any) -> Any:
            for index in mutated:
                torch.autograd.graph.increment_version(leading[index])
            return replayer.run(*leading)

        replayer = Replayer(run)
        if function and trains:
            return _Plan(functools.partial(compat.eager_apply(function), (replayer, settings)))
        return _Plan(run_mutating) if mutated else replayer

    def call_without_plan(*given: Any) -> Any:
        arguments = check(*given) if check else given
        tensors = tensors_of(arguments)
        traced = is_traced(*tensors) or arguments[0].is_meta
        if traced and compat.is_exporting():
            if reference and traces_reference and torch.onnx.is_in_onnx_export():
                return reference(*arguments)
            if not gradient:  # autograd would differentiate the reference's rounding, and get zeros
                return custom_op(*arguments)
        if reference and (traces_reference or not traced) and not _kernels_can_run(tensors):
            return reference(*arguments)
        if traced:
            outputs = custom_op(*arguments)
            return outputs[0] if gradient and isinstance(outputs, tuple) else outputs
        if FORWARD_AD[LEVEL] >= 0:
            refuse_tangents(name, tensors)
        trains = is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)
        plan = make_plan(arguments[count:], trains)
        if all(map(operator.is_, tensors, tensors_of(given))):
            plans.remember(given, plan)
        return plan.run(*arguments[:count])

    def call(*given: Any) -> Any:
        plan = None if is_dynamo_compiling() else plans.find(given)
        return call_without_plan(*given) if plan is None else plan.run(*given[:count])

    return call


def _bypassing(dispatch: Function, run_operator: Function, parameters: Sequence[str]) -> Function:
    """Compiled code calls operators with autograd off. Known layouts then skip the dispatcher, as eagerly."""
    names, plans = (
        tuple(parameter.partition("=")[0] for parameter in parameters),
        PlansByArguments[Replayer](),
    )

    def call(*arguments: Any, **named: Any) -> Any:
        if is_grad_enabled() or (named and tuple(named) != names[len(arguments) :]):
            return dispatch(*arguments, **named)
        if named:
            arguments += tuple(named.values())
        if replayer := plans.find(arguments):
            return replayer.run(*arguments)
        result = dispatch(*arguments)
        plans.remember(arguments, Replayer(run_operator, calls_so_far=1))
        return result

    return call


def _parse(schema: str) -> tuple[str, dict[str, str]]:
    """The operator's name, and each parameter's type by its name."""
    name, parameters = re.findall(r"(\w+)\((.*)\) ->", schema)[0]
    return name, {key: kind for kind, key in map(str.split, parameters.split(","))}


def _kernels_can_run(tensors: Sequence[Tensor | None]) -> bool:
    for tensor in tensors:
        if tensor is not None and tensor.numel() == 0:
            return False
    return tensors[0] is not None and uses_triton(tensors[0])


def _fill_absent(outputs: Any, like: Tensor) -> Any:
    if not isinstance(outputs, tuple):
        return outputs
    return tuple(like.new_empty(0, dtype=torch.float32) if out is None else out for out in outputs)


def _refuse_backward(*_: Any) -> None:
    raise RuntimeError(
        "this derivative of a perfkernels operator does not exist. torch.export drops the backward of int8 "
        "and fused layers, so train the model itself, and export it afterwards"
    )


def _register_autograd(custom_op: Any, gradient: Gradient, parameters: int) -> type[torch.autograd.Function]:
    """Gives the operator its gradient, and returns the same for eager calls, which pass their plan first."""
    save, differentiate = gradient
    no_gradients = (None,) * parameters

    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        if isinstance(output, tuple):
            ctx.mark_non_differentiable(*output[1:])
        save(ctx, inputs, output)

    def operator_backward(ctx: Any, dy: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        gradients = (*differentiate(ctx, dy), *no_gradients)
        return tuple(
            g if wanted else None for g, wanted in zip(gradients, ctx.needs_input_grad, strict=False)
        )

    custom_op.register_autograd(operator_backward, setup_context=setup_context)

    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, plan: tuple[Replayer, tuple[Any, ...]], *leading: Any) -> Tensor:
            replayer, settings = plan
            outputs = replayer.run(*leading)
            save(ctx, leading + settings, outputs)
            return outputs[0] if type(outputs) is tuple else outputs

        @staticmethod
        def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
            if is_grad_enabled():  # a decorator's call would cost every backward
                return first_order_only(Kernel.backward)(ctx, dy)
            return None, *differentiate(ctx, dy), *no_gradients  # autograd ignores surplus Nones

    compat.call_backward_directly(Kernel)
    return Kernel
