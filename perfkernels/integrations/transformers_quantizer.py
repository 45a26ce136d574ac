"""`save_pretrained` and `from_pretrained` of transformers, for a prepared model."""

import copy
import re
import sys
from typing import Any

from torch import nn
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from perfkernels._runtime import compat
from perfkernels.integrations.checkpoints import prepared_names
from perfkernels.models import record
from perfkernels.models.changes import int8_layers
from perfkernels.models.libraries import RECORDERS
from perfkernels.models.life_cycle import restore

# transformers only warns of a quantization that it does not know, and then initializes those weights anew.
# It does refuse a fusion that it does not know, and prints its name. Our quantizer removes this one in time.
_GUARD = "perfkernels. This checkpoint holds its int8 weights: install it, and `import perfkernels` first"


@register_quantization_config(record.METHOD)
class Int8Config(QuantizationConfigMixin):
    def __init__(self, **fields: Any) -> None:
        record.check_format(fields)
        self.__dict__.update(fields)

    def get(self, name: str, default: Any = None) -> Any:
        """`from_pretrained(..., config=model.config)` takes this for a dict."""
        return getattr(self, name, default)


@register_quantizer(record.METHOD)
class Int8Quantizer(HfQuantizer):
    requires_calibration = True  # which refuses a checkpoint that is not prepared already
    is_trainable = is_compileable = True

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True

    def update_attn_implementation(self, config: Any) -> Any:
        """The only call that gets the config before its fusions are checked."""
        config = copy.copy(config)
        _set_guard(config, False)
        return config

    update_tp_plan = update_attn_implementation  # that call, in earlier versions

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: list[str] | None = None, **_: Any
    ) -> None:
        saved = self.quantization_config.to_dict()
        if checkpoint_files:
            found = len(prepared_names(checkpoint_files))
            wanted = sum(len(group["layers"]) for group in saved["groups"] if group["prepared"])
            if not found:  # a float model that shared its config with a prepared one
                return
            if found != wanted:
                raise ValueError(f"the checkpoint holds {found} int8 weights, but its config lists {wanted}")
        prefix, names = f"{model.base_model_prefix}.", dict(model.named_modules())

        def locate(name: str) -> str:
            """A model with a head loads the checkpoint of its base, and the other way round."""
            return next((n for n in (name, prefix + name) if n in names), name.removeprefix(prefix))

        record.rebuild(model, saved, locate)
        _set_guard(model.config, False)  # until the weights are loaded
        for name, layer in int8_layers(model).items():
            if layer.is_prepared:
                model.all_tied_weights_keys.pop(f"{name}.weight", None)
                if any(re.search(pattern, f"{name}.weight") for pattern in compat.kept_in_fp32(model)):
                    layer.float()

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        _record(model)
        return model

    def dequantize(self, model: Any, dtype: Any = None) -> Any:
        restore(model)
        return model


def _record(whole: nn.Module) -> None:
    # No such model exists before its module is imported.
    kind = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    for model in record.outermost(whole, kind) if kind else ():
        found, before = record.describe(model), getattr(model.config, "quantization_config", None)
        method = dict(before).get("quant_method") if before else None
        if found and method not in (None, record.METHOD):
            raise ValueError(f"model is quantized with {method}, and a checkpoint can record only one method")
        if found:
            _own_config(model).quantization_config = Int8Config(**found)
            _set_guard(model.config, True)
            compat.save_own_keys(model, True)
        elif method == record.METHOD:
            del _own_config(model).quantization_config
            _set_guard(model.config, False)
            compat.save_own_keys(model, False)
            compat.forget_quantizer(model)


def _own_config(model: Any) -> Any:
    """Models that were built from one config share it. A base model must go on sharing that of its head."""
    if model.base_model is not model:
        shared, own = model.config, copy.copy(model.config)
        for module in model.modules():
            if vars(module).get("config") is shared:
                module.config = own
    return model.config


def _set_guard(config: Any, is_on: bool) -> None:
    fusions = {k: v for k, v in (vars(config).pop("fusion_config", None) or {}).items() if k != _GUARD}
    if fusions or is_on:
        config.fusion_config = fusions | ({_GUARD: True} if is_on else {})


RECORDERS.append(_record)
