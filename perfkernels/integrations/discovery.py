"""Loads the adapter for a library once that library is imported, whether before perfkernels or after."""

import importlib
import sys
import warnings
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from perfkernels.integrations import diffusers_blocks, timm_blocks, torch_blocks, transformers_blocks
from perfkernels.models.libraries import FAMILIES, PATCH_EMBEDDINGS, TEXT_MODELS

# Each adapter registers itself when it is imported, and needs only the library's module that is named here.
_ADAPTERS = {
    "accelerate.big_modeling": "accelerate_loading",
    "diffusers.quantizers.auto": "diffusers_quantizer",
    "transformers.modeling_utils": "transformers_attention",
    "transformers.pytorch_utils": "transformers_conv1d",
    "transformers.quantizers.auto": "transformers_quantizer",
}


def register_with_libraries() -> None:
    # These name their library's classes, and import none of it.
    for blocks in (diffusers_blocks, timm_blocks, torch_blocks, transformers_blocks):
        FAMILIES.update({(blocks.PACKAGE, name): found for name, found in blocks.CLASSES.items()})
    for blocks in (diffusers_blocks, timm_blocks, transformers_blocks):
        PATCH_EMBEDDINGS.update({(blocks.PACKAGE, name): conv for name, conv in blocks.PATCHES.items()})
    for name, text_model in transformers_blocks.TEXT_MODELS.items():
        TEXT_MODELS[transformers_blocks.PACKAGE, name] = text_model
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
    for name in _ADAPTERS:
        if sys.modules.get(name):
            _load_adapter(name)


def _load_adapter(name: str) -> None:
    try:
        importlib.import_module(f"perfkernels.integrations.{_ADAPTERS[name]}")
    except (ImportError, AttributeError) as error:  # this must never break the library's own import
        warnings.warn(f"perfkernels does not support this version of {name}: {error}", stacklevel=1)


class _Finder:
    """Finds nothing itself. It has the other finders' loader report when it has run one of those modules."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if name not in _ADAPTERS:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                spec.loader = spec.loader and _Loader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    def __init__(self, loader: Any) -> None:
        self.loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        module.__loader__ = module.__spec__.loader = self.loader
        self.loader.exec_module(module)
        _load_adapter(module.__name__)
