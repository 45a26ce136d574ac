"""`save_pretrained` and `from_pretrained` of diffusers, for a prepared model."""

import enum
import sys
from typing import Any

import torch
from diffusers.configuration_utils import FrozenDict
from diffusers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING, AUTO_QUANTIZER_MAPPING
from diffusers.quantizers.base import DiffusersQuantizer
from diffusers.quantizers.quantization_config import QuantizationConfigMixin
from torch import Tensor, nn

from perfkernels._runtime import compat
from perfkernels.models import record
from perfkernels.models.changes import int8_layers
from perfkernels.models.libraries import RECORDERS
from perfkernels.models.life_cycle import restore
from perfkernels.nn.int8_layer import BUFFERS


class Method(enum.StrEnum):
    """diffusers wants a method to be the member of an enum."""

    PERFKERNELS = record.METHOD


class Int8Config(QuantizationConfigMixin):
    def __init__(self, **fields: Any) -> None:
        record.check_format(fields)
        self.__dict__.update(fields, quant_method=Method.PERFKERNELS)

    def to_diff_dict(self) -> record.Record:
        return self.to_dict()


class Int8Quantizer(DiffusersQuantizer):
    requires_calibration = True  # which refuses a checkpoint that is not prepared already
    is_serializable = is_trainable = is_compileable = use_keep_in_fp32_modules = True

    def _process_model_before_weight_loading(
        self, model: Any, keep_in_fp32_modules: list[str] | None = None, **_: Any
    ) -> None:
        record.rebuild(model, self.quantization_config.to_dict())
        for name, layer in int8_layers(model).items():
            if layer.is_prepared and set(keep_in_fp32_modules or ()) & set(name.split(".")):
                layer.float()

    def update_missing_keys(self, model: Any, missing_keys: list[str], prefix: str) -> list[str]:
        if lost := sorted(key for key in missing_keys if key.rpartition(".")[2] in BUFFERS):
            raise ValueError(f"the checkpoint lacks {lost[0]}, which its config lists as int8")
        return missing_keys

    def check_if_quantized_param(self, model: Any, value: Tensor, name: str, *_: Any, **__: Any) -> bool:
        return name.rpartition(".")[2] in BUFFERS

    def check_quantized_param_shape(self, name: str, expected: Tensor, value: Tensor) -> None:
        raise ValueError(
            f"{name} has shape {tuple(value.shape)}, but the model takes {tuple(expected.shape)}"
        )

    def create_quantized_param(
        self,
        model: Any,
        value: Tensor,
        name: str,
        device: torch.device,
        state_dict: dict[str, Tensor],
        *_: Any,
        **__: Any,
    ) -> None:
        """`value` has been cast to the model's dtype, which would round the scales."""
        layer, buffer = name.rsplit(".", 1)
        setattr(model.get_submodule(layer), buffer, state_dict[name].to(device))

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        _record(model)
        return model

    def dequantize(self, model: Any) -> Any:
        restore(model)
        return model


def _record(whole: nn.Module) -> None:
    # No such model exists before its module is imported.
    kind = getattr(sys.modules.get("diffusers.models.modeling_utils"), "ModelMixin", None)
    for model in record.outermost(whole, kind) if kind else ():
        config = getattr(model, "config", {})
        found, before = record.describe(model), config.get("quantization_config")
        method = dict(before).get("quant_method") if before else None
        if found and method not in (None, record.METHOD):
            raise ValueError(f"model is quantized with {method}, and a checkpoint can record only one method")
        if found and config:
            model.register_to_config(quantization_config=Int8Config(**found))
        elif method == record.METHOD:
            kept = {key: value for key, value in config.items() if key != "quantization_config"}
            compat.replace_diffusers_config(model, FrozenDict(kept))
            compat.forget_quantizer(model)


AUTO_QUANTIZATION_CONFIG_MAPPING[record.METHOD] = Int8Config
AUTO_QUANTIZER_MAPPING[record.METHOD] = Int8Quantizer
RECORDERS.append(_record)
