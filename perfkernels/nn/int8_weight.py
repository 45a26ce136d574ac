"""The `weight` of a prepared layer, which holds only codes."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, Protocol

import torch
from torch import Tensor

from perfkernels._runtime import compat

_FROZEN = "the weight of a prepared layer is frozen: call perfkernels.restore(model) to train or share it"


class Holder(Protocol):
    def dequantize(self) -> Tensor: ...

    def write_weight(self, weight: Tensor) -> None: ...


class Int8Weight(compat.ComputedTensor):
    """Has the shape, dtype and device of the float weight, and no memory.

    An operator that reads it gets the dequantized values. One that writes to it, or to a view of it, changes
    the layer's codes. That is how libraries which know nothing of int8 merge adapters.
    """

    def __init__(
        self,
        like: Tensor,
        device: torch.device,
        layer: Holder,
        view: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self.layer, self.view_of = layer, view or (lambda whole: whole)

    def dequantize(self) -> Tensor:
        """The values, as a plain tensor of their own."""
        return self.view_of(self.layer.dequantize())

    @classmethod
    def _compute(cls, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if operator.is_view:
            # Inference mode passes on operators such as `to`, which give either a view or a copy.
            if (decomposed := operator.decompose(*args, **kwargs)) is not NotImplemented:
                return decomposed
            return args[0].views(lambda tensor: operator(tensor, *args[1:], **kwargs))
        if torch.Tag.inplace_view in operator.tags:
            raise RuntimeError(
                f"the weight of a prepared layer cannot change its layout, as {operator} would"
            )
        wholes: dict[Holder, Tensor] = {}

        def values(weight: Int8Weight) -> Tensor:
            if weight.layer not in wholes:
                wholes[weight.layer] = weight.layer.dequantize()
            return weight.view_of(wholes[weight.layer])

        written: set[Holder] = set()
        targets = compat.written_arguments(operator, args, kwargs)
        compat.map_tensors(lambda weight: written.add(weight.layer), cls, targets)
        plain_args, plain_kwargs = compat.map_tensors(values, cls, (args, kwargs))
        result = operator(*plain_args, **plain_kwargs)
        for layer in written:
            layer.write_weight(wholes[layer])
        return targets[0] if written and isinstance(result, Tensor) else result

    def views(self, view: Callable[[Tensor], Any]) -> Any:
        """`view(self)`, which gives a tensor or a list of them."""

        def wrap(like: Tensor, pick: Callable[[Any], Tensor]) -> Int8Weight:
            return Int8Weight(like, self.device, self.layer, lambda whole: pick(view(self.view_of(whole))))

        size = self.untyped_storage().nbytes() // self.itemsize
        layout = self.shape, self.stride(), self.storage_offset()
        with torch.inference_mode(self.is_inference()):  # autograd wants a view of the kind of its base
            likes = view(torch.empty(size, dtype=self.dtype, device="meta").as_strided(*layout))
            if isinstance(likes, Tensor):
                return wrap(likes, lambda only: only)
            return [wrap(like, itemgetter(index)) for index, like in enumerate(likes)]

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if value.shape != self.shape:
            raise ValueError(f"cannot assign the shape {tuple(value.shape)}, since {_FROZEN}")
        self.copy_(value.detach())

    @property
    def requires_grad(self) -> bool:
        return False

    @requires_grad.setter
    def requires_grad(self, mode: bool) -> None:
        self.requires_grad_(mode)

    def requires_grad_(self, mode: bool = True) -> Tensor:
        if mode:
            raise RuntimeError(_FROZEN)
        return self

    # torch gives these no operator, and would read the memory that is not there.
    def tolist(self) -> Any:
        return self.dequantize().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.dequantize().numpy(force=force)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.dequantize()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.dequantize().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Int8Weight(shape={tuple(self.shape)}, dtype={self.dtype}, device='{self.device}')"
