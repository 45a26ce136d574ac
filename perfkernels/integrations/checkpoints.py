"""Reads which layers a Hugging Face checkpoint holds as codes, without reading its tensors."""

import json
from collections.abc import Iterable
from pathlib import Path

import torch


def prepared_names(files: Iterable[str | Path]) -> set[str]:
    """Each file is a safetensors file, a torch file or an index of shards."""
    keys = (key for file in files for key in _keys(Path(file)))
    return {key.removesuffix(".W_int8") for key in keys if key.endswith(".W_int8")}


def _keys(file: Path) -> Iterable[str]:
    if file.suffix == ".json":
        index = json.loads(file.read_text(encoding="utf-8"))
        return index.get("weight_map", index)
    if file.suffix == ".safetensors":
        from safetensors import safe_open

        with safe_open(file, "pt") as stream:
            return stream.keys()
    return torch.load(file, map_location="meta", weights_only=True)
