"""Lets `load_checkpoint_and_dispatch` load a prepared checkpoint into a model that is only converted.

accelerate assigns tensors by name and offers no hook, so a layer cannot take the checkpoint's form as it does
in `load_state_dict`. This wraps its loader, and changes nothing for a model without such int8 layers.
"""

import functools
import importlib
from pathlib import Path
from typing import Any

from torch import nn

from perfkernels.integrations.checkpoints import prepared_names
from perfkernels.models.changes import changing, int8_layers

# By name, since its package may still be half imported, and lack the attribute.
_big_modeling: Any = importlib.import_module("accelerate.big_modeling")
_load = _big_modeling.load_checkpoint_in_model


@functools.wraps(_load)
def _load_checkpoint_in_model(model: nn.Module, checkpoint: str | Path, *args: Any, **kwargs: Any) -> Any:
    if layers := {name: layer for name, layer in int8_layers(model).items() if not layer.is_prepared}:
        with changing(model):
            for name in prepared_names(_files(Path(checkpoint))) & layers.keys():
                layers[name].prepare_for_loading()
    return _load(model, checkpoint, *args, **kwargs)


def _files(checkpoint: Path) -> list[Path]:
    """The one that accelerate will start from, if there is one."""
    if checkpoint.is_file():
        return [checkpoint]
    patterns = "pytorch_model.bin", "model.safetensors", "*.index.json"
    return [file for pattern in patterns for file in checkpoint.glob(pattern)][:1]


_big_modeling.load_checkpoint_in_model = _load_checkpoint_in_model
